"""Scoring a model on a whole set, on all devices."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxres import backends, console
from jaxres.data.passes import Pass
from jaxres.errors import JaxresError
from jaxres.model import Model, infer
from jaxres.training import devices
from jaxres.training.tasks import Task

_BATCHES_IN_FLIGHT = 2
_MOST_SEGMENTED_PIXELS = 2**21


@dataclasses.dataclass(frozen=True)
class Scores:
    """The task's metrics, and its rows for the images that were scored, with their `index` in the pass."""

    metrics: dict[str, Any]
    rows: dict[str, np.ndarray]
    sums: dict[str, Any]


def within_memory(model: Model, batch_size: int, devices: int = 1) -> int:
    """Logits for every pixel take much room, so a segmentation network scores fewer images at a time."""
    most = max(_MOST_SEGMENTED_PIXELS // math.prod(model.preprocessing.size), 1) * devices
    return min(batch_size, most) if model.segments else batch_size


class Evaluation:
    """One set, and the compiled program that scores a network's variables on it."""

    def __init__(
        self, model: Model, task: Task, data: Pass, batch_size: int, precision: str = "float32"
    ) -> None:
        self.task, self.data, batch_size = task, data, within_memory(model, batch_size, jax.device_count())
        self.batch_size = (
            -(-min(batch_size, data.count or batch_size) // jax.device_count()) * jax.device_count()
        )

        def score(variables: dict[str, Any], batch: dict[str, jax.Array]) -> Any:
            batch = jax.tree.map(lambda x: x[0], batch)
            images = batch["image"]
            images = model.preprocessing.ready(images)
            outputs = infer(model.network, variables, images, None, precision)
            rows = task.rows(outputs, batch) | {"index": batch["weight"]}
            return devices.total(task.score(outputs, batch)), devices.joined(rows)

        self._score = devices.mapped(score)

    def __call__(
        self, replicated: Any, abandon: Callable[[], bool] = lambda: False, most_batches: int | None = None
    ) -> Scores | None:
        """The scores of replicated variables; None if `abandon` said so between two batches."""
        sums: dict[str, Any] = collections.defaultdict(float)
        parts: list[dict[str, np.ndarray]] = []
        waiting: collections.deque[Any] = collections.deque()

        def add(found: Any) -> None:
            scores, rows = devices.fetch(found)
            parts.append(rows)
            for name, value in scores.items():
                sums[name] += value.astype(np.float64)

        batches = self.data.batches(self.batch_size, most_batches)
        total = most_batches * self.batch_size if most_batches else self.data.count
        with contextlib.closing(batches), console.progress("Scoring", total) as show:
            for batch in batches:
                if abandon():
                    return None
                waiting.append(self._score(replicated, devices.spread(batch)))
                backends.wait_on_cpu(waiting[-1])
                if len(waiting) > _BATCHES_IN_FLIGHT:
                    add(waiting.popleft())
                    show(round(sums["count"]), "")
            for found in waiting:
                add(found)
        if not sums["count"]:
            why = "".join(f" ({name}: {reason})" for name, reason in list(self.data.broken.items())[:1])
            raise JaxresError(f"None of the images in {self.data.origin} can be read{why}. Copy them again.")
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        scored = np.flatnonzero(rows["index"])
        rows = {name: values[scored] for name, values in rows.items()} | {"index": scored}
        return Scores(self.task.summarize(sums, rows), rows, dict(sums))
