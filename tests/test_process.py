"""Ctrl-C always stops a call, and a forked child gets an error where it would hang."""

import gc
import signal
import subprocess
import sys

import pytest
from helpers.support import QUICK

import jaxres
from jaxres.runs import beginning

FORKING = """
import os, signal, sys, warnings
import numpy as np, optax
import jaxres

warnings.simplefilter("ignore")
base, photos, out = sys.argv[1:]
model, image = jaxres.load(base), f"{photos}/val/red/0.png"
step, batch = jaxres.make_step(model, optax.sgd(0.1)), np.zeros((2, 16, 16, 3), "f4")
calls = {
    "preprocess": lambda: model.preprocess([jaxres.read_image(image)]),
    "call": lambda: model(batch),
    "load": lambda: jaxres.load(base),
    "create": lambda: jaxres.create("resnet20"),
    "save": lambda: jaxres.save(model, out),
    "restore": lambda: jaxres.restore(model, model),
    "replace_head": lambda: jaxres.replace_head(model, 2),
    "predict": lambda: jaxres.predict(model, [image]),
    "evaluate": lambda: jaxres.evaluate(model, photos),
    "finetune": lambda: jaxres.finetune(model, photos, out=out),
    "prune": lambda: jaxres.prune(model, keep=0.5),
    "step": step.init,
}
for name in jaxres.__all__:
    getattr(jaxres, name)
for name, call in calls.items():
    if not os.fork():
        signal.alarm(60)
        try:
            call()
            print(name, "works", flush=True)
        except jaxres.JaxresError as error:
            print(name, "refused" if "spawn" in str(error) else error, flush=True)
        finally:
            os._exit(0)
    os.wait()
print("parent", jaxres.load(base).num_classes)
"""


def test_a_forked_child_is_refused_all_that_needs_jax(base, photos, tmp_path):
    command = [sys.executable, "-c", FORKING, base, photos, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    found = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert (found.pop("preprocess"), found.pop("parent")) == ("works", "4")
    assert list(found.values()) == ["refused"] * 11


def test_ctrl_c_within_a_callback_of_the_garbage_collector_stops_the_run(tiny, photos, tmp_path, monkeypatch):
    def interrupt(*_):
        gc.callbacks.remove(interrupt)
        signal.raise_signal(signal.SIGINT)

    def announce(_):
        gc.callbacks.append(interrupt)
        gc.collect(0)

    monkeypatch.setattr(beginning, "_announce", announce)
    hook = sys.unraisablehook
    with pytest.raises(KeyboardInterrupt):
        jaxres.finetune(tiny, photos, out=tmp_path, **QUICK | {"max_steps": 1000})
    assert not (tmp_path / "result.json").exists()
    assert sys.unraisablehook is hook
