"""Knowing a user's own module, loss or optimiser again, by what it computes from fixed inputs.

Each fingerprint is a name and a few numbers, which are compared within rounding. The text of a traced program
would change with JAX's version, and a function's source says nothing of the values that it closes over.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxres.data import loader
from jaxres.data.passes import Pass
from jaxres.errors import JaxresError, brief
from jaxres.model import Model, infer
from jaxres.runs import identity
from jaxres.tasks.task import Task

_EXAMPLES = 8
_PROBES = ((0.0, 0.5), (100.0, 0.5), *((0.01, share / 7) for share in range(8)))
"""The size of a gradient, and the share of the run that is done. Zero shows weight decay, and a large one clipping."""


def of_network(model: Model) -> Any:
    """A graph's digest; for a module without one, its plain fields and the size of its output."""
    if model.graph:
        return identity.of_graph(model.graph)
    values = {field.name: getattr(model.network, field.name) for field in dataclasses.fields(model.module)}
    fields = {name: value for name, value in values.items() if isinstance(value, int | float | str | tuple)}
    output = model(_noise((2, *model.preprocessing.size, model.preprocessing.bands)))
    name = f"{type(model.network).__name__} {json.dumps(fields, default=lambda value: type(value).__name__)}"
    return {"name": name, "values": [float(np.abs(output).mean())]}


def of_loss(task: Task, model: Model, data: Pass) -> dict[str, Any]:
    """The task's loss for random outputs, and labels from all over a set."""
    with contextlib.closing(data.batches(_EXAMPLES, 1, loader.Shard())) as batches:
        batch = loader.joined([next(batches)] * 2)  # So that every label occurs twice.
    images = model.preprocessing.ready(batch["image"])
    shapes = jax.eval_shape(lambda variables: infer(model.network, variables, images), model.variables)
    with _explained(
        "loss= must be a JAX function of logits (N, classes) and labels, and a task's of outputs and batch"
    ):
        loss = jax.jit(lambda outputs: task.loss(outputs, jax.tree.map(jnp.asarray, batch))["loss"])
        values = [
            float(loss({name: size * _noise(own.shape) for name, own in shapes.items()})) for size in (0.3, 3)
        ]
    return {"name": type(task).__name__, "values": values}


def of_optimizer(optimizer: optax.GradientTransformation, params: Any, steps: int) -> dict[str, Any]:
    """The size of its second update for fixed gradients, at steps from all over the run."""

    @jax.jit
    def probe(params: Any, size: Any, step: Any) -> jax.Array:
        def at_step(leaf: Any) -> Any:  # optax keeps the step in integer scalars.
            return (
                step.astype(leaf.dtype)
                if jnp.shape(leaf) == () and jnp.result_type(leaf) == jnp.int32
                else leaf
            )

        state = jax.tree.map(at_step, optimizer.init(params))
        for factor in (size, -size / 2):
            updates, state = optimizer.update(
                jax.tree.map(lambda p, f=factor: f * jnp.cos(p), params), state, params
            )
        return jnp.stack([jnp.abs(leaf).mean(dtype=jnp.float32) for leaf in jax.tree.leaves(updates)]).sum()

    with _explained("The optimiser must update from gradients, state and parameters alone"):
        values = [
            float(probe(params, size, np.int32(share * (steps - 2)).clip(0))) for size, share in _PROBES
        ]
    return {"name": "optax", "values": values}


def _noise(shape: tuple[int, ...]) -> np.ndarray:
    """The same values in every version of numpy, which promises that of this generator alone."""
    return np.random.RandomState(0).standard_normal(shape).astype(np.float32)


@contextlib.contextmanager
def _explained(need: str) -> Iterator[None]:
    try:
        with jax.default_matmul_precision("highest"):
            yield
    except Exception as error:  # The user's code can fail in any way.
        raise JaxresError(f"{need}, but it failed: {brief(error)}") from error
