"""What later releases must keep: the public surface, and the stored format.

tests/stored/v1 holds a model of random weights, a run of it on noise, and ONNX Runtime's logits for both.
Never write it again.
"""

import dataclasses
import inspect
import pathlib
import shutil

import numpy as np
import pytest
from support import assert_close, gap, images

import jaxres
from jaxres.cli import main
from jaxres.surgery.report import RestoreReport
from jaxres.workflows.own_loop import Step
from jaxres.workflows.runs import Run

HERE = pathlib.Path(__file__).parent
STORED = HERE / "stored/v1"
MEMBERS = {
    jaxres.Model: "__call__ preprocess features replace variables preprocessing classes multi_label segments "
    "num_classes params macs module graph",
    Run: "model metrics history out",
    Step: "__call__ init model lower",
    RestoreReport: "__getitem__ counts rows notes",
}
NOISE = np.random.default_rng(0).integers(0, 256, (16, 16, 16, 3), "u1"), list("abcd") * 4
RUN = {
    "max_steps": 4,
    "batch_size": 8,
    "checkpoint_every": 2,
    "precision": "float32",
    "optimizer": "sgd",
    "val": NOISE,
}


def signature(function):
    shown = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty)
        for p in shown.parameters.values()
        if p.name not in ("parent", "name") or p.default is p.empty
    ]
    return str(shown.replace(parameters=bare, return_annotation=shown.empty))


def surface():
    for name in jaxres.__all__:
        yield name + (signature(own) if inspect.isfunction(own := getattr(jaxres, name)) else "")
    for package in ("layers", "architectures"):
        for name in getattr(jaxres, package).__all__:
            yield f"{package}.{name}{signature(getattr(getattr(jaxres, package), name))}"
    for kind, names in MEMBERS.items():
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        for name in names.split():
            own = None if name in fields else getattr(kind, name)
            yield f"{kind.__name__}.{name}" + (signature(own) if inspect.isfunction(own) else "")
    for command in main._COMMANDS:
        flags = sorted(main._command_parser(command)._option_string_actions)
        yield f"jaxres {command} {' '.join(flags)}"


def test_the_public_surface_is_the_recorded_one():
    assert list(surface()) == (HERE / "surface.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["model", "run"])
def test_a_stored_folder_gives_its_logits(name):
    model = jaxres.load(STORED / name)
    assert (model.classes, model.preprocessing.size) == (list("abcd"), (16, 16))
    assert gap(model(images()), np.load(STORED / f"{name}.npy")) < 1e-5


def test_a_stored_run_is_known_again_resumes_and_gives_its_page(tmp_path, capsys):
    out = shutil.copytree(STORED / "run", tmp_path / "run")
    assert "Top-1" in pathlib.Path(jaxres.report(out)).read_text()
    (out / "result.json").unlink()
    run = jaxres.finetune(STORED / "model", NOISE, out=out, **RUN)
    assert "from step 2 of 4" in capsys.readouterr().err
    assert_close(run.model, jaxres.load(STORED / "run"), 1e-4)
