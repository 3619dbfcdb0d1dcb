"""Adam and the gradients' norm on the kernels, against optax's and numpy's."""

import jax
import numpy as np
import optax
import pytest
from helpers.support import gap

from jaxres import backends
from jaxres.backends.cpu.kernels import machine

pytestmark = pytest.mark.skipif(not machine.instructions(), reason="the kernels do not run on this machine")
SHAPES = {"scalar": (), "odd": (7, 5), "whole": (64,), "long": (3, 3, 80, 48), "long and odd": (40_001,)}


def gradients(seed):
    rng = np.random.default_rng(seed)
    return {name: np.float32(10.0**-seed * rng.standard_normal(shape)) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("momentum", [0.9, 0.0])
def test_adam_gives_optaxs_direction_and_state(momentum):
    ours = backends.lowering(kernels=True).scale_by_adam(momentum, 0.999, 1e-8, False)
    theirs, update = optax.scale_by_adam(momentum), jax.jit(ours.update)
    state = expected_state = theirs.init(gradients(0))
    assert "update_adam" in update.lower(gradients(0), state).as_text()
    for seed in (9, 7, 0, 2, 1):  # The first gradients are smaller than epsilon.
        found, expected = update(gradients(seed), state), theirs.update(gradients(seed), expected_state)
        assert max(jax.tree.leaves(jax.tree.map(gap, found, expected))) < 1e-5
        state, expected_state = found[1], expected[1]


def test_the_norm_is_that_of_all_values_and_shows_nan():
    norm, grads = jax.jit(backends.lowering(kernels=True).global_norm), gradients(0)
    expected = np.linalg.norm(np.concatenate([np.ravel(grad) for grad in grads.values()]).astype("f8"))
    assert norm(grads) == pytest.approx(expected, rel=1e-6)
    assert np.isnan(norm(grads | {"scalar": np.float32("nan")}))
