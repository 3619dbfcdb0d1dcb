"""Checkpoints of the training state: writing them in the background, and reading them back."""

import concurrent.futures
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxres.checkpoint.run_folder import RunFolder
from jaxres.errors import JaxresError, some
from jaxres.model import Model
from jaxres.surgery import trees
from jaxres.training import devices, hosts
from jaxres.training.step import State, Updater


class Saver:
    """Writes one checkpoint at a time while training goes on. It does nothing on hosts but the first.

    A checkpoint is taken, and only later released for writing: whether an update ruined the weights shows
    in the next step's loss, and a ruined checkpoint must not displace a good one.
    """

    def __init__(self, folder: RunFolder, model: Model, keep: int, still_ours: Callable[[], None]) -> None:
        self._folder, self._model, self._keep, self._still_ours = folder, model, keep, still_ours
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "jaxres-saver")
        self._taken: tuple[State, dict[str, Any]] | None = None
        self._writing: concurrent.futures.Future[None] | None = None
        self._failure: BaseException | None = None

    def take(self, state: State, progress: Mapping[str, Any]) -> None:
        """Copies the replicated state to the host. `progress` must be a copy."""
        if hosts.is_first():
            self._taken = (devices.fetch(state._replace(constants=())), dict(progress))

    def release(self) -> None:
        """Starts to write what was taken, once the write before it has ended."""
        taken, self._taken = self._taken, None
        if taken and not self.failed(wait=True):
            self._writing = self._thread.submit(self._write, *taken)

    def failed(self, wait: bool = False) -> bool:
        """Whether a write has failed."""
        if self._writing and (wait or self._writing.done()):
            self._failure = self._failure or self._writing.exception()
        return self._failure is not None

    def flush(self) -> None:
        """Waits for the write in progress, and raises its error."""
        if self.failed(wait=True) and self._failure:
            raise self._failure

    def close(self) -> None:
        """Waits for the write in progress."""
        self._thread.shutdown()

    def _write(self, state: State, progress: dict[str, Any]) -> None:
        self._still_ours()
        model = self._model.replace(variables=Updater.result(state))
        rest = {"optimizer": state.optimizer, "loss_scale": state.loss_scale}
        raw = {
            f"raw/{key}": leaf for key, leaf in trees.flatten(state.variables).items() if key in state.average
        }
        self._folder.save(model, trees.flatten(rest) | raw, progress, self._keep)


def resume(folder: RunFolder, start: State) -> tuple[State, dict[str, Any], Any] | None:
    """The newest whole checkpoint on every host: its state, its progress and the best variables so far."""

    def read() -> dict[str, Any] | None:
        stored = folder.newest()
        if stored is None:
            return None
        arrays = {"variables": stored.variables, "state": stored.state, "best": stored.best}
        return {"progress": stored.progress, **jax.tree.map(trees.to_numpy, arrays)}

    stored = hosts.on_first(read)
    if stored is None:
        return None
    saved, rest = stored["variables"], stored["state"]
    raw = saved | {key.removeprefix("raw/"): leaf for key, leaf in rest.items() if key.startswith("raw/")}
    optimizer = filled({"optimizer": start.optimizer}, rest)["optimizer"]
    step = start.step.dtype.type(stored["progress"]["step"])
    variables, average = filled(start.variables, raw), filled(start.average, saved)
    state = State(step, variables, optimizer, average, rest["loss_scale"], start.constants)
    return state, stored["progress"], filled(start.variables, stored["best"]) if stored["best"] else None


def filled(template: Any, flat: Mapping[str, Any]) -> Any:
    """A tree like the template, with the stored arrays as its leaves."""
    leaves = trees.flatten(template)
    if lacking := [key for key in leaves if key not in flat]:
        raise JaxresError(
            f"The run's checkpoint lacks {some(lacking, 3)}. Resume with the library versions in its run.json, "
            "or start a new run from its weights with --from."
        )
    return trees.update(template, {key: trees.like(leaf, flat[key]) for key, leaf in leaves.items()})
