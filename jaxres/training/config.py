"""The options of a run. Each is a Python keyword, a flag and a key of the config file."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from jaxres.settings import (
    Count,
    NotNegative,
    PathText,
    Patterns,
    Positive,
    Precision,
    Renames,
    Rules,
    Settings,
    Size,
    option,
)

Multipliers = Annotated[dict[str, NotNegative], Rules]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
DEFAULT_SOURCE = "timm/resnet50.a1_in1k"
PYTHON_ONLY = ("optimizer", "loss")


class Start(Settings):
    """The network to train, and how the source's weights get into it."""

    model: str | None = option(None, "NAME", "restore the source into this architecture, such as resnet50")
    skip: Patterns = option((), "PATH", "start these from random weights")
    rename: Renames = option({}, "OLD=NEW", "map the source's paths to the target's")
    strict: bool = option(True, "", "refuse a gap that no rule explains; without, take whatever matches")
    in_channels: Count | None = option(None, "N", "adapt the stem to images with this many channels")


class Validation(Settings):
    """The images that the best model is chosen on."""

    val: PathText | None = option(None, "DATA", "validation data (default: DATA's own, or a part held out)")
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = option(
        None, "FRACTION", "share of each class to hold out (default: 0.2, up to 5,000 images)"
    )


class Recipe(Settings):
    """The schedule and the augmentation."""

    epochs: Positive | None = option(None, "N", "passes over the data (default: 5, more for a small set)")
    max_steps: Count | None = option(None, "N", "updates to make; with --epochs, whichever is fewer")
    batch_size: Count | None = option(None, "N", "images in one pass, over all devices (default: 32)")
    lr: NotNegative | None = option(None, "RATE", "AdamW's peak rate (default: in proportion to the weights)")
    warmup: Fraction = option(0.2, "FRACTION", "share of the steps in which the rate rises; a cosine follows")
    weight_decay: NotNegative = option(0.01, "RATE", "decoupled weight decay")
    decay_scale: Multipliers = option({}, "PATH=X", "multiply it by path (default: 1 for kernels, else 0)")
    label_smoothing: Fraction = option(0.1, "FRACTION", "share of each label spread over all classes")
    train_size: Size | None = option(None, "PX", "size of training crops (default: --size, or 176 for 224)")
    min_area: Share | None = option(None, "FRACTION", "least share of an image in a random crop; 1 for none")
    flip: bool = option(True, "", "mirror half of the training images")
    unfreeze: Multipliers = option({}, "PATH=EPOCH", "keep these frozen only for that many epochs")
    validate_every: Count | None = option(None, "STEPS", "(default: each epoch, but at most 10 times a run)")
    optimizer: Any = option(None, "", "an optax optimiser, in place of AdamW and its schedule")


class Update(Settings):
    """What one step computes."""

    freeze: Patterns = option((), "PATH", "keep these as they are, with their batch-norm statistics")
    freeze_norms: bool = option(
        False, "", "freeze every batch norm; `--freeze batch_stats` for statistics only"
    )
    lr_scale: Multipliers = option({}, "PATH=X", "multiply the rate by path; the last matching rule wins")
    layer_decay: Share = option(1.0, "X", "multiply the rate by this for each part further from the head")
    clip: Positive | None = option(None, "NORM", "largest global norm of the trained gradients")
    accumulate: Count = option(1, "N", "batches whose gradients make one update")
    ema: Annotated[float, Field(gt=0, lt=1)] | None = option(
        None, "DECAY", "validate and save a moving average of the weights; the decay warms up"
    )
    sync_norms: bool = option(True, "", "take batch statistics over all devices")
    precision: Precision = option("auto", "NAME", "auto, float32, bfloat16 or float16")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = option(0, "N", "of every random choice")
    loss: Callable[..., Any] | None = option(None, "", "maps logits and labels to a loss, or one for each")


class Computation(Settings):
    """How a step is computed. These change the result only by rounding, so a run may resume with others."""

    remat: bool = option(False, "", "compute each block twice, to use less memory")
    custom_gradients: bool = option(True, "", "use the faster hand-written gradients on a CPU")


class Running(Settings):
    """Checkpoints and resources. A run may resume with others."""

    checkpoint_every: Count | None = option(None, "STEPS", "save this often, besides at each validation")
    keep_checkpoints: Count | None = option(
        None, "N", "how many to keep, 2 or more until the end (default: 2 with --checkpoint-every, else 0)"
    )
    overwrite: bool = option(False, "", "replace another run, or a finished one, in the folder")
    workers: Count | None = option(None, "N", "threads that decode images (default: one for each core)")
    cache_gb: NotNegative | None = option(
        None, "GB", "memory for decoded images (default: a quarter of what is free, up to 8)"
    )


class Cluster(Settings):
    """Several hosts. Run the same command on each."""

    distributed: bool = option(False, "", "join the other hosts of a TPU pod, Slurm job or MPI job")
    coordinator: str | None = option(None, "HOST:PORT", "elsewhere: the address of process 0")
    processes: Count | None = option(None, "N", "with --coordinator: the number of processes")
    process_id: Annotated[int, Field(ge=0)] | None = option(
        None, "I", "with --coordinator: this one's number"
    )


GROUPS = (Start, Validation, Recipe, Update, Computation, Running, Cluster)
