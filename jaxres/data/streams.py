"""Data as an iterable of batches, which can only be read in order."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

from jaxres.data import objects
from jaxres.data.loader import Batch
from jaxres.errors import JaxresError
from jaxres.preprocessing import Preprocessing


class Stream:
    """A user's batches. One that can be iterated again, such as a list or a DataLoader, is repeated.

    Attributes:
        first: the first batch.
        multi_label: whether the labels are rows of flags. One-hot rows become numbers.
        length: the number of batches in one pass, if that is known.
    """

    origin = "the batches"

    def __init__(self, batches: Iterable[Any], multi_label: bool | None = None) -> None:
        self._batches, self._rest = batches, iter(batches)
        self._repeats = self._rest is not batches
        self._held: list[Batch] = []
        try:
            self.length: int | None = len(batches)  # type: ignore[arg-type]
        except TypeError:
            self.length = None
        first = next(self._rest, None)
        if first is None:
            raise JaxresError("The iterator gives no batches. If it has been used before, make it anew.")
        labels = _checked(first)["label"]
        self.multi_label = labels.ndim == 2 and (
            not _is_one_hot(labels) if multi_label is None else multi_label
        )
        self.first = self._taken(first)
        self._pending: Iterator[Batch] = itertools.chain([self.first], map(self._taken, self._rest))

    def varies(self) -> bool:
        """Whether another pass starts otherwise, as a shuffling loader's does."""
        again = next(iter(self._batches), None) if self._repeats else None
        return again is not None and not np.array_equal(self._taken(again)["image"], self.first["image"])

    def hold_out(self, count: int) -> list[Batch]:
        """The first batches, which are then left out of every pass."""
        self._held = list(itertools.islice(self._pending, count))
        self.length = self.length and self.length - len(self._held)
        return self._held

    def once(self) -> Iterator[Batch]:
        """What is left of the current pass."""
        return self._pending

    def repeated(self) -> Iterator[Batch]:
        """All passes, for as long as they give anything."""
        yield from self._pending
        while self._repeats:
            again = itertools.islice(map(self._taken, self._batches), len(self._held), None)
            first = next(again, None)
            if first is None:
                return
            yield from itertools.chain([first], again)

    def _taken(self, item: Any) -> Batch:
        batch = _checked(item)
        if self.multi_label or batch["label"].ndim != 2:
            return batch
        if not _is_one_hot(batch["label"]):
            raise JaxresError(
                "A batch gives an image no class or several. If that is meant, pass multi_label=True."
            )
        return batch | {"label": batch["label"].argmax(1)}


def _is_one_hot(rows: np.ndarray) -> bool:
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all())


def _checked(item: Any) -> Batch:
    images, labels = map(np.asarray, objects.pair(item))
    images, labels = objects.channels_last(images), labels[:, 0] if labels.shape[1:] == (1,) else labels
    pixels = images.dtype == np.uint8 or images.dtype.kind == "f"
    if (
        images.ndim != 4
        or not pixels
        or labels.shape[:1] != images.shape[:1]
        or labels.dtype.kind not in "iufb"
    ):
        raise JaxresError(
            f"A batch has {images.dtype} {images.shape} images and {labels.dtype} {labels.shape} labels. Give N images "
            "as uint8 pixels or as normalised floats, and N class numbers."
        )
    return {"image": images if images.dtype == np.uint8 else images.astype(np.float32), "label": labels}


def rebatched(
    batches: Iterable[Batch], size: int, preprocessing: Preprocessing, classes: int
) -> Generator[Batch]:
    """The same examples in batches of `size`, with labels as `Examples` has them. The last may be short."""
    waiting: list[Batch] = []
    for batch in batches:
        waiting.append(
            {"image": _fitted(batch["image"], preprocessing), "label": _labels(batch["label"], classes)}
        )
        if len({part["image"].shape[1:] for part in waiting}) > 1:
            raise JaxresError("The batches of floats differ in size. Make them with model.preprocess.")
        if sum(len(part["label"]) for part in waiting) >= size:
            joined = _joined(waiting)
            whole = len(joined["label"]) // size * size
            yield from (
                {k: v[start : start + size] for k, v in joined.items()} for start in range(0, whole, size)
            )
            waiting = [{key: value[whole:] for key, value in joined.items()}]
    if any(len(part["label"]) for part in waiting):
        yield _joined(waiting)


def _joined(batches: list[Batch]) -> Batch:
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def _fitted(images: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    if images.dtype != np.uint8:
        if images.shape[-1] != preprocessing.bands:
            raise JaxresError(
                f"A batch has {images.shape[-1]} channels, and the model takes {preprocessing.bands}. "
                "Make it with model.preprocess."
            )
        return images
    if images.shape[1:] == (*preprocessing.size, preprocessing.bands):
        return images
    return np.stack([preprocessing.fit(image) for image in images])


def _labels(labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.ndim == 1 and np.isin(labels, np.arange(classes)).all():
        return labels.astype(np.int32)
    if labels.shape[1:] == (classes,):
        rows = objects.flagged(labels)
        return np.pad(rows, ((0, 0), (0, classes - rows.shape[1])), constant_values=-1)
    raise JaxresError(
        f"A batch has labels of shape {labels.shape} from {labels.min()} to {labels.max()}, and the head has "
        f"{classes} classes. Number the classes from 0, and give the model a head for all of them with "
        "jaxres.replace_head, or name them with classes=."
    )
