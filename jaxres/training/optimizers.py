"""Optimisers and schedules by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Literal

from jaxres import paths
from jaxres.errors import JaxresError
from jaxres.layers import options
from jaxres.model import Model
from jaxres.recipes import refusals
from jaxres.recipes.recipe import Recipe
from jaxres.surgery import trees
from jaxres.training import freezing

_SECOND_BETA = 0.999
_EPSILON = 1e-8


def schedule(recipe: Recipe) -> optax.Schedule:
    """A recipe's linear rise, and its fall. Neither the first step nor the last has a rate of zero."""
    steps, epoch = recipe.steps, recipe.steps_per_epoch
    rising = round(recipe.warmup * steps)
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
        return recipe.lr * jnp.minimum((step + 1) / (rising + 1), 1) * falls[recipe.schedule]()

    return rate


def build(
    model: Model, recipe: Recipe, rate: optax.Schedule, first_steps: Mapping[str, float]
) -> optax.GradientTransformation:
    """A recipe's optimiser. Frozen parameters have no state, and unfrozen ones start their own."""
    flat, keys, decay = trees.flatten(model.variables), freezing.parameters(model), recipe.weight_decay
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

    labels = {key: f"from_{first_steps[key]:.0f}" for key in keys if first_steps[key] != freezing.NEVER}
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
    make = refusals.optimizer_by_name(name or "")
    takes = inspect.signature(make).parameters
    ours = {"momentum": recipe.momentum, "nesterov": recipe.nesterov, "weight_decay": 0.0}
    ours |= {"b1": recipe.momentum} if recipe.momentum_is_beta else {}
    ours = {key: value for key, value in ours.items() if key != "nesterov" or value}  # nadam has its own.
    return optax.chain(
        make(1.0, **{key: value for key, value in ours.items() if key in takes}), optax.scale(-1)
    )


def first_state(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """An optimiser's state. Most are only filled with constants, which takes no compiled program."""
    traced = jax.jit(optimizer.init).trace(params)
    jaxpr, fills = traced.jaxpr.jaxpr, {}
    for equation in jaxpr.eqns:
        if equation.primitive.name == "broadcast_in_dim" and isinstance(equation.invars[0], Literal):
            fills[equation.outvars[0]] = equation.invars[0].val
    values = [out.val if isinstance(out, Literal) else fills.get(out) for out in jaxpr.outvars]
    shapes, structure = jax.tree.flatten(traced.out_info)
    if any(value is None for value in values):
        return jax.jit(optimizer.init)(params)
    pairs = zip(values, shapes, strict=True)
    return jax.tree.unflatten(structure, [np.broadcast_to(np.asarray(v, s.dtype), s.shape) for v, s in pairs])


def check(optimizer: Any) -> None:
    """Refuses anything but an optax optimiser."""
    if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
        raise JaxresError(
            f"The optimiser must be one of optax's, such as optax.sgd(0.01), not {optimizer!r}."
        )


def _adam(beta: float, nesterov: bool) -> optax.GradientTransformation:
    """Adam by the lowering that is in force when it is called."""

    def lowered() -> optax.GradientTransformation:
        return options.current().lowering.scale_by_adam(beta, _SECOND_BETA, _EPSILON, nesterov)

    return optax.GradientTransformation(lowered().init, lambda *args, **more: lowered().update(*args, **more))
