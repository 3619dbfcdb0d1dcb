"""Mixup and CutMix, between the neighbours of a shuffled batch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxres.data import draws
from jaxres.data.augment import within


@dataclasses.dataclass(frozen=True)
class Mixing:
    """Each is the alpha of the Beta distribution that an image's own share is drawn from; 0 is off.

    With both, each pair of images gets one of the two.
    """

    mixup: float = 0.0
    cutmix: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def draw(self, seed: int, positions: np.ndarray, size: tuple[int, int]) -> dict[str, np.ndarray]:
        """For each image: the `box` that its partner takes, its `blend` outside it, and its `share` of the whole."""
        from scipy import special  # It is slow to import.

        uniform = draws.uniform(seed, draws.Use.MIX, positions // 2, 4)
        cut = uniform[0] < bool(self.cutmix) / (1 + bool(self.mixup))
        alphas = np.where(cut, self.cutmix, self.mixup)
        own = special.betaincinv(alphas, alphas, uniform[1])
        centres, halves = (
            (uniform[2:].T * size).astype(int),
            np.round(np.outer(np.sqrt(1 - own) * cut, size) / 2),
        )
        box = np.stack([centres - halves, centres + halves], 1).clip(0, size).astype(np.int32)
        blend = np.where(cut, 1, own)
        return {"box": box, "blend": blend, "share": blend - (box[:, 1] - box[:, 0]).prod(1) / np.prod(size)}

    def __call__(self, pixels: jax.Array, partner: jax.Array, drawn: dict[str, Any]) -> jax.Array:
        """One image, of pixels or of normalised floats, mixed with another."""
        if self.mixup:
            blend = drawn["blend"] * pixels + (1 - drawn["blend"]) * partner
            pixels = (jnp.round(blend) if pixels.dtype == np.uint8 else blend).astype(pixels.dtype)
        return jnp.where(within(drawn["box"], pixels), partner, pixels)
