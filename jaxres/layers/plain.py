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


def over_devices(mean: jax.Array, var: jax.Array, axis: str | None) -> tuple[jax.Array, jax.Array]:
    """The mean and the variance over all devices of `axis`, if it is given, from each one's own, in one exchange.

    A sum of squares would take one too, but cancels to noise when the mean is large and the spread is small.
    """
    if not axis:
        return mean, var
    means, variances = lax.all_gather(jnp.stack([mean, var]), axis, axis=1)
    mean = means.mean(0)
    return mean, (variances + jnp.square(means - mean[None])).mean(0)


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
    wide, others = widen(x), tuple(range(x.ndim - 1))
    mean = wide.mean(others)
    # Two passes: E[x^2] - E[x]^2 cancels to noise when the mean is large and the spread is small.
    mean, var = over_devices(mean, jnp.square(wide - along_channels(mean, wide)).mean(others), axis)
    return normalize(x, scale, bias, mean, var, epsilon), mean, var
