"""Carrying out a plan in a run folder: beginning, resuming, or returning what was finished before."""

import contextlib
import dataclasses
import importlib.metadata
from typing import Any

import jax

from jaxres import console, files
from jaxres.checkpoint import claim, destination, run_folder
from jaxres.checkpoint.arrays import DamagedError
from jaxres.checkpoint.run_folder import RunFolder
from jaxres.errors import JaxresError, some
from jaxres.model import Model
from jaxres.surgery import tables, trees
from jaxres.training import devices, hosts, identity, saver
from jaxres.training.config import Running
from jaxres.training.loop import Loop
from jaxres.training.step import Updater
from jaxres.workflows.planning import Planned

_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A finished run.

    Attributes:
        model: the best model.
        metrics: its validation metrics, with `params`, `macs`, `seconds`, `steps`, `best_step` and `skipped`.
        history: a record for each validation.
        out: the run's folder.
    """

    model: Model
    metrics: dict[str, Any]
    history: list[dict[str, Any]]
    out: str

    def __repr__(self) -> str:
        return f"Run({self.out}: {tables.scores(self.metrics)})"

    def _repr_html_(self) -> str:
        rows = [
            (r["step"], r["epoch"], f"{r['train']['loss']:.3f}", tables.scores(r["val"]))
            for r in self.history
        ]
        return tables.as_html(repr(self), [("step", "epoch", "training loss", "validation"), *rows])


def refuse_occupied(out: files.Path, overwrite: bool) -> None:
    """Refuses, before any work is done, a folder that holds anything but a run."""
    if overwrite or not RunFolder(out).exists():
        destination.check(out, run_folder.NAMES, overwrite)


def carry_out(planned: Planned, own: dict[str, Any], out: files.Path, running: Running, began: float) -> Run:
    """Trains to the end, unless the folder holds this very run, finished. `own` is the run's identity."""
    folder, model, own = RunFolder(out), planned.plan.updater.model, identity.plain(own)
    with contextlib.ExitStack() as stack:
        checks = []

        def begin() -> dict[str, Any] | None:
            checks.append(stack.enter_context(claim.claim(out)))
            return _begin(folder, own, planned.origin, running.overwrite)

        if result := hosts.on_first(begin):
            console.say(f"The run in {out} is already finished. To train again, pass --overwrite.")
            best = saver.filled(model.variables, hosts.on_first(lambda: _best_variables(folder)))
        else:
            console.say(planned.summary)
            devices.keep_freed_memory()
            loop = Loop(planned.plan, folder, lambda: checks[0](), began)
            loop.run()
            result, best = _result(planned, loop), loop.best
            last = devices.fetch(Updater.result(loop.state))

            def finish() -> None:
                checks[0]()
                folder.finish(model.replace(variables=best), model.replace(variables=last), result)
                keep = running.keep_checkpoints or (2 if running.checkpoint_every else 0)
                folder.retain(keep, planned.plan.steps)

            hosts.on_first(finish)
    return Run(model.replace(variables=jax.device_put(best)), result["metrics"], result["history"], str(out))


def _begin(folder: RunFolder, own: dict[str, Any], origin: str, overwrite: bool) -> dict[str, Any] | None:
    """Makes the folder this run's, and returns its result if it has one.

    An unfinished run resumes even with `overwrite`: a scheduler repeats the very command that it preempted.
    """
    refuse_occupied(folder.path, overwrite)
    if folder.holds_work() and not (overwrite and folder.is_finished()):
        obstacle = _obstacle(folder, own)
        if not obstacle:
            return folder.result()
        if not overwrite:
            raise JaxresError(
                f"{obstacle} Choose another --out, or pass --overwrite to replace the run. To train on from its "
                f"weights, use --from {folder.path} with a new --out."
            )
    with files.writing(folder.path):
        destination.clear(folder.path)
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    kinds = [device.device_kind for device in jax.devices()]
    folder.begin(own, {"trained_on": origin, "libraries": versions, "devices": kinds})
    return None


def _obstacle(folder: RunFolder, own: dict[str, Any]) -> str:
    """Why the run in the folder cannot be taken for this one, or nothing."""
    try:
        differing = identity.differences(folder.about()["identity"], own)
    except DamagedError as error:
        return str(error)
    return f"{folder.path} holds another run. It differs in {some(differing, 8)}." if differing else ""


def _best_variables(folder: RunFolder) -> Any:
    return jax.tree.map(trees.to_numpy, trees.flatten(folder.open_model().variables()))


def _result(planned: Planned, loop: Loop) -> dict[str, Any]:
    model, progress = planned.plan.updater.model, loop.progress
    best = progress.record(progress.best_step)
    assert best
    broken = [set().union(*hosts.gather(list(map(ascii, reader.broken)))) for reader in planned.readers]
    metrics = best["val"] | {
        "params": model.params,
        "macs": model.macs,
        "seconds": round(progress.seconds, 1),
        "steps": progress.step,
        "best_step": progress.best_step,
        "skipped": sum(map(len, broken)),
    }
    return {"metrics": metrics, "history": progress.history}
