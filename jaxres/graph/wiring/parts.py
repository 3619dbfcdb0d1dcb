"""A ResNet's blocks, as our paths show them."""

import dataclasses
import re

from jaxres import layers
from jaxres.graph.graph import Graph, Node
from jaxres.layers import window


@dataclasses.dataclass(frozen=True)
class Block:
    """One residual block.

    Attributes:
        convs: those of its branch.
        branch: the last node of that.
        shortcut: the nodes from `source` to the sum.
        source: what the shortcut reads.
    """

    path: str
    convs: tuple[Node, ...]
    branch: str
    shortcut: tuple[Node, ...]
    source: str

    @property
    def add(self) -> str:
        """The sum."""
        return f"{self.path}/add"

    @property
    def stage(self) -> str:
        """Such as `stage2`."""
        return self.path.partition("/")[0]

    @property
    def stride(self) -> int:
        """How many times it shrinks the map."""
        return max(map(stride_of, (*self.convs, *self.shortcut)))

    @property
    def first_spatial(self) -> Node:
        """Its first convolution that is larger than 1x1."""
        return next((c for c in self.convs if c.layer.settings()["kernel"] != 1), self.convs[0])

    def of_shortcut(self, *kinds: type) -> list[Node]:
        """The shortcut's layers of these kinds."""
        return [node for node in self.shortcut if isinstance(node.layer, kinds)]


def stride_of(node: Node) -> int:
    """1 for a layer that has none."""
    return window.pair(getattr(node.layer, "stride", 1))[0]


def blocks(graph: Graph) -> list[Block]:
    """In order. A network with other paths has none."""
    found, places = [], {name: place for place, name in enumerate(graph.by_name)}
    for add in graph.nodes:
        path = add.name.removesuffix("/add")
        if not re.fullmatch(r"stage\d+/block\d+", path) or len(add.inputs) != 2:
            continue
        own = (graph.by_name.get(f"{path}/conv{number}") for number in range(1, 6))
        convs = tuple(node for node in own if node and isinstance(node.layer, layers.Conv))
        beside = (f"{path}/shortcut/", f"{path}/subsample")
        *_, branch = sorted(add.inputs, key=lambda name: (not name.startswith(beside), places.get(name, -1)))
        source, shortcut = add.inputs[add.inputs[0] == branch], list[Node]()
        while source.startswith(beside):
            shortcut.insert(0, graph.by_name[source])
            source = shortcut[0].inputs[0]
        found += [Block(path, convs, branch, tuple(shortcut), source)] * bool(convs)
    return found


def block(graph: Graph, path: str) -> Block:
    """One of them."""
    return next(own for own in blocks(graph) if own.path == path)
