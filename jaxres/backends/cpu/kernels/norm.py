"""Batch norm together with the sum and the ReLU after it, in two passes over memory each way.

The arithmetic on each channel's numbers is in the kernels too, since XLA would compile a loop for each piece of it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxres.backends.cpu.kernels.code import Code, Int, Pointer, Vector
from jaxres.backends.cpu.kernels.kernel import Kernel, parts, whole_vectors
from jaxres.layers.lowering import Norm
from jaxres.layers.plain import Normalized, over_devices

_TOGETHER = 8
"""Rows that are summed in registers. Summing in three levels keeps the rounding small."""
_MOST_TASKS = 64
_LEAST_VALUES = 2**16  # In a task.
_SAMPLED = 8  # Rows from which a task guesses the mean.


class _How(NamedTuple):
    """With `of_batch`, the statistics are the batch's own, over `axis`, so the gradient flows through them."""

    relu: bool
    of_batch: bool
    axis: str | None


class _Rows(NamedTuple):
    """A map as `count` rows of channels, of which each task takes one `block`."""

    block: Any
    count: Any
    channels: Any


def moments(x: jax.Array, axis: str | None) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean and biased variance, without a gradient."""
    channels, x = x.shape[-1], whole_vectors(lax.stop_gradient(x))
    sizes = _sizes(x)
    (sums,) = _moments(x, out=[(sizes["tasks"], 3, x.shape[-1])], **sizes)
    mean, var = _merged_moments(sums, out=[x.shape[-1:]] * 2, **sizes | {"tasks": 1})
    mean, var = over_devices(mean, var, axis)
    return mean[:channels], var[:channels]


def batch_norm(x: jax.Array, norm: Norm, shortcut: jax.Array | None = None, relu: bool = False) -> Normalized:
    """As `Lowering.batch_norm`, with `relu(y + shortcut)` as the output. No gradient reaches `norm.fixed`."""
    mean, var = norm.fixed or moments(x, norm.axis)
    vectors = (norm.scale, norm.bias, mean, lax.rsqrt(var + norm.epsilon))
    arrays = (x, *(jnp.broadcast_to(vector, x.shape[-1:]) for vector in vectors), shortcut)
    padded = jax.tree.map(lambda array: whole_vectors(array.astype(jnp.float32)), arrays)
    y = _normalized(_How(relu, norm.fixed is None, norm.axis), *padded)
    return y[..., : x.shape[-1]], mean, var


def _sizes(x: jax.Array) -> dict[str, Any]:
    rows = math.prod(x.shape[:-1])
    block = parts(rows, min(parts(x.size, _LEAST_VALUES), _MOST_TASKS))
    return {"tasks": parts(rows, block), "rows": _Rows(block, rows, x.shape[-1])}


def _forward(how: _How, x: jax.Array, *operands: Any) -> tuple[jax.Array, tuple[jax.Array | None, ...]]:
    """The operands are the scale, the bias, the mean, the inverse deviation, and the shortcut or None."""
    *vectors, shortcut = operands
    (y,) = _normalize(x, *vectors, shortcut, out=[x.shape], relu=how.relu, **_sizes(x))
    # Without a shortcut, the ReLU's mask is cheaper to compute again from x than to read from y.
    return y, (x, *vectors, None if shortcut is None else y)


def _backward(how: _How, saved: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array | None, ...]:
    """Each result overwrites a map that is read for the last time, which saves fetching its room from memory."""
    x, scale, bias, mean, inverse, y = saved
    sizes, masks, relu = _sizes(x), how.relu and y is not None, how.relu and y is None
    sums, masked, x_grad = _gradient_sums(
        *(grad, x, scale, bias, mean, inverse, y if masks else None),
        out=[(sizes["tasks"], 2, x.shape[-1]), x.shape if masks else None, None if how.of_batch else x.shape],
        reuse=({0: 1} if masks else {}) | ({} if how.of_batch else {1: 1 + masks}),
        relu=relu,
        **sizes,
    )
    bias_grad, scale_grad = _merged_sums(sums, inverse, out=[x.shape[-1:]] * 2, **sizes | {"tasks": 1})
    grad, totals = masked if masks else grad, [bias_grad, scale_grad]
    if how.of_batch:
        totals = list(lax.pmean(jnp.stack(totals), how.axis)) if how.axis else totals
        (x_grad,) = _gradient(grad, *saved[:5], *totals, out=[x.shape], reuse={1: 0}, relu=relu, **sizes)
    return x_grad, scale_grad, bias_grad, None, None, None if y is None else grad


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalized(how: _How, *arrays: jax.Array) -> jax.Array:
    return _forward(how, *arrays)[0]


_normalized.defvjp(_forward, _backward)


def _sum(
    code: Code,
    task: Int,
    out: Pointer,
    rows: _Rows,
    terms: Callable[[Int, Int], tuple[Vector, ...]],
    maps: list[Pointer],
) -> None:
    """Sums a and a * b over the task's rows, where `terms(place, channel)` gives a and b from the `maps`.

    The processor does not foresee reading down the rows, so the next ones are fetched meanwhile, in order.
    """
    start, length = task.block(rows.block, rows.count)
    for k in code.across(2 * rows.channels):
        out[k] = 0.0
    for first, count in code.blocks(start + length, _TOGETHER, start):
        ahead = code.variable((first + count) * rows.channels)
        for k in code.across(rows.channels):
            plain, products = code.variable(code.floats(0)), code.variable(code.floats(0))
            for row in code.range(first + count, start=first):
                for own in maps:
                    (own + ahead.value).prefetch()
                ahead.value += code.lanes
                a, b = terms(row * rows.channels + k, k)
                plain.value, products.value = plain.value + a, a.times_plus(b, products.value)
            out[k] += plain.value
            out[rows.channels + k] += products.value


def _places(code: Code, task: Int, rows: _Rows) -> Iterator[tuple[Int, Int]]:
    first, count = task.block(rows.block, rows.count)
    for row in code.range(first + count, start=first):
        for k in code.across(rows.channels):
            yield row * rows.channels + k, k


def _where_positive(y: Vector, grad: Vector) -> Vector:
    return y.compare("ogt", 0).choose(grad, y.code.floats(0))


@Kernel
def _moments(code: Code, task: Int, _: Pointer, x: Pointer, out: Pointer, *, rows: _Rows) -> None:
    """Measured from near the mean, E[x^2] - E[x]^2 does not cancel to noise when the spread is small."""
    (first, count), near = task.block(rows.block, rows.count), out + 3 * task * rows.channels
    sampled = [
        x + (first + count * (2 * i + 1) // (2 * _SAMPLED + 1)) * rows.channels for i in range(_SAMPLED)
    ]
    for k in code.across(rows.channels):
        near[k] = sum((row[k] for row in sampled), code.floats(0)) / _SAMPLED
    _sum(code, task, near + rows.channels, rows, lambda at, k: (x[at] - near[k],) * 2, [x])


@Kernel
def _merged_moments(
    code: Code, _task: Int, _: Pointer, sums: Pointer, mean: Pointer, var: Pointer, *, rows: _Rows
) -> None:
    def about(centre: Vector, k: Int) -> list[Vector]:
        """The mean of x - centre, and that of its square."""
        first, second = code.variable(code.floats(0)), code.variable(code.floats(0))
        for task in code.range(rows.count.parts(rows.block)):
            near, plain, squares = (sums[(3 * task + i) * rows.channels + k] for i in range(3))
            moved = (near - centre).times_plus(task.block(rows.block, rows.count)[1].spread(), plain)
            first.value += moved
            second.value += (near - centre).times_plus(moved + plain, squares)
        return [total.value / rows.count.spread() for total in (first, second)]

    for k in code.across(rows.channels):
        mean[k] = centre = sums[k] + about(sums[k], k)[0]
        rest, square = about(centre, k)
        var[k] = (square - rest * rest).at_least(code.floats(0))


@Kernel
def _normalize(
    code: Code,
    task: Int,
    _: Pointer,
    x: Pointer,
    scale: Pointer,
    bias: Pointer,
    mean: Pointer,
    inverse: Pointer,
    shortcut: Pointer | None,
    out: Pointer,
    *,
    relu: bool,
    rows: _Rows,
) -> None:
    for at, k in _places(code, task, rows):
        y = (x[at] - mean[k]).times_plus(scale[k] * inverse[k], bias[k])
        y = y if shortcut is None else y + shortcut[at]
        out[at] = y.at_least(code.floats(0)) if relu else y


@Kernel
def _gradient_sums(
    code: Code,
    task: Int,
    _: Pointer,
    grad: Pointer,
    x: Pointer,
    scale: Pointer,
    bias: Pointer,
    mean: Pointer,
    inverse: Pointer,
    y: Pointer | None,
    out: Pointer,
    masked: Pointer,
    x_grad: Pointer | None,
    *,
    relu: bool,
    rows: _Rows,
) -> None:
    """With fixed statistics, the input's gradient needs none of the sums, and is made in the same pass."""

    def terms(at: Int, k: Int) -> tuple[Vector, Vector]:
        own, centred = grad[at], x[at] - mean[k]
        if y is not None:
            masked[at] = own = _where_positive(y[at], own)
        if relu:
            own = _where_positive(centred.times_plus(scale[k] * inverse[k], bias[k]), own)
        if x_grad is not None:
            x_grad[at] = own * (scale[k] * inverse[k])
        return own, centred

    maps = [grad, x] if y is None else [grad, x, y]
    _sum(code, task, out + 2 * task * rows.channels, rows, terms, maps)


@Kernel
def _merged_sums(
    code: Code,
    _task: Int,
    _: Pointer,
    sums: Pointer,
    inverse: Pointer,
    bias_grad: Pointer,
    scale_grad: Pointer,
    *,
    rows: _Rows,
) -> None:
    for k in code.across(rows.channels):
        plain, products = code.variable(code.floats(0)), code.variable(code.floats(0))
        for at in code.range(rows.count.parts(rows.block) * 2 * rows.channels, 2 * rows.channels, k):
            plain.value, products.value = plain.value + sums[at], products.value + sums[at + rows.channels]
        bias_grad[k], scale_grad[k] = plain.value, products.value * inverse[k]


@Kernel
def _gradient(
    code: Code,
    task: Int,
    _: Pointer,
    grad: Pointer,
    x: Pointer,
    scale: Pointer,
    bias: Pointer,
    mean: Pointer,
    inverse: Pointer,
    bias_grad: Pointer,
    scale_grad: Pointer,
    out: Pointer,
    *,
    relu: bool,
    rows: _Rows,
) -> None:
    share = code.floats(-1) / rows.count.spread()
    for at, k in _places(code, task, rows):
        centred, gain = x[at] - mean[k], scale[k] * inverse[k]
        own = _where_positive(centred.times_plus(gain, bias[k]), grad[at]) if relu else grad[at]
        out[at] = centred.times_plus(scale_grad[k] * inverse[k], bias_grad[k]).times_plus(share, own) * gain
