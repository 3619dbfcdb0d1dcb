"""Decoding one mask's file."""

import dataclasses
import io
from typing import Literal

import numpy as np
from PIL import Image

from jaxres import pictures
from jaxres.data import images
from jaxres.errors import JaxresError, brief

Reading = Literal["numbers", "greys", "colours"]
"""What a pixel's value is: its grey level or its place in a palette; its grey level; or its colour as 0xRRGGBB."""
GREY = 0x010101
"""A grey level times this is its colour."""
_MOST_TINT = 32
"""How far JPEG moves the bands of a grey pixel apart."""


@dataclasses.dataclass(frozen=True)
class MaskFile:
    """A mask as it is stored, but upright.

    Attributes:
        stored: height x width of grey levels, of places in `palette`, or, if it `is_coloured`, of colours.
        palette: 256 colours, if it has one.
    """

    stored: np.ndarray
    palette: np.ndarray | None = None
    is_coloured: bool = False
    is_jpeg: bool = False

    def values(self, stored: np.ndarray, reading: Reading) -> np.ndarray:
        """The values of some of what it stores."""
        stored = stored.astype(np.int64)
        if self.palette is not None and reading != "numbers":
            return self.palette[stored] & (0xFFFFFF if reading == "colours" else 0xFF)
        return stored * GREY if reading == "colours" and not self.is_coloured else stored


def decode(data: bytes, name: str) -> MaskFile:
    """Reads the contents of the file of this name."""
    picture = opened(data, name)
    is_jpeg = picture.format == "JPEG"
    try:
        picture = pictures.upright(picture)
        values = np.asarray(picture)
    except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
        raise images.BadImageError(name, f"its mask is damaged ({brief(error).rstrip('.')})") from error
    if picture.mode == "1":
        return MaskFile((values != 0).astype(np.uint8), np.where(np.arange(256), 0xFFFFFF, 0))
    if picture.mode in ("P", "PA"):
        palette = np.array([*(picture.getpalette() or ()), *[0] * 768][:768]).reshape(256, 3)
        return MaskFile(np.atleast_3d(values)[..., 0], _packed(palette))
    if values.ndim == 3 and values.shape[2] > 2:
        red, green, blue = (values[..., band].astype(np.int16) for band in range(3))
        if max(np.abs(red - green).max(), np.abs(blue - green).max()) > (_MOST_TINT if is_jpeg else 0):
            return MaskFile(_packed(values), is_coloured=True, is_jpeg=is_jpeg)
    values = np.atleast_3d(values)[..., 0]
    if values.dtype != np.uint8 and not (np.isfinite(values).all() and (values == values.round()).all()):
        raise JaxresError(f"The mask {name} holds fractions, not class numbers. Save it with whole numbers.")
    return MaskFile(values if values.dtype == np.uint8 else values.astype(np.int32), is_jpeg=is_jpeg)


def opened(data: bytes, name: str) -> Image.Image:
    """The picture, of which only the header has been read."""
    try:
        return Image.open(io.BytesIO(data), formats=("PNG", "BMP", "GIF", "TIFF", "PPM", "JPEG"))
    except Exception as error:
        raise images.BadImageError(name, "its mask is not a PNG, BMP, GIF or TIFF file") from error


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., band].astype(np.int32) for band in range(3))
    packed: np.ndarray = red << 16 | green << 8 | blue
    return packed
