"""Evaluating a model on labelled data."""

import contextlib
from typing import Any

import jax

from jaxres import backends, cache, console, files, settings
from jaxres.checkpoint.run_folder import RunFolder
from jaxres.data import loader, passes
from jaxres.data.examples import Examples
from jaxres.data.loader import Batch
from jaxres.data.streams import Stream
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.settings import Hints, Inference, Layout
from jaxres.training import devices, hosts
from jaxres.training.evaluation import Evaluation, Scores
from jaxres.workflows import datasets, models, objectives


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
        `count`, `loss`, `top1` and `top5` as fractions, and the number of unreadable images, `skipped`.
        Multi-label data also gives `map` and `f1`. Masks give `miou`, `accuracy` and `iou` by class, for top-k.
    """
    with console.quiet(quiet or not hosts.is_first()), hosts.explaining_failures(), cache.programs():
        _, whole, scores = score(source, data, options)
    return scores.metrics | {"skipped": (whole.count or scores.metrics["count"]) - scores.metrics["count"]}


def score(
    source: Model | files.Location, data: Any, options: dict[str, Any]
) -> tuple[Model, passes.Pass, Scores]:
    """The model, the pass over the data, and the scores."""
    settings.refuse_unknown(options, Inference, Layout, Hints)
    how, found = Inference.of(options), datasets.for_scoring(data, Layout.of(options))
    model = models.checked(models.as_model(source, Hints.of(options)))
    if not model.num_classes:
        raise JaxresError("The model is a backbone, without a head. Give it one with `jaxres finetune`.")
    if isinstance(found, Examples):
        _say_if_trained_on(source, found)
        found = datasets.for_model(found, model)
    elif model.segments:
        raise JaxresError("A segmentation network is scored on files. Give a folder with images/ and masks/.")
    return model, *scored(model, found, how)


def scored(
    model: Model, found: Examples | Stream | list[Batch], how: Inference
) -> tuple[passes.Pass, Scores]:
    """The pass over a set that has the model's class numbers, and the scores."""
    share = loader.Share(jax.process_index(), jax.process_count())
    if isinstance(found, Examples):
        data = passes.over_examples(found, passes.reader_of(found, model.preprocessing), share)
    else:
        batches = found.once() if isinstance(found, Stream) else found
        data = passes.over_batches(batches, model.preprocessing, model.num_classes, share)
    task = objectives.scoring_task(
        model.replace(multi_label=getattr(found, "multi_label", model.multi_label))
    )
    with backends.reusing_memory():
        evaluation = Evaluation(model, task, data, how.batch_size, how.precision)
        scores = evaluation(devices.replicate(model.variables))
    assert scores
    return data, scores


def _say_if_trained_on(source: Model | files.Location, examples: Examples) -> None:
    if isinstance(source, Model):
        return
    path = files.locate(source)
    run = RunFolder(path.parent if path.name in ("best", "last") else path)
    with contextlib.suppress(JaxresError):
        if run.exists() and examples.location and run.about().get("trained_on") == examples.location:
            console.say(
                f"The run was trained on {examples.origin}, so this is no measure of how it does on new images."
            )
