"""Random changes to training images. Each is a function of the generator that it is given."""

import dataclasses
import math

import numpy as np

from jaxres.data import colour
from jaxres.preprocessing import Box, Preprocessing

_ASPECTS = (3 / 4, 4 / 3)
_SMALL_CROP = 0.35
"""Images are read for crops at least this small, as they are read before the default area is chosen from them."""


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A crop and a flip, then changes of colour, then an erased patch. A strength of 0 is off.

    Attributes:
        size: the (height, width) of the result.
        min_area: the least share of the image that a crop covers. 1 takes the crop that evaluation takes.
        flip: mirror half of the images, left to right.
        pad: shift the image by up to this many pixels each way, filling with the mean colour.
        jitter: see `colour.jitter`; and likewise `lighting` and `randaugment`.
        erase: the share of images in which a rectangle becomes noise.
    """

    size: tuple[int, int]
    min_area: float
    flip: bool
    pad: int = 0
    jitter: float = 0.0
    lighting: float = 0.0
    randaugment: float = 0.0
    erase: float = 0.0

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

    def __call__(
        self, pixels: np.ndarray, preprocessing: Preprocessing, rng: np.random.Generator
    ) -> np.ndarray:
        if self.min_area < 1:
            pixels = preprocessing.resize(pixels, self.size, self._box(pixels.shape[0], pixels.shape[1], rng))
        elif (
            pixels.shape[:2] != self.size
        ):  # Otherwise the reader has fitted it, and a second crop would zoom in.
            pixels = preprocessing.replace(size=self.size).fit(pixels)
        pixels = pixels[:, ::-1] if self.flip and rng.random() < 0.5 else pixels
        pixels = self._shifted(pixels, preprocessing, rng) if self.pad else pixels
        return self.recoloured(pixels, rng)

    def recoloured(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The changes that come after the crop."""
        changes = (
            (colour.randaugment, self.randaugment),
            (colour.jitter, self.jitter),
            (colour.lighting, self.lighting),
        )
        for change, strength in changes:
            pixels = change(pixels, strength, rng) if strength else pixels
        return _erased(pixels, rng) if self.erase and rng.random() < self.erase else pixels

    def _shifted(
        self, pixels: np.ndarray, preprocessing: Preprocessing, rng: np.random.Generator
    ) -> np.ndarray:
        """He et al. pad normalised images with zeros, which is the mean colour."""
        height, width, bands = pixels.shape
        padded = np.empty((height + 2 * self.pad, width + 2 * self.pad, bands), np.uint8)
        padded[:] = preprocessing.mean_colour
        padded[self.pad : -self.pad, self.pad : -self.pad] = pixels
        top, left = rng.integers(2 * self.pad + 1, size=2)
        return padded[top : top + height, left : left + width]

    def _box(self, height: int, width: int, rng: np.random.Generator) -> Box:
        """Draws an area and an aspect until they fit; for a long strip, takes its full breadth."""
        shape = self.size[1] / self.size[0]
        for _ in range(10):
            area = rng.uniform(self.min_area, 1) * height * width
            aspect = shape * math.exp(rng.uniform(*np.log(_ASPECTS)))
            across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
            if across <= width and down <= height:
                break
        across, down = min(across, width, height * aspect), min(down, height, width / aspect)
        left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
        return left, top, min(left + across, width), min(top + down, height)


def _erased(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random erasing (Zhong et al. 2020), with torchvision's ranges of area and aspect."""
    height, width = pixels.shape[:2]
    area, aspect = (
        rng.uniform(0.02, 1 / 3) * height * width,
        math.exp(rng.uniform(math.log(0.3), math.log(3.3))),
    )
    down, across = min(round(math.sqrt(area * aspect)), height), min(round(math.sqrt(area / aspect)), width)
    top, left = rng.integers(height - down + 1), rng.integers(width - across + 1)
    pixels = pixels.copy()
    pixels[top : top + down, left : left + across] = rng.integers(0, 256, (down, across, pixels.shape[2]))
    return pixels
