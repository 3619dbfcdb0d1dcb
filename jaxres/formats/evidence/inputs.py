"""What the first batch norm says of the images that a network was trained on, and so of their scaling."""

import dataclasses
import itertools
import math

import numpy as np

from jaxres.formats.common.network import Network
from jaxres.formats.evidence.meter import Meter, Seen, Weights

_LEAST_CHANNELS = 8
_ROUNDS, _STEP = 8, 0.02
_SHAPE_SPREAD, _NOISE = 0.6, 0.25
"""How far a set's share of fine detail or of colour may be from the drawn images', and a norm from its fit."""
_WIDEST = 96


@dataclasses.dataclass(frozen=True)
class Fit:
    """The drawn images as the network's input, made as like its training images as a few numbers can.

    Attributes:
        numbers: the logarithms of a gain, and of further gains for middle and fine detail and for colour; then
            each band's mean.
    """

    numbers: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """Of each band."""
        return self.numbers[4:]

    def of(self, parts: np.ndarray) -> np.ndarray:
        """The images, from their `components`."""
        gains = np.exp(self.numbers[0] + np.append(0, self.numbers[1:4])).astype(np.float32)
        return np.asarray(np.tensordot(gains, parts, 1) + self.mean.astype(np.float32))


def components(images: np.ndarray) -> np.ndarray:
    """Coarse, middle and fine detail of the brightness, and colour. They add up to the images."""
    grey = np.broadcast_to(images.mean(-1, keepdims=True), images.shape)
    smooth = _blurred(grey, 1)
    coarse = _blurred(_blurred(smooth, 2), 1)
    return np.stack([coarse, smooth - coarse, grey - smooth, images - grey])


def _blurred(x: np.ndarray, reach: int) -> np.ndarray:
    x = np.pad(x, ((0, 0), (reach, reach), (reach, reach), (0, 0)), "edge")
    x = (x[:, : -2 * reach] + x[:, 2 * reach :]) * 0.25 + x[:, reach:-reach] * 0.5
    return np.asarray((x[:, :, : -2 * reach] + x[:, :, 2 * reach :]) * 0.25 + x[:, :, reach:-reach] * 0.5)


def first_norms(meter: Meter, network: Network) -> list[Seen]:
    """As many as it takes to have some channels."""
    found: list[Seen] = []
    for seen in meter.norms(network):
        found.append(seen)
        if sum(len(own.shift) for own in found) >= _LEAST_CHANNELS:
            break
    return found


def fit(network: Network, parts: np.ndarray, weights: Weights) -> Fit:
    """By Gauss-Newton, on the first norms."""
    parts = parts[:, : max(2**15 // math.prod(parts.shape[2:4]), 6), :_WIDEST, :_WIDEST]

    def misses(numbers: np.ndarray) -> np.ndarray:
        seen = first_norms(Meter(Fit(numbers).of(parts), weights), network)
        found = np.concatenate([part for own in seen for part in (own.shift, own.ratio / 2)])
        return np.append(found / _NOISE, numbers[1:4] / _SHAPE_SPREAD)

    numbers = np.zeros(4 + parts.shape[-1])
    for round_ in range(_ROUNDS):
        missed, gain = misses(numbers), math.exp(numbers[0])
        steps = _STEP * np.append(np.ones(4), np.full(len(numbers) - 4, gain))
        slopes = np.stack([misses(numbers + step) - missed for step in np.diag(steps)], 1) / _STEP
        trust = (1 + (missed / 2) ** 2) ** -0.5 if round_ > 1 else np.ones_like(missed)  # Of outliers, little.
        damped = np.concatenate([slopes * trust[:, None], 0.3 * np.eye(len(numbers))])
        move = -np.linalg.lstsq(damped, np.append(missed * trust, 0 * numbers), rcond=None)[0]
        move[1:4] = move[1:4].clip(-1, 1)
        numbers = numbers + move * steps / _STEP
        numbers[0] = numbers[0].clip(-12, 12)
        if round_ > 1 and abs(move).max() < _STEP:
            break
    return Fit(numbers)
