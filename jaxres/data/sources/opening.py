"""Opening any DATA."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from jaxres import console
from jaxres.data.dataset import Dataset
from jaxres.data.sources import folders, lists, mask_layouts, objects, tfds
from jaxres.data.sources.columns import Parser
from jaxres.data.sources.streams import Stream
from jaxres.errors import JaxresError, some
from jaxres.settings import DataOptions

Splits = dict[str, Callable[[], Dataset]]
"""What reads each of "train", "val" and "test"; or, under "", all of a set that has no splits."""


def open_data(data: Any, options: DataOptions, parser: Parser) -> Splits | Stream:
    """The splits of a folder, a list, a TFDS set or a Python object; or a stream of batches."""
    if isinstance(data, str) and data.lower().startswith(tfds.PREFIX):
        return tfds.open_splits(data, options)
    if isinstance(data, str | os.PathLike):
        path = folders.existing(data)
        if not path.is_dir():
            return {split: _given(dataset) for split, dataset in lists.read(path, options, parser).items()}
        if masked := mask_layouts.splits(path, options):
            return masked
        parts = folders.splits(path)
        if parts and (beside := folders.beside(path, parts)):
            console.say(f"Ignoring the folders beside {next(iter(parts.values()))}: {some(beside)}.")
        return {split: functools.partial(folders.read, part) for split, part in (parts or {"": path}).items()}
    data = objects.without_pandas(data, options, parser.usual_columns)
    if objects.is_indexable(data):
        return {"": _given(parser.parse(*objects.read(data, options, parser.usual_columns)))}
    if isinstance(data, Iterable):
        return Stream(data, parser.kind_of_batch)
    raise JaxresError(f"Data cannot be a {type(data).__name__}. {objects.KINDS}")


def _given(dataset: Dataset) -> Callable[[], Dataset]:
    return lambda: dataset
