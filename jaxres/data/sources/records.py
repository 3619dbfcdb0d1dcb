"""Tables whose cells have types: JSON lines, a JSON array of objects, and a program's columns."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxres import files
from jaxres.data.sources import cells
from jaxres.data.sources.table import Table
from jaxres.errors import JaxresError, brief

SUFFIXES = (".jsonl", ".ndjson", ".json")
_EXAMPLE = 'Give an object for each image, such as {"file_name": "1.jpg", "label": "cat"}.'


def read(path: files.Path) -> Table:
    """Reads a file with an object on each line, or with one array of them."""
    text = files.read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    # An array starts with a bracket, and an indented object with a brace alone.
    is_one_value = bool(lines) and (lines[0][1].lstrip().startswith("[") or lines[0][1].strip() == "{")
    rows = [_parsed(path, *line) for line in ([(1, text)] if is_one_value else lines)]
    if rows and isinstance(rows[0], dict) and {"images", "annotations"} <= rows[0].keys():
        raise coco_refusal(path)
    numbers: Sequence[int] = [number for number, _ in lines]
    if is_one_value and isinstance(rows[0], list):
        rows, numbers = rows[0], range(1, len(rows[0]) + 1)
    elif len(rows) == 1 and path.suffix.lower() == ".json":
        rows = []
    if not rows or not all(isinstance(row, dict) and row for row in rows):
        raise JaxresError(f"{path} lists no images. {_EXAMPLE}")
    keys = dict.fromkeys(key for row in rows for key in row)
    return as_table(str(path), {key: [row.get(key) for row in rows] for key in keys}, numbers)


def coco_refusal(path: files.Path) -> JaxresError:
    """The error for a file of COCO's annotations."""
    return JaxresError(
        f"{path} is in COCO's JSON format, which jaxres does not read. Draw its annotations as PNG masks, as "
        "pycocotools' annToMask does, and put them in masks/ beside images/; or write each image's classes in a CSV."
    )


def as_table(origin: str, columns: Mapping[Any, Iterable[Any]], lines: Sequence[int]) -> Table:
    """These values as the cells of a table."""
    return Table(origin, list(map(str, columns)), [list(map(_cell, own)) for own in columns.values()], lines)


def _parsed(path: files.Path, number: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = number + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", None) or brief(error)
        raise JaxresError(f"Line {line} of {path} is not valid JSON ({reason}). {_EXAMPLE}") from error


def _cell(value: Any) -> cells.Cell:
    if isinstance(value, str):
        return value.strip()
    if cells.is_missing(value):
        return ""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return tuple(value)
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)
