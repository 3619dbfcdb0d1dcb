"""From options and data to the plan of a run: every default that depends on them is settled here."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import psutil

from jaxres import console, files, layers, paths, settings
from jaxres.data import loader
from jaxres.data.augment import Augmentation
from jaxres.data.examples import Examples
from jaxres.data.reader import Budget, Reader
from jaxres.errors import JaxresError, brief, some
from jaxres.layers import precision
from jaxres.model import Model
from jaxres.training import identity, optimizers, rates
from jaxres.training.config import Recipe, Update
from jaxres.training.evaluation import Evaluation
from jaxres.training.loop import Plan
from jaxres.training.step import Updater, check_optimizer
from jaxres.training.tasks import Classification
from jaxres.workflows import datasets, models
from jaxres.workflows.options import Options

_BATCH_SIZE = 32
_EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS = 5, 160, 50
_MOST_VALIDATIONS = 10
_NEW_HEAD_RATE = 5e-3
_MIN_AREA, _MIN_AREA_OF_SMALL = 0.35, 0.7
_SMALL = 64
_SET_BY_OPTIMIZER = ("lr", "warmup", "weight_decay", "decay_scale")


@dataclasses.dataclass(frozen=True)
class Planned:
    """A plan, with what identifies its data and recipe.

    Attributes:
        readers: of the training and the validation set.
        origin: where the training images are.
    """

    plan: Plan
    identity: dict[str, Any]
    summary: str
    readers: tuple[Reader, Reader]
    origin: str


def plan(model: Model, new_head: list[str], train: Examples, val: Examples, options: Options) -> Planned:
    """Checks the options against the model, and only then reads the images."""
    recipe, update, running = options.recipe, options.update, options.running
    batch_size = _batch_size(recipe)
    rates.first_steps(model, update, dict.fromkeys(recipe.unfreeze, 0))
    multipliers = _multipliers(model, new_head, recipe, update)

    share = loader.Share(jax.process_index(), jax.process_count(), running.workers)
    free = min(psutil.virtual_memory().available / 4, 8e9)
    budget = Budget(free if running.cache_gb is None else running.cache_gb * 1e9)
    augmentation = Augmentation(_train_size(model, options), recipe.min_area or _MIN_AREA, recipe.flip)
    train_reader = Reader(train.fetch, model.preprocessing, augmentation.short_side, budget)
    val_reader = Reader(val.fetch, model.preprocessing, None, budget)
    training, validation = datasets.check(train, train_reader, share), datasets.check(val, val_reader, share)
    datasets.check_classes(train, training.examples)
    if training.short_side <= _SMALL:
        augmentation = dataclasses.replace(augmentation, min_area=recipe.min_area or _MIN_AREA_OF_SMALL)
    if 2 * training.short_side <= min(model.preprocessing.size):
        console.say(
            f"The images, of about {training.short_side:.0f} px, are upsampled to the model's "
            f"{min(model.preprocessing.size)} px. A smaller --size is faster."
        )

    epoch = len(training.examples) / (batch_size * update.accumulate)
    steps = _steps(recipe, epoch)
    unfreeze = {pattern: math.ceil(epochs * epoch) for pattern, epochs in recipe.unfreeze.items()}
    first_steps = rates.first_steps(model, update, unfreeze)
    _say_what_never_trains(first_steps, new_head, steps)
    rate, optimizer = None, recipe.optimizer
    if optimizer is None:
        rate = optimizers.default_rate(model) if recipe.lr is None else recipe.lr
        schedule = optimizers.schedule(rate, steps, recipe.warmup)
        optimizer = optimizers.adamw(model, schedule, recipe.weight_decay, recipe.decay_scale, first_steps)
    task = Classification(recipe.label_smoothing, update.loss)
    updater = Updater(model, task, optimizer, first_steps, multipliers, update, options.computation, True)

    def batches(numbers: range) -> Any:
        stream = (training.examples, train_reader, augmentation, batch_size, numbers, update.seed, share)
        return loader.training_batches(*stream)

    evaluation = Evaluation(model, task, validation.examples, val_reader, share, batch_size)
    every, keep = running.checkpoint_every, max(running.keep_checkpoints or 0, 2)
    settled = {
        "training data": training.digest,
        "validation data": validation.digest,
        "batch_size": batch_size,
        "lr": rate,
        "factor on a new head's rate": round(multipliers[new_head[0]], 3) if new_head else None,
        "train_size": augmentation.size,
        "min_area": augmentation.min_area,
    }
    summary = (
        f"Training on {len(training.examples):,} images, validating on {len(validation.examples):,}: {steps:,} "
        f"steps ({steps / epoch:.3g} epochs) of {batch_size * update.accumulate} at {augmentation.size[0]}x"
        f"{augmentation.size[1]}, {'your optimiser' if rate is None else f'AdamW at {rate:g}'}, "
        f"{precision.resolve(update.precision)} on {jax.device_count()} x {jax.local_devices()[0].device_kind}."
    )
    return Planned(
        Plan(
            updater,
            batches,
            evaluation,
            batch_size,
            steps,
            epoch,
            _validations(recipe, steps, epoch),
            every,
            keep,
        ),
        _recipe_identity(updater, recipe) | settled,
        summary,
        (train_reader, val_reader),
        files.real(files.Path(train.origin)),
    )


def _batch_size(recipe: Recipe) -> int:
    count, wanted = jax.device_count(), recipe.batch_size or _BATCH_SIZE
    fitting = -(-wanted // count) * count
    if recipe.batch_size and fitting != wanted:
        raise JaxresError(f"--batch-size {wanted} cannot be split over {count} devices. Use {fitting}.")
    return fitting


def _steps(recipe: Recipe, epoch: float) -> int:
    if recipe.epochs is None:
        epochs = min(max(_EPOCHS, math.floor(_FEWEST_STEPS / epoch)), _MOST_EPOCHS)
        return recipe.max_steps or math.ceil(epochs * epoch)
    return min(math.ceil(recipe.epochs * epoch), recipe.max_steps or 2**31 - 1)


def _say_what_never_trains(first_steps: dict[str, float], new_head: list[str], steps: int) -> None:
    if any(first_steps[key] >= steps for key in new_head):
        console.say("The new head is frozen, so it stays random. Narrow --freeze to train it.")
    short = paths.paths_of(first_steps)
    if late := [short[key] for key, first in first_steps.items() if steps <= first < rates.NEVER]:
        console.say(f"The run ends before --unfreeze reaches {some(paths.summarize(late, short.values()))}.")


def _validations(recipe: Recipe, steps: int, epoch: float) -> frozenset[int]:
    """Evenly spaced, and always at the end. Epochs of a few steps are taken several at a time."""
    if recipe.validate_every:
        return frozenset({*range(recipe.validate_every, steps, recipe.validate_every), steps})
    span = epoch * math.ceil(max(round(steps / epoch) / _MOST_VALIDATIONS, 10 / epoch))
    return frozenset({*(math.ceil(span * i) for i in range(1, round(steps / span))), steps})


def _train_size(model: Model, options: Options) -> tuple[int, int]:
    """Random crops show objects larger than the centre crop does, so smaller ones match it, and are faster."""
    size, graph = model.preprocessing.size, model.graph
    any_size = graph and not any(isinstance(node.layer, layers.Flatten) for node in graph.nodes)
    if options.recipe.train_size:
        return _checked_size(model, options.recipe.train_size)
    if options.hints.size or not any_size or min(size) < 200:
        return size
    if options.recipe.min_area == 1 or model.preprocessing.mean_image is not None:
        return size
    height, width = (16 * round(side * 176 / 224 / 16) for side in size)
    return height, width


def _checked_size(model: Model, size: tuple[int, int]) -> tuple[int, int]:
    try:
        _ = models.checked(model.replace(preprocessing=model.preprocessing.replace(size=size))).num_classes
    except JaxresError as error:
        raise JaxresError(
            f"The network does not run at --train-size {size[0]}x{size[1]}. Leave it out to train at its own size."
        ) from error
    return size


def _multipliers(model: Model, new_head: list[str], recipe: Recipe, update: Update) -> dict[str, float]:
    if update.loss and "label_smoothing" in recipe.model_fields_set:
        raise JaxresError("label_smoothing has no effect with your own loss=. Put it in the loss.")
    if recipe.optimizer is None:
        boost = _NEW_HEAD_RATE / optimizers.default_rate(model) if new_head and recipe.lr is None else 1.0
        return rates.multipliers(model, update, dict.fromkeys(new_head, boost))
    check_optimizer(recipe.optimizer)
    for name in recipe.model_fields_set.intersection(_SET_BY_OPTIMIZER):
        raise JaxresError(
            f"{name} ({settings.flag(name)}) has no effect with your own optimizer=. Set it there."
        )
    return rates.multipliers(model, update, {})


def _recipe_identity(updater: Updater, recipe: Recipe) -> dict[str, Any]:
    found, params = dict(recipe) | dict(updater.update), updater.model.variables["params"]
    found["freeze"] = sorted(set(found["freeze"]))
    if recipe.optimizer is not None:
        optimizer = updater.optimizer
        found["optimizer"] = _traced(
            "optimizer= must update from gradients, state and parameters alone",
            lambda p, g: optimizer.update(g, optimizer.init(p), p),
            params,
            params,
        )
    if updater.update.loss:
        example = np.zeros((2, updater.model.num_classes), np.float32), np.zeros(2, np.int32)
        need = "loss= must be a JAX function of logits (N, classes) and integer labels (N,)"
        found["loss"] = _traced(need, updater.update.loss, *example)
    return found


def _traced(need: str, function: Any, *example: Any) -> str:
    try:
        return identity.of_function(function, *example)
    except Exception as error:  # The user's code can fail in any way.
        raise JaxresError(f"{need}, but it failed: {brief(error)}") from error
