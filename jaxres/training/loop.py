"""The training loop."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxres import console
from jaxres.checkpoint.run_folder import RunFolder
from jaxres.data.loader import Batch
from jaxres.errors import JaxresError
from jaxres.training import devices, hosts, saver, signals
from jaxres.training.evaluation import Evaluation
from jaxres.training.step import State, Updater

_DIVERGED = 1000
"""A loss this many times the first one (or times 1, if that is more) ends the run."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run does, and when.

    Attributes:
        batches: gives this host's training batches with the numbers in a range.
        epoch: the number of steps in one.
    """

    updater: Updater
    batches: Callable[[range], Generator[Batch]]
    evaluation: Evaluation
    batch_size: int
    steps: int
    epoch: float
    validations: frozenset[int]
    checkpoint_every: int | None
    keep: int


@dataclasses.dataclass
class Progress:
    """The loop's record, which a checkpoint holds.

    Attributes:
        history: a record for each validation.
        sums: of the training metrics since the last validation, with `steps` as their count.
    """

    step: int = 0
    best_step: int = 0
    first_loss: float | None = None
    seconds: float = 0.0
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    sums: dict[str, float] = dataclasses.field(default_factory=dict)

    def record(self, step: int) -> dict[str, Any] | None:
        """The validation at a step, if it was made."""
        return next((record for record in reversed(self.history) if record["step"] == step), None)


class Loop:
    """Trains from the folder's newest checkpoint, or from the start, to the plan's end."""

    def __init__(self, plan: Plan, folder: RunFolder, still_ours: Callable[[], None], began: float) -> None:
        self.plan, self.folder = plan, folder
        start = plan.updater.start()
        state, progress, best = saver.resume(folder, start) or (start, {}, None)
        self.best: Any = best
        self.state: State = devices.replicate(state)
        self.progress = Progress(**progress)
        self._began = began - self.progress.seconds
        self._saver = saver.Saver(folder, plan.updater.model, plan.keep, still_ours)
        self._unread: collections.deque[tuple[int, Any]] = collections.deque()
        self._saved, self._stop_agreed, self._note = self.progress.step, False, ""

    def run(self) -> None:
        """Ends with the last step validated, or saves and raises if a signal came."""
        plan, progress, passes = self.plan, self.progress, self.plan.updater.update.accumulate
        if progress.step:
            console.say(f"Resuming {self.folder.path} from step {progress.step} of {plan.steps}.")
        images = plan.batch_size * passes
        with (
            contextlib.closing(self._saver),
            signals.deferred() as self._request,
            contextlib.closing(plan.batches(range(progress.step * passes, plan.steps * passes))) as batches,
            console.progress("Training", plan.steps * images, progress.step * images) as show,
        ):
            self._validate_and_save()
            while progress.step < plan.steps and not self._stopping():
                batch = jax.tree.map(
                    lambda *parts: np.concatenate(parts), *(next(batches) for _ in range(passes))
                )
                update, stop = plan.updater.at(progress.step), devices.each(self._wants_to_stop())
                self.state, metrics = update(self.state, devices.spread(batch, passes), stop)
                progress.step += 1
                self._unread.append((progress.step, metrics))
                self._read_metrics(leave=1)  # The devices work on one step while the host looks at the last.
                if self._note:
                    show(progress.step * images, self._note)
                self._validate_and_save()
            self._end()

    def _wants_to_stop(self) -> bool:
        return bool(self._request.signal) or self._saver.failed()

    def _stopping(self) -> bool:
        """Hosts must stop at the same step, so with several the wish travels with the gradients."""
        return self._stop_agreed or (jax.process_count() == 1 and self._wants_to_stop())

    def _read_metrics(self, leave: int) -> None:
        progress = self.progress
        while len(self._unread) > leave:
            step, found = self._unread.popleft()
            metrics = {name: float(value) for name, value in devices.fetch(found).items()}
            self._stop_agreed |= metrics.pop("stop") > 0
            self._check(step, metrics["loss"])
            self._saver.release()
            metrics.pop("grad_norm")
            progress.first_loss = metrics["loss"] if progress.first_loss is None else progress.first_loss
            progress.sums = {
                k: progress.sums.get(k, 0) + value for k, value in (metrics | {"steps": 1}).items()
            }
            loss = progress.sums["loss"] / progress.sums["steps"]
            self._note = f"step {progress.step}/{self.plan.steps}  loss {loss:.3f}"

    def _check(self, step: int, loss: float, diverged: float = _DIVERGED) -> None:
        first = self.progress.first_loss
        if math.isfinite(loss) and (first is None or loss <= diverged * max(abs(first), 1)):
            return
        hosts.on_first(self._saver.flush)
        kept = hosts.on_first(self.folder.newest_step)
        where = f"The last good checkpoint, of step {kept}, is kept in {self.folder.path}. " if kept else ""
        cause = "Check the starting weights, the normalisation and any loss of your own"
        fix = cause if first is None else "Lower --lr or set --clip"
        raise JaxresError(
            f"Training diverged: the loss at step {step} is {loss:.3g}. {where}"
            f"{fix}, and run again with another --out or with --overwrite."
        )

    def _validate_and_save(self) -> None:
        plan, step = self.plan, self.progress.step
        validate = step in plan.validations and not self.progress.record(step)
        if validate or (plan.checkpoint_every and step % plan.checkpoint_every == 0 and step > self._saved):
            self._read_metrics(leave=0)
            if validate:
                self._validate()
            if step > self._saved:  # Writing a step again would put its checkpoint at risk.
                self._take()

    def _validate(self) -> None:
        plan, progress, variables = self.plan, self.progress, Updater.result(self.state)
        metrics = plan.evaluation(variables, self._stopping)
        if metrics is None:
            return
        # Running statistics can be far off early in a sound run, so only the last loss must also be small.
        self._check(progress.step, metrics["loss"], _DIVERGED if progress.step == plan.steps else math.inf)
        count, main = progress.sums.pop("steps"), plan.updater.task.main
        training = {name: total / count for name, total in progress.sums.items()}
        epoch, progress.sums = round(progress.step / plan.epoch, 2), {}
        progress.history.append({"step": progress.step, "epoch": epoch, "train": training, "val": metrics})
        best = progress.record(progress.best_step)
        improved = not best or (metrics[main], -metrics["loss"]) > (best["val"][main], -best["val"]["loss"])
        if improved:
            progress.best_step, self.best = progress.step, devices.fetch(variables)
        console.say(
            f"Epoch {epoch:.1f}, step {progress.step}: training loss {training['loss']:.3f}, validation loss "
            f"{metrics['loss']:.3f}, {main} {metrics[main]:.1%}{' (best)' if improved else ''}"
        )

    def _take(self) -> None:
        self.progress.seconds, self._saved = time.monotonic() - self._began, self.progress.step
        self._saver.take(self.state, dataclasses.asdict(self.progress))

    def _end(self) -> None:
        self._read_metrics(leave=0)
        if self.progress.step > self._saved:
            self._take()
        self._saver.release()
        hosts.on_first(self._saver.flush)
        if not self.progress.record(self.plan.steps) or any(hosts.gather(bool(self._request.signal))):
            console.say(
                f"Saved step {self.progress.step} in {self.folder.path}. The same command, with that --out, resumes it."
            )
            raise self._request.exception()
