"""Pillow's images and numpy's arrays as uint8 height x width x bands. Without `raw`, the bands are RGB."""

import numpy as np
from PIL import ExifTags, Image, ImageOps


def from_picture(image: Image.Image, raw: bool) -> np.ndarray:
    """The picture, upright, and on white where it is transparent."""
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return _scaled(np.asarray(image), 1 if image.mode == "F" else 65535, raw)
    if raw and image.mode not in ("1", "P", "PA"):
        return np.atleast_3d(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def from_array(array: np.ndarray, raw: bool) -> np.ndarray:
    """White is 1 for floats, 65535 for uint16, and 255 for other integers."""
    sixteen_bits = (array.dtype.kind, array.dtype.itemsize) == ("u", 2)
    return _scaled(array, 1 if array.dtype.kind in "fb" else 65535 if sixteen_bits else 255, raw)


def _scaled(array: np.ndarray, white: int, raw: bool) -> np.ndarray:
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(f"its shape is {array.shape}, not height x width x bands")
    if array.dtype != np.uint8:
        if not 0 <= array.min() <= array.max() <= white:
            raise ValueError(f"its {array.dtype} values lie outside 0 to {white}")
        array = np.round(array * (255 / white)).astype(np.uint8)
    array = np.atleast_3d(array)
    if not raw and array.shape[2] not in (1, 3):
        raise ValueError(f"it has {array.shape[2]} bands, which needs --in-channels {array.shape[2]}")
    return array.repeat(3, axis=2) if array.shape[2] == 1 and not raw else array


def visible(array: np.ndarray) -> Image.Image:
    """A network's input as an RGB picture: its first bands, and floats stretched from black to white."""
    if array.dtype != np.uint8:
        array = np.nan_to_num(array - array.min())
        array = (array * (255 / max(array.max(), 1e-6))).astype(np.uint8)
    return Image.fromarray(array[..., :3] if array.shape[2] >= 3 else array[..., 0]).convert("RGB")
