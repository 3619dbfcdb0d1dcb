"""Fine-tuning, and training from scratch, end to end."""

import time
from typing import Any

from jaxres import console, files, settings
from jaxres.architectures import catalog
from jaxres.architectures.segmentation import SEGMENTERS
from jaxres.data.examples import Examples
from jaxres.data.masks import Masked
from jaxres.errors import JaxresError
from jaxres.formats import hints as apply_hints
from jaxres.model import Model, names_of
from jaxres.training import hosts, identity
from jaxres.training.config import DEFAULT_SOURCE
from jaxres.workflows import datasets, launch, planning, runs, start
from jaxres.workflows.datasets import Sets
from jaxres.workflows.options import Options, as_command, with_config


def finetune(
    source: Model | files.Location | None = None,
    data: Any = None,
    *,
    out: files.Location | None = None,
    config: files.Location | None = None,
    quiet: bool = False,
    **options: Any,
) -> runs.Run:
    """Gives a model a head for the data's classes and trains it. The same call again resumes the run.

    Args:
        source: a model or any SOURCE; by default timm/resnet50.a1_in1k. Only its weights are taken.
        data: a folder of classes or of `images` and `masks`, a list file, a CSV, `tfds:NAME`,
            `(images, labels)`, an indexable set of `(image, label)`, or an iterable of such batches.
        out: the run's folder; by default a temporary one.
        config: a YAML or JSON file of options, which may also set `from`, `data` and `out`. Keywords win.
        quiet: print no progress or notices.
        **options: every flag of `jaxres finetune`. `optimizer` may also be one of optax's, `loss` is a
            function of logits and labels, and `callback` gets each log and validation as a dict.

    Returns:
        The run, with its best `model` and that model's validation `metrics`.
    """
    keywords = with_config(config, {"source": source, "data": data, "out": out, **options})
    return _run("finetune", keywords.pop("source", DEFAULT_SOURCE), keywords, quiet)


def train(
    data: Any = None,
    model: Any = None,
    *,
    out: files.Location | None = None,
    config: files.Location | None = None,
    quiet: bool = False,
    **options: Any,
) -> runs.Run:
    """Trains a network from scratch. It takes the options of `finetune`, with defaults for a long run.

    Args:
        data: as for `finetune`. The model may also come first, as it does there.
        model: an architecture's name, such as "resnet50", or a model from `create` or `from_module`.
        out: as for `finetune`, and so are `config`, `quiet` and the options.
        config: a file of options.
        quiet: print no progress or notices.
        **options: also `classes`, which names the classes of data that only numbers them.
    """
    if model is not None and _is_network(data) and not _is_network(model):
        data, model = model, data
    keywords = with_config(config, {"data": data, "model": model, "out": out, **options})
    if "source" in keywords:
        raise JaxresError("train starts from random weights, so it takes no --from. Use finetune.")
    if not isinstance(keywords.get("model"), Model | str):
        raise JaxresError("train needs a network. Name one, such as --model resnet18.")
    return _run("train", keywords.pop("model"), keywords, quiet)


def _is_network(value: Any) -> bool:
    return isinstance(value, Model) or (isinstance(value, str) and catalog.knows(value))


def _run(command: str, source: Any, keywords: dict[str, Any], quiet: bool) -> runs.Run:
    began, scratch, data, out = (
        time.monotonic(),
        command == "train",
        keywords.pop("data", None),
        keywords.pop("out", None),
    )
    if data is None:
        raise JaxresError(f"No data was given. Name a folder of images: {command}(..., data=...).")
    quiet = settings.check(bool, keywords.pop("quiet", False), "quiet") or quiet
    chosen = Options.of(keywords)
    with launch.running(chosen, quiet):
        sets = datasets.for_training(data, chosen.validation, chosen.update.seed, chosen.layout)
        folder = launch.out_folder(out)
        for weights in (None if scratch else source, chosen.objective.teacher):
            start.refuse_inside(weights, folder)
        hosts.on_first(lambda: runs.refuse_occupied(folder, chosen.running.overwrite))

        with console.recording() as notices:
            base, model, new_head = (_untrained if scratch else _pretrained)(source, sets, chosen)
        model = model.replace(multi_label=sets[0].multi_label)
        wanted = sets[0].classes if isinstance(sets[0], Examples) else []
        planned = planning.plan(model, new_head, datasets.numbered(sets, model), chosen, scratch)
        flags = {"model" if scratch else "from": source, "out": str(folder)} | chosen.values(only_given=True)
        about = {"command": as_command(command, [data], flags), "start": notices}
        return runs.carry_out(planned, identity.of_weights(base, wanted), about, folder, began)


def _pretrained(source: Any, sets: Sets, chosen: Options) -> tuple[Model, Model, list[str]]:
    """The source, the same with the data's head, and the keys of that head if it is new."""
    base, fresh = start.restored(source, chosen.start, chosen.hints, chosen.update.seed)
    if isinstance(sets[0], Masked):
        return base, *start.for_masks(base, fresh, sets[0], chosen.start, chosen.hints, chosen.update.seed)
    if base.segments or (chosen.start.model or "").casefold() in SEGMENTERS:
        raise JaxresError("A segmentation network needs masks. Give a folder with images/ and masks/.")
    for name in chosen.start.model_fields_set & {"filter_scale", "output_stride"}:
        raise JaxresError(f"{settings.flag(name)} is for --model icnet and pspnet. Leave it out.")
    if isinstance(sets[0], Examples):
        return base, *start.with_head(base, fresh, sets[0].classes, chosen.update.seed)
    if not base.num_classes:
        raise JaxresError(
            "Batches do not say which classes there are. Give the model a head with jaxres.replace_head."
        )
    console.say(f"The batches' labels are taken as the numbers of the head's {base.num_classes} classes.")
    return base, base, []


def _untrained(network: Model | str, sets: Sets, chosen: Options) -> tuple[Model, Model, list[str]]:
    train, named = sets[0], chosen.hints.classes
    if named is not None:
        classes = list(map(str, range(named))) if isinstance(named, int) else apply_hints.classes(named)
    elif isinstance(train, Examples):
        classes = train.classes
    elif isinstance(network, Model):
        classes = names_of(network)
    else:
        raise JaxresError(
            "Batches do not say which classes there are. Pass classes=, as names or as their number."
        )
    model = start.untrained(network, classes, chosen.start, chosen.hints, chosen.update.seed)
    if model.segments and not isinstance(train, Examples):
        raise JaxresError("A segmentation network needs masks. Give a folder with images/ and masks/.")
    if isinstance(train, Masked) and isinstance(network, str):
        model = start.sized(model, train, chosen.hints)
    return model, model, []
