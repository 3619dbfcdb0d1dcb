"""`make check-accelerator`, with a tiny network on the CPU."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parent.parent
# Compiling one PyTorch step would take longer than all the rest.
ENVIRONMENT = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "TORCH_COMPILE_DISABLE": "1"}


def check(folder, *arguments):
    """The exit status and the JSON file."""
    given = " ".join(map(str, [*arguments, "--json", folder / "found.json"]))
    command = ["make", "check-accelerator", f"PYTHON={sys.executable}", f"ARGS={given}"]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, check=False)
    return done.returncode, json.loads((folder / "found.json").read_text())


@pytest.mark.usefixtures("oracle")
def test_every_part_runs(tmp_path):
    status, found = check(tmp_path, "--small", "--seconds", 3000)
    parts = found["parts"]
    assert (status, found["passed"], found["device"]) == (0, True, "cpu"), parts
    assert found["inputs"]["data"] == found["inputs"]["weights"] == "drawn"
    assert {"jax", "jaxlib", "flax"} < parts["setup"]["versions"].keys()
    assert parts["parity"]["against_timm"]["gap"] < 1e-5
    gaps = {name: own["gap"] for name, own in parts["parity"]["against_cpu"].items()}
    assert gaps["float32"] < gaps["float16"] < gaps["bfloat16"]
    assert parts["resume"]["bit_identical"]
    assert all(parts[name]["ratio"] > 0 for name in ("loop-files", "loop-memory", "finetune", "step"))


def test_a_part_is_stopped_at_its_budget(tmp_path):
    status, found = check(tmp_path, "--small", "--seconds", 1, "step")
    statuses = {name: part["status"] for name, part in found["parts"].items()}
    assert statuses == {"setup": "out of time", "timm": "not run", "step": "not run"}
    assert status != 0
    assert not found["passed"]
