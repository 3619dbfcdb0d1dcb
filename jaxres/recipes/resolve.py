"""From the options that a user gave to the recipe of a run."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxres import metrics, settings
from jaxres.errors import JaxresError
from jaxres.graph import weights
from jaxres.metrics import Metric
from jaxres.model import Model, takes_any_size
from jaxres.recipes import defaults, refusals
from jaxres.recipes.options import RECIPE_GROUPS, RunOptions
from jaxres.recipes.recipe import Recipe


class Task(Protocol):
    """What a recipe needs of a `jaxres.Task`."""

    metrics: Sequence[Metric]
    gives: str
    unsupported: tuple[str, ...]

    def defaults(self, model: Model, retraining: bool) -> dict[str, Any]:
        """Its defaults, where they are not the usual ones."""


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the defaults depend on, besides the model and the task.

    Attributes:
        images: those of an epoch, if that is known.
        validated: the validation images.
        short_side: the training images' median.
        is_geometric: a crop or a flip could change a label.
        stream_batch: for batches that are used as they come, the size of one over all hosts.
        scratch: the weights are random.
        is_skewed: some classes are much rarer than others.
        after_a_cut: the defaults of pruning or splitting, if the run follows one.
    """

    images: int | None
    validated: int
    short_side: float = math.inf
    is_geometric: bool = False
    stream_batch: int | None = None
    devices: int = 1
    hosts: int = 1
    on_cpu: bool = True
    scratch: bool = False
    is_skewed: bool = False
    after_a_cut: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def resolve(options: RunOptions, model: Model, facts: Facts, task: Task) -> Recipe:
    """The recipe: what the user gave, and for all else the task's default or the usual one."""
    given = options.given
    refusals.unsupported(given, task.unsupported, task.gives)
    refusals.conflicting(options)
    usual: dict[str, Any] = dict(defaults.SCRATCH if facts.scratch else defaults.FINETUNE)
    usual |= _for_small_images(model, facts)
    usual |= {**facts.after_a_cut, **(defaults.GEOMETRIC_LABELS if facts.is_geometric else {})}
    own = task.defaults(model, bool(facts.after_a_cut))
    settings.refuse_unknown(own, *RECIPE_GROUPS)
    usual |= own
    usual |= {name: 0.0 for name in ("label_smoothing", "cutmix") if name in task.unsupported}
    if facts.stream_batch:
        refusals.for_stream(given, facts.images)
        usual |= {"batch_size": facts.stream_batch, "min_area": 1.0, "pad": 0, "flip": False}
    usual = {name: value for name, value in usual.items() if defaults.YIELDS_TO.get(name) not in given}
    growth = 1 if "batch_size" in given else _growth(usual | given, facts)
    mixes = any((usual | given).get(name) for name in ("mixup", "cutmix"))
    unit = math.lcm(facts.devices, 2 * facts.hosts if mixes else 1)  # Each host mixes pairs.
    usual["batch_size"] = -(-usual["batch_size"] * growth // unit) * unit
    if "min_area" not in given and given.get("pad", usual.get("pad")):
        usual["min_area"] = 1.0

    if facts.is_skewed and metrics.BALANCED_ACCURACY in task.metrics and task.metrics[0] == metrics.TOP1:
        usual.setdefault("metric", metrics.BALANCED_ACCURACY.key)

    values = {name: value for name, value in (usual | given).items() if value is not None}
    values |= _optimizer(values, given, model, facts, growth) | _crops(values, model, facts.scratch)
    values |= {
        "teacher": "teacher" in values or bool(facts.after_a_cut),
        "metric": metrics.ranked(task.metrics, values.get("metric"))[0].key,
    }
    values |= length(values, facts)
    if "small_first" not in values:
        values |= _phases(values, given, model, facts.on_cpu)
    recipe = Recipe.of(values)
    refusals.unworkable(recipe, given, model, facts.devices, facts.hosts)
    return recipe


def length(values: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
    """The steps, and when the run validates and saves: evenly spaced, with short epochs taken several at a time."""
    epochs, max_steps, batch_size = values.get("epochs"), values.get("max_steps"), values["batch_size"]
    epoch = facts.images / (batch_size * values.get("accumulate", 1)) if facts.images else max_steps or 1
    usual = min(max(defaults.EPOCHS, math.floor(defaults.FEWEST_STEPS / epoch)), defaults.MOST_EPOCHS)
    steps = max_steps if max_steps and not epochs else math.ceil((epochs or usual) * epoch)
    steps = min(steps, max_steps or 2**31 - 1)

    span = epoch if facts.images else steps / defaults.MOST_VALIDATIONS
    thinned = (
        0 if facts.scratch or values.get("patience") else round(steps / span) / defaults.MOST_VALIDATIONS
    )
    found = {
        "steps": steps,
        "steps_per_epoch": epoch,
        "pause_every": span * math.ceil(max(thinned, 10 / span)),
    }
    if not (epochs or max_steps or values.get("validate_every") or values.get("patience")):
        affordable = steps * batch_size // (defaults.TRAINED_FOR_EACH_VALIDATED * facts.validated)
        found["most_validations"] = max(affordable, 2)
    return found


def _growth(values: Mapping[str, Any], facts: Facts) -> int:
    """The factor on the default batch: up to one such batch for each device, while the run keeps enough steps."""
    if facts.stream_batch or not facts.images:
        return 1
    epoch = facts.images / (values["batch_size"] * values.get("accumulate", 1))
    most = min(facts.devices, defaults.MOST_GROWTH, epoch / defaults.FEWEST_STEPS_IN_AN_EPOCH)
    fewest = defaults.FEWEST_STEPS_FROM_SCRATCH if facts.scratch else defaults.FEWEST_STEPS
    return max(
        int(min(most, (values.get("epochs") or defaults.EPOCHS_FOR_A_LARGER_BATCH) * epoch / fewest)), 1
    )


def _for_small_images(model: Model, facts: Facts) -> dict[str, Any]:
    side = max(model.preprocessing.size)
    if facts.scratch and side <= defaults.SMALL_SIDE:
        return {"pad": side // 8, "min_area": 1.0}
    if not facts.scratch and facts.short_side <= defaults.SMALL_SIDE:
        return {"min_area": defaults.MIN_AREA_OF_SMALL_IMAGES}
    return {}


def _optimizer(
    values: Mapping[str, Any], given: Mapping[str, Any], model: Model, facts: Facts, growth: int
) -> dict[str, Any]:
    name = values["optimizer"]
    if not isinstance(name, str):
        return {"optimizer": None}
    decay = values.get("decay") or ("l2" if name in ("sgd", "adam", "lars") else "decoupled")
    images = values["batch_size"] * values.get("accumulate", 1)
    rate = values["lr"] if "lr" in values else _rate(name, model, images, facts)
    # SGD's default rate follows the batch. Adam's follows the root of its growth.
    faster = 1 if name == "sgd" else math.sqrt(growth)
    if "lr" not in given and faster > 1:
        rate = float(f"{rate * faster:.1e}")
    found = {"lr": rate, "decay": decay, "momentum_is_beta": "momentum" in given}
    found["schedule"] = values.get("schedule") or ("step" if values.get("milestones") else "cosine")
    found["weight_decay"] = values.get("weight_decay", defaults.WEIGHT_DECAY[decay])
    if rate and name in ("sgd", "adam", "adamw") and not facts.scratch and not facts.after_a_cut:
        of_sgd = defaults.NEW_HEAD_FACTOR_WITH_SGD * _rate("sgd", model, images, facts)
        found["new_head_factor"] = max((of_sgd if name == "sgd" else defaults.NEW_HEAD_RATE) / rate, 1.0)
    return found


def _rate(optimizer: str, model: Model, images: int, facts: Facts) -> float:
    if optimizer in ("adam", "adamw"):
        factor = defaults.GEOMETRIC_RATE_FACTOR if facts.is_geometric else 1
        return 1e-3 if facts.scratch else float(f"{factor * defaults.adam_rate(model):.1e}")
    if optimizer != "sgd":
        refusals.optimizer_by_name(optimizer)
        raise JaxresError(f"jaxres has no default rate for {optimizer}. Pass --lr.")
    if not facts.scratch:
        return 0.1 * images / 256 / 4
    # He et al. use 0.1 for batches of 128 on CIFAR and of 256 on ImageNet; the rate grows with the batch.
    return 0.1 * images / (128 if max(model.preprocessing.size) <= defaults.SMALL_SIDE else 256)


def _crops(values: Mapping[str, Any], model: Model, scratch: bool) -> dict[str, Any]:
    if "train_size" in values:
        return {
            "train_size": _checked_size(model, values["train_size"]),
            "small_first": values.get("small_first", 0.0),
        }
    if scratch or "size" in values or values["min_area"] == 1:
        return {"train_size": model.preprocessing.size}
    return {"train_size": _smaller_size(model)}


def _phases(
    values: Mapping[str, Any], given: Mapping[str, Any], model: Model, on_cpu: bool
) -> dict[str, Any]:
    """Where jaxres chose smaller crops, a CPU starts with even smaller ones, and a short run spares lower layers."""
    if values["train_size"] == model.preprocessing.size or values["steps"] < defaults.STEPS_TO_SPARE.start:
        return {}
    found: dict[str, Any] = {"small_first": defaults.SMALL_FIRST} if on_cpu else {}
    lower, short = defaults.LOWER_LAYERS, values["steps"] in defaults.STEPS_TO_SPARE
    said = {name for name, value in given.items() if name != "freeze_norms" or value}
    if short and defaults.OWN_PLAN.isdisjoint(said) and _are_trained(lower, model):
        found["freeze"] = [f"batch_stats/{part}" for part in lower]
        found["lr_scale"] = dict.fromkeys(lower, defaults.LOWER_RATE)
        found["freeze_late"] = lower if on_cpu else ()
    return found


def _are_trained(parts: Sequence[str], model: Model) -> bool:
    """Whether the network has four stages, and these parts have statistics that came from colour images."""
    statistics = model.variables.get("batch_stats", {})
    if model.preprocessing.bands != 3 or not {*parts, "stage4"} <= set(statistics):
        return False
    return all(map(np.ptp, jax.tree.leaves([statistics[part] for part in parts])))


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
