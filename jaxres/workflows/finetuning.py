"""Fine-tuning, end to end."""

import tempfile
import time
from typing import Any

from jaxres import console, files, settings
from jaxres.data import labels
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.training import hosts, identity
from jaxres.training.config import DEFAULT_SOURCE
from jaxres.workflows import datasets, planning, runs, start
from jaxres.workflows.options import Options, read_config


def finetune(
    source: Model | files.Location | None = None,
    data: files.Location | None = None,
    *,
    out: files.Location | None = None,
    config: files.Location | None = None,
    quiet: bool = False,
    **options: Any,
) -> runs.Run:
    """Gives a model a head for the data's classes and trains it. The same call again resumes the run.

    Args:
        source: a model or any SOURCE; by default timm/resnet50.a1_in1k. Only its weights are taken.
        data: `class/image` folders, or a folder with `train` and `val`.
        out: the run's folder; by default a temporary one.
        config: a YAML or JSON file of options, which may also set `from`, `data` and `out`. Keywords win.
        quiet: print no progress or notices.
        **options: every flag of `jaxres finetune`; also `optimizer`, any of optax's, and `loss`, a function
            of logits and labels.

    Returns:
        The run, with its best `model` and that model's validation `metrics`.
    """
    began, given = time.monotonic(), {"source": source, "data": data, "out": out, **options}
    keywords = (read_config(config) if config else {}) | {k: v for k, v in given.items() if v is not None}
    source, data, out = (
        keywords.pop("source", DEFAULT_SOURCE),
        keywords.pop("data", None),
        keywords.pop("out", None),
    )
    if data is None:
        raise JaxresError("No data was given. Name a folder of images: finetune(source, data).")
    quiet = settings.check(bool, keywords.pop("quiet", False), "quiet") or quiet
    chosen = Options.of(keywords)
    hosts.join(chosen.cluster)
    with console.quiet(quiet or not hosts.is_first()), hosts.explaining_failures():
        train, val = datasets.for_training(data, chosen.validation, chosen.update.seed)
        out = hosts.on_first(lambda: tempfile.mkdtemp(prefix="jaxres-run-")) if out is None else out
        folder = files.locate(settings.check(settings.PathText, out, "out"))
        start.refuse_inside(source, folder)
        hosts.on_first(lambda: runs.refuse_occupied(folder, chosen.running.overwrite))

        base, fresh = start.restored(source, chosen.start, chosen.hints, chosen.update.seed)
        model, new_head = start.with_head(base, fresh, train.classes, chosen.update.seed)
        train, val = (labels.by_name(examples, model.classes or [], "the model") for examples in (train, val))
        planned = planning.plan(model, new_head, train, val, chosen)
        own = {
            "starting weights": identity.of_weights(base, train.classes),
            "network": identity.of_network(model),
            **identity.of_preprocessing(model.preprocessing),
            **planned.identity,
        }
        if any(other != identity.plain(own) for other in hosts.gather(identity.plain(own))):
            raise JaxresError("The hosts differ in weights, data or options. Run the same command on each.")
        return runs.carry_out(planned, own, folder, chosen.running, began)
