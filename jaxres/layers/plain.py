"""The textbook arithmetic on channels, which layers and lowerings share."""

import jax
import jax.numpy as jnp
from jax import lax

Normalized = tuple[jax.Array, jax.Array, jax.Array]


def along_channels(vector: jax.Array, like: jax.Array) -> jax.Array:
    """A per-channel vector with the rank and dtype of `like`."""
    return lax.expand_dims(jnp.asarray(vector, like.dtype), range(like.ndim - 1))


def widen(x: jax.Array) -> jax.Array:
    """`x` in at least float32, as sums over many values need."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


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
) -> Normalized:
    """Batch norm with the batch's own statistics. Returns the output, the mean and the biased variance."""
    wide = widen(x)
    mean = batch_mean(wide, axis)
    # Two passes: E[x^2] - E[x]^2 cancels to noise when the mean is large and the spread is small.
    var = batch_mean(jnp.square(wide - along_channels(mean, wide)), axis)
    return normalize(x, scale, bias, mean, var, epsilon), mean, var
