"""Mixup and CutMix, between the neighbours of a shuffled batch."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Mixing:
    """Each is the alpha of the Beta distribution that an image's own share is drawn from; 0 is off.

    With both, each pair of images gets one of the two.
    """

    mixup: float = 0.0
    cutmix: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def __call__(self, batch: dict[str, np.ndarray], seed: int, position: int) -> dict[str, np.ndarray]:
        """Adds each image's `partner` label and its own `share`. The batch starts at an even `position`."""
        images, shares = batch["image"].copy(), np.empty(len(batch["image"]), np.float32)
        for first in range(0, len(images), 2):
            rng = np.random.default_rng([seed, 2, position + first])
            cut = self.cutmix and (not self.mixup or rng.random() < 0.5)
            pair = images[first : first + 2]
            shares[first : first + 2] = self._cut(pair, rng) if cut else self._blend(pair, rng)
        partners = batch["label"][np.arange(len(images)) ^ 1]
        return batch | {"image": images, "partner": partners, "share": shares}

    def _blend(self, pair: np.ndarray, rng: np.random.Generator) -> float:
        share = rng.beta(self.mixup, self.mixup)
        blend = np.float32(share) * pair + np.float32(1 - share) * pair[::-1]
        pair[:] = np.round(blend) if pair.dtype == np.uint8 else blend
        return share

    def _cut(self, pair: np.ndarray, rng: np.random.Generator) -> float:
        side = math.sqrt(1 - rng.beta(self.cutmix, self.cutmix))
        centres = [(rng.integers(length), round(length * side / 2)) for length in pair.shape[1:3]]
        rows, columns = (slice(max(centre - half, 0), centre + half) for centre, half in centres)
        pair[:, rows, columns] = pair[::-1, rows, columns].copy()
        return float(1 - pair[:, rows, columns].size / pair.size)
