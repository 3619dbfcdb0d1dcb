"""Tasks: what is minimised and what is measured. The loop knows nothing else about the problem."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from jaxres.errors import JaxresError
from jaxres.layers import plain

Arrays = Mapping[str, jax.Array]
_AUXILIARY_WEIGHT = 0.4  # As TF-slim trains its Inception networks.


class Task(Protocol):
    """All methods but `summarize` run on one device, on its part of a batch."""

    @property
    def main(self) -> str:
        """The metric by which the best model is chosen. Higher is better."""

    def loss(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        """`loss`, and any other figures to show, as means over the examples."""

    def score(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        """Sums over the examples, each counted by `batch["weight"]`."""

    def summarize(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        """The metrics of a whole set, from the sums of its scores."""


@dataclasses.dataclass(frozen=True)
class Classification:
    """One class for each image. Evaluation always reports the plain cross-entropy.

    An output `aux_logits` of the logits' shape adds 0.4 of its own loss. No other output counts.

    Attributes:
        own_loss: maps logits and labels to one loss, or to one for each example.
    """

    smoothing: float = 0.0
    own_loss: Callable[..., Any] | None = None
    main: str = "top1"

    def loss(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        # By name, because a transformation such as jax.checkpoint sorts a dict's keys.
        name = "logits" if "logits" in outputs else next(iter(outputs))
        figures = self._of_output(name, outputs[name], batch["label"])
        if name == "logits" and getattr(outputs.get("aux_logits"), "shape", None) == outputs[name].shape:
            auxiliary = self._of_output(name, outputs["aux_logits"], batch["label"])
            figures["loss"] += _AUXILIARY_WEIGHT * auxiliary["loss"]
        return figures

    def _of_output(self, name: str, output: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
        logits = plain.widen(output)
        indices = labels.shape == logits.shape[:-1] and jnp.issubdtype(labels.dtype, jnp.integer)
        if self.own_loss:
            losses = self.own_loss(logits, labels)
        elif indices and name == "logits":
            targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), self.smoothing)
            known = (labels >= 0) & (labels < logits.shape[-1])
            losses = jnp.where(known, optax.softmax_cross_entropy(logits, targets), jnp.nan)
        else:
            raise JaxresError(
                f"Cross-entropy needs a head and one class number for each image, but the output is "
                f"{name} {logits.shape} and the labels are {labels.dtype} {labels.shape}. "
                "Use jaxres.replace_head and integer labels, or pass loss=."
            )
        top1 = {"top1": jnp.mean(logits.argmax(-1) == labels)} if indices else {}
        return {"loss": jnp.mean(losses), **top1}

    def score(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        logits, labels = outputs["logits"], batch["label"]
        own = jnp.take_along_axis(logits, labels[:, None], axis=1)
        earlier = jnp.arange(logits.shape[1])[None] < labels[:, None]
        rank = jnp.sum((logits > own) | ((logits == own) & earlier), axis=1)  # Ties go as in argmax.
        finite = jnp.isfinite(logits).all(axis=1)
        scores = {
            "count": jnp.ones(len(labels)),
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, labels),
            "top1": finite & (rank < 1),
            "top5": finite & (rank < 5),
        }
        return {
            name: jnp.sum(batch["weight"] * value, where=batch["weight"] > 0)
            for name, value in scores.items()
        }

    def summarize(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        count = round(float(sums["count"]))
        return {"count": count} | {name: float(sums[name]) / count for name in ("loss", "top1", "top5")}
