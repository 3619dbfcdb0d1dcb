"""Convolutions with bfloat16 factors, against the plain operation."""

import bfloat16
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import flat, gap, images

import jaxres
from jaxres.kernels import conv, machine
from jaxres.layers import plain, window

pytestmark = pytest.mark.skipif(not machine.instructions(), reason="the kernels do not run here")


@pytest.fixture(autouse=True)
def instructions(monkeypatch):
    if not machine.has_bfloat16():
        bfloat16.emulate(monkeypatch)


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype("f4")


def both(count, size, channels, features, kernel, stride, groups=1):
    """The value and the two gradients from the kernels, and the exact ones for factors that were rounded."""
    rng = np.random.default_rng(0)
    x = images(count, size, channels)
    weights = rng.standard_normal((kernel, kernel, channels // groups, features), "f4")
    geometry = (window.pair(stride), window.resolve(size, kernel, stride, "same"), (1, 1))
    y, back = jax.vjp(lambda *a: plain.conv(*a, *geometry), rounded(x), rounded(weights))
    grad = rng.standard_normal(y.shape, "f4")

    @jax.jit
    def ours(x, weights):
        y, back = jax.vjp(lambda *a: conv.conv(*a, *geometry, halves=True), x, weights)
        return y, *back(grad)

    return zip(ours(x, weights), (y, *back(rounded(grad))), strict=True)


@pytest.mark.parametrize(
    "shape",
    [
        (3, (37, 41), 3, 64, 7, 2),
        (1, (9, 7), 2, 5, 3, 1),
        (3, (13, 11), 600, 272, 1, 1),
        (3, (9, 9), 32, 48, 1, 2),
        (3, (33, 30), 48, 80, 3, 2),
        (9, (5, 5), 272, 32, 3, 2),
        (2, (6, 7), 64, 128, 3, 2, 16),
    ],
    ids=str,
)
def test_a_direct_convolution_rounds_its_factors_and_nothing_else(shape):
    assert max(gap(found, expected) for found, expected in both(*shape)) < 1e-5


@pytest.mark.parametrize("shape", [(3, (17, 19), 16, 16), (7, (7, 7), 272, 288), (3, (14, 15), 80, 112)])
def test_winograds_method_keeps_its_value_in_float32_and_its_gradients_within_two_percent(shape):
    value, *gradients = (
        np.std(found - expected) / np.std(expected) for found, expected in both(*shape, 3, 1)
    )
    assert value < 2**-8
    assert max(gradients) < 0.02


def test_a_step_in_bfloat16_goes_the_way_of_one_in_float32(tiny):
    def change(precision):
        step, before = jaxres.make_step(tiny, optax.sgd(1.0), precision=precision), flat(tiny.variables)
        after = flat(step.model(step(step.init(), images(8), np.arange(8) % 4)[0]).variables)
        return np.concatenate([np.ravel(after[key] - before[key]) for key in before if "params" in key])

    assert 0.99 < np.corrcoef(change("bfloat16"), change("float32"))[0, 1] < 1 - 1e-9
