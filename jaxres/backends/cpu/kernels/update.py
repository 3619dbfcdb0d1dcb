"""What an update does to whole tensors. XLA would copy each before it changes it, and compile a loop for each."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxres.backends.cpu.kernels import sums
from jaxres.backends.cpu.kernels.code import Code, Int, Pointer
from jaxres.backends.cpu.kernels.kernel import Kernel, parts, whole_vectors
from jaxres.backends.cpu.kernels.machine import lanes

_BLOCK = 2**14


def adam(grads: Any, state: Any, b1: float, b2: float, eps: float) -> tuple[Any, Any]:
    """As the update of `optax.scale_by_adam`."""
    import optax

    count = optax.safe_increment(state.count)
    factors = jnp.float32([b1, 1 - b1, b2, 1 - b2, 1 / (1 - b1**count), 1 / (1 - b2**count), eps])
    found = jax.tree.map(lambda *leaves: _adam_leaf(factors, *leaves), grads, state.mu, state.nu)
    mean, square, direction = jax.tree.transpose(jax.tree.structure(grads), None, found)
    return direction, optax.ScaleByAdamState(count, mean, square)


def _adam_leaf(factors: jax.Array, grad: jax.Array, mean: jax.Array, square: jax.Array) -> list[jax.Array]:
    """The two new moments, in the room of the old ones, and Adam's direction.

    `factors` has the old and the new value's share in each moment, each moment's correction, and epsilon.
    """
    # With the device axis, these are the step's own arguments and results. In any other shape XLA copies them.
    arrays = [whole_vectors(x.ravel()) if x.size % lanes() else x[None] for x in (grad, mean, square)]
    shape, size = arrays[0].shape, arrays[0].size
    found = _adam(*arrays, factors, out=[shape] * 3, reuse={1: 0, 2: 1}, tasks=parts(size, _BLOCK), size=size)
    return [array.ravel()[: grad.size].reshape(grad.shape) for array in found]


@Kernel
def _adam(
    code: Code,
    task: Int,
    _: Pointer,
    grad: Pointer,
    mean: Pointer,
    square: Pointer,
    factors: Pointer,
    new_mean: Pointer,
    new_square: Pointer,
    direction: Pointer,
    *,
    size: Int,
) -> None:
    old_mean, add_mean, old_square, add_square, fix_mean, fix_square, epsilon = map(factors.spread, range(7))
    first, count = task.block(_BLOCK, size)
    for k in code.range(first + count, code.lanes, first):
        own = grad[k]
        new_mean[k] = moment = mean[k].times_plus(old_mean, own * add_mean)
        new_square[k] = second = square[k].times_plus(old_square, own * own * add_square)
        direction[k] = moment * fix_mean / ((second * fix_square).root() + epsilon)


def length(arrays: Sequence[jax.Array]) -> jax.Array:
    """The Euclidean norm of all their values."""
    totals = []
    for array in arrays:
        flat = whole_vectors(array.ravel())
        tasks = parts(flat.size, _BLOCK)
        totals += _squares(flat, out=[(tasks, lanes())], tasks=tasks, size=flat.size)
    return jnp.sqrt(sums.total(jnp.concatenate(totals)).sum())


@Kernel
def _squares(code: Code, task: Int, _: Pointer, x: Pointer, out: Pointer, *, size: Int) -> None:
    (first, count), total = task.block(_BLOCK, size), code.variable(code.floats(0))
    for k in code.range(first + count, code.lanes, first):
        total.value = x[k].times_plus(x[k], total.value)
    out[task * code.lanes] = total.value
