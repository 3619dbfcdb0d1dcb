"""The model that a run starts from: the source's weights, in the right network, with the right head."""

import os
from typing import Any

import jax
import numpy as np

from jaxres import console, files, paths
from jaxres.architectures.segmentation import SEGMENTERS
from jaxres.data import labels
from jaxres.data.masks import Masked
from jaxres.errors import JaxresError, some
from jaxres.graph import weights
from jaxres.model import Model
from jaxres.settings import Hints, flag
from jaxres.surgery import classes as class_names
from jaxres.surgery import head, restore, stem, trees
from jaxres.surgery.tensors import Bundle
from jaxres.training.config import Start
from jaxres.workflows import models, recipes, segmenter

_LONGEST_SIDE = 2049
_OF_THE_FILE = {"classes", "dialect", "prefix", "prototxt"}


def restored(
    source: Model | files.Location, start: Start, hints: Hints, seed: int
) -> tuple[Model, list[str]]:
    """The source as the options say, and the keys of the variables that it did not fill."""
    # With a new stem, the hints on pixels describe the new channels.
    early = Hints.of(hints.model_dump(include=_OF_THE_FILE)) if start.in_channels else hints
    if (start.model or "").casefold() in SEGMENTERS:  # It is built on the source afterwards.
        start = start.model_copy(update={"model": None})
    elif family := next(
        (name for name in SEGMENTERS if (start.model or "").casefold().startswith(name)), None
    ):
        raise JaxresError(f"The backbone is that of --from. Pass --model {family}, without one.")
    if start.model or start.skip or start.rename:
        model, fresh = _into_target(source, start, early, seed)
    else:
        model, fresh = models.checked(models.as_model(source, early)), []
    if start.in_channels:
        model = stem.adapt_stem(model, start.in_channels)
    if start.in_channels or start.model:
        model = models.with_hints(model, hints.model_copy(update={"classes": None}))
    given = "the model that was given" if isinstance(source, Model) else os.fspath(source)
    count = len(trees.flatten(model.variables))
    console.say(f"Starting from {given}: {count - len(fresh)} of {count} tensors are its own.")
    if model.graph:  # Updates would round away in a model that was stored in 16 bits.
        model = model.replace(variables=trees.cast(model.variables, "float32"))
    return model, fresh


def untrained(network: Model | str, classes: list[str], start: Start, hints: Hints, seed: int) -> Model:
    """An architecture with random weights, or the user's model as it is, with a head for these classes."""
    for name in start.model_fields_set & {"skip", "rename", "strict"}:
        raise JaxresError(
            f"train restores nothing, so --{name} has no effect. To start from weights, use finetune."
        )
    hints = hints.model_copy(update={"classes": None})
    if isinstance(network, str):
        console.say(f"Starting from random weights: {network}, seed {seed}.")
        bands = start.in_channels or (1 if hints.channels == "gray" else 3)
        model = models.create(network, len(classes), in_channels=bands, seed=seed, **_of_segmenters(start))
        return models.with_hints(model.replace(classes=classes), hints)
    model, _ = restored(network, start, hints, seed)
    return with_head(model, [], classes, seed)[0]


def with_head(model: Model, fresh: list[str], classes: list[str], seed: int) -> tuple[Model, list[str]]:
    """The model with a head for these classes, and the keys of that head if it is new."""
    known, found = model.classes, class_names.find(classes, model.classes or [])
    trained = not any(key in fresh for key in _head_keys(model, main=True))
    if model.num_classes == len(classes) and trained:
        if len(found) == len(classes):
            console.say("Keeping the head, whose classes are the data's.")
            return model, []
        if (
            not known
            or not model.graph
            or labels.are_synsets(classes, len(known))
            or labels.are_indices(classes)
        ):
            console.say(
                f"Keeping the head, and naming its {len(classes)} classes after the data's: {some(classes, 3)}."
            )
            return model.replace(classes=classes), []
    if not model.graph:
        raise JaxresError(
            f"{type(model.network).__name__} gives {model.num_classes} logits and the data has {len(classes)} "
            f"classes. Build it with {len(classes)}, and fill it with jaxres.restore, skipping its last layer."
        )
    # One name in common may be chance, and a lone trained row would outshout the new ones.
    shared = len(found) if trained and 2 * len(found) >= len(classes) else 0
    model = head.replace_head(model if shared else model.replace(classes=None), classes, seed=seed)
    kept = f", keeping the weights of {shared}" if shared else ""
    console.say(f"New head for {len(classes)} classes{kept}: {some(classes, 10)}.")
    return model, _head_keys(model)


def for_masks(
    model: Model, fresh: list[str], train: Masked, start: Start, hints: Hints, seed: int
) -> tuple[Model, list[str]]:
    """A segmentation network on the source, for this data's size and classes, and the keys of its new parameters."""
    name, more = (start.model or "").casefold(), _of_segmenters(start)
    graph = model.graph
    own = "icnet" if graph and "fusion1/add" in graph.by_name else "pspnet"
    if model.segments and (name == own or name not in SEGMENTERS):
        for option in more:
            raise JaxresError(
                f"The source is already a trained {own}, so {flag(option)} would discard its layers. Leave it out; "
                "to narrow the network, use jaxres prune."
            )
        model, new = with_head(model, fresh, train.classes, seed)
        return sized(model, train, hints) if new else model, new
    if name not in SEGMENTERS:
        name = "icnet"
        console.say(
            "The data has masks, so the source becomes the backbone of a network for them. See --model."
        )
    model, new = segmenter.on(model, name, train.classes, seed, **more)
    console.say(f"New {name} for {len(train.classes)} classes: {some(train.classes, 10)}.")
    return sized(model, train, hints), new


def sized(model: Model, train: Masked, hints: Hints) -> Model:
    """The model for whole images, by default at about the data's size."""
    sides = np.median(train.sizes, 0)
    size = hints.size or tuple(map(recipes.aligned, sides * min(_LONGEST_SIDE / sides.max(), 1)))
    return model.replace(preprocessing=model.preprocessing.replace(size=size).whole())


def _of_segmenters(start: Start) -> dict[str, Any]:
    return start.model_dump(include={"filter_scale", "output_stride"}, exclude_none=True)


def _head_keys(model: Model, main: bool = False) -> list[str]:
    nodes = head.classifiers(model.graph)[: 1 if main else None] if model.graph else []
    layers = [f"params/{node.name}" for node in nodes]
    return [key for key in trees.flatten(model.variables) if key.rpartition("/")[0] in layers]


def _into_target(
    source: Model | files.Location, start: Start, hints: Hints, seed: int
) -> tuple[Model, list[str]]:
    if isinstance(source, Model):
        source = models.with_hints(source, hints)
        graph, bundle = source.graph, Bundle.of(source)
        problem = (
            "The module has no graph, so jaxres cannot initialise it. Use jaxres.restore before finetune."
        )
    else:
        opened = models.announced(source, hints)
        graph, bundle, problem = opened.graph, opened.everything(), opened.problem
    if start.model:
        bands = bundle.preprocessing.bands if bundle.preprocessing else start.in_channels or 3
        target = models.create(start.model, graph.classes if graph else 0, in_channels=bands, seed=seed)
    elif graph and bundle.preprocessing:
        variables = jax.device_put(weights.random_variables(graph, bundle.preprocessing.size, seed))
        target = Model(graph, variables, bundle.preprocessing, bundle.classes)
    else:
        raise JaxresError(problem)
    model, report = restore.restore(target, bundle, start.skip, start.rename, start.strict)
    console.say(str(report))
    taken = report.taken()
    return model, [key for key in trees.flatten(model.variables) if key not in taken]


def refuse_inside(source: Model | files.Location | None, out: files.Path) -> None:
    """Refuses a source that the run would replace, since the run could then never resume."""
    if isinstance(source, str | os.PathLike) and (path := files.locate(source)).exists():
        within = paths.prefixes(files.real(path))
        if files.real(path) == files.real(out) or any(
            files.real(out) + name in within for name in ("/best", "/last", "/checkpoints", "/phases")
        ):
            raise JaxresError(
                f"{os.fspath(source)} is part of --out {out}, which the run would replace. Choose another "
                "--out. To resume a run, repeat its own command."
            )
