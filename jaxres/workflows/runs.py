"""Carrying out a plan in a run folder: beginning, resuming, or returning what was finished before."""

import contextlib
import dataclasses
import importlib.metadata
from collections.abc import Callable
from typing import Any

import jax

from jaxres import console, files, tables
from jaxres.checkpoint import claim, destination, run_folder
from jaxres.checkpoint.arrays import DamagedError
from jaxres.checkpoint.run_folder import RunFolder
from jaxres.errors import JaxresError, some
from jaxres.model import Model
from jaxres.reporting import review, watchers
from jaxres.surgery import trees
from jaxres.training import devices, hosts, identity, saver
from jaxres.training.evaluation import Scores
from jaxres.training.loop import Loop
from jaxres.training.step import Updater
from jaxres.version import __version__
from jaxres.workflows import reports
from jaxres.workflows.options import as_flags
from jaxres.workflows.planning import Planned

_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
_ALWAYS_SHOWN = ("label_smoothing", "flip", "seed")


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
        return f"Run({self.out}: {tables.scores(self.metrics) if 'loss' in self.metrics else self.model})"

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


def carry_out(planned: Planned, weights: str, about: dict[str, Any], out: files.Path, began: float) -> Run:
    """Trains to the end, unless the folder holds this very run, finished.

    Args:
        planned: the run.
        weights: the digest of the weights that it starts from.
        about: what else `run.json` says of it.
        out: its folder.
        began: when the command started, by `time.monotonic`.
    """
    folder, model = RunFolder(out), planned.plan.updater.model
    start = {"starting weights": weights, "network": identity.of_network(model)}
    own = identity.plain(start | identity.of_preprocessing(model.preprocessing) | planned.identity)
    if any(other != own for other in hosts.gather(own)):
        raise JaxresError("The hosts differ in weights, data or options. Run the same command on each.")
    about = about | {
        "trained_on": planned.feed.origin,
        "config": planned.options.values(),
        "libraries": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "devices": [device.device_kind for device in jax.devices()],
        "precision": planned.plan.updater.precision,
    }
    with contextlib.ExitStack() as stack:
        checks = []

        def begin() -> dict[str, Any] | None:
            checks.append(stack.enter_context(claim.claim(out)))
            return _begin(folder, own, about, planned.options.running.overwrite, planned.surgery.stands)

        if result := hosts.on_first(begin):
            console.say(f"The run in {out} is already finished. To train again, pass --overwrite.")
            best, scores = (
                saver.filled(model.variables, hosts.on_first(lambda: _best_variables(folder))),
                None,
            )
        else:
            _announce(planned, about)
            result, best, scores = _train(planned, folder, lambda: checks[0](), began)
        model = model.replace(variables=jax.device_put(best))
        if planned.options.watching.report and not hosts.on_first((out / run_folder.REPORT).exists):
            evaluation = planned.plan.evaluation
            scores = scores or evaluation(devices.replicate(best))
            assert scores
            hosts.on_first(lambda: reports.conclude(folder, review.of(model, evaluation.data, scores)))
    return Run(model, result["metrics"], result["history"], str(out))


def _announce(planned: Planned, about: dict[str, Any]) -> None:
    groups = (
        planned.options.recipe,
        planned.options.augmenting,
        planned.options.objective,
        planned.options.update,
    )
    # What is off, or what has its default and could be left unsaid, is only in run.json.
    shown = [
        name
        for group in groups
        for name, value in group
        if name in group.model_fields_set or name in _ALWAYS_SHOWN
    ]
    console.say(f"Recipe: {as_flags({name: about['config'][name] for name in shown})}")
    console.say(f"With jaxres {__version__}, {', '.join(map(' '.join, about['libraries'].items()))}.")
    console.say(planned.summary)


def _train(
    planned: Planned, folder: RunFolder, still_ours: Callable[[], None], began: float
) -> tuple[dict[str, Any], Any, Scores | None]:
    """Returns the result, the best variables and, if they are at hand, their scores."""
    plan, running, model = planned.plan, planned.options.running, planned.plan.updater.model
    watching = (
        watchers.of(planned.options.watching, folder.path / run_folder.EVENTS, planned.surgery.pictures)
        if hosts.is_first()
        else []
    )
    loop = Loop(plan, folder, still_ours, began, watching)
    loop.run()
    scores = plan.evaluation(devices.replicate(loop.best)) if plan.val_batches else loop.best_scores
    result, last = _result(planned, loop, scores), devices.fetch(Updater.result(loop.state))

    def finish() -> None:
        still_ours()
        folder.finish(model.replace(variables=loop.best), model.replace(variables=last), result)
        folder.retain(running.keep_checkpoints or (2 if running.checkpoint_every else 0), plan.steps)

    hosts.on_first(finish)
    return result, loop.best, scores


def _begin(
    folder: RunFolder, own: dict[str, Any], about: dict[str, Any], overwrite: bool, stands: bool
) -> dict[str, Any] | None:
    """Makes the folder this run's, and returns its result if it has one.

    An unfinished run resumes even with `overwrite`: a scheduler repeats the very command that it preempted.
    """
    refuse_occupied(folder.path, overwrite)
    if folder.holds_work() and not (overwrite and folder.is_finished() and not stands):
        obstacle = _obstacle(folder, own)
        if not obstacle:
            _say_if_precision_changes(folder, about["precision"])
            return folder.result()
        if not overwrite:
            raise JaxresError(
                f"{obstacle} Choose another --out, or pass --overwrite to replace the run. To train on from its "
                f"weights, use --from {folder.path} with a new --out."
            )
    with files.writing(folder.path):
        destination.clear(folder.path)
    folder.begin(own, about)
    return None


def _say_if_precision_changes(folder: RunFolder, now: str) -> None:
    """`auto` depends on the machine. What is saved is float32 in any case, so the run can go on."""
    first = folder.about().get("precision", now)
    if first != now and not folder.is_finished():
        console.say(f"The run began in {first}, and on this machine it goes on in {now}.")


def _obstacle(folder: RunFolder, own: dict[str, Any]) -> str:
    """Why the run in the folder cannot be taken for this one, or nothing."""
    try:
        differing = identity.differences(folder.about()["identity"], own)
    except DamagedError as error:
        return str(error)
    return f"{folder.path} holds another run. It differs in {some(differing, 8)}." if differing else ""


def _best_variables(folder: RunFolder) -> Any:
    return jax.tree.map(trees.to_numpy, trees.flatten(folder.open_model().variables()))


def _result(planned: Planned, loop: Loop, scores: Scores | None) -> dict[str, Any]:
    model, progress = planned.plan.updater.model, loop.progress
    best = progress.record(progress.best_step)
    assert best
    sets = (planned.feed, planned.plan.evaluation.data)
    broken = [set().union(*hosts.gather(list(map(ascii, data.broken)))) for data in sets]
    metrics = (scores.metrics if scores else best["val"]) | {
        "params": model.params,
        "macs": model.macs,
        "seconds": round(progress.seconds, 1),
        "steps": progress.step,
        "best_step": progress.best_step,
        "skipped": sum(map(len, broken)),
    }
    return {"metrics": metrics, "history": progress.history, "logs": progress.logs}
