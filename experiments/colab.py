"""python experiments/colab.py FREEZE FOLDER [--python python3.13] [--notebooks finetune ...]

Rebuilds Colab's environment in FOLDER, and runs the notebooks in it as a user would: the first cell, the restart, and
all cells. FREEZE is a pip-freeze file from github.com/googlecolab/backend-info. It needs PyPI and the hub.

Only the packages that bear on jaxres are installed. NVIDIA's libraries are entered without their files, so pip
decides as on Colab, and JAX runs on the CPU.
"""

import argparse
import json
import os
import pathlib
import re
import shutil
import subprocess

import jupytext
from jupyter_client.manager import KernelManager

ROOT = pathlib.Path(__file__).parent.parent
PACKAGES = """
    array-record cramjam etils filelock flax fsspec gcsfs google-crc32c h5py huggingface-hub ipykernel ipython jax
    jax-cuda12-pjrt jax-cuda12-plugin jaxlib jinja2 libtpu llvmlite matplotlib numba numpy opencv-python-headless optax
    orbax-checkpoint pandas pillow pip protobuf psutil pyarrow pydantic rich safetensors scikit-learn scipy setuptools
    tensorflow tensorflow-datasets
"""
BEFORE = "import google.protobuf, matplotlib, numpy, PIL.Image"  # Colab's kernel starts with these loaded.
AFTER = "import sys; assert 'tensorflow' not in sys.modules"  # It would take the GPU's memory.
ENVIRONMENT = os.environ | {"PYTHONPATH": "", "JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "1"}
STILL_WORKING = {
    "jax-cuda12-plugin": "from jaxlib.plugin_support import import_from_plugin as load; assert load('cuda', '_prng')",
    "tensorflow": "import tensorflow as tf; tf.ones(2) + 1",
    "numba": "import numba; numba.njit(lambda x: x + 1)(1)",
    "opencv-python-headless": "import cv2",
    "pandas": "import pandas; pandas.DataFrame({'a': [1]}).to_parquet()",
}


def pins(text: str) -> dict[str, str]:
    return {re.sub(r"[_.]", "-", n).lower(): v for n, v in re.findall(r"^([\w.-]+)==(\S+)", text, re.M)}


def pip(python: pathlib.Path, *arguments: object) -> str:
    return subprocess.check_output([python, "-m", "pip", *map(str, arguments)], text=True)


def build(folder: pathlib.Path, python: str, colab: dict[str, str]) -> None:
    subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
    (folder / "pins.txt").write_text("".join(f"{name}=={version}\n" for name, version in colab.items()))
    names = [name for name in PACKAGES.split() if name in colab]
    pip(folder / "bin/python", "install", "--no-compile", "--upgrade", "-c", folder / "pins.txt", *names)
    for name in filter(lambda name: name.startswith("nvidia-"), colab):
        info = next(folder.glob("lib/*/site-packages")) / f"{name.replace('-', '_')}-{colab[name]}.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {colab[name]}\n")
        (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{info.name}/RECORD,,\n")
    (folder / "built").touch()


def run(python: pathlib.Path, content: pathlib.Path, cells: list[str]) -> tuple[str, bool]:
    """Runs cells in a new kernel. Returns their output, and whether the kernel ended itself to be restarted."""
    manager, shown = KernelManager(), []
    assert manager.kernel_spec
    manager.kernel_spec.argv = [
        str(python),
        "-Xfrozen_modules=off",
        "-m",
        "ipykernel_launcher",
        "-f",
        "{connection_file}",
    ]
    manager.start_kernel(cwd=str(content), env=ENVIRONMENT)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for cell in cells:
            reply = client.execute_interactive(
                cell, output_hook=lambda message: shown.append(message["content"])
            )
            if reply["content"].get("evalue", "").startswith("Installed."):
                manager.provisioner.process.wait(60)  # type: ignore[union-attr]
                return str(shown), True
            assert reply["content"]["status"] == "ok", reply["content"]
        return str(shown), False
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("freeze", type=pathlib.Path)
    parser.add_argument("folder", type=lambda text: pathlib.Path(text).resolve())
    parser.add_argument("--python", default="python3.13")
    parser.add_argument(
        "--notebooks", nargs="*", default=[path.stem for path in ROOT.glob("notebooks/*.ipynb")]
    )
    parser.add_argument(
        "--checkout", action="store_true", help="upload a checkout called jaxres, not a wheel"
    )
    given = parser.parse_args()
    fresh, trial = given.folder / "fresh", given.folder / "trial"
    if not (fresh / "built").exists():
        build(fresh, given.python, pins(given.freeze.read_text()))
    shutil.rmtree(trial, ignore_errors=True)
    shutil.copytree(fresh, trial, symlinks=True, copy_function=os.link)
    python, content = trial / "bin/python", trial / "content"
    shutil.copytree(ROOT / "jaxres", content / "jaxres/jaxres")
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, content / "jaxres")
    if not given.checkout:
        pip(python, "wheel", "--no-deps", "--wheel-dir", content, content / "jaxres")

    before = pins(pip(python, "list", "--format=freeze"))
    first = (ROOT / "notebooks/setup/cell.py").read_text()
    assert run(python, content, [BEFORE, first])[1], "The kernel did not restart."
    after = pins(pip(python, "list", "--format=freeze"))
    print(
        json.dumps({n: f"{v} to {after[n]}" for n, v in before.items() if v != after[n]}, indent=1),
        flush=True,
    )
    assert len({after[name] for name in after if re.fullmatch(r"jax|jaxlib|jax-cuda.*", name)}) == 1
    assert "libtpu" not in before or after["libtpu"] != before["libtpu"]
    for name in filter(before.__contains__, STILL_WORKING):
        subprocess.run([python, "-c", STILL_WORKING[name]], env=ENVIRONMENT, check=True)
        print(name, "works", flush=True)
    for name in given.notebooks:
        notebook = jupytext.read(ROOT / f"notebooks/{name}.ipynb")
        cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
        shown, restarted = run(python, content, [BEFORE, *cells, AFTER])
        assert not restarted and "'text': 'Installing" not in shown and "top1" in shown
        print(name, "ran", flush=True)
    assert pins(pip(python, "list", "--format=freeze")) == after


if __name__ == "__main__":
    main()
