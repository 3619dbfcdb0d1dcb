"""The default recipes: every option that was left out is settled here, for fine-tuning or from scratch."""

import contextlib
import dataclasses
import math
from typing import Any

import jax

from jaxres import layers, settings
from jaxres.errors import JaxresError
from jaxres.graph import weights
from jaxres.model import Model
from jaxres.training import optimizers
from jaxres.training.config import Augmenting, Recipe
from jaxres.training.step import check_optimizer
from jaxres.workflows.options import Options

_EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS, _EPOCHS_FROM_SCRATCH = 5, 160, 50, 90
_MOST_VALIDATIONS = 10
_NEW_HEAD_RATE = 5e-3
_MIN_AREA, _MIN_AREA_OF_SMALL, _MIN_AREA_FROM_SCRATCH = 0.35, 0.5, 0.08
_SMALL = 64
_TRAINED_FOR_EACH_VALIDATED = 4
EPOCHS_OF_MASKS, _BATCH_OF_MASKS, _CROP_OF_MASKS, _SCALES = 30, 8, 0.7, (0.75, 1.5)
_NOT_FOR_MASKS = (
    "min_area",
    "small_first",
    "freeze_late",
    "pad",
    "randaugment",
    "mixup",
    "cutmix",
    "balance",
)
_SET_BY_OPTIMIZER = (
    *("lr", "momentum", "nesterov", "schedule", "milestones", "lr_decay", "power"),
    *("warmup", "warmup_epochs", "weight_decay", "decay", "decay_scale"),
)
_ONLY_FOR = {"milestones": "step", "lr_decay": "step", "power": "poly"}


def settle(options: Options, model: Model, scratch: bool) -> Options:
    """The options with every default that does not depend on the data."""
    if model.segments:
        options = _for_masks(options, model)
    elif options.augmenting.scales:
        raise JaxresError("--scales is for images with masks. To zoom others, use --min-area.")
    recipe, augmenting = _recipe(options, model, scratch), _augmenting(options, model, scratch)
    return dataclasses.replace(options, recipe=recipe, augmenting=augmenting)


def _for_masks(options: Options, model: Model) -> Options:
    """Segmentation's own defaults, as if they had been given."""
    given = options.values(only_given=True)
    for name in filter(given.get, _NOT_FOR_MASKS):
        raise JaxresError(f"{settings.flag(name)} does not work with masks. Leave it out.")
    crop = tuple(min(aligned(side * _CROP_OF_MASKS), side) for side in model.preprocessing.size)
    defaults: dict[str, Any] = {"batch_size": -(-_BATCH_OF_MASKS // jax.device_count()) * jax.device_count()}
    defaults |= {"train_size": crop, "scales": _SCALES, "min_area": 1.0, "pad": 0}
    if not given.keys() & {"epochs", "max_steps"}:
        defaults["epochs"] = EPOCHS_OF_MASKS
    if isinstance(options.recipe.optimizer, str | None):
        defaults |= {} if options.recipe.milestones else {"schedule": "poly"}
        defaults |= {} if "warmup_epochs" in given else {"warmup": 0.05}
    if not options.update.loss:
        defaults |= {"label_smoothing": 0.0, "class_weights": "balanced"}
    return options.with_defaults(defaults)


def aligned(side: float) -> int:
    """The nearest side at which maps with aligned corners line up exactly."""
    return 32 * max(round((side - 1) / 32), 1) + 1


def for_images(settled: Options, given: Options, short_side: float, scratch: bool) -> Options:
    """Fine-tuning crops less from small images, whose parts would be too coarse."""
    if (
        scratch
        or short_side > _SMALL
        or given.augmenting.min_area
        or given.augmenting.pad
        or settled.augmenting.scales
    ):
        return settled
    augmenting = settled.augmenting.model_copy(update={"min_area": _MIN_AREA_OF_SMALL})
    return dataclasses.replace(settled, augmenting=augmenting)


def new_head_factor(settled: Recipe, given: Recipe) -> float:
    """A new head starts from nothing, so by default it gets a higher rate."""
    if given.lr is not None or not settled.lr:
        return 1.0
    return 10.0 if settled.optimizer == "sgd" else _NEW_HEAD_RATE / settled.lr


def steps(recipe: Recipe, epoch: float, scratch: bool) -> int:
    """The number of updates, with `epoch` of them in one pass over the data."""
    if recipe.epochs is None:
        epochs = min(max(_EPOCHS, math.floor(_FEWEST_STEPS / epoch)), _MOST_EPOCHS)
        return recipe.max_steps or math.ceil((_EPOCHS_FROM_SCRATCH if scratch else epochs) * epoch)
    return min(math.ceil(recipe.epochs * epoch), recipe.max_steps or 2**31 - 1)


def validations(recipe: Recipe, steps: int, epoch: float, scratch: bool) -> frozenset[int]:
    """Evenly spaced, and always at the end. Epochs of a few steps are taken several at a time."""
    if recipe.validate_every:
        return frozenset({*range(recipe.validate_every, steps, recipe.validate_every), steps})
    thinned = 0 if scratch or recipe.patience else round(steps / epoch) / _MOST_VALIDATIONS
    span = epoch * math.ceil(max(thinned, 10 / epoch))
    return frozenset({*(math.ceil(span * i) for i in range(1, round(steps / span))), steps})


def affordable(recipe: Recipe, planned: frozenset[int], trained: int, validated: int) -> frozenset[int]:
    """In a run of the default length, only the last validations if all would take much of its time."""
    if recipe.epochs or recipe.max_steps or recipe.validate_every or recipe.patience:
        return planned
    return frozenset(sorted(planned)[-max(trained // (_TRAINED_FOR_EACH_VALIDATED * validated), 2) :])


def _recipe(options: Options, model: Model, scratch: bool) -> Recipe:
    recipe, count = options.recipe, jax.device_count()
    wanted = recipe.batch_size or (128 if scratch else 32)
    size = -(-wanted // count) * count
    if recipe.batch_size and size != wanted:
        raise JaxresError(f"--batch-size {wanted} cannot be split over {count} devices. Use {size}.")
    if not isinstance(recipe.optimizer, str | None):
        check_optimizer(recipe.optimizer)
        for name in recipe.model_fields_set.intersection(_SET_BY_OPTIMIZER):
            raise JaxresError(
                f"{name} ({settings.flag(name)}) has no effect with your own optimizer=. Set it there."
            )
        return recipe.model_copy(update={"batch_size": size})

    name = recipe.optimizer or ("sgd" if scratch else "adamw")
    decay = recipe.decay or ("l2" if name in ("sgd", "adam", "lars") else "decoupled")
    defaults: dict[str, Any] = {
        "schedule": "step" if recipe.milestones else "cosine",
        "warmup": None if recipe.warmup_epochs is not None else 0.05 if scratch else 0.2,
        "weight_decay": 1e-4 if decay == "l2" else 0.01,
    }
    unset = {key: value for key, value in defaults.items() if getattr(recipe, key) is None}
    settled = recipe.model_copy(update=unset | {"batch_size": size, "optimizer": name, "decay": decay})
    optimizers.direction(settled)
    _check_schedule(recipe, settled)
    rate = _rate(name, model, size * options.update.accumulate, scratch) if recipe.lr is None else recipe.lr
    return settled.model_copy(update={"lr": rate})


def _check_schedule(given: Recipe, settled: Recipe) -> None:
    for name, schedule in _ONLY_FOR.items():
        if name in given.model_fields_set and settled.schedule != schedule:
            raise JaxresError(
                f"{settings.flag(name)} has no effect with a {settled.schedule} schedule. Pass --schedule {schedule}."
            )
    if settled.schedule == "step" and not given.milestones:
        raise JaxresError(
            "A step schedule needs the epochs at which it falls. Pass, for example, --milestones 30 60."
        )
    if given.warmup is not None and given.warmup_epochs is not None:
        raise JaxresError("--warmup and --warmup-epochs both set the warm-up. Leave one out.")


def _rate(optimizer: str, model: Model, images: int, scratch: bool) -> float:
    if optimizer in ("adam", "adamw"):
        return 1e-3 if scratch else optimizers.default_rate(model)
    if optimizer != "sgd":
        raise JaxresError(f"jaxres has no default rate for {optimizer}. Pass --lr.")
    # He et al. use 0.1 for batches of 128 on CIFAR and of 256 on ImageNet; the rate grows with the batch.
    return (
        0.1
        * images
        / (128 if scratch and max(model.preprocessing.size) <= _SMALL else 256)
        / (1 if scratch else 4)
    )


def _augmenting(options: Options, model: Model, scratch: bool) -> Augmenting:
    given = options.augmenting
    colours = [name for name in ("jitter", "lighting", "randaugment") if getattr(given, name)]
    if colours and model.preprocessing.bands not in (1, 3):
        raise JaxresError(f"--{colours[0]} changes colours, so it needs RGB or grey images. Leave it out.")
    side = max(given.train_size or model.preprocessing.size)
    pad = (
        given.pad
        if given.pad is not None
        else side // 8 * (scratch and side <= _SMALL and not given.min_area)
    )
    min_area = given.min_area or (
        1.0 if pad or (scratch and side <= _SMALL) else _MIN_AREA_FROM_SCRATCH if scratch else _MIN_AREA
    )
    if given.train_size:
        size = _checked_size(model, given.train_size)
    elif scratch or options.hints.size or min_area == 1:
        size = model.preprocessing.size
    else:
        size = _smaller_size(model)
    for flag, value in (("--small-first", given.small_first), ("--freeze-late", options.recipe.freeze_late)):
        if value and (min_area == 1 or not takes_any_size(model)):
            raise JaxresError(f"{flag} needs random crops and a network for any size. Leave it out.")
    small_first = given.small_first or 0.0 if given.train_size else given.small_first
    settled = {"train_size": size, "small_first": small_first, "min_area": min_area, "pad": pad}
    return given.model_copy(update=settled)


def takes_any_size(model: Model) -> bool:
    """Whether the network is known to run on images of other sizes than its own."""
    return bool(model.graph and not any(isinstance(node.layer, layers.Flatten) for node in model.graph.nodes))


def _smaller_size(model: Model) -> tuple[int, int]:
    """Random crops show objects larger than the centre crop does, so smaller ones match it, and are faster."""
    size = model.preprocessing.size
    if not takes_any_size(model) or min(size) < 200 or model.preprocessing.mean_image is not None:
        return size
    height, width = (16 * round(side * 192 / 224 / 16) for side in size)
    return height, width


def _checked_size(model: Model, size: tuple[int, int]) -> tuple[int, int]:
    def shapes(at: tuple[int, int]) -> Any:
        return model.graph and {
            key: weight.shape for key, weight in weights.declared(model.graph, at).items()
        }

    with contextlib.suppress(JaxresError):
        _ = model.replace(preprocessing=model.preprocessing.replace(size=size)).num_classes
        if shapes(size) == shapes(model.preprocessing.size):
            return size
    raise JaxresError(
        f"The network does not run at --train-size {size[0]}x{size[1]}. Leave it out to train at its own size."
    )
