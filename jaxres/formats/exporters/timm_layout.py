"""A network's tensors as timm and torchvision keep them, if they would compute the same with them."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxres import layers
from jaxres.errors import JaxresError
from jaxres.formats.dialects import timm
from jaxres.formats.dialects.dialect import Dialect
from jaxres.formats.tensor_file import TensorFile
from jaxres.graph.graph import Graph, Node
from jaxres.layers import window
from jaxres.surgery.tensors import Entry

_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_DEEP_STEM = {
    **{"stem/conv": "conv1.0", "stem/norm": "conv1.1", "stem/conv2": "conv1.3", "stem/norm2": "conv1.4"},
    **{"stem/conv3": "conv1.6", "stem/norm3": "bn1"},
}
_OUTER = {
    "stem/conv": "conv1",
    "stem/norm": "bn1",
    "stem/conv_pool": "maxpool.0",
    "stem/norm_pool": "maxpool.1",
    "head": "fc",
}
_INNER = {
    **{f"conv{n}": f"conv{n}" for n in (1, 2, 3)},
    **{f"norm{n}": f"bn{n}" for n in (1, 2, 3)},
    **{
        "shortcut/conv": "downsample.0",
        "shortcut/norm": "downsample.1",
        "se/reduce": "se.fc1",
        "se/expand": "se.fc2",
    },
}
_POOLED = {"shortcut/conv": "downsample.1", "shortcut/norm": "downsample.2"}
_V2_DEEP_STEM = {
    "stem/conv": "stem.conv1",
    "stem/norm": "stem.norm1",
    "stem/conv2": "stem.conv2",
    "stem/norm2": "stem.norm2",
    "stem/conv3": "stem.conv3",
}
_V2_OUTER = {"stem/conv": "stem.conv", "norm": "norm", "head": "head.fc"}
_V2_INNER = {f"{kind}{n}": f"{kind}{n}" for kind in ("conv", "norm") for n in (1, 2, 3)} | {
    "shortcut/conv": "downsample.conv"
}


class NotTimmError(Exception):
    """Says how a network differs from all of timm's."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """A PyTorch state dict.

    Attributes:
        names: the name of each of our keys.
        arguments: those of `timm.create_model` that differ from its defaults and that shapes do not show.
    """

    tensors: dict[str, np.ndarray]
    names: dict[str, str]
    arguments: dict[str, Any]


def convert(graph: Graph | None, variables: Mapping[str, np.ndarray]) -> Layout:
    """Renames the variables, and checks that the network which timm's dialect finds in them is this one."""
    if graph is None or not {"stem/conv", "stage1/block0/conv1"} <= graph.by_name.keys():
        raise NotTimmError("it is not a ResNet")
    preact = "norm" in graph.by_name
    _refuse_extras(graph, preact)
    tensors, names = {}, {}
    for key, array in variables.items():
        path, _, leaf = key.partition("/")[2].rpartition("/")
        layer = _layer_name(graph, path, preact)
        if (
            leaf == "kernel" and array.ndim == 2 and layer != "fc"
        ):  # The other dense layers are 1x1 convolutions.
            array = array[None, None]
        names[key] = f"{layer}.{_LEAVES[leaf]}"
        tensors[names[key]] = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        if leaf == "mean":
            tensors[f"{layer}.num_batches_tracked"] = np.zeros((), np.int64)

    difference = ""
    for arguments in _arguments(graph):
        difference = _difference(
            graph, _rebuilt(timm.RESNET_V2 if preact else timm.RESNET, tensors, arguments)
        )
        if not difference:
            return Layout(tensors, names, arguments)
    raise NotTimmError(difference)


def _refuse_extras(graph: Graph, preact: bool) -> None:
    """What the dialect accepts in a file, though none of timm's networks has it."""
    for node in graph.nodes:
        layer = node.layer
        if isinstance(layer, layers.Conv | layers.Dense) and layer.bias != isinstance(layer, layers.Dense):
            raise NotTimmError(f"{node.name} has {'a' if layer.bias else 'no'} bias")
        if isinstance(layer, layers.BatchNorm) and not (layer.scale and layer.bias):
            raise NotTimmError(f"{node.name} lacks a scale or a bias")
        if isinstance(layer, layers.Pad) and any(layer.channels):
            raise NotTimmError(f"{node.name} is a shortcut without weights")
        projection = node.name.endswith("/shortcut/conv")
        if projection and not preact and node.name.removesuffix("conv") + "norm" not in graph.by_name:
            raise NotTimmError(f"{node.name} has no norm")
    if window.pair(graph.by_name["stem/conv"].layer.settings().get("stride", 1)) != (2, 2):
        raise NotTimmError("its stem does not halve the image")
    stages = {node.name.partition("/")[0] for node in graph.nodes if node.name.startswith("stage")}
    if len(stages) != 4 and not preact:
        raise NotTimmError("it does not have four stages")


def _layer_name(graph: Graph, path: str, preact: bool) -> str:
    if match := re.fullmatch(r"stage(\d+)/block(\d+)/(.+)", path):
        stage, block, part = match.groups()
        start = f"stages.{int(stage) - 1}.blocks.{block}." if preact else f"layer{stage}.{block}."
        pooled = any(name.endswith("/shortcut/pool") for name in graph.by_name)
        table = _V2_INNER if preact else _INNER | (_POOLED if pooled else {})
    else:
        start, part = "", path
        outer, deep = (_V2_OUTER, _V2_DEEP_STEM) if preact else (_OUTER, _DEEP_STEM)
        table = outer | (deep if "stem/conv3" in graph.by_name else {})
    if part not in table:
        raise NotTimmError(f"they have no place for {path}")
    return start + table[part]


def _arguments(graph: Graph) -> Iterator[dict[str, Any]]:
    """The arguments with which timm might build this graph."""
    kinds = (node.layer.kind for node in graph.nodes if isinstance(node.layer, layers.Activation))
    kind = next(kinds, "relu")
    arguments = {} if kind == "relu" else {"act_layer": kind}
    if any(window.pair(node.layer.settings().get("dilation", 1)) != (1, 1) for node in graph.nodes):
        yield from (arguments | {"output_stride": stride} for stride in (16, 8))
    else:
        yield arguments


def _rebuilt(dialect: Dialect, tensors: Mapping[str, np.ndarray], arguments: Mapping[str, Any]) -> Graph:
    file = TensorFile("safetensors", {name: Entry.of(array) for name, array in tensors.items()}, True)
    translated, options = dialect.translate(file, "")
    found = dict(translated.values())
    given = {
        "activation": arguments.get("act_layer", "relu"),
        "output_stride": arguments.get("output_stride"),
    }
    try:
        return dialect.build(found, options | dict(dialect.conventions(file, found).options) | given)[0]
    except JaxresError as error:
        raise NotTimmError(str(error).rstrip(".")) from error


def _difference(ours: Graph, theirs: Graph) -> str:
    """The first layer of ours that computes something else, whatever layers without weights are called."""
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
