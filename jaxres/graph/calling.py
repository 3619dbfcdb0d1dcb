"""The calling conventions of Flax modules: how they are told the mode, and what they return."""

import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from jaxres.errors import JaxresError

_TRUE_IN_TRAINING = ("train", "training", "is_training")
_FALSE_IN_TRAINING = ("deterministic", "use_running_average")


def mode_arguments(module: nn.Module, train: bool) -> dict[str, Any]:
    """The keyword arguments that put a module in training or inference mode."""
    accepted = inspect.signature(type(module).__call__).parameters
    modes = dict.fromkeys(_TRUE_IN_TRAINING, train) | dict.fromkeys(_FALSE_IN_TRAINING, not train)
    return {name: value for name, value in modes.items() if name in accepted}


def named(result: Any) -> dict[str, Any]:
    """A module's result as named outputs, the main one first. A lone tensor is called `logits`."""
    if isinstance(result, tuple | list):
        raise JaxresError(
            "The module returns a sequence, so its logits cannot be told from the rest. "
            "Return one array, or a dict with the key 'logits'."
        )
    if not isinstance(result, Mapping):
        return {"logits": result}
    return dict(sorted(result.items(), key=lambda item: item[0] != "logits"))
