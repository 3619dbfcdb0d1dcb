"""The model that a run starts from: the source's weights, in the right network, with the right head."""

import os

import jax

from jaxres import console, files, paths
from jaxres.data import labels
from jaxres.errors import JaxresError, some
from jaxres.graph import weights
from jaxres.model import Model
from jaxres.settings import Hints
from jaxres.surgery import classes as class_names
from jaxres.surgery import head, restore, stem, trees
from jaxres.surgery.tensors import Bundle
from jaxres.training.config import Start
from jaxres.workflows import models

_OF_THE_FILE = {"classes", "dialect", "prefix", "prototxt"}


def restored(
    source: Model | files.Location, start: Start, hints: Hints, seed: int
) -> tuple[Model, list[str]]:
    """The source as the options say, and the keys of the variables that it did not fill."""
    # With a new stem, the hints on pixels describe the new channels.
    early = Hints.of(hints.model_dump(include=_OF_THE_FILE)) if start.in_channels else hints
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
        model = models.create(network, len(classes), in_channels=bands, seed=seed).replace(classes=classes)
        return models.with_hints(model, hints)
    model, _ = restored(network, start, hints, seed)
    return with_head(model, [], classes, seed)[0]


def with_head(model: Model, fresh: list[str], classes: list[str], seed: int) -> tuple[Model, list[str]]:
    """The model with a head for these classes, and the keys of that head if it is new."""
    known, found = model.classes, class_names.find(classes, model.classes or [])
    heads = _head_keys(model)
    trained = not any(key in fresh for key in heads)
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


def _head_keys(model: Model) -> list[str]:
    layers = [f"params/{node.name}" for node in head.classifiers(model.graph)] if model.graph else []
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
            files.real(out) + name in within for name in ("/best", "/last", "/checkpoints")
        ):
            raise JaxresError(
                f"{os.fspath(source)} is part of --out {out}, which the run would replace. Choose another "
                "--out. To resume a run, repeat its own command."
            )
