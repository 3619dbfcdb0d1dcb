"""Checkpoints of the training state: writing them in the background, and reading them back."""

import collections
import concurrent.futures
import copy
import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxres.checkpoint.run_folder import RunFolder
from jaxres.errors import JaxresError, some
from jaxres.model import Model
from jaxres.recipes.options import Running
from jaxres.recipes.recipe import Recipe
from jaxres.runs import hosts
from jaxres.surgery import trees
from jaxres.training.hooks import Progress, next_of
from jaxres.training.loop import Hook, Loop
from jaxres.training.step import State, Step


@dataclasses.dataclass
class _Taken:
    """A checkpoint that is on its way from the devices. Its progress is known once its step's metrics are."""

    step: int
    state: concurrent.futures.Future[State]
    progress: dict[str, Any] = dataclasses.field(default_factory=dict)


class Saver(Hook):
    """Writes one checkpoint at a time while training goes on. Only the first host writes.

    A checkpoint is taken, and only later released for writing: whether an update ruined the weights shows
    in the next step's loss, and a ruined checkpoint must not displace a good one.
    If the disk falls behind, a newer checkpoint takes the place of those that wait, unless the user asked for them.
    """

    def __init__(
        self,
        folder: RunFolder,
        model: Model,
        progress: Progress,
        recipe: Recipe,
        running: Running,
        began: float,
        still_ours: Callable[[], None],
    ) -> None:
        self._folder, self._model, self._progress, self._still_ours = folder, model, progress, still_ours
        self._pauses, self._every = recipe.pauses, running.checkpoint_every
        self._keep, self._saved = max(running.keep_checkpoints or 0, 2), progress.step
        self._began = began
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "jaxres-saver")
        self._taken: collections.deque[_Taken] = collections.deque()
        self._writes: dict[int, concurrent.futures.Future[None]] = {}
        self._writes_all = bool(running.checkpoint_every or running.keep_checkpoints)
        self._failure: Exception | None = None

    def start(self, loop: Loop) -> None:
        progress = self._progress
        self._loop_began, self._waited = time.monotonic() - progress.loop_seconds, progress.waited_seconds

    def next_stop(self, loop: Loop) -> int:
        return self._next_from(loop.steps_done + 1)

    def after_step(self, loop: Loop) -> None:
        if loop.steps_done == self._next_from(loop.steps_done):
            self._take(loop)

    def on_metrics(self, loop: Loop, step: int, metrics: dict[str, float]) -> None:
        if self._taken and self._taken[0].step < step:
            self._release()
        if self._taken:
            self._note_progress(loop)

    def wants_to_stop(self) -> bool:
        return self._failure is not None

    def end(self, loop: Loop) -> None:
        self._take(loop)
        while self._taken:
            self._release()
        hosts.on_first(self._finish)

    def close(self) -> None:
        self._thread.shutdown()

    def _next_from(self, step: int) -> int:
        pause = next_of(self._pauses, step)
        return min(pause, step + -step % self._every) if self._every else pause

    def _take(self, loop: Loop) -> None:
        """Starts to copy the state to the host. Writing a step again would put its checkpoint at risk."""
        if loop.steps_done > self._saved:
            self._saved = loop.steps_done
            if hosts.is_first():
                state = loop.parallel.snapshot(loop.state._replace(constants=()))
                self._taken.append(_Taken(loop.steps_done, state))
            self._note_progress(loop)

    def _note_progress(self, loop: Loop) -> None:
        progress, now = self._progress, time.monotonic()
        progress.seconds, progress.loop_seconds = now - self._began, now - self._loop_began
        progress.waited_seconds = self._waited + loop.waiting.seconds
        for taken in self._taken:
            if taken.step == progress.step:  # A record never changes, so the lists' copies can share them.
                taken.progress = {name: copy.copy(value) for name, value in vars(progress).items()}

    def _release(self) -> None:
        """Queues the oldest that was taken. The checkpoint that holds its best model must be written before it."""
        taken = self._taken.popleft()
        for step, write in reversed(
            self._writes.items()
        ):  # The newest first, as it may rest on an older one.
            if self._writes_all:
                write.result()
            elif step != taken.progress["best_step"]:
                write.cancel()
        self._writes = {step: write for step, write in self._writes.items() if not write.done()}
        self._writes[taken.step] = self._thread.submit(self._write_unless_failed, taken)

    def _finish(self) -> None:
        self._thread.shutdown()
        if self._failure:
            raise self._failure

    def _write_unless_failed(self, taken: _Taken) -> None:
        try:
            if not self._failure:
                self._write(taken.state.result(), taken.progress)
        except Exception as error:
            self._failure = error

    def _write(self, state: State, progress: dict[str, Any]) -> None:
        self._still_ours()
        model = self._model.replace(variables=state.result())
        rest = {"optimizer": state.optimizer, "loss_scale": state.loss_scale}
        raw = {
            k: leaf
            for k, leaf in trees.flatten(state.variables).items()
            if state.folded or k in state.average
        }
        rest |= {"raw": raw, "average": state.average if state.folded else {}}
        self._folder.save(model, trees.flatten(rest), progress, self._keep)


def resume(folder: RunFolder, step: Step) -> tuple[State, Progress, Any]:
    """The replicated state, the progress and the best variables of the newest whole checkpoint, or of the start."""

    def read() -> dict[str, Any] | None:
        stored = folder.newest()
        if stored is None:
            return None
        arrays = {"variables": stored.variables, "state": stored.state, "best": stored.best}
        return {"progress": stored.progress, **jax.tree.map(trees.to_numpy, arrays)}

    stored, start = hosts.on_first(read), step.first_state()
    if stored is None:
        return step.parallel.replicate(start), Progress(), None
    saved, rest, progress = stored["variables"], stored["state"], Progress(**stored["progress"])
    raw, average = (
        saved | {key.removeprefix(part): leaf for key, leaf in rest.items() if key.startswith(part)}
        for part in ("raw/", "average/")
    )
    state = start._replace(
        step=start.step.dtype.type(progress.step),
        variables=_filled(start.variables, raw),
        optimizer=_filled({"optimizer": start.optimizer}, rest)["optimizer"],
        average=_filled(start.average, average),
        folded=_filled(start.folded, saved),
        loss_scale=rest["loss_scale"],
    )
    best = _filled(start.result(), stored["best"]) if stored["best"] else None
    return step.parallel.replicate(state), progress, best


def best_variables(folder: RunFolder, model: Model) -> Any:
    """A finished run's, on every host."""
    flat = hosts.on_first(
        lambda: jax.tree.map(trees.to_numpy, trees.flatten(folder.open_model().variables()))
    )
    return _filled(model.variables, flat)


def _filled(template: Any, flat: Mapping[str, Any]) -> Any:
    """A tree like the template, with the stored arrays as its leaves."""
    leaves = trees.flatten(template)
    if lacking := [key for key in leaves if key not in flat]:
        raise JaxresError(
            f"The run's checkpoint lacks {some(lacking, 3)}. Resume with the library versions in its run.json, "
            "or start a new run from its weights with --from."
        )
    return trees.update(template, {key: trees.like(leaf, flat[key]) for key, leaf in leaves.items()})
