"""Keras's InceptionResNetV2, most of whose layers have only a number, so that their order must name them."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from jaxres.architectures.inception_resnet import STAGES, STEM, Conv, Steps
from jaxres.entry import Entry
from jaxres.formats.common import assemble
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects.dialect import Conventions, Dialect, Translation
from jaxres.formats.dialects.inception_resnet import LAST, SLIM, build, unit_path
from jaxres.formats.dialects.tf_conventions import INCEPTION_INPUT
from jaxres.surgery.tensors import is_training_state

# Our leaf for each of Keras's, in the order in which a `.weights.h5` numbers them. These norms have no scale.
_CONV = {"kernel": "kernel", "bias": "bias"}
_NORM = {"beta": "bias", "moving_mean": "mean", "moving_variance": "var"}


def _units(depths: Sequence[int], by_depth: bool) -> Iterator[str]:
    """Our path of each convolution, in the order of their creation or else of `model.layers`."""

    def chains(folders: dict[str, Steps]) -> Iterator[str]:
        counts = {folder: sum(isinstance(step, Conv) for step in steps) for folder, steps in folders.items()}
        found = [(i - count, unit_path(folder, i)) for folder, count in counts.items() for i in range(count)]
        # `model.layers` begins with what is furthest from the output.
        return (unit for _, unit in (sorted(found) if by_depth else found))

    yield from chains({"stem": STEM})
    for stage, (layout, depth) in enumerate(zip(STAGES, depths, strict=True), start=1):
        yield from chains({f"stage{stage}/entry/branch{b}": steps for b, steps in enumerate(layout.entry)})
        for i in range(depth):
            block = LAST if (stage, i) == (len(STAGES), depth - 1) else f"stage{stage}/block{i}"
            yield from chains({f"{block}/branch{b}": steps for b, steps in enumerate(layout.block)})
            yield f"{block}/project"
    yield unit_path("final", 0)


def _numbered(file: TensorFile, start: str) -> list[str]:
    """The layers called `start` or `start_N`, by number. Keras counts on from any model built before."""
    pattern = re.compile(rf"({re.escape(start)}(?:_([0-9]{{1,9}}))?)/.*")
    found = {(int(match[2] or 0), match[1]) for match in map(pattern.fullmatch, file.entries) if match}
    return [layer for _, layer in sorted(found)]


class _Named(Dialect):
    """Weights under their layers' names."""

    def translate(self, file: TensorFile, prefix: str) -> Translation:
        def named(kind: str) -> list[str]:
            layers = (f"{prefix}{kind}_{i}_conv" for i in itertools.count(1))
            return list(itertools.takewhile(lambda layer: f"{layer}/kernel" in file.entries, layers))

        projections = [named(kind) for kind in ("block35", "block17", "block8")]
        *units, final = _units([len(stage) for stage in projections], by_depth=False)
        plain = [unit for unit in units if "@" in unit]
        convs = {
            **dict(zip(_numbered(file, f"{prefix}conv2d"), plain, strict=False)),
            **dict(zip(itertools.chain(*projections), (u for u in units if "@" not in u), strict=True)),
            f"{prefix}conv_7b": final,
        }
        norms = dict(zip(_numbered(file, f"{prefix}batch_normalization"), plain, strict=False))
        return self._place(file, prefix, convs, norms | {f"{prefix}conv_7b_bn": final}, "predictions")

    def _place(
        self, file: TensorFile, prefix: str, convs: dict[str, str], norms: dict[str, str], head: str
    ) -> Translation:
        def keys(layers: dict[str, str], word: str, leaves: dict[str, str]) -> dict[str, tuple[str, Entry]]:
            return {
                name: (assemble.key_of(unit.replace("@", word), ours), file.entries[name])
                for layer, unit in layers.items()
                for position, (leaf, ours) in enumerate(leaves.items())
                if (name := self._name(layer, leaf, position)) in file.entries
            }

        body = keys(convs, "conv", _CONV) | keys(norms, "norm", _NORM | {"gamma": "scale"})
        whole = body | keys({prefix + head: "head"}, "", _CONV)
        # With further layers the head need not read the pooled features, so only the backbone is known.
        rest = (name for name in file.entries if name.startswith(prefix) and name not in whole)
        return whole if all(map(is_training_state, rest)) else body, {}

    def _name(self, layer: str, leaf: str, position: int) -> str:
        return f"{layer}/{leaf}"


class _Nameless(_Named):
    """A `.weights.h5` from before Keras stored the layers' names in it."""

    def prefixes(self, names: Collection[str]) -> list[str]:
        """The marks are that the 19th convolution is the first with a bias, and that norms lack a scale."""
        absent = [*(f"conv2d_{i}/vars/1" for i in range(1, 18)), "batch_normalization/vars/3"]
        return [p for p in super().prefixes(names) if not any(p + name in names for name in absent)]

    def translate(self, file: TensorFile, prefix: str) -> Translation:
        convs, norms = (_numbered(file, prefix + kind) for kind in ("conv2d", "batch_normalization"))
        kernels = [entry.shape[:2] for conv in convs if (entry := file.entries.get(f"{conv}/vars/0"))]
        blocks = sum(f"{conv}/vars/1" in file.entries for conv in convs)
        second, third = kernels.count((1, 7)), kernels.count((1, 3))
        units = list(_units((blocks - second - third, second, third), by_depth=True))
        paired = zip(convs, units, strict=False), zip(norms, (u for u in units if "@" in u), strict=False)
        return self._place(file, prefix, dict(paired[0]), dict(paired[1]), "dense")

    def _name(self, layer: str, leaf: str, position: int) -> str:
        return f"{layer}/vars/{position}"


def _conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    wiring = (
        "the layers are wired as in keras.applications.InceptionResNetV2, with an average pool at the end"
    )
    assumed = {"mean": f"the input is {INCEPTION_INPUT}", "dialect": wiring}
    return Conventions({"dropout": 0.0}, INCEPTION_INPUT, assumed=assumed)


def _ported_layers() -> dict[str, str]:
    """The names in the first Keras port: slim's, joined by underscores, with the last block as the tenth."""
    table = {}
    for name, path in sorted(SLIM.layers.items(), key=lambda item: "{block}" in item[0]):
        flat = re.sub(r"Repeat(_\d)?/block", "Block", name.replace("Block8/", "Block8_10/"))
        table[flat.removeprefix("Logits/").replace("/", "_")] = path
    return table


DIALECTS = (
    _Named("keras-inception-resnet", "block35_1_conv/kernel", {}, _conventions, build=build),
    _Nameless("keras-inception-resnet-nameless", "conv2d_18/vars/1", {}, _conventions, build=build),
    Dialect(
        name="keras-inception-resnet-slim-names",
        anchor="Mixed_5b_Branch_0_Conv2d_1x1/kernel",
        layers=_ported_layers(),
        leaves={**SLIM.leaves, "/kernel": "kernel", "/bias": "bias"},
        first=SLIM.first,
        conventions=SLIM.conventions,
        build=build,
    ),
)
