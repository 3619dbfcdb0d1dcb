"""The graph of a network, and its JSON form."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from jaxres import layers
from jaxres.errors import JaxresError, some, suggestion
from jaxres.layers.base import Layer, Shape

VOCABULARY: dict[str, type[Layer]] = {
    name: getattr(layers, name) for name in layers.__all__ if name != "Layer"
}
IMAGE = "image"
"""The name of a whole network's input."""


@dataclasses.dataclass(frozen=True)
class Node:
    """One layer. `name` is also the path of its variables; `inputs` name graph inputs or earlier nodes."""

    name: str
    layer: Layer
    inputs: tuple[str, ...]

    def changed(self, **settings: Any) -> "Node":
        """The node with some of its layer's settings changed."""
        return dataclasses.replace(self, layer=self.layer.clone(**settings))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A network, for any input size.

    Attributes:
        inputs: each input's shape, with None for height and width.
        nodes: the layers, each after those that it reads.
        outputs: output name to node. The first is the main one; the others serve training.
        taps: submodule path, such as `stage2`, to the node that gives its output.
    """

    inputs: Mapping[str, Shape]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, str]
    taps: Mapping[str, str]

    @functools.cached_property
    def by_name(self) -> dict[str, Node]:
        """The nodes by name."""
        return {node.name: node for node in self.nodes}

    @property
    def classes(self) -> int:
        """The number of logits; 0 for a backbone."""
        return self.shapes()[self.outputs["logits"]][-1] if "logits" in self.outputs else 0

    @property
    def trained_output(self) -> str:
        """The output that a loss sees: the main one, or a segmentation network's before its last resize."""
        return "coarse_logits" if "coarse_logits" in self.outputs else next(iter(self.outputs))

    def resolve(self, path: str) -> str:
        """The node or input that an output name, a submodule path or a layer path stands for."""
        known = {name: name for name in [*self.inputs, *self.by_name]} | {**self.taps, **self.outputs}
        if path.strip("/") not in known:
            top = [name for name in self.taps if "/" not in name]
            raise JaxresError(
                f"The network has no layer '{path}'.{suggestion(path, known)}"
                + (f" Its top-level parts are {some(top, 10)}." if top else "")
            )
        return known[path.strip("/")]

    def slice(self, outputs: Mapping[str, str], inputs: Iterable[str] | None = None) -> "Graph":
        """The part that computes `outputs` (name to path) from `inputs` (paths; by default the graph's)."""
        ends = {name: self.resolve(path) for name, path in outputs.items()}
        starts = list(self.inputs) if inputs is None else [self.resolve(path) for path in inputs]
        needed, kept = set(ends.values()), []
        for node in reversed(self.nodes):
            if node.name in needed and node.name not in starts:
                needed.update(node.inputs)
                kept.append(node)
        if lacking := [name for name in self.inputs if name in needed and name not in starts]:
            raise JaxresError(f"{some(list(outputs))} also needs {some(lacking)}. Cut at a block's output.")
        names = {node.name for node in kept}
        shapes = self.inputs if inputs is None else self.shapes()
        taps = {path: name for path, name in self.taps.items() if name in names}
        return Graph({name: shapes[name] for name in starts}, tuple(reversed(kept)), ends, taps)

    def shapes(self, size: tuple[int, int] | None = None) -> dict[str, Shape]:
        """The shape of every input and node, for images of this (height, width) or of unknown size."""
        shapes = {name: (*size, shape[-1]) if size else shape for name, shape in self.inputs.items()}
        for node in self.nodes:
            shapes[node.name] = node.layer.out_shape(*(shapes[name] for name in node.inputs))
        return shapes

    def readers(self, name: str) -> list[Node]:
        """The nodes that read a node or an input."""
        return [node for node in self.nodes if name in node.inputs]

    def with_nodes(self, *changed: Node) -> "Graph":
        """The graph with these nodes in place of those of the same names."""
        by_name = self.by_name | {node.name: node for node in changed}
        return dataclasses.replace(self, nodes=tuple(by_name.values()))

    def to_json(self) -> dict[str, Any]:
        """Plain data that states every setting."""
        nodes = [
            {
                "name": n.name,
                "layer": type(n.layer).__name__,
                "inputs": n.inputs,
                "settings": n.layer.settings(),
            }
            for n in self.nodes
        ]
        return {
            "inputs": dict(self.inputs),
            "nodes": nodes,
            "outputs": dict(self.outputs),
            "taps": dict(self.taps),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Graph":
        """The inverse of `to_json`."""
        nodes = []
        for node in data["nodes"]:
            if node["layer"] not in VOCABULARY:
                raise JaxresError(f"This version of jaxres has no layer '{node['layer']}'. Upgrade jaxres.")
            settings = {name: frozen(value) for name, value in node["settings"].items()}
            layer = VOCABULARY[node["layer"]](**settings, parent=None)
            nodes.append(Node(node["name"], layer, tuple(node["inputs"])))
        inputs = {name: tuple(shape) for name, shape in data["inputs"].items()}
        return cls(inputs, tuple(nodes), dict(data["outputs"]), dict(data["taps"]))

    # Equal graphs share compiled code, so equality and hash are those of the JSON text.
    @functools.cached_property
    def _text(self) -> str:
        return json.dumps(self.to_json())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} layers, outputs {', '.join(self.outputs)})"


def frozen(value: Any) -> Any:
    """A setting as hashable plain data: lists become tuples, and numpy values become Python's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value
