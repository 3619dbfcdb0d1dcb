"""The calling conventions of Flax modules: how they are told the mode, and what they return."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from jaxres.errors import JaxresError

_TRUE_IN_TRAINING = ("train", "training", "is_training")
_FALSE_IN_TRAINING = ("deterministic", "use_running_average")


def apply(module: nn.Module, variables: Any, images: Any, train: bool, **more: Any) -> Any:
    """`module.apply` in training or inference mode, whether the module takes that as an argument or a field."""
    accepted = inspect.signature(type(module).__call__).parameters
    modes: dict[str, Any] = dict.fromkeys(_TRUE_IN_TRAINING, train)
    modes |= dict.fromkeys(_FALSE_IN_TRAINING, not train)
    fields = {f.name: modes[f.name] for f in dataclasses.fields(module) if f.name in modes.keys() - accepted}
    arguments = {name: value for name, value in modes.items() if name in accepted}
    return (module.clone(**fields) if fields else module).apply(variables, images, **arguments, **more)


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
