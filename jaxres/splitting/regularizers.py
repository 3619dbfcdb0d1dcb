"""SplitNet's three regularisers. An assignment is a (groups, channels) matrix whose columns sum to 1."""

import math
from typing import Any

import jax.numpy as jnp

_EPSILON = 1e-16
"""Inside the roots, where it keeps the gradient finite once a group or a block is empty."""


def overlap(assignment: Any) -> Any:
    """1 where every channel is equally in all groups, and 0 where each is in one."""
    groups, size = assignment.shape
    pairs = (jnp.square(assignment.sum(0)).sum() - jnp.square(assignment).sum()) / 2
    return pairs / (size * (groups - 1) / (2 * groups))


def uniform(assignment: Any) -> Any:
    """1 for groups of equal size, and the number of groups if one has every channel."""
    groups, size = assignment.shape
    return jnp.square(assignment.sum(1)).sum() / (size**2 / groups)


def energy(kernel: Any) -> Any:
    """The mean square of the weights from each input to each output."""
    return (kernel**2).reshape(-1, *kernel.shape[-2:]).mean(0)


def weight_split(kernel: Any, inputs: Any, outputs: Any) -> Any:
    """The norms of the rows and columns outside the blocks: about 1 for new weights, and 0 if there are none."""
    squares, groups, (ins, outs) = energy(kernel.astype(jnp.float32)), len(inputs), kernel.shape[-2:]
    rows = jnp.sum((1 - inputs) * jnp.sqrt(outputs**2 @ squares.T + _EPSILON)) / (ins * math.sqrt(outs))
    columns = jnp.sum((1 - outputs) * jnp.sqrt(inputs**2 @ squares + _EPSILON)) / (math.sqrt(ins) * outs)
    return (rows + columns) * math.sqrt(math.prod(kernel.shape[:-1])) / (2 * (groups - 1) / groups)
