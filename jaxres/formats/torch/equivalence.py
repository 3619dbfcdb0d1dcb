"""Whether two graphs compute the same from the same weights, in inference."""

from typing import Any

import numpy as np

from jaxres import layers
from jaxres.graph.graph import Graph, Node
from jaxres.layers import window


def difference(ours: Graph, theirs: Graph) -> str:
    """The first layer of ours that computes something else, whatever layers without weights are called.

    Returns an empty text if there is none.
    """
    known: dict[Any, int] = {}
    expected, found = _computations(theirs, known), _computations(ours, known)
    if found[next(iter(ours.outputs.values()))] == expected[next(iter(theirs.outputs.values()))]:
        return ""
    shared = set(expected.values())
    node = next((node for node in ours.nodes if found[node.name] not in shared), ours.nodes[-1])
    other = _settings(theirs.by_name[node.name]) if node.name in theirs.by_name else {}
    differing = [name for name, value in _settings(node).items() if other.get(name, value) != value]
    return f"{node.name} has another {' and '.join(differing)}" if differing else f"it differs at {node.name}"


def _computations(graph: Graph, known: dict[Any, int]) -> dict[str, int]:
    """A number for each node, equal in two graphs where the same is computed from the same weights."""
    numbers, shapes = dict.fromkeys(graph.inputs, -1), graph.shapes()
    for node in graph.nodes:
        inputs = [numbers[name] for name in node.inputs]
        if isinstance(node.layer, layers.Dropout):
            numbers[node.name] = inputs[0]
            continue
        weighted = node.layer.weights(*(shapes[name] for name in node.inputs))
        inputs = sorted(inputs) if isinstance(node.layer, layers.Add | layers.Multiply) else inputs
        what = (type(node.layer), node.name if weighted else "", *_settings(node).items(), *inputs)
        numbers[node.name] = known.setdefault(what, len(known))
    return numbers


def _settings(node: Node) -> dict[str, Any]:
    """The settings that matter in inference, in one spelling."""
    settings = node.layer.settings()
    settings.pop("momentum", None)
    if settings.get("kind") != "leaky_relu":
        settings.pop("slope", None)
    if "epsilon" in settings:  # Some formats keep it in float32.
        settings["epsilon"] = np.float32(settings["epsilon"])
    settings |= {
        name: window.pair(settings[name]) for name in ("kernel", "stride", "dilation") if name in settings
    }
    if "padding" in settings:
        geometry = (settings["kernel"], settings["stride"], settings["padding"], settings.get("dilation", 1))
        settings["padding"] = tuple(window.resolve((n, n), *geometry) for n in (224, 225))
    return settings
