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

from jaxres.errors import JaxresError, brief
from jaxres.model import Model, infer
from jaxres.runs import identity
from jaxres.tasks.task import Task

_MOST_OUTPUT_VALUES = 2**23
_MOST_STEPS = 4096
_STRETCHES = 32
_NORMS = ((0.0, 0.0), *((1e3, norm) for norm in (0.01, 0.3, 3.0, 30.0)))
"""Of two gradients in a row. Zeros show weight decay, and a large one before a smaller one shows clipping."""


def of_network(model: Model) -> Any:
    """A graph's digest; for a module without one, its plain fields and the size of its output."""
    if model.graph:
        return identity.of_graph(model.graph)
    values = {field.name: getattr(model.network, field.name) for field in dataclasses.fields(model.module)}
    fields = {name: value for name, value in values.items() if isinstance(value, int | float | str | tuple)}
    output = model(_noise((2, *model.preprocessing.size, model.preprocessing.bands)))
    name = f"{type(model.network).__name__} {json.dumps(fields, default=lambda value: type(value).__name__)}"
    return {"name": name, "values": [float(np.abs(output).mean())]}


def of_loss(task: Task, model: Model, labels: Any) -> dict[str, Any]:
    """The task's loss for random outputs and these labels. What its scoring lacks is also refused here."""
    image = (*model.preprocessing.size, model.preprocessing.bands)
    shapes = jax.eval_shape(
        lambda variables: infer(model.network, variables, jnp.zeros((1, *image))), model.variables
    )
    ((name, output),) = shapes.items()
    most = max(_MOST_OUTPUT_VALUES // output.size, 1)
    labels = jax.tree.map(
        lambda rows: np.concatenate([rows[:most]] * 2), labels
    )  # So that each occurs twice.
    noise = _noise((len(jax.tree.leaves(labels)[0]), *output.shape[1:]))

    @jax.jit
    def loss(output: jax.Array, labels: Any) -> jax.Array:
        return task.loss(
            {name: output}, {"image": jnp.zeros((len(output), *image), np.uint8), "label": labels}
        )["loss"]

    with _explained(
        "loss= must be a JAX function of logits (N, classes) and labels, and a task's of outputs and batch"
    ):
        values = [float(loss(size * noise, labels)) for size in (0.3, 3)]
    task.check_scoring(noise, labels)
    return {"name": type(task).__name__, "values": values}


def of_optimizer(optimizer: optax.GradientTransformation, params: Any, steps: int) -> dict[str, Any]:
    """The size of its second update for fixed gradients: over each stretch of the run, and for some other norms."""

    def size(params: Any, step: Any, norms: Any) -> jax.Array:
        def at_step(leaf: Any) -> Any:  # optax keeps the step in integer scalars.
            return step if jnp.shape(leaf) == () and jnp.result_type(leaf) == jnp.int32 else leaf

        state, direction = jax.tree.map(at_step, optimizer.init(params)), jax.tree.map(jnp.cos, params)
        for norm in (norms[0], -norms[1]):
            gradients = optax.tree.scale(norm / optax.tree.norm(direction), direction)
            updates, state = optimizer.update(gradients, state, params)
        return jnp.stack([jnp.abs(leaf).mean(dtype=jnp.float32) for leaf in jax.tree.leaves(updates)]).sum()

    def probed(params: Any, most_steps: int) -> list[float]:
        places = np.linspace(0, max(steps - 2, 0), min(steps, most_steps)).round()
        probes = [*((place, (0.1, 0.05)) for place in places), *((steps // 2, norms) for norms in _NORMS)]
        inputs = (
            np.array([step for step, _ in probes], np.int32),
            np.array([norms for _, norms in probes], np.float32),
        )
        sizes = np.asarray(
            jax.jit(lambda params: jax.lax.map(lambda probe: size(params, *probe), inputs))(params)
        )
        stretches = np.array_split(sizes[: len(places)], min(len(places), _STRETCHES))
        return [*(float(stretch.mean()) for stretch in stretches), *sizes[len(places) :].tolist()]

    with _explained("The optimiser must update from gradients, state and parameters alone"):
        corners = jax.tree.map(lambda leaf: np.asarray(leaf)[(slice(2),) * np.ndim(leaf)], params)
        try:
            return {"name": "optax", "values": probed(corners, _MOST_STEPS)}
        except (TypeError, ValueError):  # It holds arrays of the parameters' shapes, such as masks.
            return {"name": "optax", "values": probed(params, _STRETCHES // 4)}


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
