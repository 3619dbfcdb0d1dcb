"""The numbers in a column of labels, and whether they are quantities or only name classes."""

import itertools
import re
from collections.abc import Collection
from typing import Any, Literal

import numpy as np

from jaxres import console
from jaxres.data.sources import cells
from jaxres.data.sources.columns import Column
from jaxres.errors import JaxresError, brief, some

Evidence = Literal["classes", "quantities", "either"]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[+-]?(\d+),(\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}((,\d{3})+\.\d+|([. ]\d{3})+,\d+|(\.\d{3}){2,})")
_WITH_UNIT = re.compile(r"[$€£]?[+-]?\d+[.,]\d+\s*[^\W\d]{0,3}[%°$€£]?")
_CLASS_WORDS = {"class", "classes", "category", "id", "index", "idx", "group", "bin", "type", "code", "tags"}
_QUANTITY_WORDS = {
    *("age", "year", "years", "month", "months", "day", "days", "hours", "minutes", "seconds", "duration"),
    *("count", "amount", "score", "rating", "price", "percent", "temperature", "speed"),
    *("weight", "mass", "height", "width", "length", "depth", "size", "area", "volume", "distance", "radius"),
    *("angle", "rotation", "degrees", "kg", "cm", "mm", "px"),
}
_FEW = 10
"""Up to this many different whole numbers are classes, unless the column's name says otherwise."""
_DENSE = 0.9
"""Class numbers start at 0 or 1, and nearly all of them occur."""


def evidence(column: Column) -> Evidence:
    """Fractions are quantities. Whole numbers are classes, unless they look like ages or counts do."""
    if column.classes:
        return "classes"
    if column.lines is None:
        return _of_values(column)
    texts = {cell for cell in set(column.cells) if not is_missing(cell)}
    if not texts or not all(isinstance(text, str) for text in texts):
        return "classes"
    if _has_decimal_commas(texts) and not all(map(str.isdigit, map(cells.class_name, texts))):
        return _of_commas(texts, column.name)
    rows = [_row(text) for text in texts]
    found = [row for row in rows if row]
    widths = {len(row) for row in found}
    if 2 * len(found) > len(rows) and any(value % 1 for row in found for value in row):
        return "quantities"  # Reading them names the cells that are no numbers.
    if len(found) == len(rows) and len(widths) == 1:
        return _of_whole(np.array(found), column.name)
    measured = sum(bool(_WITH_UNIT.fullmatch(text) or _GROUPED.fullmatch(text)) for text in texts)
    return "quantities" if len(texts) > _FEW and 2 * measured > len(texts) else "classes"


def is_missing(cell: Any) -> bool:
    """Whether a cell that should hold a number says that there is none."""
    return cells.is_missing(cell) or (isinstance(cell, str) and cell.casefold() in ("na", "?", "-", "none"))


def read(origin: str, column: Column) -> np.ndarray:
    """A row of one number or several for each image, with NaN where the label is missing."""
    if column.lines is None:
        try:
            values = _as_array(column.cells)
        except (TypeError, ValueError) as error:
            raise JaxresError(
                f"The labels of {origin} are not numbers ({brief(error)}). Give each image the same count of them."
            ) from error
        if values.ndim > 2 or np.isinf(values).any():
            raise JaxresError(
                f"The labels of {origin} must be finite, with one number or one row for each image."
            )
        return values.reshape(len(values), -1)

    texts = {text for text in set(column.cells) if not is_missing(text)}
    commas = sorted(text for text in texts if isinstance(text, str) and "," in text)
    grouped = [text for text in texts if isinstance(text, str) and _GROUPED.fullmatch(text)]
    if grouped or (commas and all(map(_MAYBE_GROUPED.fullmatch, commas))):
        raise JaxresError(
            f"{origin} has numbers such as {min(grouped or commas)}, which may have a separator of thousands. "
            "Save them without one, and with a decimal point."
        )
    decimal_comma = _has_decimal_commas(texts)
    if decimal_comma:
        console.say(f"The commas in {origin} are decimal marks, as in {commas[0]}.")
    rows = {text: _row(str(text).replace(",", ".") if decimal_comma else str(text)) for text in texts}
    width = int(np.bincount([len(row) for row in rows.values() if row] or [1]).argmax())
    lines = zip(column.lines, column.cells, strict=True)
    if odd := [f"line {line}: {cell}" for line, cell in lines if cell in rows and len(rows[cell]) != width]:
        raise JaxresError(
            f"{origin} should have {'a number' if width == 1 else f'{width} numbers'} in each cell of "
            f"{column.name or 'its labels'}, but has {some(odd)}. Correct them, and leave out any units; if the "
            "labels are classes, pass --task classification."
        )
    return np.array([rows.get(cell, [np.nan] * width) for cell in column.cells], np.float64).reshape(
        -1, width
    )


def _row(text: str) -> list[float]:
    """The numbers of a cell such as `3.5`, `0.2 0.7` or `(0.2, 0.7)`; none if it holds anything else."""
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1]
    parts = re.split(r"[\s,;|]+", text.strip().replace("\N{MINUS SIGN}", "-"))
    return [float(part) for part in parts] if all(map(_NUMBER.fullmatch, parts)) else []


def _has_decimal_commas(texts: Collection[Any]) -> bool:
    marked = [text for text in map(str, texts) if "," in text or "." in text]
    return bool(marked) and all(map(_WITH_COMMA.fullmatch, marked))


def _of_commas(texts: Collection[str], name: str) -> Evidence:
    """`3,5` is a fraction in much of the world, but may also be the classes 3 and 5."""
    pairs = [(match[1], match[2]) for match in map(_WITH_COMMA.fullmatch, texts) if match]
    alone = {left for left, _ in pairs}.union(texts)
    never_classes = any(left == right or (right[0] == "0" and len(right) > 1) for left, right in pairs)
    unseen = len(pairs) > _FEW and 2 * sum(right not in alone for _, right in pairs) > len(pairs)
    ascending = all(int(left) < int(right) for left, right in pairs)
    if (
        never_classes
        or _names_a_quantity(name)
        or (unseen and not ascending)
        or any(t[0] == "-" for t in texts)
    ):
        return "quantities"
    return "classes" if ascending and not unseen else "either"


def _of_values(column: Column) -> Evidence:
    try:
        values = _as_array(column.cells)
    except (TypeError, ValueError):
        return "classes"
    if any(isinstance(cell, str | bytes) for cell in itertools.islice(column.cells, 100)):
        return "classes"  # A program that writes "1.5" as text means a name.
    finite = values[np.isfinite(values)]
    is_matrix = getattr(column.cells, "ndim", 1) == 2 and values.shape[1] > 1
    if (finite % 1).any() or (is_matrix and not np.isin(finite, (0, 1)).all()):
        return "quantities"
    return _of_whole(finite, column.name)


def _of_whole(values: np.ndarray, name: str) -> Evidence:
    distinct = np.unique(values)
    if len(distinct) < 3 or _CLASS_WORDS.intersection(cells.words(name)):
        return "classes"
    if _names_a_quantity(name):
        return "either"
    numbered = distinct[0] in (0, 1) and len(distinct) >= _DENSE * distinct[-1]
    return "classes" if numbered or len(distinct) <= _FEW else "either"


def _names_a_quantity(name: str) -> bool:
    words = cells.words(name)
    return bool(_QUANTITY_WORDS.intersection(words)) and not _CLASS_WORDS.intersection(words)


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple):  # None and pandas' NA stand for a whole row.
        shape = next((np.shape(value) for value in values if not cells.is_missing(value)), ())
        values = [np.full(shape, np.nan) if cells.is_missing(value) else value for value in values]
    return np.asarray(values, np.float64)
