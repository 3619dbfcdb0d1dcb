"""Decoding one image. The content decides the format, never the file's name."""

import io
import math

import numpy as np
from PIL import Image, UnidentifiedImageError

from jaxres import files, pictures
from jaxres.errors import JaxresError, brief

Stored = bytes | np.ndarray | Image.Image
"""An image as a data set keeps it."""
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


def is_named(name: str) -> bool:
    """Whether a file's name says that it is an image."""
    return name.lower().endswith(SUFFIXES)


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


def decode(data: Stored, name: str, raw: bool = False, short_side: int | None = None) -> np.ndarray:
    """As `read_image`. A JPEG may come out reduced, which is faster, but never below `short_side`."""
    if isinstance(data, bytes) and not data:
        raise BadImageError(name, "the file is empty")
    try:
        if isinstance(data, np.ndarray):
            return pictures.from_array(data, raw)
        if isinstance(data, Image.Image):
            return pictures.from_picture(data, raw)
        if data.startswith(b"\x93NUMPY"):
            return pictures.from_array(np.load(io.BytesIO(data), allow_pickle=False), raw)
        Image.init()
        image: Image.Image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        if short_side:
            scale = short_side / min(image.size)
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        return pictures.from_picture(image, raw)
    except UnidentifiedImageError as error:
        raise BadImageError(name, f"it is not a whole file in any of {', '.join(_FORMATS)}") from error
    except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
        raise BadImageError(name, brief(error).rstrip(".")) from error
