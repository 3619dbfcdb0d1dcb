"""Batch and group normalisation."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxres.errors import JaxresError
from jaxres.kernels import norm
from jaxres.layers import cpu, options, plain
from jaxres.layers.base import Layer, Shape, Ties, Weight, Weights


class BatchNorm(Layer):
    """Batch normalisation with PyTorch's conventions: the running variance is the unbiased one.

    Attributes:
        momentum: the share of the running statistics that each step keeps. 0.9 is PyTorch's 0.1.
    """

    epsilon: float = 1e-5
    momentum: float = 0.9
    scale: bool = True
    bias: bool = True

    has_modes: ClassVar[bool] = True

    def weights(self, *shapes: Shape) -> dict[str, Weight]:
        shape = shapes[0][-1:]
        return {
            **({"scale": Weight(shape, fill=1.0)} if self.scale else {}),
            **({"bias": Weight(shape)} if self.bias else {}),
            "mean": Weight(shape, collection="batch_stats"),
            "var": Weight(shape, fill=1.0, collection="batch_stats"),
        }

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        (x,), how = inputs, options.current()
        if how.on_kernels(x):
            return self._on_kernels(weights, x, train)
        if not self._of_batch(train):
            return plain.normalize(x, *self._affine(weights), weights["mean"], weights["var"], self.epsilon)
        batch_norm = cpu.batch_norm if how.platform == "cpu" and how.custom_gradients else plain.batch_norm
        y, mean, var = batch_norm(x, *self._affine(weights), self.epsilon, how.norm_axis)
        self._follow(weights, x, mean, var)
        return y

    def _on_kernels(
        self,
        weights: Weights,
        x: jax.Array,
        train: bool,
        shortcut: jax.Array | None = None,
        relu: bool = False,
    ) -> jax.Array:
        how = norm.How(self.epsilon, relu, self._of_batch(train), options.current().norm_axis)
        mean, var = norm.moments(x, how.axis) if how.of_batch else (weights["mean"], weights["var"])
        if how.of_batch:
            self._follow(weights, x, mean, var)
        return norm.normalize(x, *self._affine(weights), mean, var, shortcut, how)

    def _of_batch(self, train: bool) -> bool:
        return train and "/".join(self.path) not in options.current().frozen_norms

    def _affine(self, weights: Weights) -> tuple[jax.Array, jax.Array]:
        ones, zeros = (fill(weights["mean"].shape, jnp.float32) for fill in (jnp.ones, jnp.zeros))
        return weights.get("scale", ones), weights.get("bias", zeros)

    def _follow(self, weights: Weights, x: jax.Array, mean: jax.Array, var: jax.Array) -> None:
        """Moves the running statistics toward a batch's."""
        if self.is_initializing():
            return
        how = options.current()
        count = math.prod(x.shape[:-1]) * (jax.lax.axis_size(how.norm_axis) if how.norm_axis else 1)
        keep = how.momentum(self.momentum)
        for name, value in (("mean", mean), ("var", var * (count / max(count - 1, 1)))):
            self.put_variable("batch_stats", name, keep * weights[name] + (1 - keep) * value)


class GroupNorm(Layer):
    """Group normalisation."""

    groups: int = 32
    epsilon: float = 1e-5

    def weights(self, *shapes: Shape) -> dict[str, Weight]:
        if shapes[0][-1] % self.groups:
            raise JaxresError(
                f"Group norm cannot split {shapes[0][-1]} channels into {self.groups} groups. "
                "Use widths that the group count divides."
            )
        return {"scale": Weight(shapes[0][-1:], fill=1.0), "bias": Weight(shapes[0][-1:])}

    def couple(self, ties: Ties, inputs: list[np.ndarray], shapes: list[Shape]) -> np.ndarray:
        groups = inputs[0].reshape(self.groups, -1)
        ties.tie(groups[:, :1], groups)
        return inputs[0]

    def narrowed(self, inputs: list[np.ndarray], kept: np.ndarray) -> dict[str, Any]:
        return {"groups": int(kept.reshape(self.groups, -1).any(1).sum())}

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        (x,) = inputs
        grouped = plain.widen(x).reshape(len(x), -1, self.groups, x.shape[-1] // self.groups)
        centred = grouped - grouped.mean((1, 3), keepdims=True)
        y = centred * jax.lax.rsqrt(jnp.square(centred).mean((1, 3), keepdims=True) + self.epsilon)
        y = y.reshape(x.shape)
        y = y * plain.along_channels(weights["scale"], y) + plain.along_channels(weights["bias"], y)
        return y.astype(x.dtype)
