"""Random changes to training images. The host draws them for many images at once, from the seed and their positions."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxres.data import colour, cropping, draws
from jaxres.data.draws import Use
from jaxres.data.mask_reader import IGNORE
from jaxres.data.windows import Axis, Windows, picked
from jaxres.preprocessing import Preprocessing

_ASPECTS = (3 / 4, 4 / 3)
_TRIES = 10
_SMALL_CROP = 0.35
"""Images are read for crops at least this small, as they are read before the default area is chosen from them."""


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A crop and a flip, then changes of colour, then an erased patch. A strength of 0 is off.

    Attributes:
        size: the (height, width) of the result.
        min_area: the least share of the image that a crop covers. 1 takes the crop that evaluation takes.
        flip: mirror half of the images, left to right.
        pad: shift the image by up to this many pixels each way. He et al. fill with zeros, which is the mean colour.
        jitter: see `colour.draw_jitter`; and likewise `lighting` and `randaugment`.
        erase: the share of images in which a rectangle becomes noise.
        scales: for an image with a mask. In place of the random area, it is scaled by a factor between these.
    """

    size: tuple[int, int]
    min_area: float
    flip: bool
    pad: int = 0
    jitter: float = 0.0
    lighting: float = 0.0
    randaugment: float = 0.0
    erase: float = 0.0
    scales: tuple[float, ...] | None = None

    @property
    def short_side(self) -> int | None:
        """The resolution above which a source image adds no detail to the smallest crop.

        It is None without a random crop: the image is then fitted as for evaluation, which reducing would blur.
        """
        return (
            None
            if self.min_area == 1
            else math.ceil(max(self.size) / math.sqrt(min(self.min_area, _SMALL_CROP)))
        )

    def resizes(self, sizes: np.ndarray) -> bool:
        """Whether images of these heights and widths need a filter, or are only shifted and flipped."""
        return bool(self.scales or self.min_area < 1 or (sizes != self.size).any())

    def windows(self, seed: int, positions: np.ndarray, sizes: np.ndarray) -> Windows:
        """The crops of images of these heights and widths."""
        sides, size = sizes.T, np.array(self.size)[:, None]
        start, length, shown, place = np.zeros_like(size), sides, size, np.zeros_like(size)
        if self.scales:
            start, length, shown, place = self._scaled(draws.uniform(seed, Use.BOX, positions, 5), sides)
        elif self.min_area < 1:
            start, length = self._boxes(draws.uniform(seed, Use.BOX, positions, 2 + 2 * _TRIES), sides)
        if self.pad:
            place = (draws.uniform(seed, Use.SHIFT, positions, 2) * (2 * self.pad + 1)).astype(int) - self.pad
        flips = (False, self.flip and draws.uniform(seed, Use.FLIP, positions, 1) < 0.5)
        rows, columns = map(Axis.of, self.size, sides, start, length, shown, place, flips)
        return rows, columns

    def cut(
        self,
        seed: int,
        positions: np.ndarray,
        images: list[np.ndarray],
        preprocessing: Preprocessing,
        crops: np.ndarray,
        slots: np.ndarray,
    ) -> None:
        """On the host: writes each image's crop into its slot."""
        found = self.windows(seed, positions, np.array([pixels.shape[:2] for pixels in images]))
        cropping.cut(images, found, preprocessing, crops, slots)
        for row, pixels in enumerate(images) if self.scales else ():
            crops[slots[row], ..., -1] = picked(pixels[..., -1], cropping.one(found, row))
        for axis, lines in zip(found, (crops, crops.swapaxes(1, 2)), strict=True):
            if not axis.inside.all():
                rows, outside = np.nonzero(~axis.inside)
                lines[slots[rows], outside] = self.fill(preprocessing)

    def fill(self, preprocessing: Preprocessing) -> np.ndarray:
        """The pixel outside an image. A mask is its last band."""
        return np.array(preprocessing.mean_colour + [IGNORE] * bool(self.scales), np.uint8)

    def draw(self, seed: int, positions: np.ndarray) -> dict[str, Any]:
        """What `recoloured` needs, with a row for each position. It is empty if nothing comes after the crop."""
        drawn: dict[str, Any] = {}
        if self.randaugment:
            uniform = draws.uniform(seed, Use.RANDAUGMENT, positions, 4)
            drawn["randaugment"] = colour.draw_randaugment(uniform, self.randaugment, self.size)
        if self.jitter:
            drawn["jitter"] = colour.draw_jitter(draws.uniform(seed, Use.JITTER, positions, 6), self.jitter)
        if self.lighting:
            drawn["lighting"] = colour.draw_lighting(
                draws.uniform(seed, Use.LIGHTING, positions, 6), self.lighting
            )
        if self.erase:
            drawn["erase"] = self._patches(draws.uniform(seed, Use.ERASE, positions, 6))
        return drawn

    def recoloured(self, pixels: jax.Array, drawn: dict[str, Any]) -> jax.Array:
        """One crop after the further changes that were drawn for it."""
        changes = {"randaugment": colour.randaugment, "jitter": colour.jitter, "lighting": colour.lighting}
        for name, change in (changes | {"erase": _erased}).items():
            pixels = change(pixels, drawn[name]) if name in drawn else pixels  # type: ignore[operator]
        return pixels

    def _boxes(self, uniform: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes the first area and aspect that fit; for a long strip, its full breadth."""
        height, width = sides
        areas = (self.min_area + (1 - self.min_area) * uniform[2::2]) * (height * width)
        aspects = self.size[1] / self.size[0] * _log_uniform(uniform[3::2], *_ASPECTS)
        fits = (areas * aspects <= width**2) & (areas / aspects <= height**2)
        first = fits.argmax(0), np.arange(len(width))
        across = np.minimum(
            np.sqrt(areas[first] * aspects[first]), np.minimum(width, height * aspects[first])
        )
        length = np.minimum([across / aspects[first], across], sides)
        return uniform[:2] * (sides - length), length

    def _scaled(self, uniform: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, ...]:
        """An image that is then smaller than the crop lies anywhere in it."""
        assert self.scales
        scale, size = (
            _log_uniform(uniform[0], min(self.scales), max(self.scales)),
            np.array(self.size)[:, None],
        )
        shown = (sides * scale).astype(int).clip(1, size)
        length = np.minimum(shown / scale, sides)
        return uniform[1:3] * (sides - length), length, shown, (uniform[3:] * (size - shown + 1)).astype(int)

    def _patches(self, uniform: np.ndarray) -> dict[str, np.ndarray]:
        """Random erasing (Zhong et al. 2020), with torchvision's ranges of area and aspect."""
        area = (0.02 + (1 / 3 - 0.02) * uniform[0]) * math.prod(self.size) * (uniform[1] < self.erase)
        aspect = _log_uniform(uniform[2], 0.3, 3.3)
        length = np.minimum(np.round(np.sqrt([area * aspect, area / aspect])).T, self.size)
        start = np.floor(uniform[3:5].T * (self.size - length + 1))
        box = np.stack([start, start + length], 1).astype(np.int32)
        return {"box": box, "seed": (uniform[5] * 2**32).astype(np.uint32)}


def within(box: jax.Array, pixels: jax.Array) -> jax.Array:
    """A mask of an image's pixels between a box's first corner and its second."""
    y, x = jnp.indices((*pixels.shape[:2], 1))[:2]
    return (box[0, 0] <= y) & (y < box[1, 0]) & (box[0, 1] <= x) & (x < box[1, 1])


def _erased(pixels: jax.Array, drawn: dict[str, jax.Array]) -> jax.Array:
    noise = jax.random.bits(jax.random.key(drawn["seed"], impl="threefry2x32"), pixels.shape, np.uint8)
    return jnp.where(within(drawn["box"], pixels), noise, pixels)


def _log_uniform(uniform: np.ndarray, low: float, high: float) -> np.ndarray:
    values: np.ndarray = low * np.exp(uniform * math.log(high / low))
    return values
