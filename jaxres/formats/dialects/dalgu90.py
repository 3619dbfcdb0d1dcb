"""dalgu90's resnet-18-tensorflow, and the dense networks of the three SplitNet repositories."""

import dataclasses
import re
import string
from collections.abc import Callable, Mapping
from typing import Any

from jaxres.entry import Entry
from jaxres.errors import JaxresError, some
from jaxres.formats.common import assemble
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects import tf_conventions as tf
from jaxres.formats.dialects.dialect import BLOCK, Conventions, Dialect
from jaxres.graph.graph import Graph
from jaxres.preprocessing import Preprocessing

_LEAVES = {
    "/kernel": "kernel",
    "/weights": "kernel",
    "/biases": "bias",
    "/gamma": "scale",
    "/beta": "bias",
    "/mu": "mean",
    "/sigma": "var",  # Despite its name.
}
_SPLIT = re.compile(r"/split_?\d+/(.+/)?kernel(:0)?$")
_STEM = {"conv1/conv": "stem/conv", "conv1/bn": "stem/norm"}
_BRANCHES = {"1": "shortcut/@", "2a": "@1", "2b": "@2", "2c": "@3"}


def _units(unit: str) -> dict[str, str]:
    return {unit + "/conv_{conv}": BLOCK + "/conv{conv}", unit + "/bn_{conv}": BLOCK + "/norm{conv}"}


def _conventions(
    preprocessing: Preprocessing, **options: Any
) -> Callable[[TensorFile, Tensors], Conventions]:
    def conventions(file: TensorFile, tensors: Tensors) -> Conventions:
        if split := [name for name in file.entries if _SPLIT.search(name)]:
            raise JaxresError(
                f"The checkpoint is a SplitNet after its split ({some(split, 2)}), and does not say which channels "
                "each branch has. Use the checkpoint from before the split."
            )
        return tf.stated(tensors, preprocessing, padding="same", stride="v1", **options)

    return conventions


def _wrn_conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    found = _conventions(tf.CIFAR_INPUT, preact=True, **tf.SMALL_STEM)(file, tensors)
    note = "an image's channels are standardised together, although splitnet-wrn standardises each by itself"
    return found.assuming(standardize=note)


def _build_wrn(tensors: Tensors, options: Mapping[str, Any]) -> tuple[Graph, dict[str, Entry]]:
    """The first unit's shortcut reads the activated input, even where a width of 1 leaves it no projection."""
    graph, fitted = assemble.assemble(tensors, options)
    add = graph.by_name["stage1/block0/add"]
    inputs = tuple("stage1/block0/act1" if name == "stem/conv" else name for name in add.inputs)
    return graph.with_nodes(dataclasses.replace(add, inputs=inputs)), fitted


RESNET_18 = Dialect(
    name="dalgu90-resnet18",
    anchor="conv2_1/conv_1/kernel",
    layers={
        **_STEM,
        **_units("conv{stage}_{block}"),
        "conv{stage}_{block}/shortcut": BLOCK + "/shortcut/conv",
        "logits/fc": "head",
    },
    leaves=_LEAVES,
    first={"stage": 2, "block": 1},
    conventions=_conventions(Preprocessing(), **tf.LARGE_STEM),
)

IMAGENET_22K = dataclasses.replace(
    RESNET_18,
    name="splitnet-imagenet22k",
    anchor="conv2_1/conv_3/kernel",
    layers={
        **_STEM,
        **_units("conv{stage}_{block}"),
        "conv{stage}_{block}/conv_shortcut": BLOCK + "/shortcut/conv",
        "conv{stage}_{block}/bn_shortcut": BLOCK + "/shortcut/norm",
        "logits/fc": "head",
    },
    conventions=_conventions(tf.CAFFE_INPUT, **tf.LARGE_STEM),
)

IMAGENET = Dialect(
    name="splitnet-imagenet",
    anchor="res2a/branch2a/conv/kernel",
    layers={
        **_STEM,
        **{
            f"res{{stage}}{letter}/branch{branch}/{theirs}": f"stage{{stage}}/block{block}/{path.replace('@', ours)}"
            for block, letter in enumerate(string.ascii_lowercase)
            for branch, path in _BRANCHES.items()
            for theirs, ours in (("conv", "conv"), ("bn", "norm"))
        },
        "fc1000/fc": "head",
    },
    leaves=_LEAVES,
    first={"stage": 2},
    conventions=_conventions(
        tf.CAFFE_INPUT.replace(mean=tf.CAFFE_INPUT.mean[::-1], channels="rgb"), **tf.LARGE_STEM
    ),
)

WRN = Dialect(
    name="splitnet-wrn",
    anchor="unit_1_0/conv_1/kernel",
    layers={
        "init_conv": "stem/conv",
        **_units("unit_{stage}_{block}"),
        "unit_{stage}_{block}/shortcut": BLOCK + "/shortcut/conv",
        "unit_last/bn": "norm",
        "logits/fc": "head",
    },
    leaves=_LEAVES,
    conventions=_wrn_conventions,
    build=_build_wrn,
)

DIALECTS = (IMAGENET_22K, RESNET_18, IMAGENET, WRN)
