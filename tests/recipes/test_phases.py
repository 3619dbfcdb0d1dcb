"""Small crops and all layers first, then full crops and the upper layers."""

import jax
import numpy as np
import pytest
from helpers import support
from helpers.support import QUICK, changed, flat

import jaxres
from jaxres.training.hooks import Logging

LOWER = ("stem", "stage1", "stage2")


def test_the_crops_grow_and_the_lower_layers_stop_and_the_run_resumes_across_the_change(
    base, photos, tmp_path, monkeypatch
):
    model, sizes, seen = jaxres.load(base), [], []

    def note(_, loop, batch):
        sizes.append(batch["image"].shape[1])
        seen.append(model.replace(variables=loop.parallel.fetch(loop.state.variables)))

    monkeypatch.setattr(Logging, "before_step", note)
    options = QUICK | {"small_first": 0.5, "train_size": 24, "checkpoint_every": 2, "tensorboard": False}
    options["freeze_late"] = ["stem", "stage1"]
    whole = jaxres.finetune(base, photos, callback=len, **options)
    assert sizes == [16] * 3 + [24] * 3
    upper = {key for key in flat(seen[0].variables) if key.split("/")[1] in ("stage2", "head")}
    assert set(changed(seen[2], seen[3])) == set(flat(seen[0].variables))
    assert set(changed(seen[3], seen[5])) == upper

    def interrupt(record):
        if record["step"] == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        jaxres.finetune(base, photos, out=tmp_path, callback=interrupt, **options)
    assert not changed(jaxres.finetune(base, photos, out=tmp_path, **options).model, whole.model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze_late": "stem"}, "Pass --small-first"),
        ({"freeze_late": "stem", "pad": 2}, "--freeze-late needs random crops"),
        ({"freeze_late": "stem", "small_first": 0.2, "unfreeze": {"stem": 1}}, "Unfreeze it sooner"),
        ({"freeze_late": "**", "small_first": 0.5}, "Freeze less"),
        ({"freeze_late": "stme", "small_first": 0.5}, "freeze-late rule 'stme' matches nothing"),
    ],
)
def test_a_late_freeze_that_cannot_work_is_refused(base, photos, options, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        jaxres.finetune(base, photos, **QUICK | options)


@pytest.fixture(scope="module")
def untrained():
    return jaxres.create("resnet18")


@pytest.fixture(scope="module")
def trained(untrained):
    statistics = jax.tree.map(lambda leaf: np.linspace(1, 2, len(leaf)), untrained.variables["batch_stats"])
    return untrained.replace(variables=untrained.variables | {"batch_stats": statistics})


def resolved(model, steps=160, on_cpu=True, **keywords):
    recipe = support.recipe(model, facts={"on_cpu": on_cpu}, max_steps=steps, **keywords)
    return recipe.small_first, recipe.freeze, recipe.lr_scale, recipe.freeze_late


@pytest.mark.parametrize(("on_cpu", "late"), [(True, (0.6, LOWER)), (False, (0, ()))])
def test_a_short_run_spares_the_lower_layers_of_a_trained_network(trained, on_cpu, late):
    statistics = tuple(f"batch_stats/{part}" for part in LOWER)
    assert resolved(trained, on_cpu=on_cpu) == (late[0], statistics, dict.fromkeys(LOWER, 0.1), late[1])


@pytest.mark.parametrize(
    "keywords",
    [
        *({"steps": 99}, {"steps": 1001}, {"optimizer": "sgd"}),
        *({"unfreeze": {"stem": 4}}, {"skip": "stem"}, {"small_first": 0.6}, {"size": 224}),
    ],
    ids=str,
)
def test_any_other_run_trains_all_layers_alike(trained, keywords):
    assert resolved(trained, **keywords)[1:] == ((), {}, ())


def test_lower_layers_that_never_saw_such_images_are_not_spared(untrained, trained):
    assert resolved(untrained)[1:] == resolved(jaxres.adapt_stem(trained, 4))[1:] == ((), {}, ())
