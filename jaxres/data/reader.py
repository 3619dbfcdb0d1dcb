"""Reading a set's images as a model takes them, with a cache and a record of the broken ones."""

import threading
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxres import console
from jaxres.data import images
from jaxres.errors import JaxresError
from jaxres.preprocessing import Preprocessing

_MOST_NAMED = 20


class Budget:
    """Bytes of memory that several caches share."""

    def __init__(self, size: float) -> None:
        self._left, self._lock = size, threading.Lock()

    def take(self, size: int) -> bool:
        """Reserves this many bytes, if they are left."""
        with self._lock:
            granted = size <= self._left
            self._left -= size * granted
        return granted


class Reader:
    """Gives decoded images by name, from any thread. What it returns never depends on the cache.

    Attributes:
        broken: why each image that could not be read so far was skipped.
    """

    def __init__(
        self,
        fetch: Callable[[str], images.Stored],
        preprocessing: Preprocessing,
        short_side: int | None = None,
        budget: Budget | None = None,
    ) -> None:
        """With `short_side`, larger images are reduced to it for training; without, fitted for evaluation."""
        self.preprocessing, self.broken = preprocessing, dict[str, str]()
        self._fetch, self._short_side, self._budget = fetch, short_side, budget or Budget(0)
        self._cache: dict[str, np.ndarray] = {}
        self._reported = 0

    def __call__(self, name: str) -> np.ndarray | None:
        """The image as uint8 with the model's bands, or None if it is broken."""
        return self._cache[name] if name in self._cache else self.inspect(name)[0]

    def inspect(self, name: str) -> tuple[np.ndarray | None, int, int]:
        """Reads the file. Returns the image, the file's CRC-32, and the short side as decoded."""
        try:
            pixels, checksum, side = self._read(name)
        except images.BadImageError as error:
            self.broken[name] = error.reason
            return None, 0, 0
        if name not in self._cache and self._budget.take(pixels.nbytes):
            self._cache[name] = pixels = pixels.copy()  # A crop would keep the whole image alive.
        return pixels, checksum, side

    def example(self, pixels: np.ndarray, label: Any) -> dict[str, Any]:
        """A row of a training batch, from what was read and augmented."""
        return {"image": pixels, "label": label}

    def scored(self, name: str | None, label: Any) -> dict[str, Any]:
        """A row of a batch to score. A broken image, or none, has weight 0."""
        pixels = None if name is None else self(name)
        image = self._blank() if pixels is None else pixels
        return {"image": image, "label": label, "weight": np.float32(pixels is not None)}

    def report(self) -> None:
        """Names the images that were found broken since the last call."""
        found = list(self.broken.items())
        for name, reason in sorted(found[self._reported : _MOST_NAMED]):
            console.say(f"Skipping {name}: {reason}.")
        if self._reported <= _MOST_NAMED < len(found):
            console.say("More images cannot be read. They are skipped and counted without being named.")
        self._reported = len(found)

    def _blank(self) -> np.ndarray:
        return np.zeros((*self.preprocessing.size, self.preprocessing.bands), np.uint8)

    def _read(self, name: str) -> tuple[np.ndarray, int, int]:
        data = self._fetch(name)
        decoded = self._decode(data, name)
        checksum = zlib.crc32(data if isinstance(data, bytes) else decoded.tobytes())
        return self._prepare(decoded, name), checksum, min(decoded.shape[:2])

    def _decode(self, data: images.Stored, name: str) -> np.ndarray:
        raw, within = self.preprocessing.channels == "raw", self.preprocessing.pixel_range
        return images.decode(data, name, raw, self._short_side, within)

    def _prepare(self, pixels: np.ndarray, name: str) -> np.ndarray:
        try:
            pixels = self.preprocessing.to_bands(pixels)
        except JaxresError as error:
            raise JaxresError(f"{name}: {error}") from error
        if self._short_side is None:
            return self.preprocessing.fit(pixels)
        scale = self._short_side / min(pixels.shape[:2])
        if scale > 0.75:
            return pixels
        return self.preprocessing.resize(pixels, (round(len(pixels) * scale), round(pixels.shape[1] * scale)))
