"""One step against PyTorch's: loss, gradients, batch-norm statistics and the AdamW update."""

import numpy as np
import optax
import pytest
from helpers.support import flat, gap

import jaxres
from jaxres.recipes.options import Update
from jaxres.recipes.recipe import Recipe
from jaxres.training import freezing, optimizers

pytestmark = pytest.mark.xdist_group("pytorch-step")


@pytest.fixture(scope="module")
def theirs(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("step")
    oracle("torch_step.py", folder)
    with np.load(folder / "batch.npz") as batch:
        return {
            name: jaxres.load(folder / f"{name}.safetensors") for name in ("before", "gradients", "after")
        } | dict(batch)


def stepped(theirs, optimizer, **options):
    step = jaxres.make_step(theirs["before"], optimizer, precision="float32", **options)
    state, metrics = step(step.init(), theirs["images"], theirs["labels"])
    return flat(step.model(state).variables), metrics


@pytest.mark.parametrize("options", [{}, {"custom_gradients": False}, {"remat": True}], ids=str)
def test_loss_gradients_and_statistics_agree(theirs, options):
    after, metrics = stepped(theirs, optax.sgd(1.0), **options)
    before = flat(theirs["before"].variables)
    assert gap(metrics["loss"], theirs["loss"]) < 1e-5
    for key, expected in flat(theirs["gradients"].variables).items():
        if key.startswith("params/"):
            assert gap(before[key] - after[key], expected) < 1e-3, key
        else:
            assert gap(after[key], expected) < 1e-5, key


def test_the_default_optimiser_is_adamw(theirs, monkeypatch):
    model = theirs["before"]
    # PyTorch's side has a large epsilon, without which a first step shows only each gradient's sign.
    monkeypatch.setattr(optimizers, "_EPSILON", 1e-3)
    adamw = optimizers.build(
        model,
        Recipe(optimizer="adamw", weight_decay=0.1, decay_scale={"**": 1.0}),
        lambda _: 0.01,
        freezing.first_steps(model, Update(), {}),
    )
    after, _ = stepped(theirs, adamw)
    for key, expected in flat(theirs["after"].variables).items():
        np.testing.assert_allclose(after[key], expected, atol=1e-4, err_msg=key)
