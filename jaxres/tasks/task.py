"""`Task`: all that jaxres knows about what is being learned."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from jaxres.data.dataset import Dataset
from jaxres.data.sources.streams import Stream
from jaxres.layers import options
from jaxres.metrics import Metric
from jaxres.model import Model
from jaxres.recipes.options import RunOptions
from jaxres.recipes.recipe import Recipe
from jaxres.tasks.gallery import Gallery

Arrays = Mapping[str, Any]
Data = Dataset | Stream


@dataclasses.dataclass(frozen=True)
class HeadRequest:
    """What a task may need to give a model its head.

    Attributes:
        classes: the data's, or those that the user named.
        scratch: the model has random weights.
        unfilled: the keys of the variables that the source did not fill.
    """

    options: RunOptions
    classes: list[str]
    scratch: bool = False
    unfilled: Collection[str] = ()


@dataclasses.dataclass(frozen=True)
class Scored:
    """A set's scores, with the task's `sums`, and its `rows` for the images at `index` in the pass."""

    scores: dict[str, Any]
    rows: dict[str, Any]
    sums: dict[str, Any]
    index: np.ndarray


class Task:
    """What is learned: the head, the loss, the scores and the predictions.

    Attributes:
        kind: the labels that it takes, such as "classification".
        metrics: describes its scores. The first chooses the best model, unless `--metric` names another.
        gives: what it finds in an image, for messages.
        unsupported: the options that have no meaning for it.
        files: the pictures that `predict` writes for each image, each with its path in `--out`.
    """

    kind: str | None = None
    metrics: Sequence[Metric] = ()
    gives = "your own task"
    unsupported: tuple[str, ...] = ("scales", "out")
    files: Mapping[str, str] = {}

    # Before the run.

    def attach(self, model: Model, data: Data, request: HeadRequest) -> tuple[Model, list[str]]:
        """The model with a head for this data, and the keys of the parameters that are new."""
        raise NotImplementedError

    def targets(self, data: Any) -> Dataset:
        """A dataset with its labels numbered as the head's outputs are."""
        raise NotImplementedError

    def encode(self, labels: np.ndarray) -> np.ndarray:
        """The labels of one of a stream's batches, checked against the head."""
        return labels

    def defaults(self, model: Model, retraining: bool) -> dict[str, Any]:
        """Its defaults for a run's options, where they are not the usual ones."""
        return {}

    def configured(self, recipe: Recipe, loss: Callable[..., Any] | None, data: Data) -> "Task":
        """The task with a run's settings for the loss."""
        return self

    # On one device, for its part of a batch.

    def loss(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        """`loss`, and any other figures to log, as means over the examples. Any `extra_loss` is added to it."""
        raise NotImplementedError

    def taps(self) -> dict[str, str]:
        """Further outputs that `loss` needs of a graph: each one's name, and its path."""
        return {}

    def constants(self) -> Any:
        """Arrays that `prepare` needs. They are arguments of the step, so that they stay out of its program."""
        return ()

    def prepare(self, constants: Any, batch: Arrays) -> Arrays:
        """The batch with whatever `loss` needs that has no gradient."""
        return batch

    def penalties(self, variables: Arrays) -> dict[str, jax.Array]:
        """`penalty`, which is added to the loss, and any other figures to log, from the variables by key."""
        return {}

    def adjust_gradients(self, gradients: Arrays, variables: Arrays, rates: Arrays) -> Arrays:
        """The gradients that the optimiser is to get, by key."""
        return gradients

    def project(self, moved: Arrays) -> Arrays:
        """The parameters after an update, made valid again."""
        return moved

    def divergence(self, output: jax.Array, wanted: jax.Array, temperature: float) -> jax.Array:
        """The mean distance from a teacher's output."""
        return jnp.mean(jnp.square(output - wanted))

    def sensitivity(self, output: jax.Array, noise: jax.Array) -> jax.Array:
        """Turns standard normal noise into a direction whose covariance is the curvature of `divergence`."""
        return noise

    def rows(self, output: jax.Array, batch: Arrays) -> dict[str, Any]:
        """What scoring keeps of each example."""
        raise NotImplementedError

    def sums(self, output: jax.Array, batch: Arrays) -> dict[str, jax.Array]:
        """What scoring adds up over the examples. Padding has `batch["weight"]` 0."""
        return {}

    # On the host.

    def batch_size(self, model: Model, wanted: int, devices: int = 1) -> int:
        """The number of images to score or predict at a time."""
        return wanted

    def summarize(self, rows: Arrays, sums: Arrays) -> dict[str, Any]:
        """A whole set's `loss`, and its value for each of `metrics`."""
        raise NotImplementedError

    def review(self, scored: Scored, gallery: Gallery) -> dict[str, Any]:
        """Its part of the report, as plain data. docs/format.md lists the parts that the page can show."""
        return {}

    def prediction(
        self, output: np.ndarray, image: Callable[[], np.ndarray], top_k: int | None
    ) -> dict[str, Any]:
        """What `predict` gives for one image, whose pixels `image` reads."""
        raise NotImplementedError

    def pictures(self, prediction: Arrays, image: np.ndarray) -> dict[str, Image.Image]:
        """The contents of `files`."""
        return {}

    def line(self, prediction: Arrays) -> str:
        """A prediction as the command prints it."""
        return "  ".join(f"{name} {value}" for name, value in prediction.items() if name != "image")


def main_output(outputs: Arrays) -> jax.Array:
    """The logits, or a backbone's features. A transformation such as jax.checkpoint sorts a dict's keys."""
    output: jax.Array = outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
    return output


def weighted_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    """A weighted mean, scaled so that its mean over the devices is that of the whole batch."""
    total, axis = jnp.sum(weights, dtype=jnp.float32), options.current().axis
    return jnp.sum(values * weights) / jnp.maximum(jax.lax.pmean(total, axis) if axis else total, 1e-6)
