"""Layers that do the work of several, on the CPU kernels. They exist for one pass, and are never stored."""

import jax
import jax.numpy as jnp

from jaxres.kernels import conv
from jaxres.kernels.finish import Finish
from jaxres.layers import options
from jaxres.layers.base import Shape, Weight, Weights
from jaxres.layers.linear import Conv
from jaxres.layers.norm import BatchNorm


class FusedNorm(BatchNorm):
    """Batch norm, plus a second input if there is one, and with `relu` a ReLU."""

    relu: bool = False

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        return self._on_kernels(weights, inputs[0], train, inputs[1] if inputs[1:] else None, self.relu)


class FoldedNorm(BatchNorm):
    """Gives the gain and the bias that a batch norm comes to in inference. It ignores its input."""

    features: int = 0

    def weights(self, *shapes: Shape) -> dict[str, Weight]:
        return super().weights((self.features,))

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        own = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), weights)
        gain = own.get("scale", 1) * jax.lax.rsqrt(own["var"] + self.epsilon)
        return jnp.stack([gain, own.get("bias", 0) - own["mean"] * gain])


class FusedConv(Conv):
    """A convolution in inference. Its further inputs are a `FoldedNorm`'s output and, if any, a shortcut."""

    relu: bool = False

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        x, (gain, bias), *shortcut = inputs
        bias = bias + gain * weights["bias"].astype(x.dtype) if self.bias else bias
        then = Finish(gain, bias, shortcut[0] if shortcut else None, self.relu)
        kernel, stride, pads, dilation = self._operands(weights, x)
        return conv.conv(x, kernel, stride, pads, dilation, then, options.current().halves)
