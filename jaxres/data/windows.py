"""Where a crop's pixels come from. A box, a resizing, a shift and a flip are one window onto the image.

The host and the devices cut the same windows with the same filters, which are Pillow's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxres.settings import Interpolation


def _box(x: Any, xp: Any) -> Any:
    return ((x > -0.5) & (x <= 0.5)).astype(np.float32)


def _cubic(x: Any, xp: Any) -> Any:
    """Keys's cubic with a = -0.5, as a polynomial in the distances to its ends and to its first zeros."""
    far, near = (xp.maximum(end - abs(x), 0) for end in (2, 1))
    return far * far * (far - 1) / 2 - near * near * (2 * near - 1)


FILTERS: dict[Interpolation, tuple[float, Callable[[Any, Any], Any]]] = {
    "nearest": (0.5, _box),
    "box": (0.5, _box),
    "bilinear": (1, lambda x, xp: xp.maximum(1 - abs(x), 0)),
    "hamming": (1, lambda x, xp: xp.sinc(x) * (0.54 + 0.46 * xp.cos(np.pi * x)) * (abs(x) < 1)),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x, xp: xp.sinc(x) * xp.sinc(x / 3) * (abs(x) < 3)),
}
"""How far each reaches, and its value at a distance, by numpy or JAX."""


class Axis(NamedTuple):
    """The rows, or the columns, of some crops. Each array has a row for each image.

    Attributes:
        centres: the place in the image of each of the crop's pixels.
        inside: whether that pixel shows the image. The others are filled.
        step: the distance between two centres.
        side: the image's length.
    """

    centres: Any
    inside: Any
    step: Any
    side: Any

    @classmethod
    def of(
        cls, size: int, side: np.ndarray, start: Any, length: Any, shown: Any, place: Any, flip: Any = False
    ) -> "Axis":
        """Of crops of `size` pixels, in which `length` from `start` fills `shown` pixels from `place`."""
        side, start, length, shown, place, flip = (
            np.reshape(values, (-1, 1)) for values in (side, start, length, shown, place, flip)
        )
        pixels, step = np.arange(size), np.broadcast_to(length / shown, side.shape)
        pixels = np.broadcast_to(np.where(flip, pixels[::-1], pixels) - place, (len(side), size))
        within = np.minimum(np.maximum(pixels, 0), shown - 1)
        centres = (start + (within + 0.5) * step).astype(np.float32)
        return cls(centres, within == pixels, step.astype(np.float32), side.astype(np.int32))

    def nearest(self) -> Any:
        """The image's pixel at each centre."""
        return self.centres.astype(np.int32).clip(0, self.side - 1)

    def spread(self, interpolation: Interpolation) -> Any:
        """The filter's scale. It widens as an image is reduced, which is what antialiases."""
        return self.step.clip(1, 1 if interpolation == "nearest" else None)

    def weights(self, pixels: Any, interpolation: Interpolation, xp: Any) -> Any:
        """The share in each centre of the image's pixels that are numbered along a first axis."""
        distances = (pixels + (0.5 - self.centres)[None]) / self.spread(interpolation)[None]
        weights = FILTERS[interpolation][1](distances, xp) * (pixels < self.side[None])
        return weights / weights.sum(0, keepdims=True)


Windows = tuple[Axis, Axis]
"""The rows and the columns."""


def whole(sizes: np.ndarray, size: tuple[int, int]) -> Windows:
    """Those that resize images of these heights and widths."""
    rows, columns = (Axis.of(new, old, 0, old, new, 0) for new, old in zip(size, sizes.T, strict=True))
    return rows, columns


def picked(pixels: Any, window: Windows) -> Any:
    """One image's crop without a filter, which is how a mask is cut."""
    return pixels.take(window[0].nearest(), axis=0).take(window[1].nearest(), axis=1)


def filtered(pixels: jax.Array, window: Windows, interpolation: Interpolation) -> jax.Array:
    """One image's crop on a device, as two matrix products. The image lies in the corner of `pixels`."""
    for axis in window:  # Each pass filters the first axis, and swaps it with the second.
        weights = axis.weights(jnp.arange(len(pixels), dtype=np.float32)[:, None], interpolation, jnp)
        pixels = jnp.floor(jnp.einsum("ijb,io->job", pixels.astype(np.float32), weights) + 0.5).clip(0, 255)
    return pixels.astype(np.uint8)
