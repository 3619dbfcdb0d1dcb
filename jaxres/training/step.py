"""One update, on all devices."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxres import backends
from jaxres.errors import JaxresError
from jaxres.layers import options
from jaxres.layers import precision as precisions
from jaxres.model import Model
from jaxres.surgery import trees
from jaxres.training import devices, forward, rates
from jaxres.training.config import Computation, Update
from jaxres.training.tasks import Task

Flat = dict[str, Any]
_FIRST_LOSS_SCALE = 2.0**15
_STEPS_TO_DOUBLE_SCALE = 2000


class State(NamedTuple):
    """Everything that an update changes. Random keys follow from the seed and `step`.

    Attributes:
        average: the moving average of the variables, by key; empty without one.
        loss_scale: for float16, the factor that keeps small gradients from vanishing.
        constants: the task's. They are passed on as they are, and never saved.
    """

    step: Any
    variables: Any
    optimizer: Any
    average: Flat
    loss_scale: Any
    constants: Any = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Updater:
    """The update as a pure function of state and batch.

    Attributes:
        model: the starting point.
        first_steps: for every key, the first step that may change it.
        multipliers: each parameter's factor on its update.
        warm_statistics: let running statistics follow the first batches closely, so that they never lag.
        rate: the optimiser's schedule, to report as `lr`.
    """

    model: Model
    task: Task
    optimizer: optax.GradientTransformation
    first_steps: Mapping[str, float]
    multipliers: Mapping[str, float]
    update: Update
    computation: Computation
    warm_statistics: bool = False
    rate: optax.Schedule | None = None

    def start(self) -> State:
        """The state before the first step, without the device axis."""
        variables = self.model.variables
        moving = {k: v for k, v in trees.flatten(variables).items() if self.first_steps[k] != rates.NEVER}
        average = {key: leaf for key, leaf in moving.items() if self.update.ema and trees.is_float(leaf)}
        optimizer = jax.jit(self.optimizer.init)(variables["params"])
        return State(
            np.int32(0), variables, optimizer, average, np.float32(_FIRST_LOSS_SCALE), self.task.constants
        )

    @functools.cached_property
    def step(self) -> Any:
        """The mapped function: (state, batch, stop) to (state, metrics). It donates the state.

        `batch` is as `devices.spread` gives it. `metrics["stop"]` is positive if any host's `stop` is.
        """
        # Each set of frozen layers is a branch, which computes no gradient that it does not need.
        firsts = sorted(set(self.first_steps.values()) - {rates.NEVER})
        frozen = [frozenset(k for k, own in self.first_steps.items() if own > first) for first in firsts]
        branches = [functools.partial(self._step, keys) for keys in frozen]

        def step(state: State, batch: Flat, stop: jax.Array) -> Any:
            return jax.lax.switch(jnp.sum(state.step >= np.array(firsts[1:])), branches, state, batch, stop)

        return devices.mapped(step, True)

    @staticmethod
    def result(state: State) -> Any:
        """The variables to validate and save."""
        return trees.update(state.variables, state.average)

    @functools.cached_property
    def precision(self) -> str:
        """The precision that the step computes in."""
        return self._lowerings.lowering.resolve_precision(self.update.precision)

    @property
    def _lowerings(self) -> options.Options:
        custom = self.computation.custom_gradients
        return options.Options(backends.lowering(custom, kernels=custom and self.model.graph is not None))

    @functools.cached_property
    def _network(self) -> Any:
        graph = self.model.graph
        if not graph or not self.task.taps:
            return self.model.network
        more = {name: graph.resolve(path) for name, path in self.task.taps.items()}
        return dataclasses.replace(graph, outputs={**graph.outputs, **more})

    def _frozen_layers(self, frozen: frozenset[str]) -> frozenset[str]:
        """The layers below all that change."""
        reached = {rates.layer_of(key) for key in self.first_steps if key not in frozen}
        nodes = self.model.graph.nodes if self.model.graph else ()
        for node in nodes:
            if reached.intersection(node.inputs):
                reached.add(node.name)
        return frozenset(node.name for node in nodes) - reached

    def _step(self, frozen: frozenset[str], state: State, batch: Flat, stop: jax.Array) -> tuple[State, Flat]:
        flat = trees.flatten(state.variables)
        trained = {key: flat[key] for key in rates.parameters(self.model) if key not in frozen}
        grads, changed, metrics = self._accumulate(frozen, state, trained, batch)
        shared = {key: leaf for key, leaf in changed.items() if trees.is_float(leaf)}
        grads, shared, metrics = devices.mean((grads, shared, metrics | {"stop": stop.astype(jnp.float32)}))
        metrics["grad_norm"] = norm = self._lowerings.lowering.global_norm(grads)
        metrics |= {"lr": self.rate(state.step)} if self.rate else {}
        if self.update.clip:
            grads = optax.tree.scale(jnp.minimum(1, self.update.clip / norm), grads)

        steps = {key: metrics.get("lr", 0) * self.multipliers[key] for key in grads}
        grads = dict(self.task.steer(grads, flat, steps))

        # The optimiser sees the whole tree, as a user's own expects, but only trained leaves take its updates.
        params = {"params": state.variables["params"]}
        whole = trees.update(jax.tree.map(jnp.zeros_like, params), grads)["params"]
        with options.using(self._lowerings):
            updates, optimizer = self.optimizer.update(whole, state.optimizer, params["params"])
        updates = trees.flatten({"params": updates})
        moved = {
            key: (old + self.multipliers[key] * updates[key]).astype(old.dtype)
            for key, old in trained.items()
        }
        flat |= changed | shared | dict(self.task.project(moved))

        keep = jnp.minimum(self.update.ema or 0, (1 + state.step) / (10 + state.step))
        average = {
            key: (old + (1 - keep) * (flat[key] - old)).astype(old.dtype)
            for key, old in state.average.items()
        }
        new = state._replace(
            variables=trees.update(state.variables, flat), optimizer=optimizer, average=average
        )
        if self.precision == "float16":
            new = _rescale(state, new, jnp.isfinite(norm))
        return new._replace(step=state.step + 1), metrics

    def _accumulate(
        self, frozen: frozenset[str], state: State, trained: Flat, batch: Flat
    ) -> tuple[Flat, Flat, Flat]:
        """This device's mean gradients, changed variables and mean metrics over the step's passes."""
        passes = self.update.accumulate

        def one(changed: Flat, number: Any) -> tuple[Flat, Flat, Flat]:
            part = jax.tree.map(lambda x: x[number], batch)
            return self._gradients(frozen, state, trained, changed, part, state.step * passes + number)

        if passes == 1:
            return one({}, 0)

        def add(number: Any, carried: tuple[Flat, Flat, Flat]) -> tuple[Flat, Flat, Flat]:
            grads, changed, metrics = one(carried[1], number)
            grads, metrics = optax.tree.add_scale((carried[0], carried[2]), 1 / passes, (grads, metrics))
            return grads, changed, metrics

        grads, changed, metrics = jax.eval_shape(one, {}, 0)
        flat, zeros = trees.flatten(state.variables), optax.tree.zeros_like
        found: tuple[Flat, Flat, Flat] = jax.lax.fori_loop(
            0, passes, add, (zeros(grads), {key: flat[key] for key in changed}, zeros(metrics))
        )
        return found

    def _gradients(
        self, frozen: frozenset[str], state: State, trained: Flat, changed: Flat, batch: Flat, number: Any
    ) -> tuple[Flat, Flat, Flat]:
        how = dataclasses.replace(
            self._lowerings,
            axis=devices.AXIS,
            sync_norms=self.update.sync_norms and jax.lax.axis_size(devices.AXIS) > 1,
            frozen_norms=frozenset(rates.layer_of(key) for key in frozen if key.startswith("batch_stats/")),
            frozen_layers=self._frozen_layers(frozen),
            momentum_cap=number / (number + 5) if self.warm_statistics else None,
        )
        how, dtype = how.in_precision(self.precision)
        key = jax.random.fold_in(jax.random.key(np.uint32(self.update.seed)), number)
        scale = state.loss_scale if self.precision == "float16" else 1.0
        images, prepared = batch["image"], self.task.prepare(state.constants, batch)
        images = self.model.preprocessing.ready(images)
        images = images.astype(dtype) if self.model.graph else images

        def loss(trained: Flat) -> tuple[jax.Array, tuple[Flat, Flat]]:
            variables = trees.update(state.variables, changed | trained)
            outputs, updated = forward.apply(self._network, variables, images, key, self.computation.remat)
            general = backends.lowering(
                self.computation.custom_gradients
            )  # A user's loss may run any network.
            with options.using(dataclasses.replace(how, lowering=general)):
                metrics = self.task.loss(outputs, prepared) | self.task.penalties(trees.flatten(variables))
            metrics["loss"] += metrics.pop("penalty", 0)
            return scale * metrics["loss"], ({k: v for k, v in updated.items() if k not in frozen}, metrics)

        with options.using(how), precisions.products(self.precision):
            grads, (updated, metrics) = jax.grad(loss, has_aux=True)(trained)
        flat = trees.flatten(state.variables)
        updated = {k: v.astype(flat[k].dtype) if trees.is_float(v) else v for k, v in updated.items()}
        return jax.tree.map(lambda grad: grad / scale, grads), updated, metrics


def _rescale(old: State, new: State, finite: jax.Array) -> State:
    """Dynamic loss scaling: a step whose gradients overflow is undone, and halves the scale."""
    grown = jnp.where((old.step + 1) % _STEPS_TO_DOUBLE_SCALE == 0, 2 * old.loss_scale, old.loss_scale)
    kept: State = jax.tree.map(lambda a, b: jax.lax.select(finite, a, b), new, old)
    return kept._replace(loss_scale=jnp.where(finite, grown, jnp.maximum(old.loss_scale / 2, 1)))


def check_optimizer(optimizer: Any) -> None:
    """Refuses anything but an optax optimiser."""
    if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
        raise JaxresError(
            f"The optimiser must be one of optax's, such as optax.sgd(0.01), not {optimizer!r}."
        )
