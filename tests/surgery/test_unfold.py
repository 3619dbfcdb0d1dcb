"""A network whose batch norms are folded in trains with them put back, and is saved as it came."""

import numpy as np
import pytest
from helpers.support import QUICK, changed, flat, gap, images, tiny_model

import jaxres
from jaxres.surgery import trees, unfold


@pytest.fixture(scope="module")
def folded():
    return jaxres.fold_batch_norm(jaxres.replace_head(tiny_model(), ["blue", "green", "red"]))


def test_unfolding_keeps_the_function_and_folding_gives_the_weights_back(folded):
    key = "params/stem/conv/kernel"
    dead = np.asarray(flat(folded.variables)[key]) * np.array([[[[0, 1e-25, 1, 1, 1, 1, 1, 1]]]], "f4")
    model, batch = folded.replace(variables=trees.update(folded.variables, {key: dead})), images(8)
    names = unfold.folded_convolutions(model)
    assert len(names) == 6
    twin = unfold.unfolded(model, names, 0.1, unfold.moments(model, names, [batch[:4], batch[4:]]))
    assert gap(twin(batch), model(batch)) < 1e-5
    in_training, _ = twin.module.apply(twin.variables, batch, train=True, mutable=["batch_stats"])
    assert gap(in_training, model(batch)) < 1e-4
    back = flat(unfold.folded(twin.variables, model.variables))
    assert all(gap(back[key], leaf) < 1e-5 for key, leaf in flat(model.variables).items())
    assert all(
        np.isfinite(leaf).all() for leaf in flat(unfold.unfolded(model, names, 0.1).variables).values()
    )


@pytest.mark.parametrize("name", ["resnet18", "resnetv2_50", "seresnext50_32x4d", "icnet"])
def test_a_network_with_its_norms_gets_no_more(name):
    assert not unfold.folded_convolutions(jaxres.create(name, 3))


def test_how_folding_scaled_the_layers_does_not_change_the_training(folded, photos):
    """A ReLU lets one layer be 100 times larger and the next as much smaller. One rate cannot suit both."""
    own, block = flat(folded.variables), "params/stage1/block0"
    factors = {f"{block}/conv1/kernel": 100, f"{block}/conv1/bias": 100, f"{block}/conv2/kernel": 0.01}
    skewed = folded.replace(
        variables=trees.update(folded.variables, {k: own[k] * x for k, x in factors.items()})
    )
    first, second = (jaxres.finetune(model, photos, lr=1e-3, **QUICK) for model in (folded, skewed))
    assert second.model.graph == folded.graph
    assert changed(second.model, skewed) == set(own)
    assert second.metrics["loss"] == pytest.approx(first.metrics["loss"], rel=0.02)
    assert jaxres.evaluate(second.out, photos)["loss"] == pytest.approx(second.metrics["loss"], rel=1e-5)


def test_it_resumes_exactly_and_frozen_layers_stay_bit_identical(folded, photos, tmp_path):
    def stop(record):
        if record["step"] == 4:
            raise InterruptedError

    options = QUICK | {"ema": 0.9, "freeze": "stem", "checkpoint_every": 2}
    with pytest.raises(InterruptedError):
        jaxres.finetune(folded, photos, out=tmp_path, callback=stop, **options)
    assert jaxres.load(tmp_path).graph == folded.graph
    resumed, whole = (jaxres.finetune(folded, photos, out=out, **options).model for out in (tmp_path, None))
    assert not changed(resumed, whole)
    assert changed(whole, folded) == {key for key in flat(folded.variables) if "/stem/" not in key}


def test_its_groups_can_be_learned(folded, photos):
    run = jaxres.split(folded, photos, groups="2", phase="group", **QUICK | {"max_steps": 1})
    assert changed(run.model, folded) == set(flat(folded.variables))
