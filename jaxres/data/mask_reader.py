"""Reading an image together with its mask, and changing both in the same way."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxres.data import images
from jaxres.data.augment import Augmentation
from jaxres.data.reader import Budget, Reader
from jaxres.errors import JaxresError
from jaxres.preprocessing import Preprocessing

IGNORE = 255


class MaskReader(Reader):
    """Gives an image at the model's size, with its mask as a last band."""

    def __init__(
        self,
        fetch: Callable[[str], images.Stored],
        mask: Callable[[str], np.ndarray],
        largest_size: Callable[[], Any],
        preprocessing: Preprocessing,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(fetch, preprocessing.whole(), None, budget)
        self._mask, self._largest_size = mask, largest_size

    def example(self, pixels: np.ndarray, label: Any) -> dict[str, Any]:
        return {"image": pixels[..., :-1], "label": pixels[..., -1]}

    def _read(self, name: str) -> tuple[np.ndarray, int, int]:
        data, mask = self._fetch(name), self._mask(name)
        decoded = self._decode(data, name)
        if decoded.shape[:2] != mask.shape:
            is_turned = decoded.shape[:2] == mask.shape[::-1]
            fix = (
                "Give both the same EXIF orientation."
                if is_turned
                else "Resize a mask only by nearest neighbour."
            )
            raise JaxresError(
                f"{name} is {decoded.shape[0]}x{decoded.shape[1]} and its mask {mask.shape[0]}x{mask.shape[1]}. "
                f"They need one size. {fix}"
            )
        both = np.dstack([self._prepare(decoded, name), resized(mask, self.preprocessing.size)])
        return both, zlib.crc32(mask.tobytes(), zlib.crc32(decoded.tobytes())), min(mask.shape)

    def scored(self, name: str | None, label: Any) -> dict[str, Any]:
        """The mask is at its own size, in the corner of one that fits every mask of the set."""
        pixels, mask = self(name) if name else None, np.full(self._largest_size(), IGNORE, np.uint8)
        own = mask if pixels is None or not name else self._mask(name)
        mask[: own.shape[0], : own.shape[1]] = own
        image = self._blank() if pixels is None else pixels[..., :-1]
        extent, weight = np.array(own.shape, np.int32), np.float32(pixels is not None)
        return {"image": image, "label": mask, "extent": extent, "weight": np.asarray(weight)}


def resized(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """At another (height, width). Each pixel takes the class at its centre."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, mask.shape, strict=True)
    )
    found: np.ndarray = mask[rows][:, columns]
    return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class JointAugmentation(Augmentation):
    """Scales by a factor between `scales`, crops and flips. What lies outside the image is ignored."""

    scales: tuple[float, ...]

    def __call__(
        self, pixels: np.ndarray, preprocessing: Preprocessing, rng: np.random.Generator
    ) -> np.ndarray:
        scale = math.exp(rng.uniform(math.log(min(self.scales)), math.log(max(self.scales))))
        sides = np.array(pixels.shape[:2])
        shown = np.clip((sides * scale).astype(int), 1, self.size)
        extent = np.minimum(shown / scale, sides)
        (top, left), place = rng.uniform(0, sides - extent), rng.integers(np.array(self.size) - shown + 1)
        bottom, right = np.minimum(extent + np.array([top, left]), sides)
        image = preprocessing.resize(pixels[..., :-1], tuple(shown.tolist()), (left, top, right, bottom))
        rows, columns = (
            (start + (np.arange(count) + 0.5) * length / count).astype(int)
            for start, length, count in zip((top, left), extent, shown, strict=True)
        )
        both = np.empty((*self.size, pixels.shape[2]), np.uint8)
        both[:] = [*preprocessing.mean_colour, IGNORE]
        inside = both[place[0] : place[0] + shown[0], place[1] : place[1] + shown[1]]
        inside[..., :-1], inside[..., -1] = self.recoloured(image, rng), pixels[rows][:, columns, -1]
        return both[:, ::-1] if self.flip and rng.random() < 0.5 else both
