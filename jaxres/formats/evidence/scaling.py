"""Which of the usual scalings turns likely training images into an input of this mean and deviation."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxres.formats import scalings
from jaxres.preprocessing import Preprocessing

_SMALL = 64
"""Up to this side, images are likely those of a well-known set."""
_FOR_CONVENTION = {True: 2.0, False: 3.5}
"""How much likelier than the convention another scaling must be, as a logarithm, for small and for large images."""
_FOR_REVERSED, _FOR_ANOTHER_SET, _CLEAR = 4.0, 3.0, 3.0
_CLASSES = {"CIFAR-100'": (0, 20, 100), "CIFAR-10'": (0, 10, 100)}
"""Those of the networks that usually have a set's scaling."""
_BLACK_SHARES = (0.0, 0.07, 0.134, 0.25)
"""Of a training image: a crop after padding 32 px by 4 is 13.4% black, on average."""
_MEAN_ERROR = 0.012
"""That of the measured means, in deviations."""


@dataclasses.dataclass(frozen=True)
class _Images:
    """A kind of training set, in 0-255 units, with the spreads of its brightness, colour cast and log deviation."""

    share: float
    mean: tuple[float, ...]
    deviation: float
    spreads: tuple[float, float, float] = (3, 0.5, 0.06)


_ANY = (
    _Images(0.15, (125, 118, 108), 60, (22, 8, 0.2)),
    _Images(0.04, (125, 115, 108), 52, (45, 22, 0.45)),
    _Images(0.04, (120, 120, 120), 58, (40, 0.5, 0.3)),
)
_IMAGENET = _Images(0.3, (123.7, 116.3, 103.5), 68, (6, 2, 0.1))
_BY_CLASSES = {
    10: (_Images(0.7, (125.3, 123.0, 113.9), 64), _Images(0.05, (111.6, 113.2, 120.6), 51)),  # CIFAR-10, SVHN
    0: (_Images(0.3, (125.3, 123.0, 113.9), 64),),
    100: (_Images(0.7, (129.3, 124.1, 112.4), 68),),
}
_DIGITS = (_Images(0.5, (33.3,), 78.6, (2, 0, 0.15)), _Images(0.3, (72.9,), 90, (3, 0, 0.15)))


def candidates(convention: Preprocessing) -> dict[str, Preprocessing]:
    """By name; the convention's is empty. Those of small sets are for small images alone."""
    is_small = max(convention.size) <= _SMALL
    usual = scalings.usual(convention)
    found = {name: own for name, own in usual.items() if is_small or not ("CIFAR" in name or "MNIST" in name)}
    if is_small and convention.channels == "rgb":
        found |= {
            f"{name}, in BGR": found[name].replace(channels="bgr")
            for name in ("0 to 1", "-1 to 1", "0 to 255")
        }
    return {"": convention} | {name: own for name, own in found.items() if own != convention}


def choose(convention: Preprocessing, images: np.ndarray, classes: int) -> tuple[str, bool]:
    """The likeliest of `candidates` for these fitted images, and whether it is clearly so."""
    mean, deviation = images.mean((0, 1, 2), dtype=float), float(images.std((0, 1, 2), dtype=float).mean())
    is_small, every = max(convention.size) <= _SMALL, candidates(convention)
    known = _BY_CLASSES.get(classes, (_IMAGENET,)) if is_small and len(mean) == 3 else (_IMAGENET,)
    known = _DIGITS if is_small and len(mean) == 1 else known
    scores = {
        name: float(np.logaddexp.reduce(list(_likelihoods(own, (*_ANY, *known), mean, deviation))))
        - _FOR_REVERSED * (own.channels != convention.channels)
        - _FOR_ANOTHER_SET * any(word in name and classes not in counts for word, counts in _CLASSES.items())
        for name, own in every.items()
    }
    best = max(scores, key=lambda name: scores[name] + _FOR_CONVENTION[is_small] * (not name))
    rivals = [score for name, score in scores.items() if name != best]
    return best, bool(best) or scores[best] - max(rivals, default=-math.inf) > _CLEAR


def _likelihoods(
    own: Preprocessing, kinds: tuple[_Images, ...], mean: np.ndarray, deviation: float
) -> Iterator[float]:
    """The logarithm of that of the measured input, for each kind of set."""
    bands, shift, scale = len(mean), np.array(own.mean), np.array(own.std)
    shift = shift if own.mean_image is None else np.mean(own.mean_image, (0, 1))
    for kind, black in itertools.product(kinds, _BLACK_SHARES):
        colour = np.array(kind.mean if len(kind.mean) == bands else [np.mean(kind.mean)] * bands, float)
        colour = colour[::-1] if own.channels == "bgr" else colour
        spread = math.sqrt((1 - black) * (kind.deviation**2 + black * colour.mean() ** 2))
        colour *= 1 - black
        if own.standardize:
            shift, scale = np.full(bands, colour.mean()), np.full(bands, spread * 0.85)
        brightness, cast, contrast = kind.spreads
        covariance = ((0 if own.standardize else brightness**2) + cast**2 * np.eye(bands)) / np.outer(
            scale, scale
        )
        covariance += (_MEAN_ERROR * deviation) ** 2 * (np.eye(bands) + 4)
        missed = mean - (colour - shift) / scale
        expected = 1 if own.standardize else spread * np.mean(1 / scale)
        distance = (
            missed @ np.linalg.solve(covariance, missed) + (math.log(deviation / expected) / contrast) ** 2
        )
        yield math.log(kind.share / contrast) - (distance + np.linalg.slogdet(covariance)[1]) / 2
