"""The variables that a graph needs, and what it costs."""

import collections
import math
from typing import Any

import numpy as np
from flax import traverse_util

from jaxres.graph.graph import Graph
from jaxres.layers.base import Weight


def declared(graph: Graph, size: tuple[int, int]) -> dict[str, Weight]:
    """Every variable by its key, such as `params/stem/conv/kernel`. Only `Flatten` makes `size` matter."""
    shapes = graph.shapes(size)
    return {
        f"{weight.collection}/{node.name}/{name}": weight
        for node in graph.nodes
        for name, weight in node.layer.weights(*(shapes[source] for source in node.inputs)).items()
    }


def random_variables(graph: Graph, size: tuple[int, int], seed: int) -> dict[str, Any]:
    """Starting values, drawn by numpy: `module.init` would compile a program for each shape."""
    rng = np.random.default_rng(seed)
    flat = {}
    for key, weight in declared(graph, size).items():
        flat[key] = np.full(weight.shape, weight.fill, np.float32)
        if weight.std:
            flat[key] += weight.std * rng.standard_normal(weight.shape, np.float32)
    return traverse_util.unflatten_dict(flat, sep="/")


def count_macs(graph: Graph, size: tuple[int, int]) -> int:
    """Multiply-adds of the convolutions and dense layers that give the main output for one image."""
    main = next(iter(graph.outputs))
    graph = graph.slice({main: main})
    shapes = graph.shapes(size)
    return sum(node.layer.macs(*(shapes[source] for source in node.inputs)) for node in graph.nodes)


def parts(graph: Graph, size: tuple[int, int]) -> list[dict[str, Any]]:
    """The output shape and the parameter count of each top-level path."""
    counts: dict[str, int] = collections.Counter()
    for key, weight in declared(graph, size).items():
        counts[key.split("/")[1]] += math.prod(weight.shape) * (weight.collection == "params")
    shapes = {
        name.split("/")[0]: shape for name, shape in graph.shapes(size).items() if name in graph.by_name
    }
    return [{"path": path, "output": list(shape), "params": counts[path]} for path, shape in shapes.items()]
