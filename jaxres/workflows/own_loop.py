"""The training step, for a loop of the user's own."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import optax

from jaxres import backends, settings
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.training import devices, rates
from jaxres.training.config import Computation, Update
from jaxres.training.step import State, Updater, check_optimizer
from jaxres.training.tasks import Classification
from jaxres.workflows import models


class Step:
    """The pmap'd update that `finetune` uses. Make one with `jaxres.make_step`."""

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        backends.reuse_memory_while_alive(self)

    def init(self) -> State:
        """The state before the first step: a tree with a leading axis over this host's devices."""
        state: State = devices.replicate(self._updater.start())
        return state

    def __call__(self, state: State, images: Any, labels: Any) -> tuple[State, dict[str, jax.Array]]:
        """Makes one update. The old state is donated, and must not be used again.

        Args:
            state: from `init` or the last call.
            images: this host's NHWC batch: uint8 RGB, or floats as `model.preprocess` gives them.
            labels: a class number for each image, or whatever your loss takes.

        Returns:
            The new state, and the scalars `loss`, `grad_norm` and, for class numbers, `top1`.
        """
        backends.wait_on_cpu(state.step)
        state, metrics = self._updater.step(state, *self._arguments(images, labels))
        return state, {k: v.addressable_data(0).reshape(()) for k, v in metrics.items() if k != "stop"}

    def lower(self, state: State, images: Any, labels: Any) -> jax.stages.Lowered:
        """The program for such a call, to read its text, cost or memory."""
        lowered: jax.stages.Lowered = self._updater.step.lower(state, *self._arguments(images, labels))
        return lowered

    def model(self, state: State) -> Model:
        """The model that a state holds; with `ema`, the average."""
        return self._updater.model.replace(variables=jax.device_put(devices.fetch(Updater.result(state))))

    def _arguments(self, images: Any, labels: Any) -> Iterable[Any]:
        images, labels = (x if isinstance(x, jax.Array) else np.asarray(x) for x in (images, labels))
        passes, bands = self._updater.update.accumulate, self._updater.model.preprocessing.bands
        parts = passes * jax.local_device_count()
        if images.ndim != 4 or images.shape[-1] != bands or labels.shape[:1] != images.shape[:1]:
            raise JaxresError(
                f"The step takes images of shape (N, H, W, {bands}) and N labels, not {images.shape} "
                f"and {labels.shape}. Make the batch with model.preprocess."
            )
        if len(images) % parts or not len(images):
            raise JaxresError(
                f"{len(images)} images cannot be split over {jax.local_device_count()} devices and {passes} "
                f"passes. Give a multiple of {parts}."
            )
        return devices.spread({"image": images, "label": labels}, passes), devices.each(False)


def make_step(model: Model, optimizer: optax.GradientTransformation, **options: Any) -> Step:
    """The training step on all devices, to call in a loop of your own.

        step = jaxres.make_step(model, optax.adamw(1e-3), freeze=["stem"])
        state = step.init()
        for images, labels in batches:
            state, metrics = step(state, images, labels)
        model = step.model(state)

    Args:
        model: the starting point. It is not changed.
        optimizer: any of optax's. It is given the whole `params` tree.
        **options: as for `finetune`: `loss`, `freeze`, `freeze_norms`, `lr_scale`, `layer_decay`, `clip`,
            `accumulate`, `ema`, `sync_norms`, `precision`, `seed`, `remat` and `custom_gradients`.
    """
    settings.refuse_unknown(options, Update, Computation)
    check_optimizer(optimizer)
    model, update = models.checked(model), Update.of(options)
    first_steps, multipliers = rates.first_steps(model, update, {}), rates.multipliers(model, update, {})
    task = Classification(own_loss=update.loss)
    return Step(Updater(model, task, optimizer, first_steps, multipliers, update, Computation.of(options)))
