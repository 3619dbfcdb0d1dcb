"""Checkpoints of the training state: writing them in the background, and reading them back."""

import concurrent.futures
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
from jaxres.training.hooks import Progress
from jaxres.training.loop import Hook, Loop
from jaxres.training.step import State, Step


class Saver(Hook):
    """Writes one checkpoint at a time while training goes on. Only the first host writes.

    A checkpoint is taken, and only later released for writing: whether an update ruined the weights shows
    in the next step's loss, and a ruined checkpoint must not displace a good one.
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
        self._pauses, self._every = frozenset(recipe.pauses), running.checkpoint_every
        self._keep, self._saved = max(running.keep_checkpoints or 0, 2), progress.step
        self._began = began - progress.seconds
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "jaxres-saver")
        self._taken: tuple[State, dict[str, Any]] | None = None
        self._writing: concurrent.futures.Future[None] | None = None

    def after_step(self, loop: Loop) -> None:
        if loop.steps_done in self._pauses or (self._every and loop.steps_done % self._every == 0):
            self._take(loop)

    def on_metrics(self, loop: Loop, step: int, metrics: dict[str, float]) -> None:
        self._release()

    def wants_to_stop(self) -> bool:
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def end(self, loop: Loop) -> None:
        self._take(loop)
        self._release()
        hosts.on_first(lambda: self._writing and self._writing.result())

    def close(self) -> None:
        self._thread.shutdown()

    def _take(self, loop: Loop) -> None:
        """Copies the state to the host. Writing a step again would put its checkpoint at risk."""
        if loop.steps_done > self._saved:
            loop.read_metrics()
            self._progress.seconds, self._saved = time.monotonic() - self._began, loop.steps_done
            if hosts.is_first():
                self._taken = (
                    loop.parallel.fetch(loop.state._replace(constants=())),
                    dataclasses.asdict(self._progress),
                )

    def _release(self) -> None:
        """Starts to write what was taken, once the write before it has ended well."""
        taken, self._taken = self._taken, None
        if taken and not (self._writing and self._writing.exception()):
            self._writing = self._thread.submit(self._write, *taken)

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
