"""From the options of a run to its task."""

from typing import Any

import numpy as np

from jaxres import settings
from jaxres.errors import JaxresError, some, suggestion
from jaxres.model import Model, names_of
from jaxres.settings import Hints
from jaxres.surgery import classes as class_names
from jaxres.training import identity, tasks
from jaxres.training import teacher as teachers
from jaxres.training.segmentation import Segmentation
from jaxres.training.teacher import Mimicry, Teacher
from jaxres.workflows import models, recipes
from jaxres.workflows.options import Options


def teacher(model: Model, options: Options) -> Teacher | None:
    """Checks the objective's options, and loads the teacher."""
    objective = options.objective
    for name in (
        objective.model_fields_set & {"label_smoothing", "class_weights"} if options.update.loss else ()
    ):
        raise JaxresError(f"{name} has no effect with your own loss=. Put it in the loss.")
    if objective.balance and objective.class_weights == "balanced":
        raise JaxresError(
            "--balance and --class-weights balanced would correct the skew twice. Leave one out."
        )
    if objective.teacher is None:
        for name in objective.model_fields_set & {"distill", "temperature", "mimic"}:
            raise JaxresError(
                f"{settings.flag(name)} has no effect without a teacher. Pass --teacher SOURCE."
            )
        return None
    if not objective.distill and not objective.mimic:
        return None
    loaded = models.checked(models.as_model(objective.teacher, Hints()))
    columns = teachers.columns(loaded, model)
    # A teacher of the student's own size gains nothing from enlarging the smaller training crops.
    alike = model.segments or (
        loaded.preprocessing.size == model.preprocessing.size and recipes.takes_any_size(loaded)
    )
    mimicry = Mimicry.of(objective.mimic, loaded, model) if objective.mimic else None
    share, precision = objective.distill, options.update.precision
    return Teacher(loaded, columns, share, objective.temperature, precision, not alike, mimicry)


def scoring_task(model: Model, **more: Any) -> tasks.Classification:
    """The task of the model's kind."""
    if model.segments:
        return Segmentation(classes=tuple(model.classes or ()), **more)
    return (tasks.MultiLabel if model.multi_label else tasks.Classification)(**more)


def task(
    model: Model, options: Options, counts: np.ndarray | None, teacher: Teacher | None
) -> tasks.Classification:
    """`counts` are the training images, or pixels, of each class, if they are known."""
    objective, weights = options.objective, _weights(model, options.objective.class_weights, counts)
    losses = {"smoothing": objective.label_smoothing, "own_loss": options.update.loss, "teacher": teacher}
    return scoring_task(model, weights=weights, aux_weights=objective.aux_weight, **losses)


def digest(teacher: Teacher | None) -> str | None:
    """Covers all that a teacher computes."""
    if teacher is None:
        return None
    model = teacher.model
    about = str((teacher.columns, identity.of_preprocessing(model.preprocessing)))
    return identity.digest([about, identity.of_weights(model, []), identity.of_network(model)])


def _weights(model: Model, given: Any, counts: np.ndarray | None) -> np.ndarray | None:
    if not given:
        return None
    if given == "balanced":
        if counts is None:
            raise JaxresError(
                "The classes of batches cannot be counted beforehand. Give class_weights by name."
            )
        if model.segments:  # As ENet does (Paszke et al., 2016): a rare class weighs at most 50 times 1.
            return (1 / np.log(1.02 + counts / max(counts.sum(), 1))).astype(np.float32)
        # Every class weighs the same in all, and the average image weighs 1.
        return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)
    names = names_of(model)
    places, weights = class_names.find(list(given), names), np.ones(len(names), np.float32)
    for name, weight in given.items():
        if name not in places:
            raise JaxresError(
                f"--class-weights names no class '{name}'.{suggestion(name, names)} Use {some(names)}."
            )
        weights[places[name]] = weight
    return weights
