"""Batch norm together with the sum and the ReLU after it, in two passes over memory each way.

The arithmetic on each channel's numbers is in the kernels too, since XLA would compile a loop for each piece of it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxres.kernels.code import Code, Int, Pointer, Vector
from jaxres.kernels.kernel import Kernel, parts, whole_vectors

_TOGETHER = 8
"""Rows that are summed in registers. Summing in three levels keeps the rounding small."""
_MOST_TASKS, _LEAST_VALUES, _SAMPLED = 64, 2**16, 8


class How(NamedTuple):
    """The settings of a batch norm.

    Attributes:
        of_batch: the statistics are the batch's own, over `axis`, so the gradient flows through them.
    """

    epsilon: float
    relu: bool
    of_batch: bool
    axis: str | None


def moments(x: jax.Array, axis: str | None) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean and biased variance, without a gradient."""
    channels, x = x.shape[-1], whole_vectors(lax.stop_gradient(x))
    sizes = _sizes(x)
    (sums,) = _moments(x, out=[(sizes["tasks"], 3, x.shape[-1])], **sizes)
    own, var = _merged_moments(sums, out=[x.shape[-1:]] * 2, **sizes | {"tasks": 1})
    mean = _mean(own, axis)
    var = _mean(var + jnp.square(own - mean), axis) if axis else var
    return mean[:channels], var[:channels]


def normalize(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    var: jax.Array,
    shortcut: jax.Array | None,
    how: How,
) -> jax.Array:
    """`relu(batch_norm(x) + shortcut)`. No gradient reaches `mean` and `var`."""
    vectors = (scale, bias, mean, lax.rsqrt(var + how.epsilon))
    arrays = (x, *(jnp.broadcast_to(vector, x.shape[-1:]) for vector in vectors), shortcut)
    padded = jax.tree.map(lambda array: whole_vectors(array.astype(jnp.float32)), arrays)
    y: jax.Array = _normalized(how, *padded)
    return y[..., : x.shape[-1]]


def _mean(value: jax.Array, axis: str | None) -> jax.Array:
    return lax.pmean(value, axis) if axis else value


def _sizes(x: jax.Array) -> dict[str, int]:
    rows = math.prod(x.shape[:-1])
    block = parts(rows, min(parts(x.size, _LEAST_VALUES), _MOST_TASKS))
    return {"tasks": parts(rows, block), "block": block, "rows": rows, "channels": x.shape[-1]}


def _forward(
    how: How,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    inverse: jax.Array,
    shortcut: jax.Array | None,
) -> tuple[jax.Array, tuple[jax.Array | None, ...]]:
    vectors = (scale, bias, mean, inverse)
    (y,) = _normalize(x, *vectors, shortcut, out=[x.shape], relu=how.relu, **_sizes(x))
    # Without a shortcut, the ReLU's mask is cheaper to compute again from x than to read from y.
    return y, (x, *vectors, None if shortcut is None else y)


def _backward(how: How, saved: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array | None, ...]:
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
        totals = list(_mean(jnp.stack(totals), how.axis)) if how.axis else totals
        (x_grad,) = _gradient(grad, *saved[:5], *totals, out=[x.shape], reuse={1: 0}, relu=relu, **sizes)
    return x_grad, scale_grad, bias_grad, None, None, None if y is None else grad


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalized(how: How, *arrays: jax.Array) -> jax.Array:
    return _forward(how, *arrays)[0]


_normalized.defvjp(_forward, _backward)


def _sum(
    code: Code,
    task: Int,
    out: Pointer,
    block: Int,
    rows: Int,
    channels: Int,
    terms: Callable[[Int, Int], tuple[Vector, ...]],
    maps: list[Pointer],
) -> None:
    """Sums a and a * b over the task's rows, where `terms(place, channel)` gives a and b from the `maps`.

    The processor does not foresee reading down the rows, so the next ones are fetched meanwhile, in order.
    """
    start, length = task.block(block, rows)
    for k in code.across(2 * channels):
        out[k] = 0.0
    for first, count in code.blocks(start + length, _TOGETHER, start):
        ahead = code.variable((first + count) * channels)
        for k in code.across(channels):
            plain, products = code.variable(code.floats(0)), code.variable(code.floats(0))
            for row in code.range(first + count, start=first):
                for own in maps:
                    (own + ahead.value).prefetch()
                ahead.value += code.lanes
                a, b = terms(row * channels + k, k)
                plain.value, products.value = plain.value + a, a.times_plus(b, products.value)
            out[k] += plain.value
            out[channels + k] += products.value


def _places(code: Code, task: Int, block: Int, rows: Int, channels: Int) -> Iterator[tuple[Int, Int]]:
    first, count = task.block(block, rows)
    for row in code.range(first + count, start=first):
        for k in code.across(channels):
            yield row * channels + k, k


def _where_positive(y: Vector, grad: Vector) -> Vector:
    return y.compare("ogt", 0).choose(grad, y.code.floats(0))


@Kernel
def _moments(
    code: Code, task: Int, _: Pointer, x: Pointer, out: Pointer, *, block: Int, rows: Int, channels: Int
) -> None:
    """Measured from near the mean, E[x^2] - E[x]^2 does not cancel to noise when the spread is small."""
    (first, count), near = task.block(block, rows), out + 3 * task * channels
    sampled = [x + (first + count * (2 * i + 1) // (2 * _SAMPLED + 1)) * channels for i in range(_SAMPLED)]
    for k in code.across(channels):
        near[k] = sum((row[k] for row in sampled), code.floats(0)) / _SAMPLED
    _sum(code, task, near + channels, block, rows, channels, lambda at, k: (x[at] - near[k],) * 2, [x])


@Kernel
def _merged_moments(
    code: Code,
    _task: Int,
    _: Pointer,
    sums: Pointer,
    mean: Pointer,
    var: Pointer,
    *,
    block: Int,
    rows: Int,
    channels: Int,
) -> None:
    def about(centre: Vector, k: Int) -> list[Vector]:
        """The mean of x - centre, and that of its square."""
        first, second = code.variable(code.floats(0)), code.variable(code.floats(0))
        for task in code.range(rows.parts(block)):
            near, plain, squares = (sums[(3 * task + i) * channels + k] for i in range(3))
            moved = (near - centre).times_plus(task.block(block, rows)[1].spread(), plain)
            first.value += moved
            second.value += (near - centre).times_plus(moved + plain, squares)
        return [total.value / rows.spread() for total in (first, second)]

    for k in code.across(channels):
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
    block: Int,
    rows: Int,
    channels: Int,
) -> None:
    for at, k in _places(code, task, block, rows, channels):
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
    block: Int,
    rows: Int,
    channels: Int,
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

    _sum(
        code,
        task,
        out + 2 * task * channels,
        block,
        rows,
        channels,
        terms,
        [grad, x] if y is None else [grad, x, y],
    )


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
    block: Int,
    rows: Int,
    channels: Int,
) -> None:
    for k in code.across(channels):
        plain, products = code.variable(code.floats(0)), code.variable(code.floats(0))
        for at in code.range(rows.parts(block) * 2 * channels, 2 * channels, k):
            plain.value, products.value = plain.value + sums[at], products.value + sums[at + channels]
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
    block: Int,
    rows: Int,
    channels: Int,
) -> None:
    share = code.floats(-1) / rows.spread()
    for at, k in _places(code, task, block, rows, channels):
        centred, gain = x[at] - mean[k], scale[k] * inverse[k]
        own = _where_positive(centred.times_plus(gain, bias[k]), grad[at]) if relu else grad[at]
        out[at] = centred.times_plus(scale_grad[k] * inverse[k], bias_grad[k]).times_plus(share, own) * gain
