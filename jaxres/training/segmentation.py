"""The task of giving each pixel a class."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxres.data.masks import IGNORE
from jaxres.layers import Resize, plain
from jaxres.training import devices
from jaxres.training.tasks import Arrays, Classification

_LOW = 4096
"""Counts travel between devices as float32, so each goes in two parts that stay exact."""


@dataclasses.dataclass(frozen=True, eq=False)
class Segmentation(Classification):
    """The mean cross-entropy of the pixels that are not ignored. Masks shrink to each output's size.

    Scores come from one confusion matrix, at the size of each mask.
    """

    classes: tuple[str, ...] = ()

    @property
    def main(self) -> str:
        return "miou"

    def loss(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        logits = plain.widen(outputs.get("coarse_logits", outputs["logits"]))
        loss, labels = self._cross_entropy(logits, batch["label"]), _shrunk(batch["label"], logits)
        if self.teacher:
            wanted = Resize(align_corners=True, parent=None).compute({}, (batch["teacher"], logits), False)
            loss = self._distilled(loss, logits, wanted) + self._mimicked(outputs, batch)
        for weight, aux in self._auxiliaries(outputs):
            loss += weight * self._cross_entropy(aux, batch["label"])
        return {"loss": loss, "accuracy": _mean(logits.argmax(-1) == labels, labels != IGNORE)}

    def _cross_entropy(self, logits: jax.Array, masks: jax.Array) -> jax.Array:
        labels = _shrunk(masks, logits)
        if self.own_loss:
            return jnp.mean(self.own_loss(logits, labels))
        targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), self.smoothing)
        weights = np.zeros(IGNORE + 1, np.float32)
        weights[: logits.shape[-1]] = 1 if self.weights is None else self.weights
        return _mean(optax.softmax_cross_entropy(logits, targets), jnp.asarray(weights)[labels])

    def score(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        confusions, losses = _by_image(outputs["logits"], batch)
        high, low = jnp.divmod(confusions, _LOW)
        return {"count": batch["weight"].sum(), "loss": losses.sum(), "high": high.sum(0), "low": low.sum(0)}

    def rows(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        confusions, _ = _by_image(outputs["logits"], batch)
        return {"accuracy": jnp.trace(confusions, 0, 1, 2) / jnp.maximum(confusions.sum((1, 2)), 1)}

    def summarize(self, sums: Mapping[str, Any], rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        matrix = confusion(sums)
        right, pixels = np.diag(matrix), max(matrix.sum(), 1)
        unions = matrix.sum(0) + matrix.sum(1) - right
        names = self.classes or map(str, range(len(matrix)))
        by_class = {n: float(r / u) if u else None for n, r, u in zip(names, right, unions, strict=True)}
        return {
            "count": round(float(sums["count"])),
            "loss": float(sums["loss"] / pixels),
            "miou": float(np.mean([iou for iou in by_class.values() if iou is not None] or 0)),
            "accuracy": float(right.sum() / pixels),
            "iou": by_class,
        }


def confusion(sums: Mapping[str, Any]) -> np.ndarray:
    """The pixels of each true class (rows) that were given each class, from a set's summed scores."""
    return np.asarray(sums["high"] * _LOW + sums["low"], np.int64)


def enlarged(logits: jax.Array, extent: Any, size: tuple[int, ...]) -> jax.Array:
    """One image's logits resized to `extent` as the image was, in the corner of a map of `size`."""
    for axis, length in enumerate(size):
        last = logits.shape[axis] - 1
        where = jnp.clip((jnp.arange(length) + 0.5) * (last + 1) / extent[axis] - 0.5, 0, last)
        low = where.astype(jnp.int32)
        share = jnp.expand_dims(where - low, (1 - axis, 2))
        below, above = (logits.take(index, axis, mode="clip") for index in (low, low + 1))
        logits = below + share * (above - below)
    return logits


def _by_image(logits: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array]:
    """Each image's confusion matrix and summed loss."""
    count = logits.shape[-1]

    def one(own: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        full, mask = enlarged(own[0], own[2], own[1].shape), own[1].astype(jnp.int32)
        known = mask != IGNORE
        cells = jnp.where(known, mask * count + full.argmax(-1), count * count)
        losses = optax.softmax_cross_entropy_with_integer_labels(full, jnp.where(known, mask, 0))
        matrix = jnp.bincount(cells.ravel(), length=count * count).reshape(count, count)
        return matrix, jnp.sum(losses, where=known)

    found: tuple[jax.Array, jax.Array] = jax.lax.map(one, (logits, batch["label"], batch["extent"]))
    return found


def _shrunk(masks: jax.Array, logits: jax.Array) -> jax.Array:
    """The class at each of the logits' pixels, with aligned corners."""
    sides = zip(masks.shape[1:], logits.shape[1:3], strict=True)
    rows, columns = (np.linspace(0, old - 1, new).round().astype(int) for old, new in sides)
    return masks[:, rows][:, :, columns].astype(jnp.int32)


def _mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    """A weighted mean, scaled so that its mean over the devices is that of the whole batch."""
    return jnp.sum(values * weights) / jnp.maximum(devices.mean(jnp.sum(weights, dtype=jnp.float32)), 1e-6)
