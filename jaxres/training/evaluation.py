"""Scoring a model on a whole set, on all devices."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxres import console
from jaxres.data import loader
from jaxres.data.examples import Examples
from jaxres.data.reader import Reader
from jaxres.errors import JaxresError
from jaxres.layers import precision as precisions
from jaxres.model import Model, infer
from jaxres.training import devices
from jaxres.training.tasks import Task

_BATCHES_IN_FLIGHT = 2


class Evaluation:
    """One set, and the compiled program that scores a network's variables on it."""

    def __init__(
        self,
        model: Model,
        task: Task,
        examples: Examples,
        reader: Reader,
        share: loader.Share,
        batch_size: int,
        precision: str = "float32",
    ) -> None:
        self.task, self.examples, self.reader, self.share = task, examples, reader, share
        self.batch_size = -(-min(batch_size, len(examples)) // jax.device_count()) * jax.device_count()
        precision = precisions.resolve(precision)

        def score(variables: dict[str, Any], batch: dict[str, jax.Array]) -> Any:
            batch = jax.tree.map(lambda x: x[0], batch)
            outputs = infer(
                model.network, variables, model.preprocessing.normalize(batch["image"]), None, precision
            )
            return devices.total(task.score(outputs, batch))

        self._score = devices.mapped(score)

    def __call__(self, replicated: Any, abandon: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
        """The task's metrics for replicated variables; None if `abandon` said so between two batches."""
        sums: dict[str, Any] = collections.defaultdict(float)
        waiting: collections.deque[Any] = collections.deque()

        def add(scores: Any) -> None:
            for name, value in devices.fetch(scores).items():
                sums[name] += value.astype(np.float64)

        batches = loader.evaluation_batches(self.examples, self.reader, self.batch_size, self.share)
        with contextlib.closing(batches), console.progress("Scoring", len(self.examples)) as show:
            for batch in batches:
                if abandon():
                    return None
                waiting.append(self._score(replicated, devices.spread(batch)))
                if len(waiting) > _BATCHES_IN_FLIGHT:
                    add(waiting.popleft())
                    show(round(sums["count"]), "")
            for scores in waiting:
                add(scores)
        if not sums["count"]:
            raise JaxresError(f"None of the images in {self.examples.origin} can be read. Copy them again.")
        return self.task.summarize(sums)
