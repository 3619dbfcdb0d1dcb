"""Putting a graph together from a file's layers."""

import dataclasses
from collections.abc import Mapping

from jaxres import layers
from jaxres.entry import Entry
from jaxres.formats.common import assemble
from jaxres.formats.structure.stored import Stored
from jaxres.graph.graph import IMAGE, Graph, Node
from jaxres.layers.base import Layer, Shape


@dataclasses.dataclass
class Draft:
    """A network so far. Each method adds a layer that reads a node, and returns the new node.

    Attributes:
        origins: the file's name of each key.
    """

    inputs: Mapping[str, Shape]
    epsilon: float = 1e-5
    padding: str = "symmetric"
    nodes: list[Node] = dataclasses.field(default_factory=list)
    tensors: dict[str, Entry] = dataclasses.field(default_factory=dict)
    origins: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, name: str, layer: Layer, *inputs: str, stored: Stored | None = None) -> str:
        """Any layer, with the tensors of a stored one."""
        self.nodes.append(Node(name, layer.clone(parent=None), inputs))
        for leaf, entry in stored.tensors.items() if stored else ():
            self.tensors[assemble.key_of(name, leaf)] = entry
        for leaf, origin in stored.names.items() if stored else ():
            self.origins[assemble.key_of(name, leaf)] = origin
        return name

    def conv(self, name: str, x: str, stored: Stored, width: int, stride: int = 1) -> str:
        """A convolution of a map of this width."""
        height, across = stored.tensors["kernel"].shape[:2]
        kernel, groups = height if height == across else (height, across), width // stored.inputs
        layer = layers.Conv(
            stored.outputs, kernel, stride, self.padding, 1, groups, "bias" in stored.tensors, parent=None
        )
        return self.add(name, layer, x, stored=stored)

    def dense(self, name: str, x: str, stored: Stored) -> str:
        """A dense layer, which the file may hold as a 1x1 convolution."""
        self.add(name, layers.Dense(stored.outputs, "bias" in stored.tensors, parent=None), x, stored=stored)
        key = assemble.key_of(name, "kernel")
        self.tensors[key] = self.tensors[key].reshaped((stored.inputs, stored.outputs))
        return name

    def norm(self, name: str, x: str, stored: Stored | None) -> str:
        """A batch norm, if there is one."""
        if stored is None:
            return x
        affine = {leaf: leaf in stored.tensors for leaf in ("scale", "bias")}
        layer = layers.BatchNorm(self.epsilon, scale=affine["scale"], bias=affine["bias"], parent=None)
        return self.add(name, layer, x, stored=stored)

    def act(self, name: str, x: str, kind: str = "relu") -> str:
        """An activation."""
        return self.add(name, layers.Activation(kind, parent=None), x)

    def graph(self, output: str) -> Graph:
        """The graph whose last node is this output. A submodule's output is its last layer's."""
        taps: dict[str, str] = {}
        for node in self.nodes:
            parts = node.name.split("/")
            taps |= {"/".join(parts[:depth]): node.name for depth in range(1, len(parts))}
        return Graph(self.inputs, tuple(self.nodes), {output: self.nodes[-1].name}, taps)


def of_bands(bands: int, epsilon: float, padding: str) -> Draft:
    """One without layers."""
    return Draft({IMAGE: (None, None, bands)}, epsilon, padding)
