"""Assignments as trained variables: starting them, keeping them valid, reading stored ones, and hardening them."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxres.errors import JaxresError, some
from jaxres.splitting.layout import Layout

Soft = dict[str, Any]
"""Each bundle's assignment, by its name."""
PREFIX = "params/group/"
_LEAVES = {"softmax": "alpha", "simplex": "q"}
_LEAST = 1e-5


def start(layout: Layout, form: str, seed: int) -> dict[str, np.ndarray]:
    """Variables, by key, that put every unit about equally in all groups."""
    rng, found = np.random.default_rng(seed), {}
    for bundle in layout.bundles:
        noise = rng.standard_normal((count := layout.tree.count(bundle.level), len(bundle.units)), np.float32)
        value = 0.01 * noise if form == "softmax" else 1 / count + 0.001 * (noise - noise.mean(0))
        found[f"{PREFIX}{bundle.name}/{_LEAVES[form]}"] = value
    return found


def soft(flat: Mapping[str, Any]) -> Soft:
    """The assignments among variables by key."""
    own = {
        key.removeprefix(PREFIX).rpartition("/"): value
        for key, value in flat.items()
        if key.startswith(PREFIX)
    }
    return {
        name: jax.nn.softmax(value, 0) if leaf == "alpha" else value for (name, _, leaf), value in own.items()
    }


def of_layers(layout: Layout, assignments: Soft) -> dict[str, tuple[Any, Any]]:
    """The assignments of each layer's inputs and outputs. A group's share is the sum of its children's."""
    found = {}
    for level in range(len(layout.tree.levels)):
        bundles = [bundle for bundle in layout.bundles if bundle.level <= level]
        merges = [
            np.eye(layout.tree.count(level), dtype=np.float32)[:, layout.tree.parents(b.level, level)]
            for b in bundles
        ]
        table = jnp.concatenate(
            [merge @ assignments[b.name] for merge, b in zip(merges, bundles, strict=True)], 1
        )
        places = np.zeros(layout.coupling.count, int)
        places[np.concatenate([bundle.units for bundle in bundles])] = np.arange(table.shape[1])
        for node in (node for node in layout.mixing if layout.levels[node.name] == level):
            inputs, outputs = (table[:, places[side]] for side in layout.sides(node))
            found[node.name] = inputs, outputs
    return found


def on_simplex(key: str) -> bool:
    """Whether a variable is an assignment itself, and not its logits."""
    return key.startswith(PREFIX) and key.endswith("/q")


def along_simplex(assignment: jax.Array, gradient: jax.Array, rate: Any) -> jax.Array:
    """The reduced gradient, whose columns sum to 0, shortened so that a step at `rate` stays on the simplex."""
    largest = jax.nn.one_hot(assignment.argmax(0), len(assignment), axis=0, dtype=bool)
    direction = gradient - jnp.sum(gradient, 0, where=largest, keepdims=True)
    direction = jnp.where((assignment <= _LEAST) & (direction > 0), 0, direction)
    direction = jnp.where(largest, -direction.sum(0, keepdims=True), direction)
    room = jnp.where(direction > 0, assignment / direction, 1).min(0, keepdims=True)
    return jnp.where(room < rate, direction * room / rate, direction)


def onto_simplex(assignment: jax.Array) -> jax.Array:
    """The nearest valid assignment, in which no share is quite 0."""
    raised = jnp.maximum(assignment, _LEAST)
    return raised / raised.sum(0, keepdims=True)


def stored(layout: Layout, tensors: Mapping[str, np.ndarray]) -> Soft:
    """The assignments in a checkpoint's `group/...` tensors: ours, or those of the published scripts."""
    given = soft({f"params/{name.removesuffix(':0')}": value for name, value in tensors.items()})
    by_unit = {
        level: np.full((layout.tree.count(level), layout.coupling.count), np.nan)
        for level in range(len(layout.tree.levels))
    }
    ours = {bundle.name: (bundle.level, bundle.units) for bundle in layout.bundles}
    for name, value in given.items():
        level, units = ours.get(name) or _published(layout, name)
        if level not in by_unit or value.shape != (layout.tree.count(level), len(units)):
            raise JaxresError(
                f"The source's assignment {name} has {len(value)} groups of {value.shape[-1]} channels, which does not "
                "fit --groups. Give the --groups that it was trained with, or --grouping to choose new ones."
            )
        by_unit[level][:, units] = value
    found = {bundle.name: by_unit[bundle.level][:, bundle.units] for bundle in layout.bundles}
    if lacking := [name for name, value in found.items() if not np.isfinite(value).all()]:
        raise JaxresError(
            f"The source has no assignment for {some(lacking, 3)}. Give the --groups that it was trained with."
        )
    return found


def _published(layout: Layout, name: str) -> tuple[int, np.ndarray]:
    """The level and the units of `split_q1`, `split_p2`, `split_r21` or, in a bottleneck, `split_r212`."""
    match = re.fullmatch(r"split_([pqr])([123])(\d?)(\d?)", name)
    level = int(match[2]) - 1 if match else -1
    nodes = [node for node in layout.nodes if layout.levels[node.name] == level]
    if match and nodes and match[1] != "r":
        return level, layout.sides(nodes[0])[match[1] == "q"]
    path = match and f"/block{int(match[3] or 0) - 1}/conv{match[4] or 1}"
    node = next((node for node in nodes if path and node.name.endswith(path)), None)
    return (level, layout.sides(node)[1]) if node else (-1, np.zeros(0, int))


def hardened(layout: Layout, assignments: Soft) -> np.ndarray:
    """Each unit's likeliest group, or -1 outside the split. An empty group takes the unit that minds least."""
    groups = np.full(layout.coupling.count, -1)
    for bundle in layout.bundles:
        shares = np.asarray(assignments[bundle.name])
        own = shares.argmax(0)
        for empty in sorted(set(range(len(shares))) - set(own.tolist())):
            if (spare := np.bincount(own)[own] > 1).any():
                own[np.where(spare, shares[empty] - shares.max(0), -np.inf).argmax()] = empty
        groups[bundle.units] = own
    return groups
