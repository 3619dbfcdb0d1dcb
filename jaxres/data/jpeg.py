"""Decoding an ordinary JPEG for training, with little Python. Any other file is left to `images.decode`."""

import struct

import numpy as np
import simplejpeg
from PIL import Image

_METADATA, _SCAN = 0xE1, 0xDA
_ORIENTATION = 0x112


def decode(data: bytes, short_side: int) -> np.ndarray | None:
    """Upright RGB, perhaps reduced, but never below `short_side`. None if it is turned, in CMYK or not flawless."""
    try:
        if not data.startswith(b"\xff\xd8") or not _is_upright(data):
            return None
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours in ("CMYK", "YCCK") or height * width > (Image.MAX_IMAGE_PIXELS or height * width):
            return None
        least = (short_side, short_side) if min(height, width) >= 2 * short_side else (0, 0)
        return np.asarray(simplejpeg.decode_jpeg(data, min_height=least[0], min_width=least[1]))
    except (ValueError, KeyError, struct.error):
        return None


def _is_upright(data: bytes) -> bool:
    """Whether the segments before the pixels are sure not to turn them."""
    start = 2
    while True:
        lead, kind, length = struct.unpack_from(">BBH", data, start)
        if lead != 0xFF or kind == _SCAN:
            return bool(lead == 0xFF)
        if kind == _METADATA and _may_turn(data[start + 4 : start + 2 + length]):
            return False
        start += 2 + length


def _may_turn(segment: bytes) -> bool:
    if not segment.startswith(b"Exif\0\0"):
        return b"tiff:Orientation" in segment.replace(b'tiff:Orientation="1"', b"")
    order = "<" if segment[6:8] == b"II" else ">"
    table = 6 + struct.unpack_from(f"{order}I", segment, 10)[0]
    entries = segment[table + 2 : table + 2 + 12 * struct.unpack_from(f"{order}H", segment, table)[0]]
    upright = struct.pack(f"{order}HHIH", _ORIENTATION, 3, 1, 1)
    return upright[:2] in entries.replace(upright, b"")
