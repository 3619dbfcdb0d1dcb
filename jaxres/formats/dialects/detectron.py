"""The ResNets in detectron2's files, and in those of Detectron, which ran on Caffe2."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxres import layers
from jaxres.entry import Entry
from jaxres.errors import JaxresError
from jaxres.formats.common import assemble
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects.dialect import BLOCK, Conventions, Dialect, Translation
from jaxres.graph.backbone import without
from jaxres.graph.graph import Graph
from jaxres.preprocessing import Preprocessing

_PIXELS = Preprocessing(mean=(103.53, 116.28, 123.675), std=(1.0,) * 3, channels="bgr")
_DEVIATIONS = (57.375, 57.12, 58.395)
_MOST_UNIT_VARIANCE = 100
"""A stem's variance over its filters' squared length is near 1 for normalised input, and over 1,000 for pixels."""
_NORM_LEAVES = {
    **{"_s": "scale", "_b": "bias", "_rm": "mean", "_riv": "var"},
    **{"_gamma": "scale", "_beta": "bias", "_running_mean": "mean", "_running_var": "var"},
}
_BRANCHES = {"1": "shortcut/{}", "2a": "{}1", "2b": "{}2", "2c": "{}3"}


class _Caffe2(Dialect):
    def translate(self, file: TensorFile, prefix: str) -> Translation:
        """As in detectron2, a convolution's bias is passed over. A head from Caffe has two more axes."""
        entries = {
            name: entry.reshaped(entry.shape[2:]) if is_head and entry.shape[:-2] == (1, 1) else entry
            for name, entry in file.entries.items()
            for is_head in [name.endswith(("fc1000_w", "pred_w"))]
            if not re.search(r"(conv1|branch\d[abc]?)_b$", name)
        }
        return super().translate(dataclasses.replace(file, entries=entries), prefix)


def _conventions(file: TensorFile, tensors: Tensors, has_caffe2_names: bool = False) -> Conventions:
    """Weights that began as He et al.'s take BGR pixels and stride in the first 1x1. All later ones do not."""
    group_norm = "batch_stats/stem/norm/var" not in tensors and any(
        re.search(r"_gn_s$|fpn_\w+\.norm\.weight$", name) for name in file.entries
    )
    first, second = (tensors.get(f"params/stage1/block0/conv{n}/kernel") for n in (1, 2))
    resnext = bool(first and second and first.shape[-1:] != second.shape[-2:-1])
    preprocessing, normalised = _PIXELS, _takes_normalised_input(tensors)
    if normalised:
        from_torchvision = not (resnext or has_caffe2_names)
        preprocessing = Preprocessing() if from_torchvision else _PIXELS.replace(std=_DEVIATIONS)
    stride = "v1.5" if normalised or resnext or group_norm else "v1"
    assumed = {"stride": f"a stage's stride is in its first {'1x1' if stride == 'v1' else '3x3'} convolution"}
    if stored := _stored_input(file):
        preprocessing = stored
    else:
        assumed["mean"] = f"the input is {preprocessing}"
    options = {"stride": stride, "norm": "group" if group_norm else "batch"}
    return Conventions(options, preprocessing, assumed=assumed)


def _takes_normalised_input(tensors: Tensors) -> bool:
    kernel, variance = tensors.get("params/stem/conv/kernel"), tensors.get("batch_stats/stem/norm/var")
    if not kernel or not variance or len(kernel.shape) != 4 or kernel.shape[3:] != variance.shape:
        return False
    with np.errstate(all="ignore"):
        lengths, values = (
            np.square(kernel.read(), dtype=float).sum((0, 1, 2)),
            np.asarray(variance.read(), float),
        )
        are_measured = not np.allclose(values, 1, atol=1e-3)
        return are_measured and bool(np.mean(values < _MOST_UNIT_VARIANCE * lengths) > 0.5)


def _stored_input(file: TensorFile) -> Preprocessing | None:
    """Some versions save the input's scaling. In photos, red is brighter than blue."""
    found = [
        file.entries.get(f"model.{name}") or file.entries.get(name) for name in ("pixel_mean", "pixel_std")
    ]
    values = [np.ravel(entry.read()).astype(float) for entry in found if entry and entry.shape == (3, 1, 1)]
    if len(values) < 2 or not np.isfinite(values).all() or values[1].min() <= 0:
        return None
    mean, std = (tuple(row.round(4).tolist()) for row in values)
    return Preprocessing(mean=mean, std=std, channels="rgb" if mean[0] > mean[2] else "bgr")


def _build(tensors: Tensors, options: Mapping[str, Any]) -> tuple[Graph, dict[str, Entry]]:
    """Batch norms that have only a scale and a bias join their convolutions, and train as folded ones do."""
    if options.get("norm") != "batch" or any(key.startswith("batch_stats/") for key in tensors):
        return assemble.assemble(tensors, options)
    statistics = {
        key.replace("params/", "batch_stats/", 1).removesuffix("scale") + leaf: entry
        for key, entry in tensors.items()
        for leaf in ("mean", "var")
        if key.endswith("/scale")
    }
    graph, fitted = assemble.assemble({**tensors, **statistics}, options)
    norms = {node.name: node.inputs[0] for node in graph.nodes if isinstance(node.layer, layers.BatchNorm)}
    for norm, conv in norms.items():
        kernel, scale = fitted[f"params/{conv}/kernel"], fitted.pop(f"params/{norm}/scale")
        if f"params/{conv}/bias" in fitted or f"params/{norm}/bias" not in fitted:
            raise JaxresError(f"{conv} has a bias of its own, or its norm has none")
        fitted[f"params/{conv}/kernel"] = _scaled(kernel, scale)
        fitted[f"params/{conv}/bias"] = fitted.pop(f"params/{norm}/bias")
    biased = graph.with_nodes(*(graph.by_name[conv].changed(bias=True) for conv in norms.values()))
    return without(biased, list(norms)), {key: e for key, e in fitted.items() if key not in statistics}


def _scaled(kernel: Entry, scale: Entry) -> Entry:
    """detectron2 gives such a norm a variance of 1, and adds its epsilon to that."""
    return Entry(
        kernel.shape, np.dtype("f4"), lambda: kernel.read() * (scale.read().astype("f4") / (1 + 1e-5) ** 0.5)
    )


DIALECTS = (
    Dialect(
        name="detectron2",
        anchor="res2.0.conv1.weight",
        layers={
            "stem.conv1": "stem/conv",
            "stem.conv1.norm": "stem/norm",
            "res{stage}.{block}.conv{conv}": BLOCK + "/conv{conv}",
            "res{stage}.{block}.conv{conv}.norm": BLOCK + "/norm{conv}",
            "res{stage}.{block}.shortcut": BLOCK + "/shortcut/conv",
            "res{stage}.{block}.shortcut.norm": BLOCK + "/shortcut/norm",
            "stem.fc": "head",  # Where the conversion from torchvision puts it.
            "linear": "head",
        },
        first={"stage": 2},
        conventions=_conventions,
        build=_build,
    ),
    _Caffe2(
        name="detectron",
        anchor="res2_0_branch2a_w",
        layers={
            "conv1": "stem/conv",
            **dict.fromkeys(("res_conv1_bn", "conv1_bn", "conv1_gn"), "stem/norm"),
            **{
                f"res{{stage}}_{{block}}_branch{branch}{ending}": f"{BLOCK}/{path.format(kind)}"
                for branch, path in _BRANCHES.items()
                for ending, kind in (("", "conv"), ("_bn", "norm"), ("_gn", "norm"))
            },
            **dict.fromkeys(("fc1000", "pred"), "head"),
        },
        leaves={"_w": "kernel", **_NORM_LEAVES},
        first={"stage": 2},
        conventions=lambda file, tensors: _conventions(file, tensors, has_caffe2_names=True),
        build=_build,
    ),
)
