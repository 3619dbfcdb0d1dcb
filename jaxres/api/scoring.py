"""Evaluating a model on labelled data."""

import contextlib
from typing import Any

from jaxres import backends, cache, console, files, settings
from jaxres.api import datasets, models, pixels
from jaxres.checkpoint.run_folder import RunFolder
from jaxres.data import passes
from jaxres.data.sources.streams import Stream
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.runs import hosts
from jaxres.settings import DataOptions, Hints, Inference
from jaxres.tasks import choosing
from jaxres.tasks.parsing import LabelParser
from jaxres.tasks.task import Data, Scored, Task
from jaxres.training.evaluation import Evaluation


def evaluate(
    source: Model | files.Location, data: Any, *, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Scores a model on labelled images. Classes are matched by name.

    Args:
        source: a model or any SOURCE.
        data: as for `finetune`. Of data with a training and a validation part, the latter is scored.
        quiet: print no progress or notices.
        **options: every flag of `jaxres evaluate`, such as `batch_size`, `root` and the hints.

    Returns:
        `count`, `loss`, the number of unreadable images as `skipped`, and the task's scores, such as `top1` or `r2`.
        docs/tasks.md lists them.
    """
    with console.quiet(quiet):
        return score(source, data, options)[-1].scores


def score(
    source: Model | files.Location, data: Any, options: dict[str, Any]
) -> tuple[Task, Model, passes.Pass, Scored]:
    """The task, the model, the pass over the data, and the scores."""
    settings.refuse_unknown(options, Inference, DataOptions, Hints)
    with console.quiet(not hosts.is_first()), hosts.explaining_failures(), cache.programs():
        model, where = models.checked(models.as_model(source, Hints.of(options))), DataOptions.of(options)
        found = datasets.for_scoring(data, LabelParser(where, model=model))
        model = choosing.adopted(pixels.for_data(model, found), found, where.task)
        task = choosing.of_model(model, where.task)
        _say_if_trained_on(source, found)
        whole, result = scored(model, task, choosing.for_task(found, task, model), Inference.of(options))
    result.scores["skipped"] = (whole.count or len(result.index)) - len(result.index)
    return task, model, whole, result


def scored(model: Model, task: Task, data: Data, how: Inference) -> tuple[passes.Pass, Scored]:
    """The pass over a set that has the task's targets, and the scores."""
    if isinstance(data, Stream):
        whole = passes.over_stream(data, model.preprocessing)
    else:
        whole = passes.over_dataset(data, data.reader(model.preprocessing))
    with backends.reusing_memory():
        return whole, Evaluation(model, task, whole, how.batch_size, how.precision).of_host_variables(
            model.variables
        )


def _say_if_trained_on(source: Model | files.Location, data: Data) -> None:
    if isinstance(source, Model):
        return
    path = files.locate(source)
    run = RunFolder(path.parent if path.name in ("best", "last") else path)
    with contextlib.suppress(JaxresError):
        if run.exists() and data.location and run.about().get("trained_on") == data.location:
            console.say(
                f"The run was trained on {data.origin}, so this is no measure of how it does on new images."
            )
