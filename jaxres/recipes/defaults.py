"""The defaults of a run. A task's own take precedence, and docs/finetuning.md gives the reasons."""

from typing import Any

import jax
import numpy as np

from jaxres.model import Model

FINETUNE = {"optimizer": "adamw", "batch_size": 32, "warmup": 0.2, "min_area": 0.35}
SCRATCH = {"optimizer": "sgd", "batch_size": 128, "warmup": 0.05, "min_area": 0.08, "epochs": 90}
YIELDS_TO = {
    "epochs": "max_steps",
    "schedule": "milestones",
    "warmup": "warmup_epochs",
    "pad": "min_area",
    "lr": "optimizer",
    "label_smoothing": "loss",
    "class_weights": "loss",
}
"""A default that does not apply once the user has given this other option."""
GEOMETRIC_LABELS = {"flip": False, "min_area": 1.0, "pad": 0}
"""A crop would change a size or a place, and a flip an angle or a side."""
GEOMETRIC_RATE_FACTOR = 3
"""A classifier's features have learned to ignore sizes, places and angles, so here they must move further."""
WEIGHT_DECAY = {"l2": 1e-4, "decoupled": 0.01}

SMALL_SIDE = 64
MIN_AREA_OF_SMALL_IMAGES = 0.5
"""Parts of a small image would be too coarse."""

EPOCHS = 5
FEWEST_STEPS = 160
"""A small set gets more epochs, up to `MOST_EPOCHS`, to reach about this many steps."""
MOST_EPOCHS = 50
MOST_GROWTH = 16
"""The default batch grows with the devices up to this many times, as long as the run keeps enough steps."""
EPOCHS_FOR_A_LARGER_BATCH = 20
"""A small set may take so many to keep its `FEWEST_STEPS`."""
FEWEST_STEPS_FROM_SCRATCH = 8000
FEWEST_STEPS_IN_AN_EPOCH = 4
MOST_VALIDATIONS = 10
TRAINED_FOR_EACH_VALIDATED = 4

NEW_HEAD_RATE = 5e-3
"""A new head starts from nothing, so it gets a higher rate than the rest, whatever `--lr` gives them."""
NEW_HEAD_FACTOR_WITH_SGD = 10.0

SMALL_FIRST = 0.6
STEPS_TO_SPARE = range(100, 1001)
"""From its start, smaller early crops pay for compiling a second step. Within it, the lower layers are spared."""
LOWER_LAYERS = ("stem", "stage1", "stage2")
LOWER_RATE = 0.1
OWN_PLAN = frozenset(
    {"freeze", "freeze_norms", "freeze_late", "unfreeze", "lr_scale", "layer_decay", "optimizer"}
    | {"skip", "strict", "in_channels"}
)
"""With any of these, the user has said how the layers are trained, or some of them may be new."""

_RATE_PER_RMS = 0.0043
_RATE_RANGE = (5e-5, 2e-3)
_FEW_IMAGES = 10_000
_SMALL_IMAGES_TO_SEE = 80_000


def adam_rate(model: Model) -> float:
    """A rate for Adam that turns the model's kernels by a set angle in each step.

    Adam moves a weight by about the rate, whatever its size, and batch norm makes a kernel's size
    arbitrary: timm's a1 kernels are ten times as large as torchvision's, and need ten times the rate.
    """
    leaves = [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(model.variables["params"])]
    kernels = (
        [leaf for leaf in leaves if leaf.ndim == 4] or [leaf for leaf in leaves if leaf.ndim > 1] or leaves
    )
    rms = np.median([np.sqrt(np.mean(np.square(kernel))) for kernel in kernels])
    return float(f"{np.clip(_RATE_PER_RMS * np.nan_to_num(rms), *_RATE_RANGE):.1e}")


def kernel_rms(model: Model) -> float:
    """The size of the kernels for which `adam_rate` is the right rate."""
    return adam_rate(model) / _RATE_PER_RMS


def after_a_cut(whole: Model, count: int | None, can_mix: bool) -> dict[str, Any]:
    """A cut network has far to go, so it gets a teacher and a higher rate, and small images more of all.

    `count` is that of the training images, or None for batches.
    """
    side = max(whole.preprocessing.size)
    found: dict[str, Any] = {"distill": 0.9, "temperature": 4.0, "label_smoothing": 0.0, "small_first": 0.0}
    found["lr"] = (4 if side <= SMALL_SIDE else 2) * adam_rate(whole)
    if side <= SMALL_SIDE and count:
        found |= {"pad": side // 8, "epochs": min(max(_SMALL_IMAGES_TO_SEE // count, 5), 20)}
    return found | {"cutmix": 1.0} if can_mix and is_scarce(whole, count) else found


def is_scarce(model: Model, count: int | None) -> bool:
    """Whether the images are few and small."""
    return count is not None and count <= _FEW_IMAGES and max(model.preprocessing.size) <= SMALL_SIDE
