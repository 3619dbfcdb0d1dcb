"""tensorpack's ImageNet ResNets: those that it trained, and those that it converted from Caffe."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxres.entry import Entry
from jaxres.formats.common import assemble
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects.dialect import BLOCK, Conventions, Dialect, Translation, Variant
from jaxres.formats.dialects.tf_conventions import CAFFE_INPUT
from jaxres.graph.graph import Graph, Node
from jaxres.preprocessing import Preprocessing

_UNIT = "group{stage}/block{block}"
_FIRST = "stage1/block0"
_SAME = {"padding": "same", "stem_pool": "same"}
_OWN_INPUT = Preprocessing(
    mean=(103.53, 116.28, 123.675), std=(57.375, 57.12, 58.395), channels="bgr", interpolation="bicubic"
)
_PREACT = {
    "conv0/bn": _FIRST + "/norm1",  # `_build` moves it back into the stem.
    _UNIT + "/preact/bn": BLOCK + "/norm1",
    _UNIT + "/conv1/bn": BLOCK + "/norm2",
    _UNIT + "/conv2/bn": BLOCK + "/norm3",
    "group{stage}/bnlast/bn": "stage{stage}/last",
}


class _Trained(Dialect):
    def translate(self, file: TensorFile, prefix: str) -> Translation:
        """Only a conversion has a bias in its stem, which therefore decides for that dialect."""
        translated, options = super().translate(file, prefix)
        return {name: to for name, to in translated.items() if to[0] != "params/stem/conv/bias"}, options


def _conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    assumed = {"mean": f"the input is {_OWN_INPUT}"}
    plain = not any(re.search("/(se|last)/", key) for key in tensors)
    if plain and "params/stage1/block0/conv3/kernel" in tensors:
        assumed["dialect"] = (
            "tensorpack trained the weights; its conversions from Caffe are 'tensorpack-caffe'"
        )
    return Conventions(_SAME, _OWN_INPUT, assumed=assumed)


def _caffe_conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    assumed = {
        "dialect": "the weights were converted from Caffe, as the stem has a bias",
        "mean": f"the input is {CAFFE_INPUT}",
    }
    return Conventions(_SAME | {"stride": "v1"}, CAFFE_INPUT, assumed=assumed)


def _build(tensors: Tensors, options: Mapping[str, Any]) -> tuple[Graph, dict[str, Entry]]:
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
    moved = {act.name: pool.name}
    body = (dataclasses.replace(node, inputs=tuple(moved.get(x, x) for x in node.inputs)) for node in rest)
    return dataclasses.replace(graph, nodes=(*stem, *body))


def _build_caffe(tensors: Tensors, options: Mapping[str, Any]) -> tuple[Graph, dict[str, Entry]]:
    graph, fitted = assemble.assemble(tensors, options)
    return graph.with_nodes(graph.by_name["stem/conv"].changed(padding=((3, 2), (3, 2)))), fitted


_CONVERTED = Dialect(
    name="tensorpack-caffe",
    anchor="group0/block0/conv1/W",
    layers={
        "conv0": "stem/conv",
        "conv0/bn": "stem/norm",
        _UNIT + "/conv{conv}": BLOCK + "/conv{conv}",
        **{f"{_UNIT}/conv{n}/bn": f"{BLOCK}/norm{n}" for n in (1, 2, 3)},
        _UNIT + "/convshortcut": BLOCK + "/shortcut/conv",
        _UNIT + "/convshortcut/bn": BLOCK + "/shortcut/norm",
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
    layers={**_CONVERTED.layers, _UNIT + "/fc1": BLOCK + "/se/reduce", _UNIT + "/fc2": BLOCK + "/se/expand"},
    leaves=_CONVERTED.leaves,
    first=_CONVERTED.first,
    variants=(Variant(when="group{stage}/bnlast/bn", layers=_PREACT, options={"preact": True}),),
    conventions=_conventions,
    build=_build,
)

DIALECTS = (_TRAINED, _CONVERTED)
