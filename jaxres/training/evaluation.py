"""Scoring a model on a whole set, on all devices."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxres import backends, console
from jaxres.data import loader, passes
from jaxres.data.passes import Pass
from jaxres.data.split import Part
from jaxres.model import Model, infer
from jaxres.tasks.task import Scored, Task, main_output
from jaxres.training.parallel import Parallel
from jaxres.training.scores import qualified

_BATCHES_IN_FLIGHT = 2
_MOST_OPTIONAL_VALUES = 2**27


class Evaluation:
    """One set, and the compiled program that scores a network's variables on it."""

    def __init__(
        self,
        model: Model,
        task: Task,
        data: Pass,
        batch_size: int,
        precision: str = "float32",
        workers: int | None = None,
    ) -> None:
        devices, parallel = jax.device_count(), Parallel()
        batch_size = min(task.batch_size(model, batch_size, devices), data.count or batch_size)
        self.task, self.data, self.parallel = task, data, parallel
        self.batch_size = -(-batch_size // devices) * devices
        self._shard = loader.Shard(jax.process_index(), jax.process_count(), workers)

        def score(variables: dict[str, Any], batch: dict[str, Any]) -> Any:
            batch = jax.tree.map(lambda x: x[0], batch)
            output = main_output(
                infer(model.network, variables, model.preprocessing.ready(batch["image"]), None, precision)
            )
            rows = task.rows(output, batch) | {"weight": batch["weight"]}
            for name in task.optional_rows:
                if name in rows and rows[name][0].size * (data.count or 0) > _MOST_OPTIONAL_VALUES:
                    del rows[name]
            return parallel.sum(task.sums(output, batch)), parallel.gather(rows)

        self._program = parallel.map(score)

    def _score(self, replicated: Any, batch: Any) -> Any:
        return self._program(replicated, batch)

    def __call__(
        self, replicated: Any, abandon: Callable[[], bool] = lambda: False, most_batches: int | None = None
    ) -> Scored | None:
        """The scores of replicated variables; None if `abandon` said so between two batches."""
        sums: dict[str, Any] = collections.defaultdict(float)
        parts: list[dict[str, Any]] = []
        waiting: collections.deque[Any] = collections.deque()

        def add(found: Any) -> None:
            own_sums, rows = self.parallel.fetch(found)
            parts.append(rows)
            for name, value in own_sums.items():
                sums[name] += value.astype(np.float64)

        batches = self.data.batches(self.batch_size, most_batches, self._shard)
        total = most_batches * self.batch_size if most_batches else self.data.count
        with contextlib.closing(batches), console.progress("Scoring", total) as show:
            for batch in batches:
                if abandon():
                    return None
                waiting.append(self._score(replicated, self.parallel.shard(batch)))
                backends.wait_on_cpu(waiting[-1])
                if len(waiting) > _BATCHES_IN_FLIGHT:
                    add(waiting.popleft())
                    show(len(parts) * self.batch_size, "")
            for found in waiting:
                add(found)
        rows = loader.joined(parts)
        index = np.flatnonzero(rows.pop("weight"))
        tried = min(total or len(index), self.data.count or len(index))
        passes.refuse_unreadable(self.data.origin, len(index), tried, self.data.broken)
        rows = jax.tree.map(lambda values: values[index], rows)
        return Scored({"count": len(index)} | self.task.summarize(rows), rows, dict(sums), index)

    def of_host_variables(self, variables: Any) -> Scored:
        """The scores of variables without a device axis, on the whole set."""
        scored = self(self.parallel.replicate(variables))
        assert scored
        return scored

    def final(self, variables: Any, part: Part, scored: Scored | None = None) -> Scored:
        """The same with intervals and caveats, for the part that is passed over. `scored` saves the pass."""
        return qualified(self.task, scored or self.of_host_variables(variables), self.data.names, part)
