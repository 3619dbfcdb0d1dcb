"""Tasks: what is minimised and what is measured. The loop knows nothing else about the problem."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxres.errors import JaxresError
from jaxres.layers import plain
from jaxres.training.teacher import MAP, Teacher

Arrays = Mapping[str, jax.Array]


class Task(abc.ABC):
    """All methods but `summarize` run on one device, on its part of a batch."""

    ends_best: ClassVar[bool] = False
    """Whether the newest model always counts as the best."""

    @property
    @abc.abstractmethod
    def main(self) -> str:
        """The metric by which the best model is chosen. Higher is better."""

    @property
    def constants(self) -> Any:
        """Arrays that `prepare` needs. They are arguments of the step, so that they stay out of its program."""
        return ()

    @property
    def taps(self) -> dict[str, str]:
        """Further outputs that `loss` needs of a graph: each one's name, and its path."""
        return {}

    def prepare(self, constants: Any, batch: Arrays) -> Arrays:
        """The batch with whatever `loss` needs that has no gradient."""
        return batch

    def penalties(self, variables: Arrays) -> dict[str, jax.Array]:
        """`penalty`, which is added to the loss, and any other figures to show, from the variables by key."""
        return {}

    def steer(self, gradients: Arrays, variables: Arrays, rates: Mapping[str, Any]) -> Arrays:
        """The gradients that the optimiser is to get, by key."""
        return gradients

    def project(self, moved: Arrays) -> Arrays:
        """The parameters after an update, made valid again."""
        return moved

    @abc.abstractmethod
    def loss(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        """`loss`, and any other figures to show, as means over the examples."""

    @abc.abstractmethod
    def score(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        """Sums over the examples, each counted by `batch["weight"]`."""

    @abc.abstractmethod
    def rows(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        """What is kept of each example."""

    @abc.abstractmethod
    def summarize(self, sums: Mapping[str, Any], rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The metrics of a whole set, from the sums of its scores and from its rows."""


@dataclasses.dataclass(frozen=True, eq=False)
class Classification(Task):
    """One class for each image. Evaluation always reports the plain cross-entropy.

    Outputs named `aux_logits`, `aux_logits_1` and so on add a share of their own loss. No other output counts.
    In a mixed batch, an image's loss is that of its label and that of its `partner`, by its `share`.

    Attributes:
        own_loss: maps logits and labels to one loss, or to one for each example.
        weights: each class's factor on the loss.
        aux_weights: the auxiliary outputs' shares. The last also stands for any further ones.
    """

    smoothing: float = 0.0
    own_loss: Callable[..., Any] | None = None
    weights: np.ndarray | None = None
    teacher: Teacher | None = None
    aux_weights: tuple[float, ...] = (0.4,)

    @property
    def main(self) -> str:
        return "top1"

    @property
    def constants(self) -> Any:
        return self.teacher.model.variables if self.teacher else ()

    @property
    def taps(self) -> dict[str, str]:
        return {MAP: self.teacher.mimicry.student} if self.teacher and self.teacher.mimicry else {}

    def prepare(self, constants: Any, batch: Arrays) -> Arrays:
        return {**batch, **self.teacher.targets(constants, batch["image"])} if self.teacher else batch

    def loss(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        # By name, because a transformation such as jax.checkpoint sorts a dict's keys.
        name = "logits" if "logits" in outputs else next(iter(outputs))
        logits = plain.widen(outputs[name])
        loss = self._mixed(name, logits, batch)
        loss = self._distilled(loss, logits, batch["teacher"]) if self.teacher else loss
        loss += self._mimicked(outputs, batch)
        for weight, aux in self._auxiliaries(outputs) if name == "logits" else ():
            loss += weight * self._mixed(name, aux, batch) if aux.shape == logits.shape else 0
        hits = self._hits(logits, batch["label"])
        if hits is not None and "partner" in batch:
            hits = jnp.where(batch["share"] < 0.5, self._hits(logits, batch["partner"]), hits)  # type: ignore[arg-type]
        return {"loss": loss} | ({} if hits is None else {"top1": jnp.mean(hits)})

    def _distilled(self, loss: jax.Array, logits: jax.Array, wanted: jax.Array) -> jax.Array:
        assert self.teacher
        temperature, share = self.teacher.temperature, self.teacher.share
        taught = temperature**2 * jnp.mean(self._divergence(logits / temperature, wanted / temperature))
        return (1 - share) * loss + share * taught

    def _mimicked(self, outputs: Arrays, batch: Arrays) -> jax.Array | float:
        mimicry = self.teacher.mimicry if self.teacher else None
        return mimicry.loss(outputs[MAP], batch[MAP]) if mimicry else 0.0

    def _auxiliaries(self, outputs: Arrays) -> list[tuple[float, jax.Array]]:
        names = sorted(name for name in outputs if name.startswith("aux_logits"))
        weights = [*self.aux_weights, *self.aux_weights[-1:] * len(names)]
        return [(weight, plain.widen(outputs[name])) for weight, name in zip(weights, names, strict=False)]

    def _mixed(self, name: str, logits: jax.Array, batch: Arrays) -> jax.Array:
        losses = self._losses(name, logits, batch["label"])
        if "partner" not in batch:
            return jnp.mean(losses)
        if jnp.shape(losses) != batch["share"].shape:
            raise JaxresError(
                "With mixup or cutmix, loss= must give one value for each image. Leave out its mean."
            )
        return jnp.mean(
            batch["share"] * losses + (1 - batch["share"]) * self._losses(name, logits, batch["partner"])
        )

    def _losses(self, name: str, logits: jax.Array, labels: jax.Array) -> Any:
        if self.own_loss:
            return self.own_loss(logits, labels)
        if name != "logits" or self._hits(logits, labels) is None:
            raise JaxresError(
                f"Cross-entropy needs a head and one class number for each image, but the output is "
                f"{name} {logits.shape} and the labels are {labels.dtype} {labels.shape}. "
                "Use jaxres.replace_head and integer labels, or pass loss=."
            )
        targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), self.smoothing)
        known = (labels >= 0) & (labels < logits.shape[-1])
        losses = jnp.where(known, optax.softmax_cross_entropy(logits, targets), jnp.nan)
        return losses if self.weights is None else losses * jnp.asarray(self.weights)[labels]

    def _hits(self, logits: jax.Array, labels: jax.Array) -> jax.Array | None:
        indices = labels.shape == logits.shape[:-1] and jnp.issubdtype(labels.dtype, jnp.integer)
        return logits.argmax(-1) == labels if indices else None

    def _divergence(self, logits: jax.Array, wanted: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.softmax(wanted) * (jax.nn.log_softmax(wanted) - jax.nn.log_softmax(logits)), -1)

    def score(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        logits, labels = outputs["logits"], batch["label"]
        return _summed(logits, labels, optax.softmax_cross_entropy_with_integer_labels(logits, labels), batch)

    def rows(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        logits = outputs["logits"]
        return {
            "label": batch["label"],
            "predicted": logits.argmax(-1),
            "probability": jax.nn.softmax(logits).max(-1),
        }

    def summarize(self, sums: Mapping[str, Any], rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        count = round(float(sums["count"]))
        return {"count": count} | {name: float(sums[name]) / count for name in ("loss", "top1", "top5")}


class MultiLabel(Classification):
    """Any number of classes for each image, each with its own sigmoid.

    An image's loss is the sum over the classes, and a weight counts for a class's positives. Top-k is met by
    any of its classes. Labels come as `Examples` has them; `own_loss` gets a row of 0 and 1 for each image.
    """

    @property
    def main(self) -> str:
        return "map"

    def _losses(self, name: str, logits: jax.Array, labels: jax.Array) -> Any:
        flags = _flags(logits, labels).astype(logits.dtype)
        if self.own_loss:
            return self.own_loss(logits, flags)
        # Smoothing takes from the positives what it spreads over all classes, as for one label.
        targets = (1 - self.smoothing) * flags + self.smoothing / logits.shape[-1]
        gain = 1 if self.weights is None else self.weights[None]
        return -jnp.sum(
            gain * targets * jax.nn.log_sigmoid(logits) + (1 - targets) * jax.nn.log_sigmoid(-logits), -1
        )

    def _hits(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return (logits.argmax(-1)[:, None] == labels).any(-1)

    def _divergence(self, logits: jax.Array, wanted: jax.Array) -> jax.Array:
        entropy = optax.sigmoid_binary_cross_entropy
        return jnp.sum(entropy(logits, jax.nn.sigmoid(wanted)) - entropy(wanted, jax.nn.sigmoid(wanted)), -1)

    def score(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        logits, flags = outputs["logits"], _flags(outputs["logits"], batch["label"])
        best = jnp.where(flags.any(-1), jnp.where(flags, logits, -jnp.inf).argmax(-1), -1)
        return _summed(logits, best, optax.sigmoid_binary_cross_entropy(logits, flags).sum(-1), batch)

    def rows(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        return {"flags": _flags(outputs["logits"], batch["label"]), "logits": outputs["logits"]}

    def summarize(self, sums: Mapping[str, Any], rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        from sklearn import metrics

        flags, logits = rows["flags"], np.nan_to_num(rows["logits"])
        present = np.flatnonzero(flags.any(0))
        precisions = [metrics.average_precision_score(flags[:, own], logits[:, own]) for own in present]
        f1 = 2 * (flags & (logits > 0)).sum() / max(flags.sum() + (logits > 0).sum(), 1)
        return super().summarize(sums, rows) | {"map": float(np.mean(precisions or 0)), "f1": float(f1)}


def _flags(logits: jax.Array, labels: jax.Array) -> jax.Array:
    flags = jnp.zeros(logits.shape, bool)
    return flags.at[jnp.arange(len(labels))[:, None], labels].set(
        True, mode="drop", wrap_negative_indices=False
    )


def _summed(logits: jax.Array, labels: jax.Array, losses: jax.Array, batch: Arrays) -> dict[str, jax.Array]:
    own = jnp.take_along_axis(logits, labels[:, None], axis=1)
    earlier = jnp.arange(logits.shape[1])[None] < labels[:, None]
    rank = jnp.sum((logits > own) | ((logits == own) & earlier), axis=1)  # Ties go as in argmax.
    sound = jnp.isfinite(logits).all(axis=1) & (labels >= 0)
    scores = {
        "count": jnp.ones(len(labels)),
        "loss": losses,
        "top1": sound & (rank < 1),
        "top5": sound & (rank < 5),
    }
    return {
        name: jnp.sum(batch["weight"] * value, where=batch["weight"] > 0) for name, value in scores.items()
    }
