"""Random changes to training images. Each is a function of the generator that it is given."""

import dataclasses
import math

import numpy as np

from jaxres.preprocessing import Box, Preprocessing

_ASPECTS = (3 / 4, 4 / 3)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A random resized crop, and a flip.

    Attributes:
        size: the (height, width) of the result.
        min_area: the least share of the image that a crop covers. 1 takes the crop that evaluation takes.
        flip: mirror half of the images, left to right.
    """

    size: tuple[int, int]
    min_area: float
    flip: bool

    @property
    def short_side(self) -> int:
        """The resolution above which a source image adds no detail to the smallest crop."""
        return math.ceil(max(self.size) / math.sqrt(self.min_area))

    def __call__(
        self, pixels: np.ndarray, preprocessing: Preprocessing, rng: np.random.Generator
    ) -> np.ndarray:
        if self.min_area == 1:
            pixels = preprocessing.replace(size=self.size).fit(pixels)
        else:
            pixels = preprocessing.resize(pixels, self.size, self._box(pixels.shape[0], pixels.shape[1], rng))
        return pixels[:, ::-1] if self.flip and rng.random() < 0.5 else pixels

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
