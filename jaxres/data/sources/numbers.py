"""The numbers in a column of labels, and whether they are quantities or only name classes."""

import collections
import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any, Literal

import numpy as np

from jaxres.data import account
from jaxres.data.sources import cells
from jaxres.data.sources.columns import Column
from jaxres.errors import JaxresError, brief, some

Evidence = Literal["classes", "quantities", "either"]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[+-]?(\d+),(\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}((,\d{3})+\.\d+|([. ]\d{3})+,\d+|(\.\d{3}){2,}|([\xa0\u202f']\d{3})+([.,]\d+)?| 0\d\d(\.\d+)?)"
)
_WITH_UNIT = re.compile(r"([$€£]?)[+-]?\d+(?:[.,]\d+)?\s*([^\W\d]{0,6}[%°$€£]?)")
_CLASS_WORDS = {"class", "classes", "category", "id", "index", "idx", "group", "bin", "type", "code", "tags"}
_QUANTITY_WORDS = {
    *(
        "age",
        "ages",
        "boneage",
        "year",
        "years",
        "month",
        "months",
        "day",
        "days",
        "hours",
        "minutes",
        "seconds",
        "duration",
    ),
    *("count", "amount", "score", "rating", "price", "percent", "temperature", "speed"),
    *("weight", "mass", "height", "width", "length", "depth", "size", "area", "volume", "distance", "radius"),
    *("angle", "rotation", "degrees", "kg", "cm", "mm", "px"),
}
_COORDINATES = re.compile(r"c?[xyz](\d*|min|max)|left|right|top|bottom|row|col|column")
_POINT_WORDS = {"point", "xy", "position", "location", "center", "centre", "coordinates", "box", "bbox"}
_FEW = 10
"""Up to this many different whole numbers are classes, unless the column's name says otherwise."""
_DENSE = 0.9
"""Class numbers start at 0 or 1, and nearly all of them occur."""


def evidence(column: Column, among_others: bool = False) -> Evidence:
    """Fractions are quantities. Whole numbers are classes, unless they look like ages, counts or pixels do."""
    if column.classes:
        return "classes"
    # Alone, a column called y is the usual name of the labels.
    is_coordinate = among_others and any(map(_COORDINATES.fullmatch, cells.words(column.name)))
    named = is_coordinate or _names_a_quantity(column.name)
    if column.lines is None:
        return _of_values(column, named)
    texts = {cell for cell in set(column.cells) if not is_missing(cell)}
    if (
        not texts
        or not all(isinstance(text, str) for text in texts)
        or cells.are_ranges(texts, len(column.cells))
    ):
        return "classes"
    if _has_decimal_commas(texts, column.name) and not all(map(str.isdigit, map(cells.class_name, texts))):
        return _of_commas(texts, named)
    rows = [row for text in texts if (row := _row(text))]
    if 2 * len(rows) > len(texts):  # Reading them as numbers names the cells that are none.
        if any(value % 1 for row in rows for value in row):
            return "quantities"
        if len(set(map(len, rows))) == 1:
            return _of_whole(np.array(rows), column.name, named)
    units = collections.Counter(match.groups() for match in map(_WITH_UNIT.fullmatch, texts) if match)
    del units["", ""]
    measured = max(units.values(), default=0) + sum(bool(_GROUPED.fullmatch(text)) for text in texts)
    return "either" if len(texts) > (2 if named else _FEW) and 2 * measured > len(texts) else "classes"


def could_be_quantities(column: Column) -> bool:
    """Whether these are whole numbers, some of them over 10, under a name that does not call them classes."""
    if column.classes or _CLASS_WORDS.intersection(cells.words(column.name)) or np.ndim(column.cells[0]):
        return False
    texts = {cells.class_name(str(cell)) for cell in column.cells if not is_missing(cell)}
    if len(texts) < 3 or not all(map(str.isdecimal, texts)):
        return False
    return max(map(int, texts)) > _FEW


def are_many(labels: Iterable[Any]) -> bool:
    """Whether each label is one number, and more than two different ones occur."""
    texts = {str(label).strip() for label in labels if not is_missing(label)}
    return all(map(_NUMBER.fullmatch, texts)) and len(set(map(float, texts))) > 2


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
    unclear = _has_decimal_commas(texts, column.name) and all(map(_MAYBE_GROUPED.fullmatch, commas))
    if grouped or unclear:
        raise JaxresError(
            f"{origin} has numbers such as {min(grouped or commas)}, which may have a separator of thousands. "
            "Save them without one, and with a decimal point."
        )
    decimal_comma = _has_decimal_commas(texts, column.name)
    if decimal_comma:
        account.note("Labels", f"the commas in {origin} are decimal marks, as in {commas[0]}")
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


def _has_decimal_commas(texts: Collection[Any], name: str) -> bool:
    if _POINT_WORDS.intersection(cells.words(name)):
        return False
    marked = [text for text in map(str, texts) if "," in text or "." in text]
    return bool(marked) and all(map(_WITH_COMMA.fullmatch, marked))


def _of_commas(texts: Collection[str], named: bool) -> Evidence:
    """`3,5` is a fraction in much of the world, but may also be the classes 3 and 5."""
    pairs = [(match[1], match[2]) for match in map(_WITH_COMMA.fullmatch, texts) if match]
    alone = {left for left, _ in pairs}.union(texts)
    never_classes = any(left == right or (right[0] == "0" and len(right) > 1) for left, right in pairs)
    mostly_new = 2 * sum(right not in alone for _, right in pairs) > len(pairs)
    unseen = len(pairs) > _FEW and mostly_new
    ascending = all(int(left) < int(right) for left, right in pairs)
    if never_classes or named or (unseen and not ascending) or any(t[0] == "-" for t in texts):
        return "quantities"
    # 1,5 and 2,5 are more likely half steps than classes that come only with the class 5.
    are_steps = {right for _, right in pairs} <= {"0", "5", "25", "50", "75"}
    return "classes" if ascending and not mostly_new and not are_steps else "either"


def _of_values(column: Column, named: bool) -> Evidence:
    try:
        values = _as_array(column.cells)
    except (TypeError, ValueError):
        return "classes"
    if any(
        isinstance(cell, str | bytes) and not is_missing(cell) for cell in itertools.islice(column.cells, 100)
    ):
        return "classes"  # A program that writes "1.5" as text means a name.
    rows = values.reshape(len(values), -1)
    rows = rows[np.isfinite(rows).all(1)]
    is_matrix = (
        getattr(column.cells, "ndim", 1) == 2 and rows.shape[1] > 1
    )  # A list of lists may list classes.
    if (values[np.isfinite(values)] % 1).any() or (is_matrix and not np.isin(rows, (0, 1)).all()):
        return "quantities"
    return _of_whole(rows, column.name, named)


def _of_whole(rows: np.ndarray, name: str, named: bool) -> Evidence:
    """`named` says that the name is that of a quantity. Rows of one length may be points, or each image's classes."""
    distinct = np.unique(rows)
    if len(distinct) < 3 or _CLASS_WORDS.intersection(cells.words(name)):
        return "classes"
    numbered = rows.shape[1] == 1 and distinct[0] in (0, 1) and len(distinct) >= _DENSE * distinct[-1]
    return "classes" if not named and (numbered or len(distinct) <= _FEW) else "either"


def _names_a_quantity(name: str) -> bool:
    words = cells.words(name)
    return bool((_QUANTITY_WORDS | _POINT_WORDS).intersection(words)) and not _CLASS_WORDS.intersection(words)


def _as_array(values: Any) -> np.ndarray:
    if (
        isinstance(values, list | tuple) or getattr(values, "dtype", None) == "O"
    ):  # None stands for a whole row.
        shape = next((np.shape(value) for value in values if not is_missing(value)), ())
        values = [np.full(shape, np.nan) if is_missing(value) else value for value in values]
    return np.asarray(values, np.float64)
