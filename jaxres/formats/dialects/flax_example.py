"""The ResNets of Flax's ImageNet example, as variables or inside a training state."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxres.entry import Entry
from jaxres.errors import JaxresError
from jaxres.formats.common import assemble
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects.dialect import BLOCK, Conventions, Dialect, Translation
from jaxres.graph.graph import Graph
from jaxres.preprocessing import Preprocessing

_NAME = re.compile(r"(?:(?:Bottleneck)?ResNetBlock_([0-9]{1,4})/)?(.+)", re.DOTALL)
_FIRST_MEAN = "bn_init/mean"


def _statistics(names: Collection[str], prefix: str) -> str:
    """Where the statistics of the parameters under `prefix` are: in the same place, or in the only one."""
    parts = prefix.split("/")
    for i in reversed(range(len(parts))):
        if parts[i].endswith("params"):
            return "/".join([*parts[:i], "batch_stats", *parts[i + 1 :]])
    # `flax.optim` kept the parameters in `optimizer/target`, and the statistics in `model_state`.
    places = [name.removesuffix(_FIRST_MEAN) for name in names if name.endswith(_FIRST_MEAN)]
    return places[0] if len(places) == 1 else prefix


class _FlaxExample(Dialect):
    def prefixes(self, names: Collection[str]) -> list[str]:
        """An optimiser's state repeats the parameters' names."""
        return [prefix for prefix in super().prefixes(names) if "opt_state/" not in prefix]

    def translate(self, file: TensorFile, prefix: str) -> Translation:
        """Blocks are numbered straight through; each projection after the first block starts a stage."""
        matches = {
            name: _NAME.fullmatch(name, len(start))
            for start in (prefix, _statistics(file.entries, prefix))
            for name in file.entries
            if name.startswith(start)
        }
        parts = {name: (match[1] and int(match[1]), match[2]) for name, match in matches.items() if match}
        starts = sorted(
            {0, *(number for number, rest in parts.values() if number and rest == "conv_proj/kernel")}
        )
        names = {}
        for name, (number, rest) in parts.items():
            earlier = [start for start in starts if isinstance(number, int) and start <= number]
            names[f"{len(earlier)}/{int(number) - earlier[-1]}/{rest}" if earlier else rest] = name
        staged = dataclasses.replace(file, entries={new: file.entries[old] for new, old in names.items()})
        translated, options = super().translate(staged, "")
        return {names[new]: found for new, found in translated.items()}, options


def _conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    preprocessing = Preprocessing(interpolation="bicubic")
    assumed = {
        "dialect": "the network is wired as in Flax's ImageNet example: SAME padding, ReLU and epsilon 1e-5",
        "mean": f"the input is {preprocessing}",
    }
    return Conventions({"padding": "same", "stem_pool": "same"}, preprocessing, assumed=assumed)


def _build(tensors: Tensors, options: Mapping[str, Any]) -> tuple[Graph, dict[str, Entry]]:
    graph, fitted = assemble.assemble(tensors, options)
    if fitted["params/stem/conv/kernel"].shape[:2] != (7, 7):
        raise JaxresError("its stem is not 7x7, so its strides and pool are unknown")
    return graph.with_nodes(graph.by_name["stem/conv"].changed(padding="symmetric")), fitted


DIALECTS = (
    _FlaxExample(
        name="flax",
        anchor="conv_init/kernel",
        layers={
            "conv_init": "stem/conv",
            "bn_init": "stem/norm",
            "{stage}/{block}/Conv_{conv}": BLOCK + "/conv{conv}",
            "{stage}/{block}/BatchNorm_{conv}": BLOCK + "/norm{conv}",
            "{stage}/{block}/conv_proj": BLOCK + "/shortcut/conv",
            "{stage}/{block}/norm_proj": BLOCK + "/shortcut/norm",
            "Dense_0": "head",
        },
        leaves={f"/{leaf}": leaf for leaf in ("kernel", "scale", "bias", "mean", "var")},
        first={"conv": 0},
        conventions=_conventions,
        build=_build,
    ),
)
