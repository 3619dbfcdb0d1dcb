"""The textbook operations. They define what each lowering must compute."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxres.layers.window import Pads


def along_channels(vector: jax.Array, like: jax.Array) -> jax.Array:
    """A per-channel vector with the rank and dtype of `like`."""
    return lax.expand_dims(jnp.asarray(vector, like.dtype), range(like.ndim - 1))


def widen(x: jax.Array) -> jax.Array:
    """`x` in at least float32, as sums over many values need."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def conv(
    x: jax.Array, kernel: jax.Array, stride: tuple[int, int], pads: Pads, dilation: tuple[int, int]
) -> jax.Array:
    """NHWC by HWIO. The group count follows from the shapes."""
    return lax.conv_general_dilated(
        x,
        kernel,
        stride,
        pads,
        rhs_dilation=dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


def max_pool(x: jax.Array, kernel: tuple[int, int], stride: tuple[int, int], pads: Pads) -> jax.Array:
    """The largest value of each window; padding never wins."""
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, *kernel, 1), (1, *stride, 1), ((0, 0), *pads, (0, 0)))


def batch_mean(x: jax.Array, axis: str | None) -> jax.Array:
    """The mean of each channel, over all devices of `axis` if it is given."""
    mean = x.mean(tuple(range(x.ndim - 1)))
    return lax.pmean(mean, axis) if axis else mean


def normalize(
    x: jax.Array, scale: jax.Array, bias: jax.Array, mean: jax.Array, var: jax.Array, epsilon: float
) -> jax.Array:
    """Batch norm with given statistics."""
    wide = widen(x)
    gain = along_channels(scale * lax.rsqrt(var + epsilon), wide)
    return ((wide - along_channels(mean, wide)) * gain + along_channels(bias, wide)).astype(x.dtype)


def batch_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, axis: str | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Batch norm with the batch's own statistics. Returns the output, the mean and the biased variance."""
    wide = widen(x)
    mean = batch_mean(wide, axis)
    # Two passes: E[x^2] - E[x]^2 cancels to noise when the mean is large and the spread is small.
    var = batch_mean(jnp.square(wide - along_channels(mean, wide)), axis)
    return normalize(x, scale, bias, mean, var, epsilon), mean, var
