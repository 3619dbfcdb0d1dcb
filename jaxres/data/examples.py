"""A set of labelled images, wherever they are kept."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxres import files
from jaxres.data.images import Stored

_MOST_HELD_OUT = 5000


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Labelled images, not yet read.

    Attributes:
        origin: where they are, for messages.
        names: each image's name within the origin.
        labels: each image's index in `classes`; for multi-label data a row of them, filled up with -1.
        fetch: gives the image of a name.
        declared: the set states its classes, so one without images is still a class.
    """

    origin: str
    names: Sequence[str]
    labels: np.ndarray
    classes: list[str]
    fetch: Callable[[str], Stored]
    declared: bool = False

    def __len__(self) -> int:
        return len(self.names)

    @property
    def multi_label(self) -> bool:
        """Whether an image has any number of classes."""
        return self.labels.ndim == 2

    @property
    def location(self) -> str | None:
        """The same text for every way to name the origin; None for data in memory."""
        if self.origin.startswith("tfds:"):
            return self.origin
        return files.real(files.Path(self.origin)) if files.Path(self.origin).exists() else None

    def counts(self) -> np.ndarray:
        """The number of images of each class."""
        return np.bincount(self.labels[self.labels >= 0], minlength=len(self.classes))

    def with_label_rows(self) -> "Examples":
        """The same as multi-label data."""
        return dataclasses.replace(self, labels=self.labels.reshape(len(self), -1))

    def take(self, chosen: np.ndarray) -> "Examples":
        """Those for which a boolean mask is true."""
        names = [self.names[index] for index in np.flatnonzero(chosen).tolist()]
        return dataclasses.replace(self, names=names, labels=self.labels[chosen])

    def present(self) -> list[str]:
        """The classes that have an image."""
        return [self.classes[label] for label in np.flatnonzero(self.counts())]

    def relabelled(self, places: dict[str, int], classes: list[str]) -> "Examples":
        """The same images under other class numbers. `places` must hold every present class."""
        table = np.array([*(places.get(name, -1) for name in self.classes), -1], np.int32)
        return dataclasses.replace(self, labels=table[self.labels], classes=classes)


def label_rows(members: Sequence[Collection[int]]) -> np.ndarray:
    """The labels of multi-label examples, from each one's classes."""
    rows = np.full((len(members), max(1, max(map(len, members), default=0))), -1, np.int32)
    for row, own in zip(rows, members, strict=True):
        unique = sorted(set(own))
        row[: len(unique)] = unique
    return rows


def held_out(labels: np.ndarray, fraction: float | None, seed: int) -> np.ndarray:
    """A mask of the same share of each class: by default a fifth, but about 5,000 images at most.

    Every class keeps an image for training, and one that has two or more gives at least one.
    """
    if labels.ndim == 2:  # An image counts for its rarest class.
        rarity = np.where(labels < 0, len(labels) + 1, np.bincount(labels.ravel() + 1)[labels + 1])
        labels = labels[np.arange(len(labels)), rarity.argmin(1)] + 1
    fraction = fraction or min(0.2, _MOST_HELD_OUT / len(labels))
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    mask = np.zeros(len(labels), bool)
    for members in np.split(by_class, np.cumsum(np.bincount(labels))[:-1]):
        mask[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return mask
