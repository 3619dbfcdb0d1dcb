"""A network that was found in a file."""

import dataclasses
from collections.abc import Mapping

from jaxres.entry import Entry
from jaxres.formats.dialects.dialect import Conventions
from jaxres.graph.graph import Graph


@dataclasses.dataclass(frozen=True)
class Network:
    """A graph and its tensors.

    Attributes:
        dialect: the dialect's name, or the format's for a file that carries its graph.
        tensors: by our keys, in the shapes that the graph declares.
        others: the file's other names.
        origins: the file's name of each key, where the dialect goes by names.
    """

    dialect: str
    graph: Graph
    tensors: Mapping[str, Entry]
    conventions: Conventions
    others: list[str]
    origins: Mapping[str, str] = dataclasses.field(default_factory=dict)
