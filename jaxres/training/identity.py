"""What makes a run this run: its starting weights, network, data and recipe."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxres import settings
from jaxres.model import Model, infer
from jaxres.preprocessing import Preprocessing
from jaxres.surgery import classes, trees

_DIGESTS = (
    "starting weights",
    "network",
    "training data",
    "validation data",
    "optimizer function",
    "loss",
    "teacher",
)


def digest(parts: Iterable[Any]) -> str:
    """A short hash of texts and arrays."""
    hashed = hashlib.sha256()
    for part in parts:
        data = (
            part.encode(errors="backslashreplace")
            if isinstance(part, str)
            else np.ascontiguousarray(trees.to_numpy(part)).reshape(-1).view(np.uint8).data
        )
        hashed.update(len(data).to_bytes(8, "little"))
        hashed.update(data)
    return hashed.hexdigest()[:32]


def of_weights(model: Model, wanted: list[str]) -> str:
    """Covers every variable, and where the head has the wanted classes.

    Its other names do not count: ImageNet's are there only if the hub can be reached.
    """
    flat = sorted(trees.flatten(model.variables).items())
    places = sorted(classes.find(wanted, model.classes or []).items())
    return digest([json.dumps(places), *(part for item in flat for part in item)])


def of_network(model: Model) -> str:
    """Covers the graph, or what a module without one computes."""
    if model.graph:
        return digest([json.dumps(model.graph.to_json())])
    images = np.zeros((1, *model.preprocessing.size, model.preprocessing.bands), np.float32)
    fields = re.sub(r"0x[0-9a-f]+", "", repr(model.network))  # They show what only training uses.
    return digest([fields, of_function(lambda v, x: infer(model.network, v, x), model.variables, images)])


def of_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Every field, under the name of its hint."""
    image = preprocessing.mean_image
    return vars(preprocessing) | {"mean_image": None if image is None else digest([image])}


def of_function(function: Callable[..., Any], *example: Any) -> str:
    """Covers what a function computes, with the constants that it closes over, whatever its name."""
    program = jax.make_jaxpr(function)(*example)
    return digest([re.sub(r"0x[0-9a-f]+| at \S+:\d+", "", str(program)), *_constants(program)])


def _constants(program: Any) -> Iterator[Any]:
    """The arrays that a jaxpr's text leaves out, with those of the jaxprs within it."""
    yield from getattr(program, "consts", ())
    for equation in getattr(program, "eqns", ()):
        yield from (value.val for value in equation.invars if hasattr(value, "val"))
        for inner in equation.params.values():
            for part in inner if isinstance(inner, tuple) else (inner,):
                yield from _constants(part)


def plain(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The identity as it reads back from JSON. Rules become lists, because their order counts."""
    listed = {
        k: [f"{a}={b}" for a, b in v.items()] if isinstance(v, dict) else v for k, v in identity.items()
    }
    return dict(json.loads(json.dumps(listed)))


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Names each thing in which two runs differ."""
    found = []
    for name, value in wanted.items():
        if stored.get(name) != value:
            shown = name if name in _DIGESTS or " " in name else settings.flag(name)
            found.append(shown if name in _DIGESTS else f"{shown} (was {stored.get(name)}, now {value})")
    return found
