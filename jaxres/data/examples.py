"""A set of labelled images, wherever they are kept."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

_MOST_HELD_OUT = 5000


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Labelled images, not yet read.

    Attributes:
        origin: where they are, for messages.
        names: each image's name within the origin.
        labels: each image's index in `classes`.
        fetch: gives the encoded image of a name.
    """

    origin: str
    names: Sequence[str]
    labels: np.ndarray
    classes: list[str]
    fetch: Callable[[str], bytes]

    def __len__(self) -> int:
        return len(self.names)

    def take(self, chosen: np.ndarray) -> "Examples":
        """Those for which a boolean mask is true."""
        names = [self.names[index] for index in np.flatnonzero(chosen).tolist()]
        return dataclasses.replace(self, names=names, labels=self.labels[chosen])

    def present(self) -> list[str]:
        """The classes that have an image."""
        return [self.classes[label] for label in np.unique(self.labels)]

    def relabelled(self, places: dict[str, int], classes: list[str]) -> "Examples":
        """The same images under other class numbers. `places` must hold every present class."""
        table = np.array([places.get(name, -1) for name in self.classes], np.int32)
        return dataclasses.replace(self, labels=table[self.labels], classes=classes)


def held_out(labels: np.ndarray, fraction: float | None, seed: int) -> np.ndarray:
    """A mask of the same share of each class: by default a fifth, but about 5,000 images at most.

    Every class keeps an image for training, and one that has two or more gives at least one.
    """
    fraction = fraction or min(0.2, _MOST_HELD_OUT / len(labels))
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    mask = np.zeros(len(labels), bool)
    for members in np.split(by_class, np.cumsum(np.bincount(labels))[:-1]):
        mask[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return mask
