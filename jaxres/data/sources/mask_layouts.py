"""Where images have their masks: in a folder beside theirs, as Cityscapes keeps them, or in a list of pairs."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping

import numpy as np

from jaxres import console, files
from jaxres.data import images
from jaxres.data.dataset import Dataset
from jaxres.data.sources import folders
from jaxres.data.sources.masks import IGNORE, Masked
from jaxres.errors import JaxresError, some
from jaxres.settings import DataOptions

_IMAGES, _MASKS = ("images", "leftimg8bit"), ("masks", "labels", "annotations", "gtfine")
_ENDINGS = re.compile(r"([-_](mask|labels?|gt|seg|leftimg8bit|gtfine_labelids))?\.\w+$")
_CITYSCAPES_ENDINGS = ("_gtfine_labelids.png", "_gtcoarse_labelids.png")
_CITYSCAPES = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"},
    **{20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car"},
    **{27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"},
}
"""The label ids that its benchmark scores."""


def splits(root: files.Path, options: DataOptions) -> dict[str, Callable[[], Dataset]]:
    """What reads each part of `images/` beside `masks/`, with the splits above or below them; or nothing."""
    above = _pair(root.parent.parent) if root.parent.name.casefold() in _IMAGES else None
    if above and (above[1] / root.name).is_dir():  # One split's images, such as leftImg8bit/val.
        return {"": functools.partial(_read, root, above[1] / root.name, options)}
    if pair := _pair(root):
        inner = [folders.named_splits(folder) for folder in pair]
        found = {split: (own, inner[1][split]) for split, own in inner[0].items() if split in inner[1]}
        found = found or {"": pair}
    else:
        found = {split: pair for split, own in folders.named_splits(root).items() if (pair := _pair(own))}
    return {split: functools.partial(_read, *pair, options) for split, pair in found.items()}


def paired(origin: str, near: files.Path, masks: Mapping[str, str], read: Callable[[str], bytes]) -> Masked:
    """The set of these images and their masks. Its classes are in a classes.txt in `near` or just above."""

    def stored(name: str) -> tuple[str, bytes]:
        return masks[name], read(masks[name])

    if not all(mask.casefold().endswith(_CITYSCAPES_ENDINGS) for mask in masks.values()):
        return Masked.of(origin, list(masks), read, stored, _classes(near))
    table = np.full(IGNORE + 1, IGNORE)
    table[list(_CITYSCAPES)] = np.arange(len(_CITYSCAPES))
    found = Masked.of(origin, list(masks), read, stored, list(_CITYSCAPES.values()))
    return dataclasses.replace(found, table=table)


def _pair(folder: files.Path) -> tuple[files.Path, files.Path] | None:
    names = {name.casefold(): folder / name for name in folders.tidy_names(folder)}
    found = [
        [names[name] for name in kind if name in names and names[name].is_dir()] for kind in (_IMAGES, _MASKS)
    ]
    # Labels may also be text files, which other tools keep beside images.
    masks = [own for own in found[1] if found[0] and folders.listing(own).images]
    return (found[0][0], masks[0]) if masks else None


def _read(pictures: files.Path, masks: files.Path, options: DataOptions) -> Masked:
    def key(name: str) -> str:
        return _ENDINGS.sub("", name.casefold())

    names, by_key = folders.listing(pictures).images, {key(n): n for n in folders.listing(masks).images}
    # A mask may also keep its image's suffix, as in 1.jpg.png.
    found = {name: by_key.get(key(name)) or by_key.get(name.casefold()) for name in names}
    if not names:
        raise JaxresError(f"{pictures} holds no images. Check the path.")
    if folders.are_splits(tops := sorted({name.split("/")[0] for name in names if "/" in name})):
        raise JaxresError(
            f"The folders of {pictures} ({some(tops)}) look like splits, which would be mixed. Give the training "
            "one as DATA, and the validation one with --val."
        )
    if lacking := [name for name, mask in found.items() if not mask]:
        problem = (
            f"{len(lacking):,} of the {len(names):,} images in {pictures} have no mask: {some(lacking, 3)}."
        )
        if not options.skip_missing or len(lacking) == len(names):
            raise JaxresError(f"{problem} Give each one of its own name in {masks}, or pass --skip-missing.")
        console.say(f"{problem} They are left out.")
    top = masks.parent if pictures.parent == masks.parent else masks.parent.parent
    below = [str(folder.relative_to(top)) for folder in (pictures, masks)]
    pairs = {f"{below[0]}/{name}": f"{below[1]}/{mask}" for name, mask in found.items() if mask}
    origin = top if pictures.parent == top else pictures
    return paired(str(origin), top, pairs, lambda name: images.read_bytes(top / name))


def _classes(near: files.Path) -> list[str] | None:
    for folder in (near, files.Path(files.real(near)).parent):
        for name in files.names(folder):
            if name.casefold() == "classes.txt":
                classes = [
                    line.strip() for line in files.read_text(folder / name).splitlines() if line.strip()
                ]
                if len(set(classes)) < len(classes) or not classes:
                    raise JaxresError(f"{folder / name} must name each class once, on a line of its own.")
                return classes
    return None
