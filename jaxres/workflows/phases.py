"""The two phases of the default fine-tuning recipe: small crops and all layers, then full crops and the upper ones."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxres import paths
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.training import rates
from jaxres.training.step import Updater
from jaxres.workflows.options import Options

_SMALL_FIRST, _FEWEST_STEPS = 0.6, 100
_LOWER, _LOWER_RATE, _MOST_STEPS_TO_SPARE = ("stem", "stage1", "stage2"), 0.1, 1000
_OWN_PLAN = frozenset(
    {"freeze", "freeze_norms", "freeze_late", "unfreeze", "lr", "lr_scale", "layer_decay", "optimizer"}
    | {"skip", "strict", "in_channels"}
)
"""With any of these, the user has said how the layers are trained, or some of them may be new."""


def settle(settled: Options, given: Options, model: Model, steps: int) -> Options:
    """Where jaxres chose the crops' size, it starts with smaller ones, if that pays for compiling a second step."""
    augmenting = settled.augmenting
    if augmenting.small_first is not None:
        return settled
    ours = steps >= _FEWEST_STEPS and augmenting.train_size != model.preprocessing.size
    share = _SMALL_FIRST * (ours and jax.default_backend() == "cpu")
    values: dict[str, Any] = {"small_first": share}
    left_to_us = _OWN_PLAN.isdisjoint(given.values(only_given=True))
    if ours and left_to_us and steps <= _MOST_STEPS_TO_SPARE and _has_trained_lower_layers(model):
        values["freeze"] = tuple(f"batch_stats/{part}" for part in _LOWER)
        values["lr_scale"] = dict.fromkeys(_LOWER, _LOWER_RATE)
        values |= {"freeze_late": _LOWER} if share else {}
    return settled.changed(values)


def _has_trained_lower_layers(model: Model) -> bool:
    """Whether it has four stages, and the lower ones have statistics that came from colour images."""
    statistics = model.variables.get("batch_stats", {})
    if model.preprocessing.bands != 3 or not {*_LOWER, "stage4"} <= set(statistics):
        return False
    return all(map(np.ptp, jax.tree.leaves([statistics[part] for part in _LOWER])))


def early(settled: Options) -> Options:
    """The options of the steps that `small_first` counts."""
    height, width = (max(round(side * 2 / 3), 1) for side in settled.augmenting.train_size or ())
    return settled.changed({"train_size": (height, width)})


def late(updater: Updater, settled: Options, small_steps: int) -> Updater:
    """What makes the steps after those."""
    if not settled.recipe.freeze_late:
        return updater
    if not settled.augmenting.small_first:
        raise JaxresError("--freeze-late acts once the small crops end. Pass --small-first 0.6 too.")
    frozen = paths.select(settled.recipe.freeze_late, updater.first_steps, "freeze-late rule")
    if any(
        0 < updater.first_steps[key] < rates.NEVER and updater.first_steps[key] >= small_steps
        for key in frozen
    ):
        raise JaxresError("--freeze-late stops a layer before --unfreeze reaches it. Unfreeze it sooner.")
    first_steps = dict(updater.first_steps) | dict.fromkeys(frozen, rates.NEVER)
    if all(first_steps[key] for key in rates.parameters(updater.model)):
        raise JaxresError("--freeze-late leaves no layer that is trained throughout. Freeze less.")
    return dataclasses.replace(updater, first_steps=first_steps)
