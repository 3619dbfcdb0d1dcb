"""Optimisers and schedules by name, and the default rate."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxres import paths
from jaxres.errors import JaxresError, suggestion
from jaxres.layers import options
from jaxres.model import Model
from jaxres.surgery import trees
from jaxres.training import rates
from jaxres.training.config import Recipe

_RATE_PER_RMS = 0.0043
_RATE_RANGE = (5e-5, 2e-3)
_SECOND_BETA, _EPSILON = 0.999, 1e-8
_COMMON = ("sgd", "adamw", "adam", "lamb", "lars", "lion", "rmsprop", "adagrad", "adafactor")


def default_rate(model: Model) -> float:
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


def schedule(recipe: Recipe, steps: int, epoch: float) -> optax.Schedule:
    """A settled recipe's linear rise, and its fall. Neither the first step nor the last has a rate of zero."""
    peak, rising = recipe.lr or 0.0, round((recipe.warmup or 0) * steps)
    rising = rising if recipe.warmup_epochs is None else min(round(recipe.warmup_epochs * epoch), steps)
    boundaries = np.array([int(milestone * epoch) for milestone in recipe.milestones])

    def rate(step: Any) -> jax.Array:
        done = jnp.clip((step - rising) / (steps + 1 - rising), 0, 1)
        falls: dict[str, Callable[[], Any]] = {
            "cosine": lambda: (1 + jnp.cos(jnp.pi * done)) / 2,
            "poly": lambda: (1 - done) ** recipe.power,
            "step": lambda: recipe.lr_decay ** jnp.sum(step >= boundaries),
            "constant": lambda: 1.0,
        }
        return peak * jnp.minimum((step + 1) / (rising + 1), 1) * falls[recipe.schedule or "cosine"]()

    return rate


def build(
    model: Model, recipe: Recipe, rate: optax.Schedule, first_steps: Mapping[str, float]
) -> optax.GradientTransformation:
    """A settled recipe's optimiser. Frozen parameters have no state, and unfrozen ones start their own."""
    flat, keys, decay = trees.flatten(model.variables), rates.parameters(model), recipe.weight_decay or 0
    scales = {key: float(np.ndim(flat[key]) > 1) for key in keys}
    scales |= paths.assign(recipe.decay_scale, keys, "decay-scale rule")

    def by_key(values: Mapping[str, Any], default: Any) -> Any:
        tree = {"params": model.variables["params"]}
        return jax.tree.map_with_path(lambda path, _: values.get(trees.key_of(path), default), tree)["params"]

    def decayed(updates: Any, params: Any) -> Any:
        return jax.tree.map(
            lambda u, p, s: u + decay * s * p if decay * s else u, updates, params, by_key(scales, 0)
        )

    def from_step(first: float) -> optax.GradientTransformation:
        inner = direction(recipe)
        return optax.conditionally_mask(inner, lambda step: step >= first) if first else inner

    labels = {key: f"from_{first_steps[key]:.0f}" for key in keys if first_steps[key] != rates.NEVER}
    groups = {label: from_step(first_steps[key]) for key, label in labels.items()}
    parts = [
        optax.partition(groups | {"frozen": optax.set_to_zero()}, by_key(labels, "frozen")),
        optax.stateless(decayed),
    ]
    return optax.chain(*(parts[::-1] if recipe.decay == "l2" else parts), optax.scale_by_learning_rate(rate))


def direction(recipe: Recipe) -> optax.GradientTransformation:
    """The named optimiser at a rate of 1, uphill, and without weight decay."""
    name = recipe.optimizer
    if name in ("adam", "adamw"):
        return _adam(recipe.momentum, recipe.nesterov)
    make = getattr(optax, name, None)
    takes = list(inspect.signature(make).parameters) if callable(make) and name.islower() else []
    if make is None or takes[:1] != ["learning_rate"] or name.startswith("scale_by"):
        raise JaxresError(
            f"Unknown optimiser '{name}'.{suggestion(name, _COMMON)} Name one of optax's, such as {', '.join(_COMMON)}."
        )
    ours = {"momentum": recipe.momentum, "nesterov": recipe.nesterov, "weight_decay": 0.0}
    ours |= {"b1": recipe.momentum} if "momentum" in recipe.model_fields_set else {}
    ours = {key: value for key, value in ours.items() if key != "nesterov" or value}  # nadam has its own.
    return optax.chain(
        make(1.0, **{key: value for key, value in ours.items() if key in takes}), optax.scale(-1)
    )


def _adam(beta: float, nesterov: bool) -> optax.GradientTransformation:
    """Adam by the lowering that is in force when it is called."""

    def lowered() -> optax.GradientTransformation:
        return options.current().lowering.scale_by_adam(beta, _SECOND_BETA, _EPSILON, nesterov)

    return optax.GradientTransformation(lowered().init, lambda *args, **more: lowered().update(*args, **more))
