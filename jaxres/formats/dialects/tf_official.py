"""The "official" ResNet of tensorflow/models, v1 and v2, whose layers are numbered as they were made."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from jaxres.entry import Entry
from jaxres.errors import JaxresError
from jaxres.formats.common import assemble
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects import tf_conventions as tf
from jaxres.formats.dialects.dialect import KERAS_LEAVES, Conventions, Dialect, Translation
from jaxres.graph.graph import Graph

_WIRING = (
    "the numbered layers are those of TensorFlow's official ResNet, with symmetric padding and epsilon 1e-5"
)


class _Official(Dialect):
    def prefixes(self, names: Collection[str]) -> list[str]:
        """Any network of `tf.layers` has the anchor. This one also has batch norm, and no biases."""
        plain = {name.removesuffix(":0") for name in names}
        return [
            prefix
            for prefix in super().prefixes(names)
            if f"{prefix}batch_normalization_4/beta" in plain and f"{prefix}conv2d_1/bias" not in plain
        ]

    def translate(self, file: TensorFile, prefix: str) -> Translation:
        """The table follows from the kernels' sizes. Keras numbers its layers alike, with other defaults."""
        entries = {name.removesuffix(":0"): entry for name, entry in file.entries.items()}

        def numbered(kind: str, leaf: str) -> list[str]:
            layers = (f"{kind}_{number}" if number else kind for number in itertools.count())
            return list(itertools.takewhile(lambda layer: f"{prefix}{layer}/{leaf}" in entries, layers))

        convs, norms = numbered("conv2d", "kernel"), numbered("batch_normalization", "beta")
        paths = _paths([entries[f"{prefix}{conv}/kernel"].shape[:2] for conv in convs])
        preact = len(norms) < len(convs)
        norm_paths = [path.replace("conv", "norm") for path in paths]
        if preact:
            norm_paths = [*(path for path in norm_paths[1:] if "shortcut" not in path), "norm"]
        if not paths or len(norms) != len(norm_paths) or file.format == "keras":
            return {}, {}
        table = dict(zip(convs + norms, paths + norm_paths, strict=True))
        table |= {"dense": "head"} if len(numbered("dense", "kernel")) == 1 else {}
        translated, _ = Dialect.translate(dataclasses.replace(self, layers=table), file, prefix)
        return translated, {"preact": preact}


def _paths(sizes: list[tuple[int, ...]]) -> list[str]:
    """Our paths of the convolutions, or none if they are another network's. A projection starts each stage."""
    unit = [(3, 3), (3, 3)] if sizes[2:3] == [(3, 3)] else [(1, 1), (3, 3), (1, 1)]
    paths, stage, block = ["stem/conv"], 0, 0
    while len(paths) < len(sizes):
        if sizes[len(paths) : len(paths) + len(unit) + 1] == [(1, 1), *unit]:
            stage, block = stage + 1, 0
            paths.append(f"stage{stage}/block0/shortcut/conv")
        if not stage or sizes[len(paths) : len(paths) + len(unit)] != unit:
            return []
        paths += [f"stage{stage}/block{block}/conv{n + 1}" for n in range(len(unit))]
        block += 1
    # The kernels of a single stage could as well be a plain chain's.
    return paths if stage > 1 and sizes[0] in ((3, 3), (7, 7)) else []


def _conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    stem = tensors.get("params/stem/conv/kernel")
    if stem and stem.shape[0] == 3:
        return tf.stated(tensors, tf.CIFAR_INPUT, _WIRING, **tf.SMALL_STEM)
    return tf.stated(tensors, tf.VGG_INPUT, _WIRING, **tf.LARGE_STEM)


def _build(tensors: Tensors, options: Mapping[str, Any]) -> tuple[Graph, dict[str, Entry]]:
    if not tensors:
        raise JaxresError("its numbered layers are some other network's")
    return assemble.assemble(tensors, options)


DIALECTS = (
    _Official(
        name="tf-official",
        anchor="conv2d/kernel",
        layers={},
        leaves=KERAS_LEAVES,
        conventions=_conventions,
        build=_build,
    ),
)
