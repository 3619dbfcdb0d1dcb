"""What equal names and shapes hide when weights go from one graph into another."""

from typing import Any

from jaxres import layers
from jaxres.errors import some
from jaxres.graph.graph import Graph, Node
from jaxres.layers import window

_SETTINGS = ("stride", "dilation", "epsilon", "standardize", "kind")


def biases_to_fold(graph: Graph) -> dict[str, str]:
    """For each convolution without a bias that only a batch norm reads: its bias's key to that norm's mean's."""
    readers: dict[str, list[Node]] = {}
    for node in graph.nodes:
        for name in node.inputs:
            readers.setdefault(name, []).append(node)
    return {
        f"params/{node.name}/bias": f"batch_stats/{readers[node.name][0].name}/mean"
        for node in graph.nodes
        if isinstance(node.layer, layers.Conv) and not node.layer.bias
        if [type(reader.layer) for reader in readers.get(node.name, ())] == [layers.BatchNorm]
    }


def differences(target: Graph, source: Graph, size: tuple[int, int]) -> str:
    """Says where layers of the same name compute something else, as ResNet v1 and v1.5 do; or nothing."""
    found: dict[str, list[str]] = {}
    shapes = target.shapes(size)
    for node in target.nodes:
        other = source.by_name.get(node.name)
        if other and type(other.layer) is type(node.layer):
            ours, theirs = (_behaviour(n, shapes[node.inputs[0]][:2]) for n in (node, other))
            if name := next((name for name in ours if ours[name] != theirs[name]), None):
                found.setdefault(name, []).append(node.name)
    return "; ".join(f"{name} at {some(paths, 2)}" for name, paths in found.items())


def _behaviour(node: Node, size: tuple[int, ...]) -> dict[str, Any]:
    settings = node.layer.settings()
    found = {name: settings[name] for name in _SETTINGS if name in settings}
    found |= {name: window.pair(found[name]) for name in ("stride", "dilation") if name in found}
    if "epsilon" in found:
        found["epsilon"] = (
            f"{found['epsilon']:.1e}"  # Files store it in float32, and Keras adds a thousandth.
        )
    if "padding" in settings:
        geometry = (settings["kernel"], settings["stride"], settings["padding"], settings.get("dilation", 1))
        found["padding"] = window.resolve(size, *geometry, settings.get("ceil", False))
    return found
