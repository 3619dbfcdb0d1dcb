"""Plain values out of what a pickle or a config describes. Whatever has another form gives nothing."""

import math
from typing import Any

from jaxres.formats.torch.pickles import Inert

_MOST_BANDS, _LONGEST_SIDE = 64, 4096
_ACTIVATIONS = {
    "relu": "relu",
    "relu6": "relu6",
    "elu": "elu",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
}


def fields(node: Any) -> dict[str, Any]:
    """A dict's items, or an object's attributes, as those of a Namespace."""
    if isinstance(node, Inert):
        return node.items or (node.state if isinstance(node.state, dict) else {})
    return node if isinstance(node, dict) else {}


def at(node: Any, *keys: str) -> Any:
    """The value under nested keys, or None."""
    for key in keys:
        node = fields(node).get(key)
    return node


def text(value: Any) -> str:
    """A short string, or nothing."""
    return value if isinstance(value, str) and len(value) <= 200 else ""


def numbers(value: Any) -> tuple[float, ...]:
    """One number or a few, or nothing."""
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) > _MOST_BANDS or not all(type(x) in (int, float) and abs(x) < 1e9 for x in values):
        return ()
    return tuple(map(float, values))


def scaling(mean: Any, std: Any, unit: float = 1) -> dict[str, Any]:
    """`mean` and `std` times `unit`, if both are there and fit each other."""
    means, deviations = numbers(mean), numbers(std)
    bands = max(len(means), len(deviations))
    if not bands or {len(means), len(deviations)} - {1, bands} or min(deviations) <= 0:
        return {}
    return {
        name: tuple(round(unit * x, 9) for x in values) * (bands // len(values))
        for name, values in (("mean", means), ("std", deviations))
    }


def size(value: Any) -> tuple[int, int] | None:
    """Two sides, from one, two, or three with the channels first."""
    sides = numbers(value)
    sides = sides[1:] if len(sides) == 3 and sides[0] <= 4 else sides
    if len(sides) not in (1, 2) or not all(x.is_integer() and 8 <= x <= _LONGEST_SIDE for x in sides):
        return None
    return int(sides[0]), int(sides[-1])


def crop(side: int, resized: int) -> float:
    """The share of a resized side that a crop keeps, such that dividing by it gives that side again."""
    share = min(max(side / resized, 0.1), 1.0)
    return math.nextafter(share, 0) if side / share < resized else share


def activation(name: Any, slope: Any = None) -> dict[str, Any]:
    """`activation`, from its name in any spelling. Sigmoid and tanh are an output's, and give nothing."""
    word = text(name).rpartition(".")[2].lower().replace("_", "")
    if word in ("leakyrelu", "lrelu"):
        slopes = [x for x in numbers(slope) if 0 < x < 1]
        return {"activation": f"leaky_relu:{slopes[0]:g}" if slopes else "leaky_relu"}
    return {"activation": _ACTIVATIONS[word]} if word in _ACTIVATIONS else {}
