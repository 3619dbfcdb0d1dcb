"""tensorpack's ImageNet ResNets: those that it trained, and those that it converted from Caffe."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxres.entry import Entry
from jaxres.formats.common import assemble
from jaxres.formats.common.tensor_file import TensorFile
from jaxres.formats.dialects.dialect import Conventions, Dialect, Variant
from jaxres.graph.graph import Graph, Node
from jaxres.preprocessing import Preprocessing

_UNIT, _BLOCK = "group{stage}/block{block}", "stage{stage}/block{block}"
_FIRST = "stage1/block0"
_SAME = {"padding": "same", "stem_pool": "same"}
_OWN_INPUT = Preprocessing(
    mean=(103.53, 116.28, 123.675), std=(57.375, 57.12, 58.395), channels="bgr", interpolation="bicubic"
)
_CAFFE_INPUT = Preprocessing(mean=(103.0626, 115.9029, 123.1516), std=(1.0,) * 3, channels="bgr")
_PREACT = {
    "conv0/bn": _FIRST + "/norm1",  # `_build` moves it back into the stem.
    _UNIT + "/preact/bn": _BLOCK + "/norm1",
    _UNIT + "/conv1/bn": _BLOCK + "/norm2",
    _UNIT + "/conv2/bn": _BLOCK + "/norm3",
    "group{stage}/bnlast/bn": "stage{stage}/last",
}


class _Trained(Dialect):
    def translate(self, file: TensorFile, prefix: str) -> tuple[dict[str, tuple[str, Entry]], dict[str, Any]]:
        """Only a conversion has a bias in its stem, which therefore decides for that dialect."""
        translated, options = super().translate(file, prefix)
        return {name: to for name, to in translated.items() if to[0] != "params/stem/conv/bias"}, options


def _conventions(file: TensorFile, tensors: Mapping[str, Entry]) -> Conventions:
    assumed = {"mean": f"the input is {_OWN_INPUT}"}
    if "params/stage1/block0/conv3/kernel" in tensors and not any(
        re.search("/(se|last)/", key) for key in tensors
    ):
        assumed["dialect"] = (
            "tensorpack trained the weights; its conversions from Caffe are 'tensorpack-caffe'"
        )
    return Conventions(_SAME, _OWN_INPUT, assumed=assumed)


def _caffe_conventions(file: TensorFile, tensors: Mapping[str, Entry]) -> Conventions:
    assumed = {
        "dialect": "the weights were converted from Caffe, as the stem has a bias",
        "mean": f"the input is {_CAFFE_INPUT}",
    }
    return Conventions(_SAME | {"stride": "v1"}, _CAFFE_INPUT, assumed=assumed)


def _build(tensors: Mapping[str, Entry], options: Mapping[str, Any]) -> tuple[Graph, dict[str, Entry]]:
    if not options.get("preact"):
        return assemble.assemble(tensors, options)

    def following(match: re.Match[str]) -> str:
        """The norm that ends a group is the one with which we begin the next stage, or the head."""
        block = f"stage{int(match[1]) + 1}/block0"
        return f"{block}/norm1" if f"params/{block}/conv1/kernel" in tensors else "norm"

    moved = {re.sub(r"stage(\d+)/last", following, key): entry for key, entry in tensors.items()}
    graph, fitted = assemble.assemble(moved, options)
    renamed = {key.replace(f"/{_FIRST}/norm1/", "/stem/norm/"): entry for key, entry in fitted.items()}
    return _activated_before_pool(graph), renamed


def _activated_before_pool(graph: Graph) -> Graph:
    """Moves the first block's pre-activation to where a plain ResNet's stem has its own."""
    conv, pool, norm, act, *rest = graph.nodes
    stem = (
        conv,
        Node("stem/norm", norm.layer, (conv.name,)),
        Node("stem/act", act.layer, ("stem/norm",)),
        Node(pool.name, pool.layer, ("stem/act",)),
    )
    body = (
        dataclasses.replace(
            node, inputs=tuple(pool.name if name == act.name else name for name in node.inputs)
        )
        for node in rest
    )
    return dataclasses.replace(graph, nodes=(*stem, *body))


def _build_caffe(tensors: Mapping[str, Entry], options: Mapping[str, Any]) -> tuple[Graph, dict[str, Entry]]:
    graph, fitted = assemble.assemble(tensors, options)
    return graph.with_nodes(graph.by_name["stem/conv"].changed(padding=((3, 2), (3, 2)))), fitted


_CONVERTED = Dialect(
    name="tensorpack-caffe",
    anchor="group0/block0/conv1/W",
    layers={
        "conv0": "stem/conv",
        "conv0/bn": "stem/norm",
        _UNIT + "/conv{conv}": _BLOCK + "/conv{conv}",
        **{f"{_UNIT}/conv{n}/bn": f"{_BLOCK}/norm{n}" for n in (1, 2, 3)},
        _UNIT + "/convshortcut": _BLOCK + "/shortcut/conv",
        _UNIT + "/convshortcut/bn": _BLOCK + "/shortcut/norm",
        "linear": "head",
    },
    leaves={
        "/W": "kernel",
        "/b": "bias",
        "/gamma": "scale",
        "/beta": "bias",
        "/mean/EMA": "mean",
        "/variance/EMA": "var",
    },
    first={"stage": 0},
    conventions=_caffe_conventions,
    build=_build_caffe,
)

_TRAINED = _Trained(
    name="tensorpack",
    anchor=_CONVERTED.anchor,
    layers={
        **_CONVERTED.layers,
        _UNIT + "/fc1": _BLOCK + "/se/reduce",
        _UNIT + "/fc2": _BLOCK + "/se/expand",
    },
    leaves=_CONVERTED.leaves,
    first=_CONVERTED.first,
    variants=(Variant(when="group{stage}/bnlast/bn", layers=_PREACT, options={"preact": True}),),
    conventions=_conventions,
    build=_build,
)

DIALECTS = (_TRAINED, _CONVERTED)
