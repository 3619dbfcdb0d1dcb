"""Setting training images aside for validation."""

import numpy as np

from jaxres import console
from jaxres.data.dataset import Dataset

_USUAL_SHARE = 0.2
_MOST_HELD_OUT = 5000


def split(dataset: Dataset, fraction: float | None, seed: int) -> tuple[Dataset, Dataset]:
    """The images to train on, and those to validate on."""
    chosen = held_out(dataset.strata(), fraction, seed)
    if not chosen.any():
        console.say(
            "No class has an image to spare, so the validation figures are those of the training images."
        )
        return dataset, dataset
    evenly = ", the same share of each class" if dataset.classes else ""
    console.say(
        f"Holding out {chosen.sum():,} of the {len(dataset):,} images for validation{evenly} (seed {seed}). "
        "To use other images, pass --val."
    )
    return dataset.take(~chosen), dataset.take(chosen)


def held_out(strata: np.ndarray, fraction: float | None, seed: int) -> np.ndarray:
    """A mask of the same share of each stratum: by default a fifth, but about 5,000 images at most.

    Every stratum keeps an image for training, and one that has two or more gives at least one.
    Stored runs resume only if this gives the same mask as when they began.
    """
    fraction = fraction or min(_USUAL_SHARE, _MOST_HELD_OUT / len(strata))
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    mask = np.zeros(len(strata), bool)
    for members in np.split(by_stratum, np.cumsum(np.bincount(strata))[:-1]):
        mask[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return mask
