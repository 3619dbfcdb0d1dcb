"""Finding a classifier of any depth among the layers that a backbone leaves over."""

import dataclasses
import math
import re
from collections.abc import Sequence

from jaxres import layers
from jaxres.formats.structure.draft import Draft
from jaxres.formats.structure.stored import Stored, common

_OTHER_PURPOSE = re.compile(
    r"proj|predictor|encoder_[qk]|encoder\.fc|contrast|prototype|classy|roi_|rpn|bbox|aux|(?<![a-z])ema(?![a-z])",
    re.IGNORECASE,
)
"""The heads of self-supervised training and of detectors look like a classifier, and only their names tell."""
_DEEPEST = 8


@dataclasses.dataclass(frozen=True)
class Head:
    """A chain of dense layers and batch norms.

    Attributes:
        cells: the side of the grid that the last map is pooled to; 0 for its maximum beside its mean.
    """

    chain: tuple[Stored, ...]
    cells: int = 1

    @property
    def last(self) -> Stored:
        """The layer that gives the logits."""
        return next(layer for layer in reversed(self.chain) if layer.kind != "norm")

    def is_whole(self, left: Sequence[Stored]) -> bool:
        """Whether the module that holds it has nothing else, such as a layer norm, that it would need."""
        around = common(self.chain) if len(self.chain) > 1 else self.chain[0].path[:-1]
        return not any(own.kind == "other" and "scale" in own.tensors for own in left if own.is_under(around))


def find(width: int, left: Sequence[Stored]) -> list[Head]:
    """Each head that can follow a map of this width, the likeliest first.

    That is the deepest; and of equals not ImageNet's, which a wrapper with a head of its own often drags along.
    """
    usable = [
        layer
        for layer in left
        if layer.kind in ("dense", "norm") or (layer.kind == "conv" and layer.size == 1)
        if not has_other_purpose(layer)
    ][: 4 * _DEEPEST]
    found = []
    for first in (layer for layer in usable if layer.kind != "norm"):
        share, rest = divmod(first.inputs, width)
        if not rest and (share == 2 or math.isqrt(share) ** 2 == share):
            found.append(Head(_chain(first, usable), 0 if share == 2 else math.isqrt(share)))
    found.sort(key=lambda head: (-len(head.chain), head.last.outputs == 1000))
    return [head for i, head in enumerate(found) if all(head.last is not other.last for other in found[:i])]


def has_other_purpose(layer: Stored) -> bool:
    """Whether its name says that it is no part of the classifier."""
    return bool(_OTHER_PURPOSE.search(str(layer)))


def _chain(first: Stored, usable: list[Stored]) -> tuple[Stored, ...]:
    """Each layer is followed by the next that takes its width, in the file's order if that can be."""
    chain: list[Stored] = []

    def following(width: int, is_norm: bool) -> Stored | None:
        after = usable.index(chain[-1]) if chain else 0
        fitting = (own for own in usable[after:] + usable[:after] if own not in (first, *chain))
        kind = (own for own in fitting if (own.kind == "norm") == is_norm)
        return next((own for own in kind if (own.outputs if is_norm else own.inputs) == width), None)

    layer: Stored | None = first
    while layer and len(chain) < 2 * _DEEPEST:
        chain += [*filter(None, [following(layer.inputs, True)]), layer]
        layer = following(layer.outputs, False)
    return (*chain, *filter(None, [following(chain[-1].outputs, True)]))


def draw(draft: Draft, x: str, head: Head | None, channels_first: bool, maximum: bool = False) -> None:
    """Adds the pool and the head after a map. All but the last dense layer are the `neck`."""
    cells = head.cells if head else 1
    if cells == 0:
        pools = [
            draft.add(f"pool/{n}", layers.GlobalPool(n == "max", parent=None), x) for n in ("max", "mean")
        ]
        x = draft.add("pool/concat", layers.Concat(parent=None), *pools)
    elif cells > 1:
        x = draft.add("pool/cells", layers.BinPool(cells, parent=None), x)
        x = draft.add("pool/flatten", layers.Flatten(channels_first, parent=None), x)
    else:
        x = draft.add("pool", layers.GlobalPool(maximum, parent=None), x)
    count, is_bare = 0, False
    for layer in head.chain if head else ():
        # fastai activates before the norm, and nearly everyone else after it.
        if is_bare and (layer.kind != "norm" or cells == 0) and head and x != "head":
            x, is_bare = draft.act(f"neck/act{count}", x), False
        if layer.kind == "norm":
            x = draft.norm("head_norm" if x == "head" else f"neck/norm{count}", x, layer)
        else:
            count, is_bare = count + 1, True
            x = draft.dense("head" if head and layer is head.last else f"neck/dense{count}", x, layer)
