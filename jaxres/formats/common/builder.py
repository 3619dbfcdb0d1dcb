"""Building a graph layer by layer, from another framework's."""

import itertools
import re
from collections.abc import Mapping, Sequence

from jaxres import layers
from jaxres.entry import Entry
from jaxres.errors import JaxresError
from jaxres.formats.common import assemble
from jaxres.graph import weights
from jaxres.graph.graph import IMAGE, Graph, Node, frozen
from jaxres.layers.base import Layer, Shape

MOST_LAYERS = 20_000


class Builder:
    """Collects nodes and their tensors. The input is the node `IMAGE`.

    Attributes:
        nodes: by name, in order.
        shapes: each node's shape at the file's own input size.
        tensors: by key, in Flax's axis order.
    """

    def __init__(self, size: tuple[int, int], channels: int) -> None:
        self.size, self.nodes, self.tensors = size, dict[str, Node](), dict[str, Entry]()
        self.shapes: dict[str, Shape] = {IMAGE: (*size, channels)}
        self._counts: dict[str, itertools.count[int]] = {}

    def add(
        self, name: str, layer: Layer, inputs: Sequence[str], tensors: Mapping[str, Entry] | None = None
    ) -> str:
        """Adds a layer with its tensors by leaf name. Returns its node's name: `name`, made plain and unique."""
        if len(self.nodes) >= MOST_LAYERS:
            raise JaxresError(f"it has over {MOST_LAYERS:,} layers")
        name = base = re.sub(r"[^\w.-]+", "_", name).strip("_")[-200:] or "layer"
        while name in self.shapes:
            name = f"{base}_{next(self._counts.setdefault(base, itertools.count(1)))}"
        layer = type(layer)(**{key: frozen(value) for key, value in layer.settings().items()}, parent=None)
        self.shapes[name] = layer.out_shape(*(self.shapes[source] for source in inputs))
        self.nodes[name] = Node(name, layer, tuple(inputs))
        for leaf, entry in (tensors or {}).items():
            self.tensors[f"{'batch_stats' if leaf in ('mean', 'var') else 'params'}/{name}/{leaf}"] = entry
        return name

    def finish(self, output: str) -> tuple[Graph, dict[str, Entry]]:
        """The graph that computes a node, and its tensors, checked against it.

        The node gives `logits` if it is a vector that comes from a dense layer or a convolution with nothing
        but pools and reshapes after it. Otherwise the graph is a backbone.
        """
        node = self.nodes.get(output)
        while node and isinstance(
            node.layer, layers.GlobalPool | layers.AvgPool | layers.Flatten | layers.Scale
        ):
            node = self.nodes.get(node.inputs[0])
        head = len(self.shapes[output]) == 1 and node and isinstance(node.layer, layers.Dense | layers.Conv)
        graph = Graph({IMAGE: (None, None, self.shapes[IMAGE][-1])}, tuple(self.nodes.values()), {}, {})
        graph = graph.slice({"logits" if head else "features": output})
        declared = weights.declared(graph, self.size)
        return graph, assemble.check(
            graph, {k: v for k, v in self.tensors.items() if k in declared}, self.size
        )
