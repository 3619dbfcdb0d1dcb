"""Scoring a model on a whole set, on all devices."""

import collections
import contextlib
import copy
import functools
import math
from collections.abc import Callable, Generator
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
from jaxres.training.waiting import Waiting

_BATCHES_IN_FLIGHT = 2
_MOST_OPTIONAL_VALUES = 2**27


class Evaluation:
    """One set, and the compiled program that scores a network's variables on it.

    Attributes:
        room: the bytes on each device in which it may keep the set's batches from one pass to the next.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        data: Pass,
        batch_size: int,
        precision: str = "float32",
        workers: int | None = None,
        largest: int = 0,
    ) -> None:
        """`largest` is the count of the largest other set that it will score."""
        devices, parallel = jax.device_count(), Parallel()
        batch_size = min(task.batch_size(model, batch_size, devices), max(data.count or batch_size, largest))
        self.task, self.data, self.parallel, self.precision = task, data, parallel, precision
        self.batch_size, self.room = -(-batch_size // devices) * devices, 0
        self._shard = loader.Shard(jax.process_index(), jax.process_count(), workers)
        self._kept: dict[int | None, list[Any]] = {}

        def score(precision: str, variables: dict[str, Any], batch: dict[str, Any]) -> Any:
            batch = jax.tree.map(lambda x: x[0], batch)
            output = main_output(
                infer(model.network, variables, model.preprocessing.ready(batch["image"]), None, precision)
            )
            rows = task.rows(output, batch) | {"weight": batch["weight"]}
            return parallel.sum(task.sums(output, batch)), parallel.gather(rows)

        self._program = functools.cache(lambda precision: parallel.map(functools.partial(score, precision)))

    @property
    def program(self) -> Any:
        """The mapped function of the variables and a batch."""
        return self._program(self.precision)

    @functools.cached_property
    def shapes(self) -> Any:
        """Those of a batch on the devices. To learn them, it reads one image for each device."""
        devices = jax.device_count()
        with contextlib.closing(self.data.batches(devices, 1, self._shard)) as batches:
            rows = next(batches)
        shape = (1, self.batch_size // devices)
        return self.parallel.abstract(
            jax.tree.map(lambda x: jax.ShapeDtypeStruct((*shape, *x.shape[1:]), x.dtype), rows)
        )

    def over(self, data: Pass) -> "Evaluation":
        """The same program for another set."""
        other = copy.copy(self)
        other.data, other.room, other._kept = data, 0, {}
        return other

    def in_precision(self, precision: str) -> "Evaluation":
        """The same set, with the batches that are kept of it, in another precision."""
        other = copy.copy(self)
        other.precision = precision
        return other

    def __call__(
        self,
        replicated: Any,
        abandon: Callable[[], bool] = lambda: False,
        most_batches: int | None = None,
        waiting: Waiting | None = None,
    ) -> Scored | None:
        """The scores of replicated variables; None if `abandon` said so between two batches."""
        sums: dict[str, Any] = collections.defaultdict(float)
        parts: list[dict[str, Any]] = []
        unread: collections.deque[Any] = collections.deque()

        def add(found: Any) -> None:
            own_sums, rows = self.parallel.fetch(found)
            parts.append(rows)
            for name, value in own_sums.items():
                sums[name] += value.astype(np.float64)

        batches, waiting = self._batches(most_batches), waiting or Waiting()
        total = most_batches * self.batch_size if most_batches else self.data.count
        with contextlib.closing(batches), console.progress("Scoring", total) as show:
            while (batch := waiting.next(batches)) is not None:
                if abandon():
                    return None
                unread.append(self._score(replicated, batch))
                waiting.busy_until = unread[-1][1]["weight"]
                backends.wait_on_cpu(unread[-1])
                if len(unread) > _BATCHES_IN_FLIGHT:
                    add(unread.popleft())
                    show(len(parts) * self.batch_size, "")
            for found in unread:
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

    def _score(self, replicated: Any, batch: Any) -> Any:
        sums, rows = self.program(replicated, batch)
        for name in set(self.task.optional_rows) & set(rows):
            if math.prod(rows[name].shape[2:]) * (self.data.count or 0) > _MOST_OPTIONAL_VALUES:
                del rows[name]
        return sums, rows

    def _batches(self, most: int | None) -> Generator[Any]:
        """The batches on the devices, where they stay after a whole pass if they fit."""
        if most in self._kept:
            yield from self._kept[most]
            return
        kept, room = [], 0 if self._kept else self.room * jax.local_device_count()
        with contextlib.closing(self.data.batches(self.batch_size, most, self._shard)) as batches:
            for batch in batches:
                kept.append(placed := self.parallel.place(self.parallel.shard(batch)))
                if (room := room - sum(leaf.nbytes for leaf in jax.tree.leaves(placed))) < 0:
                    kept.clear()
                yield placed
        if kept:
            self._kept[most] = kept
