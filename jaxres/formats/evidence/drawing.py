"""Images with the statistics of photographs: overlapping discs whose radii follow a power law."""

import functools

import numpy as np

_DISCS, _SMALLEST, _LARGEST = 600, 0.012, 0.6
"""Radii are shares of the image's side."""
_FINER = 2
"""They are drawn this many times larger, so that edges are smooth."""


@functools.lru_cache(4)
def images(count: int, size: tuple[int, int], bands: int) -> np.ndarray:
    """Always the same, as float32, with a mean of 0 in each band and a deviation of 1."""
    rng, (height, width) = np.random.default_rng(0), (side * _FINER for side in size)
    found = np.empty((count, height, width, bands), np.float32)
    for image in found:
        radii = rng.uniform(_LARGEST**-1, _SMALLEST**-1, _DISCS) ** -1 * max(height, width)
        colours = rng.normal(0, 0.85, (_DISCS, 1)) + rng.normal(0, 0.25, (_DISCS, bands))
        colours += rng.normal(0, 0.5) + rng.normal(0, 0.2, bands)
        image[:] = colours[0]
        for (y, x), radius, colour in zip(rng.random((_DISCS, 2)) * (height, width), radii, colours, strict=True):
            top, left = max(int(y - radius), 0), max(int(x - radius), 0)
            patch = image[top : int(y + radius) + 1, left : int(x + radius) + 1]
            rows, columns = np.ogrid[top : top + patch.shape[0], left : left + patch.shape[1]]
            patch[(rows - y) ** 2 + (columns - x) ** 2 <= radius**2] = colour
    found = found.reshape(count, size[0], _FINER, size[1], _FINER, bands).mean((2, 4))
    found -= found.mean((0, 1, 2), dtype=float)
    return np.asarray(found / found.std(), np.float32)
