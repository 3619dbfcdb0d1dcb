"""The training loop."""

import collections
import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import numpy as np

from jaxres import backends, console
from jaxres.checkpoint.run_folder import RunFolder
from jaxres.data.loader import Batch
from jaxres.errors import JaxresError
from jaxres.training import devices, hosts, saver, signals
from jaxres.training.evaluation import Evaluation, Scores
from jaxres.training.progress import Progress, Record, Watcher, means
from jaxres.training.step import State, Updater

_DIVERGED = 1000
"""A loss this many times the first one (or times 1, if that is more) ends the run."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run does, and when.

    Attributes:
        late: a step, and the updater that takes over from it. That one trains fewer layers, with the same state.
        batches: gives this host's training batches with the numbers in a range. If they end early,
            so does the run.
        epoch: the number of steps in one.
        checkpoints: the steps that are saved, besides those validated and those of `checkpoint_every`.
        val_batches: how many a validation takes, if not all.
        patience: the number of validations without a better model that ends the run.
    """

    updater: Updater
    late: tuple[int, Updater]
    batches: Callable[[range], Generator[Batch]]
    evaluation: Evaluation
    batch_size: int
    steps: int
    epoch: float
    validations: frozenset[int]
    checkpoints: frozenset[int]
    checkpoint_every: int | None
    keep: int
    log_every: int
    val_batches: int | None
    patience: int | None

    def updater_at(self, step: int) -> Updater:
        """What makes the update after so many."""
        return self.late[1] if step >= self.late[0] else self.updater


class Loop:
    """Trains from the folder's newest checkpoint, or from the start, to the plan's end.

    Attributes:
        best_scores: the best model's on the whole validation set, if this process made them.
    """

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        still_ours: Callable[[], None],
        began: float,
        watchers: Sequence[Watcher],
    ) -> None:
        self.plan, self.folder, self._watchers = plan, folder, watchers
        self.best_scores: Scores | None = None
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
            backends.reusing_memory() as before_step,
            contextlib.closing(self._saver),
            contextlib.ExitStack() as watching,
            signals.deferred() as self._request,
            contextlib.closing(plan.batches(range(progress.step * passes, plan.steps * passes))) as batches,
            console.progress("Training", plan.steps * images, progress.step * images) as show,
        ):
            for watcher in self._watchers:
                watching.enter_context(contextlib.closing(watcher)).start(progress.step)
            self._validate_and_save()
            while progress.step < self.plan.steps and not self._stopping():
                if len(parts := list(itertools.islice(batches, passes))) < passes:
                    self._end_here("The batches have run out")
                    self._validate_and_save()
                    break
                batch = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
                for watcher in self._watchers:
                    watcher.before_step(progress.step + 1, batch["image"], self.state)
                before_step()
                stop, updater = devices.each(self._wants_to_stop()), plan.updater_at(progress.step)
                self.state, metrics = updater.step(self.state, devices.spread(batch, passes), stop)
                progress.step += 1
                self._unread.append((progress.step, metrics))
                self._read_metrics(leave=1)  # The devices work on one step while the host looks at the last.
                backends.wait_on_cpu(metrics)
                if self._note:
                    show(progress.step * images, self._note)
                self._validate_and_save()
            for watcher in self._watchers:
                watcher.after_last_step(progress.step, self.state)
            self._end()

    def _end_here(self, reason: str) -> None:
        step = self.progress.step
        if not step:
            raise JaxresError(f"{reason} before the first step. Give more of them, or lower --batch-size.")
        console.say(f"{reason}, so the run ends at step {step} of {self.plan.steps}.")
        self.plan = dataclasses.replace(self.plan, steps=step, validations=self.plan.validations | {step})

    def _tell(self, record: Record) -> None:
        for watcher in self._watchers:
            watcher.record(record)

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
            rate = {"lr": metrics.pop("lr")} if "lr" in metrics else {}
            norm = metrics.pop("grad_norm")
            progress.add(metrics)
            if step % self.plan.log_every == 0:
                # With float16, a step whose gradients overflow is undone and has no norm.
                training = means(progress.window) | ({"grad_norm": norm} if math.isfinite(norm) else {})
                progress.logs.append(
                    {"step": step, "epoch": round(step / self.plan.epoch, 4), **rate, "train": training}
                )
                self._tell(progress.logs[-1])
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
        due = step in plan.checkpoints or (plan.checkpoint_every and step % plan.checkpoint_every == 0)
        if validate or (due and step > self._saved):
            self._read_metrics(leave=0)
            if validate:
                self._validate()
            if step > self._saved:  # Writing a step again would put its checkpoint at risk.
                self._take()
        if plan.patience and step < plan.steps and self.progress.since_best() >= plan.patience:
            self._end_here(f"The last {plan.patience} validations gave no better model")

    def _validate(self) -> None:
        plan, progress, variables = self.plan, self.progress, Updater.result(self.state)
        scores = plan.evaluation(variables, self._stopping, plan.val_batches)
        if scores is None:
            return
        metrics, main = scores.metrics, plan.updater.task.main
        # Running statistics can be far off early in a sound run, so only the last loss must also be small.
        self._check(progress.step, metrics["loss"], _DIVERGED if progress.step == plan.steps else math.inf)
        training, epoch = means(progress.sums), round(progress.step / plan.epoch, 2)
        progress.history.append({"step": progress.step, "epoch": epoch, "train": training, "val": metrics})
        best = progress.record(progress.best_step)
        improved = not best or (metrics[main], -metrics["loss"]) > (best["val"][main], -best["val"]["loss"])
        if improved or plan.updater.task.ends_best:
            progress.best_step, self.best = progress.step, devices.fetch(variables)
            self.best_scores = None if plan.val_batches else scores
        self._tell(progress.history[-1])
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
