"""What the first batch norm says of the images that a network was trained on."""

import math

import numpy as np

from jaxres.formats.common.network import Network
from jaxres.formats.evidence.meter import Meter, Seen, Weights

_LEAST_CHANNELS = 8
_ROUNDS, _STEP = 8, 0.02
_SPREADS = np.array([1.0, 0.6])
"""How far a set's sharpness and its colourfulness are usually from the drawn images'."""
_SHIFT_NOISE, _RATIO_NOISE = 0.05, 0.35
_MOST_PIXELS, _LEAST_IMAGES = 2**14, 3


def first_norms(meter: Meter, network: Network) -> list[Seen]:
    """As many as it takes to have some channels."""
    found: list[Seen] = []
    for seen in meter.norms(network):
        found.append(seen)
        if sum(len(own.shift) for own in found) >= _LEAST_CHANNELS:
            break
    return found


def fit(network: Network, components: np.ndarray, weights: Weights, start: np.ndarray | None) -> np.ndarray:
    """The numbers that make the drawn images most like the network's input in training, by Gauss-Newton.

    They are the logarithms of the contrast, the sharpness and the colourfulness, and each band's mean.
    """
    some = components[:, : max(_MOST_PIXELS // math.prod(components.shape[2:4]), _LEAST_IMAGES)]

    def misses(numbers: np.ndarray) -> np.ndarray:
        seen = first_norms(Meter(images(some, numbers), weights), network)
        parts = [part for own in seen for part in (own.shift / _SHIFT_NOISE, own.ratio / _RATIO_NOISE)]
        return np.concatenate([*parts, numbers[1:3] / _SPREADS])

    numbers = np.zeros(3 + components.shape[-1]) if start is None else start.copy()
    for _ in range(2):  # Until the contrast is about right, the means cannot be found.
        ratios = [own.ratio for own in first_norms(Meter(images(some, numbers), weights), network)[:1]]
        numbers[0] = np.clip(numbers[0] - np.median(np.concatenate([*ratios, [0]])) / 2, -12, 12)
    for round_ in range(_ROUNDS):
        missed, units = (
            misses(numbers),
            np.append(np.ones(3), np.full(len(numbers) - 3, math.exp(numbers[0]))),
        )
        slopes = np.stack([misses(numbers + _STEP * unit) - missed for unit in np.diag(units)], 1) / _STEP
        trust = (1 + (missed / 2) ** 2) ** -0.5 if round_ else np.ones_like(missed)
        damped = np.concatenate([slopes * trust[:, None], np.eye(len(numbers))])
        move = -np.linalg.lstsq(damped, np.append(missed * trust, 0 * numbers), rcond=None)[0]
        move[:3] = move[:3].clip([-0.5, -2, -1], [0.5, 2, 1])
        numbers = numbers + move * units
        numbers[1:3] = numbers[1:3].clip([-16, -6], [2, 2])
        if round_ and abs(move).max() < 2 * _STEP:
            break
    return numbers


def images(components: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The network's input."""
    contrast, sharpness, colourfulness = numbers[:3]
    octaves = sharpness / 2 ** np.arange(len(components) - 2)
    gains = np.exp(contrast + np.append(octaves, [0, colourfulness])).astype(np.float32)
    found = np.tensordot(gains, components, 1)
    rows = found.reshape(-1, found.shape[-1])
    return np.asarray(
        found + (numbers[3:] - np.full(len(rows), 1 / len(rows), np.float32) @ rows).astype(np.float32)
    )
