"""Opening any DATA."""

import functools
import os
from collections.abc import Callable, Collection, Iterable
from typing import Any

from jaxres import console
from jaxres.data import folders, lists, mask_layouts, objects, tfds
from jaxres.data.examples import Examples
from jaxres.data.streams import Stream
from jaxres.errors import JaxresError, some
from jaxres.settings import Layout

Splits = dict[str, Callable[[], Examples]]
"""What reads each of "train", "val" and "test"; or, under "", all of a set that has no splits."""


def open_data(data: Any, layout: Layout, known: Collection[str] = ()) -> Splits | Stream:
    """The splits of a folder, a list, a TFDS set or a Python object; or a stream of batches."""
    if isinstance(data, str) and data.lower().startswith(tfds.PREFIX):
        return tfds.open_splits(data, layout)
    if isinstance(data, str | os.PathLike):
        path = folders.existing(data)
        if not path.is_dir():
            return {split: _given(examples) for split, examples in lists.read(path, layout, known).items()}
        if masked := mask_layouts.splits(path, layout):
            return masked
        parts = folders.splits(path)
        if parts and (beside := folders.beside(path, parts)):
            console.say(f"Ignoring the folders beside {next(iter(parts.values()))}: {some(beside)}.")
        return {split: functools.partial(folders.read, part) for split, part in (parts or {"": path}).items()}
    data = objects.without_pandas(data)
    if objects.is_indexable(data):
        return {"": _given(objects.read(data))}
    if isinstance(data, Iterable):
        return Stream(data, layout.multi_label)
    raise JaxresError(f"Data cannot be a {type(data).__name__}. {objects.KINDS}")


def _given(examples: Examples) -> Callable[[], Examples]:
    return lambda: examples
