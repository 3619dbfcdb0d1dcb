"""Replay: running a graph as a Flax module."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util

from jaxres.graph.graph import Graph
from jaxres.graph.trace import Traced
from jaxres.layers import options


class Replay(nn.Module):
    """Runs a graph with the layers and the variable paths of the module that it was traced from."""

    graph: Graph

    @nn.compact
    def __call__(self, *inputs: Any, train: bool = False, outputs: Sequence[str] | None = None) -> Any:
        """Returns the main output, or a dict of `outputs`: output names, submodule paths or layer paths."""
        wanted = list(self.graph.outputs)[:1] if outputs is None else outputs
        # Initialisation has to reach the layers that serve only training.
        needed = [*wanted, *self.graph.outputs] if self.is_initializing() else wanted
        results = within(self, self.graph, inputs, train, needed)
        return results[wanted[0]] if outputs is None else {path: results[path] for path in wanted}


def within(
    module: nn.Module, graph: Graph, inputs: Sequence[Any], train: bool, outputs: Sequence[str]
) -> dict[str, Any]:
    """Runs a graph in a module's compact method, as if its layers were the module's own."""
    graph = graph.slice({path: path for path in outputs})
    values = dict(zip(graph.inputs, inputs, strict=True))
    if not any(isinstance(x, Traced) for x in inputs):
        how = options.current()
        graph = how.lowering.rewrite(graph, values, how.frozen_layers if train else graph.by_name)
    for node in graph.nodes:
        scope: Any = module.scope
        for part in node.name.split("/"):
            scope = scope.push(part, reuse=True)
        layer = node.layer.clone(parent=scope)
        values[node.name] = layer(*(values[name] for name in node.inputs), train=train)
    for path, name in graph.taps.items():
        if isinstance(values[name], Traced):
            values[name].tap((*module.path, path))
    return {path: values[graph.outputs[path]] for path in outputs}


def apply_in_training(
    graph: Graph, variables: dict[str, Any], images: jax.Array, key: jax.Array, remat: bool = False
) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    """Returns all named outputs, and the variables that the pass updates, by key.

    With `remat`, each block keeps only its input for the backward pass and is computed again there.
    Blocks are separate pure applies: `nn.remat` around pushed scopes would leak batch statistics.
    """

    def run(part: Graph, variables: dict[str, Any], *inputs: jax.Array) -> Any:
        outputs, updated = Replay(part).apply(
            variables,
            *inputs,
            train=True,
            outputs=list(part.outputs),
            rngs={"dropout": key},
            mutable=["batch_stats"],
        )
        flat = traverse_util.flatten_dict(updated, sep="/")
        return outputs, {
            k: value for k, value in flat.items() if k.split("/", 1)[1].rpartition("/")[0] in part.by_name
        }

    if not remat:
        return run(graph, variables, images)
    values, updates = dict.fromkeys(graph.inputs, images), {}
    for block in _blocks(graph):
        rerun = jax.checkpoint(functools.partial(run, block))
        outputs, updated = rerun(variables, *(values[name] for name in block.inputs))
        values.update(outputs)
        updates.update(updated)
    return {name: values[node] for name, node in graph.outputs.items()}, updates


def _blocks(graph: Graph) -> list[Graph]:
    """Cuts a graph wherever the first two levels of its layers' submodule path change."""
    shapes, blocks = graph.shapes(), []
    last_read = {name: i for i, node in enumerate(graph.nodes) for name in node.inputs}
    last_read |= dict.fromkeys(graph.outputs.values(), len(graph.nodes))
    done = 0
    for _, group in itertools.groupby(graph.nodes, lambda node: node.name.split("/")[:-1][:2]):
        nodes = {node.name: node for node in group}
        done += len(nodes)
        inputs = {name: shapes[name] for node in nodes.values() for name in node.inputs if name not in nodes}
        outputs = {name: name for name in nodes if last_read.get(name, -1) >= done}
        if outputs:
            blocks.append(Graph(inputs, tuple(nodes.values()), outputs, {}))
    return blocks
