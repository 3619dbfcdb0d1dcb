"""The parts and the groups of a program's data that has named columns, such as a DataFrame."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxres.data.dataset import Dataset
from jaxres.data.sources import group_column, lists, numbers, objects, records, roles, split_column
from jaxres.data.sources.columns import Parser
from jaxres.errors import JaxresError
from jaxres.settings import DataOptions


def read(given: Any, data: Any, options: DataOptions, parser: Parser) -> dict[str, Dataset]:
    """The images by split, or under "". `data` has the images and labels of `given`, which may have more columns."""
    images, labels = objects.read(data, options, parser.usual_columns)
    columns = {name: own for name, own in _columns(given).items() if _is_plain(own, len(images))}
    table = records.as_table(images.origin, columns, range(len(images)))
    # Each column of a dict of labels gets a head, unless an option or a name such as "label" says otherwise.
    is_chosen = bool(options.label_column) or not any(map(table.is_label, range(len(columns))))
    taken = {options.path_column, *(own.name for own in labels if is_chosen or len(labels) == 1)}
    free = [
        place
        for place, name in enumerate(table.header)
        if name not in taken or (name == "split" and not options.label_column)
    ]
    split = split_column.find(table, free)
    groups = group_column.find(table, free, options.group_column, not parser.is_for_validation)
    used = {table.header[place] for place in (*groups, split) if place is not None}
    labels = [own for own in labels if own.name not in used] or labels
    if not used:
        return {"": parser.parse(images, labels)}
    entries = roles.Entries(
        table.lines,
        list(images.names),
        labels,
        None if split is None else split_column.read(table, split, options.skip_missing),
        group_column.read(
            table,
            groups,
            [
                table.columns[i]
                for i, name in enumerate(table.header)
                if table.is_label(i) or name == labels[0].name
            ],
            bool(options.group_column),
        ),
    )
    return lists.labelled(images.origin, roles.with_labels(entries, images.origin), images.fetch, parser)


def refuse_groups(origin: str, options: DataOptions, parser: Parser) -> None:
    """Refuses `--group-column` for data that has no columns."""
    if (options.group_column or "none").casefold() != "none" and not parser.is_for_validation:
        raise JaxresError(
            f"{origin} has no columns for --group-column. Give a table with each image's path, label and "
            f"{options.group_column}."
        )


def _columns(data: Any) -> Mapping[Any, Any]:
    """Of a DataFrame, a dict, Hugging Face's set, a list of dicts, or a pair whose labels are one of those."""
    if isinstance(data, Mapping) or hasattr(data, "iloc"):
        return {} if getattr(data, "ndim", 2) == 1 else dict(data.items())
    if isinstance(getattr(data, "column_names", None), list):
        return {name: data[name] for name, value in data[0].items() if np.isscalar(value) or value is None}
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return {name: [row.get(name) for row in data] for name in data[0]}
    if isinstance(data, list | tuple) and len(data) == 2 and not isinstance(data[1], tuple):
        return _columns(data[1])
    return {}


def _is_plain(column: Any, count: int) -> bool:
    """Whether it has a text or a number for each image."""
    if not hasattr(column, "__len__") or isinstance(column, str) or len(column) != count:
        return False
    first = next(iter(column))
    return not isinstance(first, bytes) and (np.isscalar(first) or numbers.is_missing(first))
