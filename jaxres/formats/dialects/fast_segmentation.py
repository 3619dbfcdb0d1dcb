"""PSPNet and ICNet as oandrienko's fast-semantic-segmentation writes them, on a TF-slim ResNet."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxres import layers
from jaxres.architectures.resnet import ResNet, Style
from jaxres.architectures.segmentation import ICNet, PSPNet
from jaxres.entry import Entry
from jaxres.errors import JaxresError
from jaxres.formats.common import assemble
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.dialects import slim
from jaxres.formats.dialects.dialect import Conventions, Dialect
from jaxres.graph import weights
from jaxres.graph.graph import Graph
from jaxres.graph.trace import trace
from jaxres.preprocessing import Preprocessing

_SHARED = "SharedFeatureExtractor/resnet_v1_{depth}/"
_INPUT = Preprocessing((1025, 2049), 1.0, squash=True, mean=(123.68, 116.779, 103.939), std=(1.0,) * 3)
_RATES = {"stage3": 2, "stage4": 4}
"""These stages state a rate, which multiplies the one that slim's output stride gives them."""


def _units(paths: Mapping[str, str]) -> dict[str, str]:
    parts = {"": "conv", "/BatchNorm": "norm"}
    return {scope + end: f"{path}/{part}" for scope, path in paths.items() for end, part in parts.items()}


def _numbered(name: str, number: int) -> str:
    return f"{name}_{number}" if number else name


def _fusion(scope: str, path: str, aux: str) -> dict[str, str]:
    units = _units({f"{scope}/DilatedConv": f"{path}/coarse", f"{scope}/Conv": f"{path}/fine"})
    return units | {f"{scope}/AuxOutput": aux}


_COMMON = {
    **{_SHARED + name: path for name, path in slim.V1.layers.items() if name != "logits"},
    "Predictions/Conv": "head",
}
_PSPNET = {
    **_units({f"PSPModule/{_numbered('Conv', i)}": f"pyramid/level{i + 1}" for i in range(4)}),
    **_units({"PSPModule/Conv_4": "pyramid/out"}),
    "AuxPredictions/AuxOutput": "aux_head",
}
_ICNET = {
    **_units({"FastPSPModule/Conv": "pyramid/out"}),
    **_units({_numbered("Conv", i): f"detail/unit{i + 1}" for i in range(4)}),
    # An earlier version numbered the first fusion, and kept each auxiliary head inside its fusion.
    **_fusion("CascadeFeatureFusion_0", "fusion1", "aux_head"),
    **_fusion("CascadeFeatureFusion", "fusion1", "aux_head"),
    **_fusion("CascadeFeatureFusion_1", "fusion2", "aux_head_1"),
    "AuxOutput": "aux_head",
    "AuxOutput_1": "aux_head_1",
}


def _conventions(_: Any, tensors: Tensors) -> Conventions:
    assumed = {"mean": f"the input is {_INPUT}"}
    return Conventions({}, _INPUT, imagenet=False, assumed=assumed)


def _build(tensors: Tensors, _: Mapping[str, Any]) -> tuple[Graph, dict[str, Entry]]:
    """An auxiliary head that pruning forgot keeps its shape, so that the file opens and a rule can skip it."""
    if lacking := [path for path in ("stem/conv", "head") if f"params/{path}/kernel" not in tensors]:
        raise JaxresError(f"it lacks {lacking[0]}")
    stem, head = (tensors[f"params/{path}/kernel"].shape for path in ("stem/conv", "head"))
    backbone = ResNet(
        assemble.stage_widths(tensors), 0, stem[-1:], stem_pool="same", project_first=True,
        style=Style(stride="end"), parent=None,
    )  # fmt: skip
    fields: dict[str, Any] = {"aux": "params/aux_head/kernel" in tensors, "parent": None}
    if "params/pyramid/level1/conv/kernel" in tensors:
        module: Any = PSPNet(backbone, head[-1], aux_stage="stage2", **fields)
    else:
        module = ICNet(backbone, head[-1], **fields)
    graph = assemble.fit(trace(module, 3), tensors)
    graph = graph.with_nodes(
        *(
            node.changed(dilation=node.layer.settings()["dilation"] * _RATES[stage])
            for node in graph.nodes
            if (stage := node.name.split("/")[0]) in _RATES and node.name.endswith("/conv2")
            if isinstance(node.layer, layers.Conv)
        )
    )
    declared = weights.declared(graph, _INPUT.size)
    forgotten = {
        key: entry
        for key, entry in tensors.items()
        if key.startswith("params/aux_head") and key in declared and entry.shape != declared[key].shape
    }
    fitting = {key: dataclasses.replace(entry, shape=declared[key].shape) for key, entry in forgotten.items()}
    return graph, assemble.check(graph, {**tensors, **fitting}, _INPUT.size) | forgotten


DIALECTS = tuple(
    Dialect(name, anchor, _COMMON | own, _conventions, slim.V1.leaves, {"block": 1}, build=_build)
    for name, anchor, own in (
        ("pspnet", "PSPModule/Conv_4/weights", _PSPNET),
        ("icnet", "FastPSPModule/Conv/weights", _ICNET),
    )
)
