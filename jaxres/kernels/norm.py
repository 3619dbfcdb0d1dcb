"""Batch norm together with the sum and the ReLU after it, in two passes over memory each way."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxres.kernels.code import Code, Int, Pointer, Vector
from jaxres.kernels.kernel import Kernel, parts, whole_vectors
from jaxres.kernels.sums import total

_TOGETHER = 8
"""Rows that are summed in registers. Summing in three levels keeps the rounding small."""
_MOST_TASKS, _LEAST_VALUES = 64, 2**16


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
    rows = x.reshape(-1, x.shape[-1])
    # Measured from near the mean, E[x^2] - E[x]^2 does not cancel to noise when the spread is small.
    near = _mean(rows[:: max(len(rows) // 16, 1) | 1].mean(0), axis)
    sizes = _sizes(x)
    (sums,) = _moments(x, near, out=[(sizes["tasks"], 2, x.shape[-1])], **sizes)
    first, second = _mean(total(sums) / len(rows), axis)
    return (near + first)[:channels], jnp.maximum(second - first * first, 0)[:channels]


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
    gain = scale * inverse
    (y,) = _normalize(x, mean, gain, bias, shortcut, out=[x.shape], relu=how.relu, **_sizes(x))
    # Without a shortcut, the ReLU's mask is cheaper to compute again from x than to read from y.
    return y, (x, mean, gain, bias, inverse, None if shortcut is None else y)


def _backward(how: How, saved: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array | None, ...]:
    x, mean, gain, bias, inverse, y = saved
    sizes, masks, relu = _sizes(x), how.relu and y is not None, how.relu and y is None
    out = [(sizes["tasks"], 2, x.shape[-1]), x.shape if masks else None]
    sums, masked = _gradient_sums(
        grad, x, mean, gain, bias, y if masks else None, out=out, relu=relu, **sizes
    )
    grad, (bias_grad, scale_grad) = masked if masks else grad, total(sums)
    means = jnp.stack([bias_grad, scale_grad * inverse**2]) / sizes["rows"]
    means = _mean(means, how.axis) if how.of_batch else jnp.zeros_like(means)
    (x_grad,) = _gradient(grad, x, mean, gain, bias, means, out=[x.shape], relu=relu, **sizes)
    return x_grad, scale_grad * inverse, bias_grad, None, None, None if y is None else grad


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
) -> None:
    """Sums a and a * b over the task's rows, where `terms(place, channel)` gives a and b."""
    (start, length), out = task.block(block, rows), out + 2 * task * channels
    for k in code.across(2 * channels):
        out[k] = 0.0
    for first, count in code.blocks(start + length, _TOGETHER, start):
        for k in code.across(channels):
            plain, products = code.variable(code.floats(0)), code.variable(code.floats(0))
            for row in code.range(first + count, start=first):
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
    code: Code,
    task: Int,
    _: Pointer,
    x: Pointer,
    near: Pointer,
    out: Pointer,
    *,
    block: Int,
    rows: Int,
    channels: Int,
) -> None:
    _sum(code, task, out, block, rows, channels, lambda at, k: (x[at] - near[k],) * 2)


@Kernel
def _normalize(
    code: Code,
    task: Int,
    _: Pointer,
    x: Pointer,
    mean: Pointer,
    gain: Pointer,
    bias: Pointer,
    shortcut: Pointer | None,
    out: Pointer,
    *,
    relu: bool,
    block: Int,
    rows: Int,
    channels: Int,
) -> None:
    for at, k in _places(code, task, block, rows, channels):
        y = (x[at] - mean[k]).times_plus(gain[k], bias[k])
        y = y if shortcut is None else y + shortcut[at]
        out[at] = y.at_least(code.floats(0)) if relu else y


@Kernel
def _gradient_sums(
    code: Code,
    task: Int,
    _: Pointer,
    grad: Pointer,
    x: Pointer,
    mean: Pointer,
    gain: Pointer,
    bias: Pointer,
    y: Pointer | None,
    out: Pointer,
    masked: Pointer,
    *,
    relu: bool,
    block: Int,
    rows: Int,
    channels: Int,
) -> None:
    def terms(at: Int, k: Int) -> tuple[Vector, Vector]:
        own, centred = grad[at], x[at] - mean[k]
        if y is not None:
            masked[at] = own = _where_positive(y[at], own)
        return _where_positive(centred.times_plus(gain[k], bias[k]), own) if relu else own, centred

    _sum(code, task, out, block, rows, channels, terms)


@Kernel
def _gradient(
    code: Code,
    task: Int,
    _: Pointer,
    grad: Pointer,
    x: Pointer,
    mean: Pointer,
    gain: Pointer,
    bias: Pointer,
    means: Pointer,
    out: Pointer,
    *,
    relu: bool,
    block: Int,
    rows: Int,
    channels: Int,
) -> None:
    for at, k in _places(code, task, block, rows, channels):
        centred = x[at] - mean[k]
        own = _where_positive(centred.times_plus(gain[k], bias[k]), grad[at]) if relu else grad[at]
        out[at] = (own - centred.times_plus(means[channels + k], means[k])) * gain[k]
