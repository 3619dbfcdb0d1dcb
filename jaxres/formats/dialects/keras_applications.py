"""The ResNets of `keras.applications`, in files of weights alone."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from jaxres.errors import JaxresError, some
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects.dialect import BLOCK, KERAS_LEAVES, Conventions, Dialect, Translation
from jaxres.preprocessing import Preprocessing
from jaxres.surgery.tensors import is_training_state

CAFFE_MODE = Preprocessing(mean=(103.939, 116.779, 123.68), std=(1.0,) * 3, channels="bgr")
TF_MODE = Preprocessing(mean=(127.5,) * 3, std=(127.5,) * 3)
"""Two of the modes of Keras's `preprocess_input`. The third, "torch", is our default."""

_IN_A_BLOCK = re.compile(r"conv\d_block\d+_|(res|bn|scale)\d[a-z]\d*_|scale_conv1")
_FIRST_NUMBERED = "layers/conv2d/vars/0"
_NORM = ("gamma", "beta", "moving_mean", "moving_variance")


@dataclasses.dataclass(frozen=True)
class _Application(Dialect):
    """A dialect that also knows its network in a `.weights.h5` that numbers its layers.

    Attributes:
        numbered: whether such files can be of this dialect.
        unbiased: matches the paths of the convolutions that have no bias.
    """

    numbered: bool = True
    unbiased: str = ""

    def prefixes(self, names: Collection[str]) -> list[str]:
        found = super().prefixes([_without_count(name) for name in names])
        for prefix in (n.removesuffix(_FIRST_NUMBERED) for n in names if n.endswith(_FIRST_NUMBERED)):
            biased = [f"{_numbered(prefix, 'conv2d', i)}1" in names for i in range(5)]
            if self.numbered and biased == [True, not self.unbiased, not self.unbiased, True, True]:
                found.append(prefix)
        return found

    def translate(self, file: TensorFile, prefix: str) -> Translation:
        if prefix + _FIRST_NUMBERED in file.entries:
            own = dict(_application_names(file.entries, prefix, preact=bool(self.unbiased)))
        else:
            own = {_without_count(name): name for name in sorted(file.entries, reverse=True)}
        renamed = dataclasses.replace(file, entries={new: file.entries[old] for new, old in own.items()})
        translated, options = super().translate(renamed, prefix)
        translated = {own[name]: value for name, value in translated.items()}

        # Other projects use these names for ResNeXt, SE blocks or other strides and epsilons.
        left = [n for n in file.entries if n.startswith(prefix) and n not in translated]
        odd = [n for n in left if _IN_A_BLOCK.match(n.removeprefix(prefix)) and not is_training_state(n)]
        keys = {key for key, _ in translated.values()}
        for name, (key, entry) in translated.items():
            expected = not (self.unbiased and re.search(self.unbiased, key))
            if len(entry.shape) == 4 and (key.removesuffix("kernel") + "bias" in keys) != expected:
                odd.append(f"{name} with{'out' * expected} a bias")
        if odd:
            raise JaxresError(
                f"The file has the names of a Keras application ({self.name}), but also {some(odd, 3)}, so it "
                "is another network. Load the whole model as model.save writes it, or fill a network of your "
                "own with jaxres.restore."
            )
        return translated, options


def _without_count(name: str) -> str:
    """A name without the number that TensorFlow gave to the scopes of a session's second model."""
    return re.sub(r"(?<=[a-z\d])_\d+(?=/\w+$)", "", name)


def _numbered(prefix: str, kind: str, number: int) -> str:
    return f"{prefix}layers/{kind}{f'_{number}' if number else ''}/vars/"


def _application_names(entries: Tensors, prefix: str, preact: bool) -> Iterator[tuple[str, str]]:
    """Pairs the application's names with numbered ones. Keras orders layers by their distance to the output."""

    def stored(kind: str) -> list[str]:
        groups = (_numbered(prefix, kind, number) for number in itertools.count())
        return list(itertools.takewhile(lambda group: f"{group}0" in entries, groups))

    shapes = [entries[f"{group}0"].shape for group in stored("conv2d")]
    convs, norms = ["conv1_conv"], [] if preact else ["conv1_bn"]
    stage, block, width = 1, 0, None
    while [shape[:2] for shape in shapes[len(convs) : len(convs) + 3]] == [(1, 1), (3, 3), (1, 1)]:
        projects = shapes[len(convs) + 2][-1] != width
        stage, block = (stage + 1, 1) if projects else (stage, block + 1)
        width, numbers = shapes[len(convs) + 2][-1], "1203" if projects else "123"
        convs += [f"conv{stage}_block{block}_{n}_conv" for n in numbers]
        norms += [f"conv{stage}_block{block}_{n}_bn" for n in (("preact", 1, 2) if preact else numbers)]
    norms += ["post_bn"] * preact
    complete = len(convs) == len(shapes) and len(norms) == len(stored("batch_normalization"))
    if shapes[0][:2] != (7, 7) or not complete:
        raise JaxresError(
            "The file numbers its layers, and they are not those of a ResNet of keras.applications. Load the "
            "whole model as model.save writes it, or fill a network of your own with jaxres.restore."
        )
    for kind, layers, leaves in (
        ("conv2d", convs, ("kernel", "bias")),
        ("batch_normalization", norms, _NORM),
        ("dense", ["predictions"] * (len(stored("dense")) == 1), ("kernel", "bias")),
    ):
        for layer, group in zip(layers, stored(kind), strict=False):
            pairs = ((f"{prefix}{layer}/{leaf}", f"{group}{i}") for i, leaf in enumerate(leaves))
            yield from (pair for pair in pairs if pair[1] in entries)


def _conventions(file: TensorFile, preprocessing: Preprocessing, **options: Any) -> Conventions:
    named = not any(name.endswith(_FIRST_NUMBERED) for name in file.entries)
    assumed = {
        "dialect": f"the file's {'names' if named else 'unnamed layers'} stand for the ResNet of "
        "keras.applications, with its strides, padding and epsilon",
        "mean": f"the input is {preprocessing}",
    }
    return Conventions(options, preprocessing, assumed=assumed)


_CURRENT = {
    "conv1_conv": "stem/conv",
    "conv{stage}_block{block}_0_conv": BLOCK + "/shortcut/conv",
    "conv{stage}_block{block}_{conv}_conv": BLOCK + "/conv{conv}",
    "predictions": "head",
    "probs": "head",
}
_OLD_BRANCHES = {"1": "shortcut/{}", "2a": "{}1", "2b": "{}2", "2c": "{}3"}

# Keras pads the stem's pool with zeros, which after a ReLU is the same as our default.
CURRENT = _Application(
    name="keras",
    anchor="conv2_block1_3_bn/gamma",
    layers={
        **_CURRENT,
        "conv1_bn": "stem/norm",
        "conv{stage}_block{block}_0_bn": BLOCK + "/shortcut/norm",
        "conv{stage}_block{block}_{conv}_bn": BLOCK + "/norm{conv}",
    },
    leaves=KERAS_LEAVES,
    first={"stage": 2, "block": 1},
    conventions=lambda file, _: _conventions(file, CAFFE_MODE, stride="v1", epsilon=1.001e-5),
)

V2 = _Application(
    name="keras-v2",
    anchor="conv2_block1_preact_bn/gamma",
    layers={
        **_CURRENT,
        "conv{stage}_block{block}_preact_bn": BLOCK + "/norm1",
        "conv{stage}_block{block}_1_bn": BLOCK + "/norm2",
        "conv{stage}_block{block}_2_bn": BLOCK + "/norm3",
        "post_bn": "norm",
    },
    leaves=KERAS_LEAVES,
    first={"stage": 2, "block": 1},
    unbiased=r"/conv[12]/",
    conventions=lambda file, _: _conventions(
        file, TF_MODE, preact=True, stride="end", stem_pool="zeros", epsilon=1.001e-5
    ),
)

OLD = _Application(
    name="keras-old",
    anchor="res2a_branch2a/kernel",
    layers={
        "conv1": "stem/conv",
        "bn_conv1": "stem/norm",
        **{
            f"{theirs}{{stage}}{letter}_branch{branch}": f"stage{{stage}}/block{block}/{path.format(ours)}"
            for theirs, ours in (("res", "conv"), ("bn", "norm"))
            for block, letter in enumerate("abcdef")
            for branch, path in _OLD_BRANCHES.items()
        },
        "fc1000": "head",
    },
    leaves=KERAS_LEAVES,
    first={"stage": 2},
    numbered=False,
    conventions=lambda file, _: _conventions(file, CAFFE_MODE, stride="v1", epsilon=1e-3),
)

DIALECTS = (CURRENT, V2, OLD)
