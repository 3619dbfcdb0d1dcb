"""The lowering that runs on the kernels."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxres.backends.cpu.fuse import fuse
from jaxres.backends.cpu.kernels import conv, machine, pool, update
from jaxres.backends.cpu.kernels.norm import batch_norm
from jaxres.backends.cpu.xla import Xla
from jaxres.graph.graph import Graph
from jaxres.layers import plain
from jaxres.layers.lowering import Lowering, Norm
from jaxres.layers.window import Pads, Size


@dataclasses.dataclass(frozen=True)
class Kernels(Xla):
    """The x86 kernels, and XLA for the arrays that they do not take.

    Attributes:
        bfloat16: round the factors of convolutions to bfloat16. Maps stay float32.
    """

    bfloat16: bool = False

    def conv(self, x: jax.Array, kernel: jax.Array, stride: Size, pads: Pads, dilation: Size) -> jax.Array:
        if not _takes(x, (jnp.float32, jnp.bfloat16, jnp.float16)):
            return super().conv(x, kernel, stride, pads, dilation)
        y = conv.conv(plain.widen(x), plain.widen(kernel), stride, pads, dilation, None, self.bfloat16)
        return y.astype(x.dtype)

    def max_pool(self, x: jax.Array, kernel: Size, stride: Size, pads: Pads) -> jax.Array:
        return (pool.max_pool if _takes(x) else super().max_pool)(x, kernel, stride, pads)

    def batch_norm(self, x: jax.Array, norm: Norm) -> plain.Normalized:
        return batch_norm(x, norm) if _takes(x) else super().batch_norm(x, norm)

    def rewrite(self, graph: Graph, inputs: Mapping[str, jax.Array], frozen: Container[str]) -> Graph:
        if not _takes(inputs):
            return graph
        return fuse(graph, {name: x.shape[1:] for name, x in inputs.items()}, frozen, self.bfloat16)

    def scale_by_adam(self, b1: float, b2: float, eps: float, nesterov: bool) -> Any:
        adam = super().scale_by_adam(b1, b2, eps, nesterov)

        def direction(grads: Any, state: Any, params: Any = None) -> Any:
            if nesterov or not _takes((grads, state.mu, state.nu)):
                return adam.update(grads, state, params)
            return update.adam(grads, state, b1, b2, eps)

        return adam._replace(update=direction)

    def global_norm(self, tree: Any) -> jax.Array:
        return update.length(jax.tree.leaves(tree)) if _takes(tree) else super().global_norm(tree)

    def gains_from_bfloat16(self) -> bool:
        return machine.gains_from_bfloat16()

    def in_precision(self, precision: str) -> tuple[Lowering, Any]:
        if precision == "bfloat16" and machine.has_bfloat16():
            return dataclasses.replace(self, bfloat16=True), jnp.float32
        return super().in_precision(precision)


def _takes(tree: Any, dtypes: tuple[Any, ...] = (jnp.float32,)) -> bool:
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and all(leaf.dtype in dtypes and leaf.size for leaf in leaves)
