"""Images that stand in for a network's training images. They are always the same."""

import functools
import math

import numpy as np

_SMALLEST, _LARGEST = 0.012, 0.6
"""Radii, as shares of the image's side."""
_DISCS, _LEAST_RADIUS = 600, 0.8
_FINER = 2
"""They are drawn this many times larger, so that edges are smooth."""
_TEXTURE = 0.15
_OCTAVES = 4
_THUMBNAIL = 32
KINDS = ("discs", "enlarged", "clouds", "noise", "strokes")
"""Overlapping discs whose radii follow a power law have the statistics of photographs. Strokes are like handwriting."""


@functools.lru_cache(3)
def components(kind: str, count: int, size: tuple[int, int], bands: int) -> np.ndarray:
    """The brightness in octaves of detail from the finest on, what is left of it, and the colour.

    They add up to images with a mean of 0 in each band and a deviation of 1.
    """
    rng = np.random.default_rng(0)
    images = np.stack([_image(kind, rng, size, bands) for _ in range(count)])
    images -= images.mean((0, 1, 2))
    images /= images.std()
    levels = [images.mean(-1, keepdims=True)]
    for octave in range(_OCTAVES):
        levels.append(_blurred(levels[-1], 2**octave))
    parts = [*(levels[i] - levels[i + 1] for i in range(_OCTAVES)), levels[-1], images - levels[0]]
    return np.stack(np.broadcast_arrays(*parts)).astype(np.float32)


def textures(count: int, size: tuple[int, int], bands: int) -> np.ndarray:
    """Images that are much quicker to make, and less like photographs."""
    rng = np.random.default_rng(0)
    found = [_texture(rng, size) + rng.normal(0, 0.4, bands) for _ in range(count)]
    return np.array(found, np.float32)


def _image(kind: str, rng: np.random.Generator, size: tuple[int, int], bands: int) -> np.ndarray:
    if kind == "strokes":
        return np.repeat(_strokes(rng, size)[..., None], bands, -1)
    if kind == "enlarged" and min(size) > _THUMBNAIL:  # As CIFAR's are, for a network from ImageNet.
        return _enlarged(_image("discs", rng, (_THUMBNAIL, _THUMBNAIL), bands), size)
    if kind == "noise":
        return rng.normal(size=(*size, bands))
    if kind == "clouds":
        colours = np.stack([_cloud(rng, size, 1.2) for _ in range(bands)], -1) + rng.normal(0, 0.3, bands)
        return np.asarray(_cloud(rng, size, 1.2)[..., None] + rng.normal(0, 0.3) + 0.4 * colours)
    return np.asarray(_discs(rng, size, bands) + _TEXTURE * _texture(rng, size))


def _enlarged(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bilinearly."""
    places = (((np.arange(side) + 0.5) * _THUMBNAIL / side - 0.5).clip(0, _THUMBNAIL - 1) for side in size)
    down, across = (np.maximum(1 - abs(own[:, None] - np.arange(_THUMBNAIL)), 0) for own in places)
    return np.asarray(np.moveaxis(down @ np.moveaxis(image, -1, 0) @ across.T, 0, -1))


def _discs(rng: np.random.Generator, size: tuple[int, int], bands: int) -> np.ndarray:
    height, width = (side * _FINER for side in size)
    radii = max(height, width) / rng.uniform(1 / _LARGEST, 1 / _SMALLEST, _DISCS)
    colours = rng.normal(0, 0.85, (_DISCS, 1)) + rng.normal(0, 0.3, (_DISCS, bands))
    colours += rng.normal(0, 0.5) + rng.normal(0, 0.25, bands)
    rows, columns, disc = np.arange(height)[:, None], np.arange(width), np.zeros((height, width), int)
    centres = (rng.random((_DISCS, 2)) * (height, width)).tolist()
    for number, ((y, x), radius) in enumerate(zip(centres, radii.tolist(), strict=True)):
        if radius >= _LEAST_RADIUS * _FINER:
            down, across = (slice(max(int(at - radius), 0), int(at + radius) + 1) for at in (y, x))
            disc[down, across][(rows[down] - y) ** 2 + (columns[across] - x) ** 2 <= radius**2] = number
    return np.asarray(colours[disc].reshape(size[0], _FINER, size[1], _FINER, bands).mean((1, 3)))


def _strokes(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """A bright Bezier curve in the middle of a black image."""
    t, corners = np.linspace(0, 1, 48)[:, None], (0.5 + rng.uniform(-0.45, 0.45, (6, 2))) * size
    curve = sum(math.comb(5, i) * t**i * (1 - t) ** (5 - i) * corner for i, corner in enumerate(corners))
    pixels = np.moveaxis(np.indices(size), 0, -1)[:, :, None]
    distance = np.linalg.norm(pixels - (curve - np.mean(curve, 0)) * 1.4 - np.divide(size, 2), axis=-1).min(
        -1
    )
    return np.asarray(np.clip(max(size) / 16 - distance, 0, 1))


def _cloud(rng: np.random.Generator, size: tuple[int, int], power: float) -> np.ndarray:
    """Noise whose amplitude falls with this power of the frequency."""
    frequency = np.hypot(np.fft.fftfreq(size[0])[:, None], np.fft.rfftfreq(size[1]))
    frequency[0, 0] = np.inf
    found = np.fft.irfft2(np.fft.rfft2(rng.normal(size=size)) / frequency**power, size)
    return np.asarray(found / (found.std() or 1))


def _texture(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """It is stronger in some places than in others."""
    return np.asarray(_cloud(rng, size, 1) * np.exp(0.7 * _cloud(rng, size, 2)))[..., None]


def _blurred(x: np.ndarray, reach: int) -> np.ndarray:
    x = np.pad(x, ((0, 0), (reach, reach), (reach, reach), (0, 0)), "reflect")
    x = (x[:, : -2 * reach] + x[:, 2 * reach :]) * 0.25 + x[:, reach:-reach] * 0.5
    return np.asarray((x[:, :, : -2 * reach] + x[:, :, 2 * reach :]) * 0.25 + x[:, :, reach:-reach] * 0.5)
