"""Several steps in one call, so that the host's work for a call does not outlast the devices'."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxres.graph import weights
from jaxres.model import Model

_MACS_ON_A_CPU = 2e8
_MACS_ON_AN_ACCELERATOR = 1e11
"""The forward passes of a call: some tens of milliseconds of training."""
_MACS_TO_UPDATE_A_WEIGHT = 10
_MOST_BYTES = 2**24
_FEWEST_STEPS, _MOST_STEPS = 4, 64


@functools.partial(jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["names"])
@dataclasses.dataclass(frozen=True)
class Figures:
    """The metrics of a call, in one array, with a row for each step that it made and a column for each name."""

    values: Any
    names: tuple[str, ...]


def steps_per_call(models: Sequence[Model], images: int, size: tuple[int, int]) -> int:
    """How many steps a block holds, if each runs these networks on so many images over all devices.

    It follows from no timing, so all hosts agree, and a resumed run has the same program.
    """
    on_cpu, pixels = jax.default_backend() == "cpu", math.prod(size)
    own = images / (jax.process_count() if on_cpu else jax.device_count())  # CPU devices share their cores.
    work = _MACS_TO_UPDATE_A_WEIGHT * models[0].params
    for model in models:  # Without a graph, each weight is taken to meet each pixel.
        at = size if model is models[0] else model.preprocessing.size
        work += round(own * (weights.count_macs(model.graph, at) if model.graph else model.params * pixels))
    most = min(
        (_MACS_ON_A_CPU if on_cpu else _MACS_ON_AN_ACCELERATOR) / max(work, 1),
        _MOST_BYTES / (own * pixels * models[0].preprocessing.bands),
        _MOST_STEPS,
    )
    return 1 if most < _FEWEST_STEPS else 1 << int(math.log2(most))


def over_steps(
    step: Callable[[Any, Any], tuple[Any, dict[str, Any]]], state: Any, batches: Any, start: Any, count: Any
) -> tuple[Any, Figures]:
    """On one device: makes `count` steps on a block's batches from `start`.

    The bounds are values and not shapes, so one program serves however a block is cut, and gives the same bits.
    """

    def one(state: Any, batch: Any) -> tuple[Any, Figures]:
        state, metrics = step(state, batch)
        names = tuple(sorted(metrics))
        return state, Figures(jnp.stack([jnp.float32(metrics[name]).reshape(1) for name in names], 1), names)

    room, first = len(jax.tree.leaves(batches)[0]), jax.tree.map(lambda x: x[0], batches)
    if room == 1:
        return one(state, first)
    traced = jax.jit(one)  # The loop reuses the trace that gives the shapes.
    after, row = traced.eval_shape(state, first)

    def add(number: jax.Array, carried: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        state, row = traced(carried[0], jax.tree.map(lambda x: x[start + number], batches))
        return state, jax.lax.dynamic_update_slice_in_dim(carried[1], row.values, number, 0)

    # An optimiser may widen its state in its first update.
    state = jax.tree.map(lambda x, new: x if x.dtype == new.dtype else x.astype(new.dtype), state, after)
    state, values = jax.lax.fori_loop(0, count, add, (state, jnp.zeros((room, len(row.names)), jnp.float32)))
    return state, Figures(values, row.names)
