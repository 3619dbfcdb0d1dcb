"""What a checkpoint holds, without reading its tensors."""

import collections
import math
from typing import Any

from jaxres import files, paths
from jaxres.formats.source import open_source
from jaxres.graph import weights
from jaxres.graph.graph import Graph
from jaxres.settings import Hints


def inspect(location: files.Location, hints: Hints) -> dict[str, Any]:
    """The facts that `jaxres inspect` prints."""
    source = open_source(location, hints)
    graph, preprocessing, stored = source.graph, source.bundle.preprocessing, source.stored.entries
    facts: dict[str, Any] = {
        "format": source.format,
        "tensors": len(stored),
        "entries": [
            {"name": name, "shape": list(stored[name].shape), "dtype": str(stored[name].dtype)}
            for name in sorted(stored, key=paths.natural_order)
        ],
    }
    facts |= {"lacking": source.lacking} if source.lacking else {}
    if graph is None or preprocessing is None:
        return facts | {"problem": source.problem}
    parts = _parts(graph, preprocessing.size)
    return facts | {
        "dialect": source.dialect,
        "params": sum(part["params"] for part in parts),
        "macs": weights.count_macs(graph, preprocessing.size),
        "classes": source.bundle.classes or [str(index) for index in range(graph.classes)],
        "input": str(preprocessing),
        "assumptions": list(source.assumptions),
        "unused": list(source.unused),
        "parts": parts,
    }


def _parts(graph: Graph, size: tuple[int, int]) -> list[dict[str, Any]]:
    """The output shape and the parameter count of each top-level path."""
    counts: dict[str, int] = collections.Counter()
    for key, weight in weights.declared(graph, size).items():
        counts[key.split("/")[1]] += math.prod(weight.shape) * (weight.collection == "params")
    shapes = {
        name.split("/")[0]: shape for name, shape in graph.shapes(size).items() if name in graph.by_name
    }
    return [{"path": path, "output": list(shape), "params": counts[path]} for path, shape in shapes.items()]
