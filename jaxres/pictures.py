"""Pillow's images and numpy's arrays as uint8 height x width x bands. Without `raw`, the bands are RGB."""

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxres import ranges


def upright(image: Image.Image) -> Image.Image:
    """The picture, turned as its EXIF tag says."""
    image.load()
    is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return ImageOps.exif_transpose(image) if is_turned else image


def is_deep(image: Image.Image) -> bool:
    """Whether Pillow holds it in more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def from_picture(image: Image.Image, raw: bool, within: ranges.Range | None = None) -> np.ndarray:
    """The picture, upright, and on white where it is transparent. `within` is as for `from_array`."""
    image = upright(image)
    if is_deep(image):
        return from_array(np.asarray(image), raw, within)
    if raw and image.mode not in ("1", "P", "PA"):
        return np.atleast_3d(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def from_array(array: np.ndarray, raw: bool, within: ranges.Range | None = None) -> np.ndarray:
    """Unless it is uint8, the array is scaled from the range `within`, or else from the one that it shows."""
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(f"its shape is {array.shape}, not height x width x bands")
    if array.dtype.kind not in "iufb":
        raise ValueError(f"its values are {array.dtype}, not real numbers")
    array = np.atleast_3d(ranges.scaled(array, within))
    if not raw and array.shape[2] not in (1, 3):
        raise ValueError(f"it has {array.shape[2]} bands, which needs --in-channels {array.shape[2]}")
    return array.repeat(3, axis=2) if array.shape[2] == 1 and not raw else array


def visible(array: np.ndarray) -> Image.Image:
    """A network's input as an RGB picture: its first bands, and floats stretched from black to white."""
    if array.dtype != np.uint8:
        array = np.nan_to_num(array - array.min())
        array = (array * (255 / max(array.max(), 1e-6))).astype(np.uint8)
    return Image.fromarray(array[..., :3] if array.shape[2] >= 3 else array[..., 0]).convert("RGB")
