"""Adding and removing single nodes."""

import dataclasses
from collections.abc import Collection

from jaxres.graph.graph import Graph, Node
from jaxres.layers.base import Layer


def without(graph: Graph, names: Collection[str]) -> Graph:
    """The graph in which whatever read these nodes reads their inputs."""
    instead: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(instead.get(name, name) for name in node.inputs)
        if node.name in names:
            instead[node.name] = inputs[0]
        else:
            nodes.append(node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs))
    outputs, taps = ({k: instead.get(v, v) for k, v in ends.items()} for ends in (graph.outputs, graph.taps))
    return Graph(graph.inputs, tuple(nodes), outputs, taps)


def inserted(graph: Graph, name: str, layer: Layer, source: str, reader: str | None = None) -> Graph:
    """The graph with a new node between `source` and one of its readers, or else all of them."""
    nodes, new = [], Node(name, layer.clone(parent=None), (source,))
    for node in graph.nodes:
        nodes += [new] * (node.name == reader)
        nodes.append(rewired(node, source, name) if reader in (None, node.name) else node)
        nodes += [new] * (reader is None and node.name == source)
    if reader:
        return dataclasses.replace(graph, nodes=tuple(nodes))
    outputs = {output: name if end == source else end for output, end in graph.outputs.items()}
    taps = {
        path: name if end == source and name.startswith(f"{path}/") else end
        for path, end in graph.taps.items()
    }
    return Graph(graph.inputs, tuple(nodes), outputs, taps)


def rewired(node: Node, old: str, new: str) -> Node:
    """The node, reading `new` wherever it read `old`."""
    if old not in node.inputs:
        return node
    return dataclasses.replace(node, inputs=tuple(new if name == old else name for name in node.inputs))


def in_order(graph: Graph) -> Graph:
    """The nodes that the outputs need, each after those that it reads, and otherwise as they were."""
    placed: dict[str, Node] = {}

    def place(name: str) -> None:
        if name in graph.by_name and name not in placed:
            for source in graph.by_name[name].inputs:
                place(source)
            placed[name] = graph.by_name[name]

    for name in graph.by_name:
        place(name)
    return dataclasses.replace(graph, nodes=tuple(placed.values())).slice(graph.outputs)
