"""Convolution and dense layers."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxres.errors import JaxresError
from jaxres.kernels import conv
from jaxres.layers import cpu, options, plain, window
from jaxres.layers.base import Layer, Shape, Weight, Weights


class Conv(Layer):
    """A 2-D convolution with an HWIO kernel.

    Attributes:
        standardize: if set, each filter is scaled to zero mean and unit variance, with this epsilon.
    """

    features: int
    kernel: window.Pair = 3
    stride: window.Pair = 1
    padding: window.Padding = "symmetric"
    dilation: window.Pair = 1
    groups: int = 1
    bias: bool = False
    standardize: float | None = None

    def out_shape(self, *shapes: Shape) -> Shape:
        size = window.out_size(shapes[0][:2], self.kernel, self.stride, self.padding, self.dilation)
        return (*size, self.features)

    def weights(self, *shapes: Shape) -> dict[str, Weight]:
        channels = shapes[0][-1]
        if channels % self.groups or self.features % self.groups:
            raise JaxresError(
                f"A convolution from {channels} to {self.features} channels cannot have {self.groups} "
                "groups. Use widths that the group count divides."
            )
        height, width = window.pair(self.kernel)
        std = math.sqrt(2 / (height * width * self.features))
        kernel = Weight((height, width, channels // self.groups, self.features), std=std)
        return {"kernel": kernel, "bias": Weight((self.features,))} if self.bias else {"kernel": kernel}

    def macs(self, *shapes: Shape) -> int:
        return math.prod(self.out_shape(*shapes)[:2]) * math.prod(self.weights(*shapes)["kernel"].shape)

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        (x,), how = inputs, options.current()
        kernel, *geometry = self._operands(weights, x)
        if how.on_kernels(x, narrow=True):
            y = conv.conv(plain.widen(x), plain.widen(kernel), *geometry, halves=how.halves).astype(x.dtype)
        else:
            y = (cpu.conv if how.platform == "cpu" else plain.conv)(x, kernel, *geometry)
        return y + plain.along_channels(weights["bias"], y) if self.bias else y

    def _operands(self, weights: Weights, x: jax.Array) -> tuple[Any, ...]:
        """The kernel, the stride, the padding and the dilation."""
        kernel = weights["kernel"]
        if self.standardize is not None:
            centred = kernel - kernel.mean((0, 1, 2), keepdims=True)
            kernel = centred * jax.lax.rsqrt((centred**2).mean((0, 1, 2), keepdims=True) + self.standardize)
        pads = window.resolve(x.shape[1:3], self.kernel, self.stride, self.padding, self.dilation)
        return kernel.astype(x.dtype), window.pair(self.stride), pads, window.pair(self.dilation)


class Dense(Layer):
    """A fully connected layer on the last axis, with an [in, out] kernel."""

    features: int
    bias: bool = True

    def out_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], self.features)

    def weights(self, *shapes: Shape) -> dict[str, Weight]:
        channels = shapes[0][-1]
        kernel = Weight((channels, self.features), std=1 / math.sqrt(3 * channels))
        return {"kernel": kernel, "bias": Weight((self.features,))} if self.bias else {"kernel": kernel}

    def macs(self, *shapes: Shape) -> int:
        return math.prod(shapes[0]) * self.features

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        y = jnp.matmul(inputs[0], weights["kernel"].astype(inputs[0].dtype))
        return y + plain.along_channels(weights["bias"], y) if self.bias else y
