"""The training loop. Validation, saving, signals and logs are hooks, so it runs without any of them."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxres import backends, console
from jaxres.data.loader import Batch
from jaxres.errors import JaxresError
from jaxres.recipes.recipe import Phase
from jaxres.training.step import State, Step

Record = dict[str, Any]
"""`step`, `epoch`, `train` (means since the record before), and `lr` if it is known; a validation has `val`."""


def train(
    state: State,
    step: Step,
    batches: Callable[[Phase, range], Iterable[Batch]],
    phases: Sequence[Phase],
    hooks: Sequence["Hook"] = (),
) -> State:
    """Trains from the state's step to the end of the last phase, or until a hook or the data ends the run.

    Args:
        state: from `step.init()`, or from a checkpoint. It is donated.
        step: makes one update.
        batches: gives this host's batch for each step of a range, as a dict of `image` and `label`.
        phases: the stretches of the run, in order.
        hooks: are called in this order.
    """
    loop = Loop(state, step, phases[-1].end, hooks)
    with backends.reusing_memory() as tidy_memory, contextlib.ExitStack() as stack:
        for hook in hooks:
            stack.callback(hook.close)
            hook.start(loop)
        for hook in hooks:  # A run that was stopped in a validation makes it now.
            hook.after_step(loop)

        for phase in phases:
            stream = iter(batches(phase, range(loop.steps_done, phase.end)))
            while loop.steps_done < min(phase.end, loop.last_step) and not loop.is_stopping():
                if (batch := next(stream, None)) is None:
                    loop.end_early("The batches have run out")
                else:
                    for hook in hooks:
                        hook.before_step(loop, batch)
                    tidy_memory()
                    loop.state, metrics = step.update(loop.state, batch, phase.frozen, loop.wants_to_stop())
                    loop.steps_done += 1
                    # The devices work on this step while the host looks at the one before it.
                    loop.unread.append((loop.steps_done, metrics))
                    loop.read_metrics(leave=1)
                    backends.wait_on_cpu(metrics)
                for hook in hooks:
                    hook.after_step(loop)

        loop.read_metrics()
        for hook in hooks:
            hook.end(loop)
    return loop.state


class Loop:
    """Where a run stands, as its hooks see it.

    Attributes:
        state: after `steps_done` updates, with a leading device axis.
        last_step: where the run ends.
        unread: the steps whose metrics are still on the devices.
    """

    def __init__(self, state: State, step: Step, last_step: int, hooks: Sequence["Hook"]) -> None:
        self.state, self.parallel, self.last_step, self.hooks = state, step.parallel, last_step, hooks
        self.steps_done = int(self.parallel.fetch(state.step))
        self.unread: collections.deque[tuple[int, Any]] = collections.deque()
        self._stop_agreed = False

    def read_metrics(self, leave: int = 0) -> None:
        """Waits for all but the last `leave` steps, and gives their metrics to the hooks."""
        while len(self.unread) > leave:
            step, found = self.unread.popleft()
            metrics = {name: float(value) for name, value in self.parallel.fetch(found).items()}
            self._stop_agreed |= metrics.pop("stop") > 0
            for hook in self.hooks:
                hook.on_metrics(self, step, metrics)

    def announce(self, record: Record) -> None:
        """Gives a log or a validation to the hooks."""
        for hook in self.hooks:
            hook.on_record(record)

    def end_early(self, reason: str) -> None:
        """Makes this step the run's last. Every host must call it at the same step."""
        if not self.steps_done:
            raise JaxresError(f"{reason} before the first step. Give more of them, or lower --batch-size.")
        console.say(f"{reason}, so the run ends at step {self.steps_done} of {self.last_step}.")
        self.last_step = self.steps_done

    def wants_to_stop(self) -> bool:
        """Whether a hook on this host wants to interrupt the run."""
        return any(hook.wants_to_stop() for hook in self.hooks)

    def is_stopping(self) -> bool:
        """Hosts must stop at the same step, so with several the wish travels with the gradients."""
        return self._stop_agreed or (jax.process_count() == 1 and self.wants_to_stop())


class Hook:
    """Is called as a run goes. Override what you need."""

    def start(self, loop: Loop) -> None:
        """Training begins, or resumes."""

    def before_step(self, loop: Loop, batch: Batch) -> None:
        """A step is about to be made on this batch."""

    def after_step(self, loop: Loop) -> None:
        """A step was begun. This is also called at the start, and when the batches run out."""

    def on_metrics(self, loop: Loop, step: int, metrics: dict[str, float]) -> None:
        """A step's `loss` and other figures have arrived, usually one step late."""

    def on_record(self, record: Record) -> None:
        """A log or a validation was made."""

    def wants_to_stop(self) -> bool:
        """Whether to interrupt the run. One host's wish stops them all."""
        return False

    def end(self, loop: Loop) -> None:
        """No further step will be made for now."""

    def close(self) -> None:
        """Training has ended, in any way."""
