"""The Inception-ResNet-v2 module, and the loss of its auxiliary head."""

import jax
import numpy as np
import pytest
from helpers.support import flat

import jaxres
from jaxres.architectures import InceptionResNetV2, catalog
from jaxres.graph import replay, weights
from jaxres.graph.trace import trace
from jaxres.tasks.classification import Classification

NARROW = {"depths": (1, 1, 1), "width": 1 / 16}


@pytest.fixture(scope="module")
def narrow():
    return jaxres.create("inception_resnet_v2", 5, **NARROW)


def test_the_size_is_the_one_that_keras_states():
    module, size = catalog.build("InceptionResNetV2", 1000, aux=False)
    declared = weights.declared(trace(module, 3), (size, size))
    assert (size, sum(np.prod(weight.shape) for weight in declared.values())) == (299, 55_873_736)


def test_plain_flax_makes_the_same_variables(narrow):
    images = np.zeros((1, 75, 75, 3), "f4")
    made = jax.eval_shape(InceptionResNetV2(5, **NARROW).init, jax.random.key(0), images)
    assert jax.tree.map(np.shape, made) == jax.tree.map(np.shape, narrow.variables)


def test_both_heads_are_replaced(narrow):
    variables = flat(jaxres.replace_head(narrow, ["ants", "bees"]).variables)
    assert variables["params/head/bias"].shape == variables["params/aux/head/bias"].shape == (2,)


def test_both_heads_keep_a_class_that_stays(narrow):
    new = flat(jaxres.replace_head(narrow.replace(classes=list("abcde")), ["z", "d"]).variables)
    for key in ("params/head/kernel", "params/aux/head/kernel"):
        np.testing.assert_array_equal(new[key][:, 1], flat(narrow.variables)[key][:, 3])


@pytest.mark.parametrize(("size", "remat"), [((75, 160), False), ((240, 512), True)])
def test_training_gives_both_outputs_at_any_size(narrow, size, remat):
    def run(images):
        return replay.apply_in_training(narrow.graph, narrow.variables, images, jax.random.key(0), remat)[0]

    outputs = jax.eval_shape(run, np.zeros((2, *size, 3), "f4"))
    assert jax.tree.map(np.shape, outputs) == {"logits": (2, 5), "aux_logits": (2, 5)}


def test_too_small_an_image_is_refused(narrow):
    with pytest.raises(jaxres.JaxresError, match="larger --size"):
        narrow(np.zeros((1, 74, 74, 3), "f4"))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"widht": 2}, "'width'"), ({"depths": (1, 0, 1)}, "depths"), ({"dropout": 1}, "dropout")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        jaxres.create("inception_resnet_v2", **options)


def test_only_auxiliary_logits_join_the_loss():
    batch, even = {"label": np.array([0])}, np.zeros((1, 2), "f4")
    logits = np.log(np.array([[0.75, 0.25]], "f4"))
    alone = Classification().loss({"features": even, "logits": logits}, batch)
    both = Classification().loss({"aux_logits": even, "logits": logits}, batch)
    own = Classification(own_loss=lambda x, _: x[:, 0]).loss(
        {"logits": logits, "aux_logits": even + 1}, batch
    )
    assert alone == pytest.approx({"loss": -np.log(0.75), "extra_loss": 0, "top1": 1})
    assert both == pytest.approx({"loss": -np.log(0.75), "extra_loss": 0.4 * np.log(2), "top1": 1})
    assert own["loss"] + own["extra_loss"] == pytest.approx(np.log(0.75) + 0.4)
