"""The parts of measuring, against the layers themselves and against arithmetic."""

import jax
import numpy as np
import pytest

from jaxres import layers
from jaxres.entry import Entry
from jaxres.formats.common.network import Network
from jaxres.formats.dialects.dialect import Conventions
from jaxres.formats.evidence import drawing, folded, operations, scaling
from jaxres.formats.evidence.meter import Weights
from jaxres.graph.graph import IMAGE, Graph, Node
from jaxres.layers.elementwise import ACTIVATIONS
from jaxres.preprocessing import Preprocessing

CIFAR_MEAN = np.array([125.3, 123.0, 113.9])


@pytest.mark.parametrize(
    "layer",
    [
        layers.Conv(6, (3, 2), (2, 1), "same", bias=True),
        layers.Conv(6, 3, 1, dilation=2, groups=2, standardize=0.1),
        layers.Conv(4, 3, 2, groups=4),
        layers.MaxPool(3, 2, ceil=True),
        layers.AvgPool(2, 2, "same"),
        layers.AvgPool(3, 2, "symmetric", count_padding=True),
        layers.BlurPool(),
        layers.Subsample(),
        layers.Pad((1, 0), channels=(2, 1)),
        layers.GlobalPool(),
        *(layers.Activation(kind, 0.2) for kind in ACTIVATIONS),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_numpy_computes_what_the_layers_do(layer):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 7, 8, 4)).astype("f4")
    weights = {
        leaf: rng.normal(size=own.shape).astype("f4") for leaf, own in layer.weights(x.shape[1:]).items()
    }
    expected = jax.jit(layer.apply)({"params": weights}, x)
    # GELU is its usual approximation by tanh.
    np.testing.assert_allclose(
        operations.apply(layer, weights, x), expected, atol=1e-3 if "gelu" in repr(layer) else 1e-5
    )


@pytest.mark.parametrize("kind", drawing.KINDS)
def test_drawn_images_are_standard_and_always_the_same(kind):
    images = drawing.components(kind, 4, (16, 20), 3).sum(0)
    np.testing.assert_allclose([*images.mean((0, 1, 2)), images.std()], [0, 0, 0, 1], atol=1e-5)
    np.testing.assert_array_equal(drawing.components.__wrapped__(kind, 4, (16, 20), 3).sum(0), images)


@pytest.mark.parametrize(
    ("size", "pixel_mean", "deviation", "mean", "std", "channels"),
    [
        (32, CIFAR_MEAN, 64, 0, 255, "rgb"),
        (32, CIFAR_MEAN[::-1], 64, 0, 255, "bgr"),
        (32, CIFAR_MEAN * 0.866, 73, 127.5, 127.5, "rgb"),
        (32, CIFAR_MEAN, 64, CIFAR_MEAN, 255, "rgb"),
        (224, (116, 107, 77), 75, 0, 1, "rgb"),
        # Pale, dark or grey sets keep the convention.
        *(
            (224, own, 38, Preprocessing.mean, Preprocessing.std, "rgb")
            for own in [(195, 139, 145), (87, 97, 104), (125,) * 3]
        ),
    ],
)
def test_the_scaling_follows_from_the_inputs_mean_and_deviation(
    size, pixel_mean, deviation, mean, std, channels
):
    pixels = np.array([-1, 1]).reshape(2, 1, 1, 1) * deviation + pixel_mean
    usual = Preprocessing((size, size))
    found = scaling.candidates(usual)[scaling.choose(usual, (pixels - mean) / std, 10)[0]]
    np.testing.assert_allclose(
        [found.mean, found.std], [np.broadcast_to(own, 3) for own in (mean, std)], atol=0.1
    )
    assert found.channels == channels


@pytest.mark.parametrize(
    ("mean", "deviation", "name"), [(0.47, 0.25, "0 to 1"), (120, 64, "0 to 255"), (0, 1, "")]
)
def test_a_folded_stem_shows_an_input_that_is_not_centred(mean, deviation, name):
    rng, layer = np.random.default_rng(0), layers.Conv(32, padding="valid", bias=True, parent=None)
    kernel, x = (
        rng.normal(size=(3, 3, 3, 32)).astype("f4"),
        drawing.components("discs", 4, (16, 16), 3).sum(0),
    )
    y = operations.apply(layer, {"kernel": kernel, "bias": np.zeros(32, "f4")}, x * deviation + mean)
    gain = 1 / y.std((0, 1, 2))
    own = {"kernel": kernel * gain, "bias": rng.normal(0, 0.3, 32) - y.mean((0, 1, 2)) * gain}
    graph = Graph({IMAGE: (None, None, 3)}, (Node("stem", layer, (IMAGE,)),), {"features": "stem"}, {})
    tensors = {f"params/stem/{leaf}": Entry.of(value) for leaf, value in own.items()}
    assert folded.scaling(Network("", graph, tensors, Conventions(), []), Weights()) == name
