"""How much each unit of channels matters."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxres import backends, layers
from jaxres.graph import channels, replay
from jaxres.graph.channels import Coupling
from jaxres.graph.graph import Graph, Node
from jaxres.layers import options
from jaxres.model import Model
from jaxres.surgery import trees


def l1(model: Model, coupling: Coupling) -> np.ndarray:
    """The L1 norm of the filters that make a unit (Li et al., 2017), over the mean of its bundle.

    Batch norm makes a layer's scale arbitrary, so only that ratio can be compared between layers.
    """
    flat, scores = trees.flatten(model.variables), np.zeros(coupling.count)
    for node in channels.linear(coupling.graph):
        kernel = np.abs(np.asarray(flat[f"params/{node.name}/kernel"], np.float32))
        np.add.at(scores, coupling.units[node.name], kernel.reshape(-1, kernel.shape[-1]).sum(0))
    for bundle in coupling.bundles:
        scores[bundle] /= scores[bundle].mean() or 1
    return scores


def fisher(
    model: Model,
    coupling: Coupling,
    batches: Sequence[np.ndarray],
    sensitivity: Callable[..., jax.Array],
    seed: int,
) -> np.ndarray:
    """How far the predictions would move without a unit: their divergence, to second order. It needs no labels.

    Every layer reads its input through a gate of ones, one for each image. The gates' gradients, along a random
    direction that the task's `sensitivity` shapes, give one draw of each unit's effect.
    """
    graph, gates = _gated(
        coupling.graph.slice({"logits": coupling.graph.trained_output}), model.preprocessing.size
    )
    norms = frozenset(node.name for node in graph.nodes if isinstance(node.layer, layers.BatchNorm))
    how = options.Options(backends.lowering(custom_gradients=True, kernels=True), frozen_norms=norms)

    @jax.jit
    def effects(variables: Any, pixels: jax.Array, key: jax.Array) -> list[jax.Array]:
        def moved(ones: list[jax.Array]) -> jax.Array:
            images = model.preprocessing.ready(pixels)
            with options.using(how):
                logits: Any = replay.Replay(graph).apply(variables, images, *ones, train=True)
            return jnp.sum(
                logits * sensitivity(jax.lax.stop_gradient(logits), jax.random.normal(key, logits.shape))
            )

        found: list[jax.Array] = jax.grad(moved)([jnp.ones((len(pixels), *graph.inputs[g])) for g in gates])
        return found

    scores = np.zeros(coupling.count)
    for number, pixels in enumerate(batches):
        total, key = np.zeros((coupling.count, len(pixels))), jax.random.fold_in(jax.random.key(seed), number)
        for name, effect in zip(gates.values(), effects(model.variables, pixels, key), strict=True):
            np.add.at(total, coupling.units[name], np.asarray(effect).T)
        scores += np.square(total).sum(1)
    return scores


def _gated(graph: Graph, size: tuple[int, int]) -> tuple[Graph, dict[str, str]]:
    """The graph without dropout and with the gates as further inputs; and the node that each gate is on."""
    nodes, gates, shapes = [], dict[str, str](), graph.shapes(size)
    for node in graph.nodes:
        if channels.mixes(node) and (read := node.inputs[0]) not in graph.inputs:
            if f"{read}:gate" not in gates:
                gates[f"{read}:gate"] = read
                nodes.append(Node(f"{read}:gated", layers.Multiply(parent=None), (read, f"{read}:gate")))
            node = dataclasses.replace(node, inputs=(f"{read}:gated",))
        nodes.append(node.changed(rate=0.0) if isinstance(node.layer, layers.Dropout) else node)
    inputs = {**graph.inputs, **{gate: shapes[read][-1:] for gate, read in gates.items()}}
    return Graph(inputs, tuple(nodes), graph.outputs, {}), gates
