"""Layers against arithmetic done by hand."""

import jax
import numpy as np
import pytest

import jaxres
from jaxres import layers

RAMP = np.arange(9, dtype="f4").reshape(1, 3, 3, 1)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (layers.MaxPool(2, 2), [[4]]),
        (layers.MaxPool(2, 2, ceil=True), [[4, 5], [7, 8]]),
        (layers.AvgPool(2, 2, "same"), [[2, 3.5], [6.5, 8]]),
        (layers.AvgPool(2, 2, "same", count_padding=True), [[2, 1.75], [3.25, 2]]),
        (layers.BinPool(2), [[2, 3], [5, 6]]),
        (layers.BlurPool(), [[2, 3], [5, 6]]),
        (layers.Subsample(2), [[0, 2], [6, 8]]),
        (layers.Pad((1, 0)), [[0, 0, 0], [0, 1, 2], [3, 4, 5], [6, 7, 8]]),
        (layers.Scale(2.0), 2 * RAMP[0, ..., 0]),
        (layers.Resize(2, align_corners=True), np.arange(5)[:, None] * 1.5 + np.arange(5) * 0.5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_and_declared_shapes(layer, expected):
    found = layer.apply({}, RAMP)
    np.testing.assert_allclose(found[0, ..., 0], expected)
    assert layer.out_shape((3, 3, 1)) == found.shape[1:]


def test_channel_layers():
    x = np.arange(8, dtype="f4").reshape(1, 1, 2, 4)
    assert layers.Gather((3, 0)).apply({}, x).ravel().tolist() == [3, 0, 7, 4]
    assert layers.Flatten(channels_first=True).apply({}, x).tolist() == [[0, 4, 1, 5, 2, 6, 3, 7]]
    assert layers.Concat().apply({}, x[..., :1], x[..., 3:]).ravel().tolist() == [0, 3, 4, 7]
    assert layers.GlobalPool().apply({}, x).tolist() == [[2, 3, 4, 5]]


def test_dropout_keeps_the_mean_and_acts_only_in_training():
    x, dropout = np.ones((8, 4000), "f4"), layers.Dropout(0.25)
    dropped = np.asarray(dropout.apply({}, x, train=True, rngs={"dropout": jax.random.key(0)}))
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    assert (dropout.apply({}, x) == x).all()


def test_a_window_larger_than_the_map_names_the_fix():
    with pytest.raises(jaxres.JaxresError, match="larger --size"):
        layers.MaxPool(5).apply({}, RAMP)
