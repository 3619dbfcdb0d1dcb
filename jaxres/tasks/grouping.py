"""The task of SplitNet's first phase: another task, with the regularisers that make the weights block-diagonal."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxres.splitting import assignments, regularizers
from jaxres.splitting.layout import CLASSES, Layout
from jaxres.tasks.task import Arrays, Task

_OVERLAP_WEIGHT = 8.0
_SPLIT_WEIGHT = 30.0
_UNIFORM_WEIGHT = 75.0


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping(Task):
    """The assignments are parameters under `group`, beside the network's own.

    Attributes:
        gammas: the weights of the overlap, the weight split and the uniformity.
        weighted: each layer's weight split counts by its own size, so the least split are pushed hardest.
    """

    inner: Task
    layout: Layout
    gammas: tuple[float, ...]
    weighted: bool

    def penalties(self, variables: Arrays) -> dict[str, jax.Array]:
        found = terms(self.layout, variables, self.weighted)
        return {"penalty": jnp.array(self.gammas) @ jnp.stack(list(found.values()))} | found

    def adjust_gradients(self, gradients: Arrays, variables: Arrays, rates: Arrays) -> Arrays:
        return {
            key: assignments.along_simplex(variables[key], value, rates[key])
            if assignments.on_simplex(key)
            else value
            for key, value in gradients.items()
        }

    def project(self, moved: Arrays) -> Arrays:
        return {k: assignments.onto_simplex(v) if assignments.on_simplex(k) else v for k, v in moved.items()}

    def constants(self) -> Any:
        return self.inner.constants()

    def taps(self) -> dict[str, str]:
        return self.inner.taps()

    def prepare(self, constants: Any, batch: Arrays) -> Arrays:
        return self.inner.prepare(constants, batch)

    def loss(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        return self.inner.loss(outputs, batch)


def terms(layout: Layout, variables: Mapping[str, Any], weighted: bool) -> dict[str, Any]:
    """The three regularisers of a network. The classes and the classifier's inputs count as one assignment."""
    soft = assignments.soft(variables)
    sides = assignments.of_layers(layout, soft)
    splits = jnp.stack(
        [regularizers.weight_split(variables[f"params/{n}/kernel"], *own) for n, own in sides.items()]
    )
    counts = jax.lax.stop_gradient(splits) + 1e-12 if weighted else jnp.ones_like(splits)

    def mean(regularizer: Any) -> Any:
        features = [regularizer(soft[b.name]) for b in layout.bundles if not b.level and b.name != CLASSES]
        others = [regularizer(soft[bundle.name]) for bundle in layout.bundles if bundle.level]
        return jnp.stack([(regularizer(soft[CLASSES]) + jnp.stack(features).mean()) / 2, *others]).mean()

    split = jnp.sum(counts * splits) / counts.sum()
    return {
        "overlap": mean(regularizers.overlap),
        "weight_split": split,
        "uniform": mean(regularizers.uniform),
    }


def default_gammas(layout: Layout, variables: Mapping[str, Any], weighted: bool) -> tuple[float, ...]:
    """The three weights for a trained network whose assignments are still undecided."""
    # Batch norm makes the weights' size arbitrary, and the weight split grows with it.
    size = float(terms(layout, variables, weighted)["weight_split"])
    # Uniformity is a mean. Each of its terms must outweigh the whole weight split, which one large group avoids.
    count = 1 + sum(bundle.level > 0 for bundle in layout.bundles)
    return _OVERLAP_WEIGHT, float(f"{_SPLIT_WEIGHT / max(size, 1e-6):.1e}"), _UNIFORM_WEIGHT * count
