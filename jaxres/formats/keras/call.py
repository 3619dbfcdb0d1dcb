"""One call of a Keras layer, and the values that pass between calls."""

import collections
import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

from jaxres.entry import Entry
from jaxres.errors import some
from jaxres.formats.common.composer import Composer, require
from jaxres.layers.base import Layer

_WIDEST_WINDOW = 4096


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A node, as Keras sees it.

    Attributes:
        rank: in Keras, with the batch axis. A map of one pixel has 4 there, and may be a vector here.
        softmax: whether Keras has its softmax, which is left out of the graph.
    """

    node: str
    rank: int = 4
    softmax: bool = False


@dataclasses.dataclass(frozen=True)
class Pixels:
    """The image before the first layer that is more than preprocessing.

    Attributes:
        bands: for each channel, the image's channel that it comes from, a factor and then an offset.
        geometry: the fields of `Preprocessing` that a layer has set.
    """

    bands: tuple[tuple[int, float, float], ...]
    geometry: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rank: int = 4


class Weights:
    """A file's tensors by layer. Each layer's can be taken once."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.taken: set[str] = set()
        self._layers: dict[str, dict[str, Entry]] = collections.defaultdict(dict)
        self._by_name = collections.defaultdict(list)
        for name, entry in entries.items():
            owner, _, leaf = name.rpartition("/")
            self._layers[owner][leaf] = entry
        for owner in self._layers:
            self._by_name[owner.rpartition("/")[2]].append(owner)

    def take(self, path: str, leaves: list[str]) -> list[Entry]:
        """The tensors of a layer that must have exactly these."""
        namesakes = self._by_name.get(path.rpartition("/")[2], [])
        if path not in self._layers and len(namesakes) == 1:
            (path,) = namesakes  # Before Keras 2.2.3 a config did not name a nested Sequential.
        require(path not in self.taken, "the weights are used twice, and jaxres cannot tie weights")
        self.taken.add(path)
        found = self._layers.get(path, {})
        held = some(list(found)) or "nothing"
        require(found.keys() == set(leaves), f"{some(leaves)} are needed, and the file holds {held}")
        return [found[leaf] for leaf in leaves]


@dataclasses.dataclass(frozen=True)
class Call:
    """A layer with what it is called on.

    Attributes:
        config: the layer's settings and the call's keywords.
        arguments: tensors, and an operation's constants.
        first: whether the network's maps have their channels first.
    """

    net: Composer
    stored: Weights
    path: str
    kind: str
    config: Mapping[str, Any]
    arguments: list[Any]
    first: bool

    @property
    def tensors(self) -> list[Any]:
        """The arguments that are no constants."""
        return [item for item in self.arguments if isinstance(item, Tensor | Pixels)]

    @property
    def x(self) -> Any:
        """The only tensor."""
        require(len(self.tensors) == 1, f"there are {len(self.tensors)} inputs")
        return self.tensors[0]

    @property
    def map(self) -> str:
        """The node of the only tensor, for a layer that works along its height and width."""
        agrees = (self.config.get("data_format") == "channels_first") == self.first
        require(self.x.rank == 4 and agrees, "the input is no map with the axes that the layer expects")
        return str(self.x.node)

    @property
    def channels(self) -> int:
        """The width of the only tensor."""
        return len(self.x.bands) if isinstance(self.x, Pixels) else self.net.shapes[self.x.node][-1]

    def add(self, layer: Layer, tensors: Mapping[str, Entry] | None = None) -> Tensor:
        """Applies one of our layers to the only tensor."""
        return Tensor(self.net.add(self.path, layer, [self.x.node], tensors), self.x.rank)

    def on(self, x: Tensor, **changes: Any) -> "Call":
        """The call with another input."""
        return dataclasses.replace(self, arguments=[x], **changes)

    def weights(self, **wanted: Any) -> dict[str, Entry]:
        """The layer's tensors by leaf, which must be those whose keyword is true."""
        leaves = [leaf for leaf, present in wanted.items() if present]
        return dict(zip(leaves, self.stored.take(self.path, leaves), strict=True))

    def pair(self, name: str, default: Any = 1) -> tuple[int, int]:
        """A setting for height and width."""
        value = self.config.get(name) or default
        height, width = map(operator.index, value if isinstance(value, list | tuple) else (value, value))
        require(0 < min(height, width) <= max(height, width) <= _WIDEST_WINDOW, f"{name} is {value}")
        return height, width

    def require_channel_axis(self) -> None:
        """Refuses a layer whose `axis` is another."""
        axis, rank = self.config.get("axis", -1), self.tensors[0].rank
        axes = [n % rank for n in (axis if isinstance(axis, list) else [axis])]
        require(axes == [1 if self.first else rank - 1], f"axis {axis} is not that of the channels")
