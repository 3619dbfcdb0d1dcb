"""The default optimiser, and its default rate."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxres import paths
from jaxres.model import Model
from jaxres.surgery import trees
from jaxres.training import rates

_RATE_PER_RMS = 0.0043
_RATE_RANGE = (5e-5, 2e-3)


def default_rate(model: Model) -> float:
    """A rate that turns the model's kernels by a set angle in each step.

    Adam moves a weight by about the rate, whatever its size, and batch norm makes a kernel's size
    arbitrary: timm's a1 kernels are ten times as large as torchvision's, and need ten times the rate.
    """
    leaves = [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(model.variables["params"])]
    kernels = (
        [leaf for leaf in leaves if leaf.ndim == 4] or [leaf for leaf in leaves if leaf.ndim > 1] or leaves
    )
    rms = np.median([np.sqrt(np.mean(np.square(kernel))) for kernel in kernels])
    return float(f"{np.clip(_RATE_PER_RMS * np.nan_to_num(rms), *_RATE_RANGE):.1e}")


def schedule(peak: float, steps: int, warmup: float) -> optax.Schedule:
    """A linear rise and a cosine fall. Neither the first step nor the last has a rate of zero."""
    rising = round(warmup * steps)
    return (
        optax.warmup_cosine_decay_schedule(peak / (rising + 1), peak, rising, steps + 1)
        if peak
        else lambda _: 0.0
    )


def adamw(
    model: Model,
    rate: optax.Schedule,
    decay: float,
    decay_scale: Mapping[str, float],
    first_steps: Mapping[str, float],
) -> optax.GradientTransformation:
    """AdamW with decay by path. Frozen parameters have no state, and unfrozen ones start their own."""
    flat, keys = trees.flatten(model.variables), rates.parameters(model)
    scales = {key: float(np.ndim(flat[key]) > 1) for key in keys} | paths.assign(
        decay_scale, keys, "decay-scale rule"
    )

    def by_key(values: Mapping[str, Any], default: Any) -> Any:
        tree = {"params": model.variables["params"]}
        return jax.tree.map_with_path(lambda path, _: values.get(trees.key_of(path), default), tree)["params"]

    def decayed(updates: Any, params: Any) -> Any:
        return jax.tree.map(
            lambda u, p, s: u + decay * s * p if decay * s else u, updates, params, by_key(scales, 0)
        )

    labels = {key: f"from_{first_steps[key]:.0f}" for key in keys if first_steps[key] != rates.NEVER}
    groups = {label: _adam_from(first_steps[key]) for key, label in labels.items()}
    return optax.chain(
        optax.partition(groups | {"frozen": optax.set_to_zero()}, by_key(labels, "frozen")),
        optax.stateless(decayed),
        optax.scale_by_learning_rate(rate),
    )


def _adam_from(first: float) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(mu_dtype=jnp.float32)
    return optax.conditionally_mask(adam, lambda step: step >= first) if first else adam
