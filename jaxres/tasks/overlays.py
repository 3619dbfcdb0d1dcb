"""Masks as pictures."""

import colorsys

import numpy as np
from PIL import Image

from jaxres import pictures

_FIRST = "4e9be6 e8710a f5d90a 7b4fc9 f28bd0 2fa84f e5303a 12c4c0 1f3fd6 a6e22e 8c5a2b ffffff"


def _palette() -> list[tuple[int, ...]]:
    """Twelve colours that are easy to tell apart, then hues a golden angle apart, and black for 255."""
    first = [tuple(bytes.fromhex(colour)) for colour in _FIRST.split()]
    rest = (
        colorsys.hsv_to_rgb(i * 0.381966 % 1, 0.45 + 0.25 * (i % 3), 1 - 0.4 * (i % 2)) for i in range(243)
    )
    return [*first, *(tuple(round(255 * part) for part in colour) for colour in rest), (0, 0, 0)]


PALETTE = _palette()


def indexed(mask: np.ndarray) -> Image.Image:
    """A palette picture, whose stored values are the class numbers."""
    picture = Image.fromarray(mask.astype(np.uint8))
    picture.putpalette([part for colour in PALETTE for part in colour])
    return picture


def over(pixels: np.ndarray, mask: np.ndarray) -> Image.Image:
    """The image, with each pixel tinted by its class."""
    return Image.blend(pictures.visible(pixels), indexed(mask).convert("RGB"), 0.55)
