"""The modules of a model that was pickled whole: their classes and their plain settings."""

import itertools
from collections.abc import Iterator
from typing import Any

from jaxres.formats.common.reading import Module
from jaxres.formats.torch.pickles import Inert
from jaxres.formats.torch.plain_data import fields

_DEEPEST, _MOST, _AROUND, _LONGEST_NAME = 32, 20_000, 3, 1000
_SETTINGS = (
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "padding_mode",
    "ceil_mode",
    "eps",
    "negative_slope",
)


def described(root: Any) -> dict[str, Module]:
    """By the name under which its tensors are listed, in the order in which they were made."""
    steps = itertools.islice(_walk(root, "", 0, _AROUND), _MOST)
    return {name: module for name, module in steps if module}


def _walk(node: Any, name: str, depth: int, around: int) -> Iterator[tuple[str, Module | None]]:
    """`around` is how many more containers may stand around the outermost module."""
    own = fields(node) if depth < _DEEPEST and len(name) < _LONGEST_NAME else {}
    if isinstance(node, Inert) and "_modules" in own:
        yield name, Module(node.name, {key: own[key] for key in _SETTINGS if _is_plain(own.get(key))})
        own, around = fields(own["_modules"]), 1
    else:
        yield name, None
    for key, child in own.items() if around else ():
        if isinstance(child, Inert | dict):
            yield from _walk(child, f"{name}.{key}" if name else key, depth + 1, around - 1)


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) and len(value) == 2 else [value]
    return all(
        isinstance(item, str) or (isinstance(item, int | float) and 0 <= item < 1000) for item in items
    )
