"""From a model, data and options to the plan of a run."""

import dataclasses
import math
from collections.abc import Callable, Generator, Mapping
from typing import Any

import jax
import numpy as np

from jaxres import console, paths
from jaxres.data.examples import Examples
from jaxres.data.loader import Batch
from jaxres.data.streams import Stream
from jaxres.errors import JaxresError, brief, some
from jaxres.model import Model
from jaxres.training import identity, optimizers, rates
from jaxres.training.config import Recipe
from jaxres.training.evaluation import Evaluation
from jaxres.training.loop import Plan
from jaxres.training.step import Updater
from jaxres.training.tasks import Task
from jaxres.workflows import feeding, objectives, phases, recipes
from jaxres.workflows.options import Options

_LOGS, _LONGEST_LOG = 100, 100


@dataclasses.dataclass(frozen=True)
class Surgery:
    """What pruning or splitting adds to a run.

    Attributes:
        identity: the options that made the model.
        factors: on the rate of some parameters, by key, for the settled recipe.
        task: makes the run's task from the usual one.
        pictures: draws the variables for TensorBoard.
        stands: once finished, the run is not overwritten, since a later one has yet to end.
    """

    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    factors: Callable[[Recipe], dict[str, float]] = lambda _: {}
    task: Callable[[Task], Task] = lambda task: task
    pictures: Callable[[Any], dict[str, str]] | None = None
    stands: bool = False


@dataclasses.dataclass(frozen=True)
class Planned:
    """A plan, with what identifies its data and recipe.

    Attributes:
        options: with every default settled.
    """

    plan: Plan
    options: Options
    identity: dict[str, Any]
    summary: str
    feed: feeding.Feed
    surgery: Surgery


def plan(
    model: Model,
    new_head: list[str],
    sets: tuple[Examples | Stream, Examples | list[Batch]],
    given: Options,
    scratch: bool,
    surgery: Surgery | None = None,
) -> Planned:
    """Checks the options against the model, and only then reads the images."""
    surgery = surgery or Surgery()
    given = feeding.for_stream(given, sets[0]) if isinstance(sets[0], Stream) else given
    options = recipes.settle(given, model, scratch)
    recipe, update, running = options.recipe, options.update, options.running
    keys = rates.first_steps(model, update, dict.fromkeys(recipe.unfreeze, 0))
    paths.select(recipe.freeze_late or (), keys, "freeze-late rule")
    factor = recipes.new_head_factor(recipe, given.recipe)
    factors = dict.fromkeys(new_head, factor) | surgery.factors(recipe)
    rates.multipliers(model, update, factors)
    teacher = objectives.teacher(model, options)

    feed, validation, validation_digest = feeding.feeds(model, *sets, options)
    options = recipes.for_images(options, given, feed.short_side, scratch)
    batch_size = recipe.batch_size or 0
    epoch = feed.count / (batch_size * update.accumulate) if feed.count else recipe.max_steps or 1
    steps = recipes.steps(recipe, epoch, scratch)
    options = phases.settle(options, given, model, steps)
    update, multipliers = options.update, rates.multipliers(model, options.update, factors)
    unfreeze = {pattern: math.ceil(epochs * epoch) for pattern, epochs in recipe.unfreeze.items()}
    first_steps = rates.first_steps(model, update, unfreeze)
    _say_what_never_trains(first_steps, new_head, steps)
    rate, optimizer = None, recipe.optimizer
    if isinstance(optimizer, str):
        rate = optimizers.schedule(recipe, steps, epoch)
        optimizer = optimizers.build(model, recipe, rate, first_steps)
    task = surgery.task(objectives.task(model, options, feed.counts, teacher))
    updater = Updater(
        model, task, optimizer, first_steps, multipliers, update, options.computation, True, rate=rate
    )
    small_steps = round((options.augmenting.small_first or 0) * steps)

    def batches(numbers: range) -> Generator[Batch]:
        grown = small_steps * update.accumulate
        if numbers.start < grown:
            yield from feed.batches(phases.early(options), range(numbers.start, grown))
        yield from feed.batches(options, range(max(numbers.start, grown), numbers.stop))

    pauses = recipes.validations(recipe, steps, epoch if feed.count else steps / 10, scratch)
    made = Plan(
        updater=updater,
        late=(small_steps, phases.late(updater, options, small_steps)),
        batches=batches,
        evaluation=Evaluation(model, task, validation, batch_size),
        batch_size=batch_size,
        steps=steps,
        epoch=epoch,
        validations=pauses
        if scratch
        else recipes.affordable(recipe, pauses, steps * batch_size, validation.count or 1),
        checkpoints=pauses,
        checkpoint_every=running.checkpoint_every,
        keep=max(running.keep_checkpoints or 0, 2),
        log_every=options.watching.log_every or min(max(steps // _LOGS, 1), _LONGEST_LOG),
        val_batches=recipe.val_batches,
        patience=recipe.patience,
    )
    own = _recipe_identity(updater, options) | {
        "training data": feed.digest,
        "validation data": validation_digest,
        "teacher": objectives.digest(teacher),
        "factor on a new head's rate": round(multipliers[new_head[0]], 3) if new_head else None,
    }
    return Planned(made, options, own | dict(surgery.identity), _summary(made, options, feed), feed, surgery)


def _summary(plan: Plan, options: Options, feed: feeding.Feed) -> str:
    recipe, update, size = options.recipe, options.update, options.augmenting.train_size or ()
    images = f"{feed.count:,} images" if feed.count else feed.origin
    epochs = f" ({plan.steps / plan.epoch:.3g} epochs)" if feed.count else ""
    crops = f" at {'x'.join(map(str, size))}" if feed.counts is not None else ""
    optimizer = f"{recipe.optimizer} at {recipe.lr:g}" if plan.updater.rate else "your optimiser"
    return (
        f"Training on {images}, validating on {plan.evaluation.data.count:,}: {plan.steps:,} steps{epochs} of "
        f"{plan.batch_size * update.accumulate}{crops}, {optimizer}, {plan.updater.precision} on "
        f"{jax.device_count()} x {jax.local_devices()[0].device_kind}."
    )


def _say_what_never_trains(first_steps: dict[str, float], new_head: list[str], steps: int) -> None:
    if any(first_steps[key] >= steps for key in new_head):
        console.say("The new head is frozen, so it stays random. Narrow --freeze to train it.")
    short = paths.paths_of(first_steps)
    if late := [short[key] for key, first in first_steps.items() if steps <= first < rates.NEVER]:
        console.say(f"The run ends before --unfreeze reaches {some(paths.summarize(late, short.values()))}.")


def _recipe_identity(updater: Updater, options: Options) -> dict[str, Any]:
    found = dict(options.recipe) | dict(options.augmenting) | dict(options.objective) | dict(options.update)
    found["freeze"], found["optimizer function"] = sorted(set(found["freeze"])), None
    model, optimizer = updater.model, updater.optimizer
    if found["optimizer"] not in ("sgd", "adam", "adamw"):
        need, params = (
            "The optimiser must update from gradients, state and parameters alone",
            model.variables["params"],
        )
        traced = _traced(need, lambda p, g: optimizer.update(g, optimizer.init(p), p), params, params)
        found |= {} if updater.rate else {"optimizer": None, "optimizer function": traced}
    if options.update.loss:
        logits = np.zeros((*[2] * (3 if model.segments else 1), model.num_classes), np.float32)
        need = "loss= must be a JAX function of logits (N, classes) and labels: (N,), or like the logits if multi-label"
        found["loss"] = _traced(
            need,
            options.update.loss,
            logits,
            logits if model.multi_label else np.zeros(logits.shape[:-1], np.int32),
        )
    return found


def _traced(need: str, function: Any, *example: Any) -> str:
    try:
        return identity.of_function(function, *example)
    except Exception as error:  # The user's code can fail in any way.
        raise JaxresError(f"{need}, but it failed: {brief(error)}") from error
