"""Changes of colour, and RandAugment, in JAX. Each takes and gives one uint8 image, RGB or grey, as Pillow's would.

What is random in them is drawn on the host, by the functions that take `uniform` numbers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The principal components of ImageNet's colours, on a scale of 0 to 1 (Krizhevsky et al. 2012).
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
_EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
_ENHANCERS = ("brightness", "contrast", "saturation", "sharpness")
_MOVES = ("identity", "rotate", "shear-x", "shear-y", "translate-x", "translate-y")
OPERATIONS = (*_ENHANCERS, "autocontrast", "equalize", "posterize", "solarize", *_MOVES)
STRONGEST = 30
_FRACTION_BITS = 16
Drawn = dict[str, Any]


def draw_jitter(uniform: np.ndarray, strength: float) -> Drawn:
    """Factors of 1 +- `strength` on brightness, contrast and saturation, in a random order. It takes 6 numbers."""
    return {"order": uniform[:3].argsort(0).T, "factors": (1 + strength * (2 * uniform[3:] - 1)).T}


def jitter(pixels: jax.Array, drawn: Drawn) -> jax.Array:
    """See `draw_jitter`."""
    for turn in range(3):
        pixels = _blend(
            jax.lax.switch(drawn["order"][turn], _BLANDEST[:3], pixels), pixels, drawn["factors"][turn]
        )
    return pixels


def draw_lighting(uniform: np.ndarray, deviation: float) -> np.ndarray:
    """A colour to add to all pixels, along the principal components. It takes 6 numbers."""
    normal = np.sqrt(-2 * np.log(uniform[:3])) * np.cos(2 * np.pi * uniform[3:])
    shifts: np.ndarray = 255 * (deviation * normal.T[:, None] * _EIGENVALUES * _EIGENVECTORS).sum(-1)
    return shifts


def lighting(pixels: jax.Array, shift: jax.Array) -> jax.Array:
    """See `draw_lighting`."""
    shift = shift if pixels.shape[2] == 3 else shift.mean()
    return (pixels + jnp.round(shift).reshape(1, 1, -1)).clip(0, 255).astype(np.uint8)


def draw_randaugment(uniform: np.ndarray, magnitude: float, size: tuple[int, int]) -> Drawn:
    """Two of the operations of Cubuk et al. 2020, at a magnitude of up to 30. It takes 4 numbers."""
    levels = np.where(uniform[2:].T < 0.5, -1, 1) * magnitude / STRONGEST
    return operations((uniform[:2].T * len(OPERATIONS)).astype(int), levels, size)


def randaugment(pixels: jax.Array, drawn: Drawn) -> jax.Array:
    """See `draw_randaugment`."""
    changed: jax.Array = jax.lax.scan(lambda old, own: (operate(old, own), None), pixels, drawn)[0]
    return changed


def operations(numbers: np.ndarray, levels: np.ndarray, size: tuple[int, int]) -> Drawn:
    """The settings of some of `OPERATIONS` at levels from -1 to 1, with torchvision's ranges."""
    rotate, shear_x, shear_y, shift_x, shift_y = (
        levels * (numbers == OPERATIONS.index(own)) for own in _MOVES[1:]
    )
    cos, sin, (y, x) = np.cos(np.radians(30 * rotate)), np.sin(np.radians(30 * rotate)), np.divide(size, 2)
    matrix = [
        [cos, 0.3 * shear_x - sin, x - x * cos + y * sin - np.trunc(150 / 331 * shift_x * size[1])],
        [0.3 * shear_y + sin, cos, y - x * sin - y * cos - np.trunc(150 / 331 * shift_y * size[0])],
    ]
    centred = np.stack([own for a, b, c in matrix for own in (a, b, c + a / 2 + b / 2)], -1)
    return {
        "number": np.minimum(numbers, len(OPERATIONS) - len(_MOVES)),
        "factor": 1 + 0.9 * levels,
        "dropped_bits": np.round(4 * abs(levels)).astype(np.uint8),
        "threshold": np.ceil(255 * (1 - abs(levels))),
        "matrix": np.floor(centred * 2**_FRACTION_BITS + 0.5).astype(np.int32),
    }


def operate(pixels: jax.Array, drawn: Drawn) -> jax.Array:
    """One of `operations`."""
    branches: list[Callable[[], jax.Array]] = [
        *(
            functools.partial(lambda own: _blend(own(pixels), pixels, drawn["factor"]), own)
            for own in _BLANDEST
        ),
        lambda: _autocontrast(pixels),
        lambda: jax.vmap(_equalize, 2, 2)(pixels),
        lambda: pixels >> drawn["dropped_bits"] << drawn["dropped_bits"],
        lambda: jnp.where(pixels < drawn["threshold"], pixels, 255 - pixels),
        lambda: _moved(pixels, drawn["matrix"]),
    ]
    changed: jax.Array = jax.lax.switch(drawn["number"], branches)
    return changed


def _grey(pixels: jax.Array) -> jax.Array:
    if pixels.shape[2] == 1:
        return pixels
    luma = (pixels * np.array([[[19595, 38470, 7471]]], np.int32)).sum(-1, keepdims=True)
    return jnp.broadcast_to((luma + 2**15 >> 16).astype(np.uint8), pixels.shape)


def _flat(pixels: jax.Array) -> jax.Array:
    return jnp.full_like(pixels, _grey(pixels)[..., 0].mean(dtype=np.float32) + 0.5)


def _smooth(pixels: jax.Array) -> jax.Array:
    """Each pixel five times, and its neighbours once. The border stays."""
    wide = pixels.astype(np.int32)
    rows = wide[:-2] + wide[1:-1] + wide[2:]
    total = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * wide[1:-1, 1:-1]
    return pixels.at[1:-1, 1:-1].set(((2 * total + 13) // 26).astype(np.uint8))


_BLANDEST = (jnp.zeros_like, _flat, _grey, _smooth)
"""For each of `_ENHANCERS`, the image at a factor of 0."""


def _blend(bland: jax.Array, pixels: jax.Array, factor: jax.Array) -> jax.Array:
    start = bland.astype(np.float32)
    # The clip keeps the product from being fused with the sum, so every machine rounds it alike.
    return (start + (factor * (pixels - start)).clip(-255, 255)).clip(0, 255).astype(np.uint8)


def _autocontrast(pixels: jax.Array) -> jax.Array:
    wide = pixels.astype(np.int32)
    low, high = wide.min((0, 1), keepdims=True), wide.max((0, 1), keepdims=True)
    return jnp.where(high > low, (wide - low) * 255 // jnp.maximum(high - low, 1), wide).astype(np.uint8)


def _equalize(band: jax.Array) -> jax.Array:
    counts = jnp.bincount(band.ravel().astype(np.int32), length=256)
    step = (band.size - counts[band.max()]) // 255
    table = ((step // 2 + counts.cumsum() - counts) // jnp.maximum(step, 1)).clip(0, 255).astype(np.uint8)
    return jnp.where(step > 0, table[band], band)


def _moved(pixels: jax.Array, matrix: jax.Array) -> jax.Array:
    """Each pixel takes the nearest to where the matrix sends it, or black."""
    y, x = jnp.indices(pixels.shape[:2])
    columns, rows = (a * x + b * y + c >> _FRACTION_BITS for a, b, c in matrix.reshape(2, 3))
    return pixels.at[rows, columns].get(mode="fill", fill_value=0, wrap_negative_indices=False)
