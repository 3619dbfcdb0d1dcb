"""Decoding one image. The content decides the format, never the file's name."""

import io
import math

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxres import files
from jaxres.errors import JaxresError, brief

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".npy"),
)
"""Which of a folder's files are meant as images."""
# Pillow knows more, but reads some of those, such as EPS, by running a program on the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "JPEG2000", "AVIF")


class BadImageError(JaxresError):
    """A file cannot be read as an image."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Cannot read the image {name}: {reason}. Check the path, or replace the file.")
        self.reason = reason


def read_image(path: files.Location, raw: bool = False) -> np.ndarray:
    """Reads an image as upright uint8 RGB, height x width x 3.

    Transparent parts become white, and 16-bit values are scaled from 0-65535.

    Args:
        path: a local or remote file: a picture, or a .npy array of height x width x bands.
        raw: keep the file's own bands, such as a fourth one, for a model whose stem was adapted to them.
    """
    location = files.locate(path)
    return decode(read_bytes(location), str(location), raw)


def read_bytes(path: files.Path) -> bytes:
    """An image file's contents."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise BadImageError(str(path), (error.strerror or "no such file").lower()) from error
    except OSError as error:  # A network or disk fault says nothing about the image, so it is not skipped.
        raise JaxresError(f"Reading {path} failed ({brief(error)}). Run the same command again.") from error


def decode(data: bytes, name: str, raw: bool = False, short_side: int | None = None) -> np.ndarray:
    """As `read_image`. A JPEG may come out reduced, which is faster, but never below `short_side`."""
    if not data:
        raise BadImageError(name, "the file is empty")
    try:
        if data.startswith(b"\x93NUMPY"):
            return _from_array(np.load(io.BytesIO(data), allow_pickle=False), raw)
        Image.init()
        image: Image.Image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        if short_side:
            scale = short_side / min(image.size)
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _from_picture(image, raw)
    except UnidentifiedImageError as error:
        raise BadImageError(name, f"it is not a whole file in any of {', '.join(_FORMATS)}") from error
    except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
        raise BadImageError(name, brief(error).rstrip(".")) from error


def _from_picture(image: Image.Image, raw: bool) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return _from_array(np.asarray(image), raw)
    if raw and image.mode not in ("1", "P", "PA"):
        return np.atleast_3d(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_array(array: np.ndarray, raw: bool) -> np.ndarray:
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(f"its shape is {array.shape}, not height x width x bands")
    if array.dtype != np.uint8:
        white = 1 if array.dtype.kind in "fb" else 65535
        if not 0 <= array.min() <= array.max() <= white:
            raise ValueError(f"its {array.dtype} values lie outside 0 to {white}")
        array = np.round(array * (255 / white)).astype(np.uint8)
    array = np.atleast_3d(array)
    if not raw and array.shape[2] not in (1, 3):
        raise ValueError(f"it has {array.shape[2]} bands, which needs --in-channels {array.shape[2]}")
    return array.repeat(3, axis=2) if array.shape[2] == 1 and not raw else array
