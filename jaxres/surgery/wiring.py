"""What equal names and shapes hide when weights go from one graph into another."""

from typing import Any

from jaxres import layers
from jaxres.errors import some
from jaxres.graph.graph import Graph, Node
from jaxres.graph.wiring import choices
from jaxres.layers import window

_SETTINGS = ("stride", "dilation", "epsilon", "standardize", "kind")
_CHOICES = ("shortcut", "block_end", "stem_activation", "first_shortcut_input", "shortcut_input", "shrink")


def biases_to_fold(graph: Graph) -> dict[str, str]:
    """For each convolution without a bias that only a batch norm reads: its bias's key to that norm's mean's."""
    unbiased = (node for node in graph.nodes if isinstance(node.layer, layers.Conv) and not node.layer.bias)
    readers = {node.name: graph.readers(node.name) for node in unbiased}
    return {
        f"params/{name}/bias": f"batch_stats/{found[0].name}/mean"
        for name, found in readers.items()
        if [type(reader.layer) for reader in found] == [layers.BatchNorm]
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
    values = {name: [choices.CHOICES[name].read(graph) for graph in (source, target)] for name in _CHOICES}
    chosen = [
        f"{name} ({theirs}, not {ours})"
        for name, (theirs, ours) in values.items()
        if theirs and ours and theirs != ours
    ]
    return "; ".join([*(f"{name} at {some(paths, 2)}" for name, paths in found.items()), *chosen])


def _behaviour(node: Node, size: tuple[int, ...]) -> dict[str, Any]:
    settings = node.layer.settings()
    found = {name: settings[name] for name in _SETTINGS if name in settings}
    found |= {name: window.pair(found[name]) for name in ("stride", "dilation") if name in found}
    if "epsilon" in found:  # Files store it in float32, and Keras adds a thousandth.
        found["epsilon"] = f"{found['epsilon']:.1e}"
    if "padding" in settings:
        geometry = (settings["kernel"], settings["stride"], settings["padding"], settings.get("dilation", 1))
        found["padding"] = window.resolve(size, *geometry, settings.get("ceil", False))
    return found
