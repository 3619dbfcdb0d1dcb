"""Images with a class for each pixel: the set, and decoding one mask."""

import dataclasses
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from jaxres.data import images
from jaxres.data.augment import Augmentation
from jaxres.data.dataset import Dataset
from jaxres.data.mask_reader import IGNORE, MaskReader
from jaxres.data.reader import Budget, Reader
from jaxres.data.sources.classified import Classified, are_indices
from jaxres.errors import JaxresError, brief
from jaxres.preprocessing import Preprocessing

_UNKNOWN = -1
_MOST_COUNTED = 500


def decode(data: bytes, name: str) -> np.ndarray:
    """A mask's stored values: its grey levels, or its indices into a palette."""
    picture = _opened(data, name)
    try:
        values = np.asarray(picture)
    except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
        raise images.BadImageError(name, f"its mask is damaged ({brief(error).rstrip('.')})") from error
    if values.ndim == 3:
        if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
            raise JaxresError(
                f"The mask {name} holds colours, not class numbers. Save it as a greyscale or palette PNG."
            )
        values = values[..., 0]
    if values.dtype != np.uint8 and not 0 <= values.min() <= values.max() <= IGNORE:
        raise JaxresError(f"The mask {name} has values outside 0 to 255. Number at most 255 classes from 0.")
    return values.astype(np.uint8)


def _opened(data: bytes, name: str) -> Image.Image:
    if data.startswith(b"\xff\xd8"):
        raise JaxresError(f"The mask {name} is a JPEG, which blurs class numbers. Export the masks as PNG.")
    try:
        return Image.open(io.BytesIO(data), formats=("PNG", "BMP", "GIF", "TIFF", "PPM"))
    except Exception as error:
        raise images.BadImageError(name, "its mask is not a PNG, BMP, GIF or TIFF file") from error


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Masked(Classified):
    """Images with masks. `labels` are all 0.

    Attributes:
        stored: gives the name and the contents of an image's mask file.
        table: the class of each stored value, or IGNORE, or -1 for one that must not occur.
    """

    stored: Callable[[str], tuple[str, bytes]]
    table: np.ndarray

    @classmethod
    def of(
        cls,
        origin: str,
        names: Sequence[str],
        fetch: Callable[[str], images.Stored],
        stored: Callable[[str], tuple[str, bytes]],
        classes: list[str] | None,
    ) -> "Masked":
        """With named classes, the value after the last is ignored like 255. Without, they go by number."""
        if classes and len(classes) > IGNORE:
            raise JaxresError(f"{origin} has {len(classes)} classes, and masks hold at most 255. Merge some.")
        named, classes = (
            bool(classes),
            classes or [str(index) for index in range(_highest(names, stored) + 1)],
        )
        table = _table(len(classes), named)
        return cls(
            origin, names, fetch, np.zeros(len(names), np.int32), classes, True, stored=stored, table=table
        )

    @property
    def kind(self) -> str:
        return "segmentation"

    def sample_targets(self) -> Any:
        """Every class, in stripes."""
        return np.resize(np.arange(len(self.classes), dtype=np.uint8), (2, 33, 33))

    def for_training(self) -> Dataset:
        if np.count_nonzero(self.counts()) < 2:
            raise JaxresError(
                f"The masks of {self.origin} have only one class, as 255 marks pixels to ignore. If it is your "
                "foreground, save it as 1."
            )
        return self

    def numbered_like(self, train: Any) -> Dataset:
        """A validation set need not have its own classes.txt."""
        return self.numbered(train.classes) if are_indices(self.classes) else super().numbered_like(train)

    def reader(
        self,
        preprocessing: Preprocessing,
        budget: Budget | None = None,
        augmentation: Augmentation | None = None,
    ) -> Reader:
        return MaskReader(self.fetch, self.mask, lambda: self.sizes.max(0), preprocessing, budget)

    def mask(self, name: str) -> np.ndarray:
        """An image's classes, at its own size."""
        path, data = self.stored(name)
        values = decode(data, path)
        mask = self.table[values]
        if (mask == _UNKNOWN).any():
            raise JaxresError(
                f"The mask {path} has the value {values[mask == _UNKNOWN].max()}, which is none of the "
                f"{len(self.classes)} classes. Add it to classes.txt, or mark such pixels with 255."
            )
        found: np.ndarray = mask.astype(np.uint8)
        return found

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The (height, width) of each mask that can be opened."""
        found = []
        for name in self.names:
            try:
                path, data = self.stored(name)
                found.append(_opened(data, path).size[::-1])
            except images.BadImageError:
                continue
        return np.array(found or [(1, 1)])

    def counts(self) -> np.ndarray:
        """The pixels of each class, in evenly spaced masks."""
        counts = np.zeros(IGNORE + 1, np.int64)
        for name in self.names[:: -(-len(self) // _MOST_COUNTED)]:
            try:
                counts += np.bincount(self.mask(name)[::2, ::2].ravel(), minlength=IGNORE + 1)
            except images.BadImageError:
                continue
        return counts[: len(self.classes)]

    def present(self) -> list[str]:
        return [self.classes[index] for index in np.unique(self.table) if _UNKNOWN < index < IGNORE]

    def numbered(self, classes: list[str]) -> "Masked":
        """A set without names of its own under these. As with a classes.txt, the value after the last is ignored."""
        return dataclasses.replace(
            self, classes=classes, table=_table(len(classes), not are_indices(classes))
        )

    def relabelled(self, places: dict[str, int], classes: list[str]) -> "Masked":
        new = {index: places.get(name, _UNKNOWN) for index, name in enumerate(self.classes)}
        return dataclasses.replace(self, table=np.array([new.get(v, v) for v in self.table]), classes=classes)


def _table(count: int, named: bool) -> np.ndarray:
    table = np.full(IGNORE + 1, _UNKNOWN)
    table[:count], table[count if named else IGNORE], table[IGNORE] = np.arange(count), IGNORE, IGNORE
    return table


def _highest(names: Sequence[str], stored: Callable[[str], tuple[str, bytes]]) -> int:
    highest = 0
    for name in names:
        try:
            path, data = stored(name)
            values = decode(data, path)
        except images.BadImageError:
            continue
        highest = max(highest, int(values.max(initial=0, where=values != IGNORE)))
    return highest
