"""The classes in a column of labels: a table's cells, or a program's values."""

import collections
import re
import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxres import console
from jaxres.data.dataset import Dataset
from jaxres.data.sources.classified import Classified, label_rows
from jaxres.data.sources.columns import Column
from jaxres.errors import JaxresError, brief, some
from jaxres.surgery import classes as class_names

Cell = str | tuple[str, ...]

_BLANK = {"", "#n/a", "n/a", "nan", "<na>", "null", "\\n"}
_LISTED = re.compile(r"[\[({].*[\])}]", re.DOTALL)
FLAGS = dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True) | dict.fromkeys(
    ("0", "0.0", "0,0", "-1", "-1.0", "-1,0", "false", "no"), False
)
"""What a column for one class holds."""
_FLAG = re.compile(r"(-1|0|1)(\.0*)?")


def is_blank(cell: Cell) -> bool:
    """Whether a cell is empty, or is what a spreadsheet, pandas or a database writes for that."""
    return not cell or (isinstance(cell, str) and cell.casefold() in _BLANK)


def is_missing(cell: Any) -> bool:
    """As `is_blank`, for a table's cell or a program's value."""
    if isinstance(cell, str):
        return is_blank(cell)
    return (
        cell is None
        or type(cell).__name__ == "NAType"
        or (isinstance(cell, float | np.floating) and np.isnan(cell))
    )


def is_number_or_flag(text: str) -> bool:
    """Whether a class is a number, or a word for yes or no."""
    return bool(re.fullmatch(r"[+-]?\d+([.,]0+)?|true|false|yes|no", text, re.IGNORECASE))


def are_flags(column: Collection[Cell]) -> bool:
    """Whether all cells are empty, or say yes or no."""
    return all(isinstance(cell, str) and (is_blank(cell) or cell.casefold() in FLAGS) for cell in column)


def words(name: str) -> list[str]:
    """The words of a column's name, in lower case."""
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def classified(images: Dataset, column: Column, several: bool | None, known: Collection[str]) -> Classified:
    """The images with the classes of a column.

    Args:
        images: without labels.
        column: their labels.
        several: whether an image may have several classes, if the user has said.
        known: the training classes, if these are other data's cells. Such a name is never parted.
    """
    if column.lines is None:
        labels, classes = _of_values(column.cells, list(column.classes))
    else:
        labels, classes = _of_texts(images.origin, column, several, known)
    return Classified(
        images.origin, images.names, images.fetch, labels, classes, declared=True, groups=images.groups
    )


def _of_values(given: Any, known: list[str]) -> tuple[np.ndarray, list[str]]:
    if not hasattr(given, "shape") and len(given) and isinstance(given[0], list | tuple | set):
        lengths, values = {len(own) for own in given}, {value for own in given for value in own}
        if len(lengths) > 1 or not values <= {0, 1}:  # Each image's classes, and not rows of flags.
            flat, classes = _of_values(np.array([value for own in given for value in own]), known)
            return label_rows(np.split(flat, np.cumsum([len(own) for own in given])[:-1])), classes
    try:
        labels = np.asarray(given)
    except ValueError as error:
        raise JaxresError(f"The labels differ in shape ({brief(error)}). Give one for each image.") from error
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim > 1:
        if labels.ndim != 2 or not np.isin(labels, (0, 1)).all():
            raise JaxresError(
                f"The labels are {labels.dtype} {labels.shape}. Give a class for each image, or a row with a 0 or a 1 "
                "for each class."
            )
        rows = label_rows([np.flatnonzero(row).tolist() for row in labels])
        one_hot = rows.shape[1] == 1 and (rows >= 0).all()
        return rows[:, 0] if one_hot else rows, known or [str(index) for index in range(labels.shape[1])]
    if labels.dtype.kind in "OU" and (blank := [i for i, own in enumerate(given) if is_missing(own)]):
        raise JaxresError(f"The images {some(list(map(str, blank)))} have no label. Leave them out.")
    if labels.dtype.kind in "fb":
        if not np.isfinite(labels).all():
            raise JaxresError("Some labels are NaN. Give each image a class number or a name.")
        labels = labels if (labels % 1).any() else labels.astype(np.int64)
    if known and len(labels) and labels.dtype.kind in "iu" and 0 <= labels.min() <= labels.max() < len(known):
        return labels.astype(np.int32), known
    distinct, inverse = np.unique(labels.astype(str), return_inverse=True)
    classes = class_names.in_order(distinct.tolist())
    places = {name: index for index, name in enumerate(classes)}
    return np.array([places[name] for name in distinct], np.int32)[inverse], classes


def _of_texts(
    path: str, column: Column, several: bool | None, known: Collection[str]
) -> tuple[np.ndarray, list[str]]:
    counts = collections.Counter(column.cells)
    texts = [cell for cell in counts if isinstance(cell, str) and not is_blank(cell) and cell != "[]"]
    parted = dict(zip(texts, _parted(texts, several, column.spaced, known), strict=True))
    parts = {
        cell: tuple(map(class_name, parted.get(cell, ()) if isinstance(cell, str) else cell))
        for cell in counts
    }
    if several is None and any(len(names) > 1 for names in parts.values()):
        example = next(names for names in parts.values() if len(names) > 1)
        console.say(
            f"An image of {path} may have several classes, such as {some(list(example))}. "
            "If each label is one class, pass --no-multi-label."
        )
        several = True
    if not several and (odd := {cell for cell, names in parts.items() if len(names) != 1}):
        lines = [
            str(line) for line, cell in zip(column.lines or (), column.cells, strict=True) if cell in odd
        ]
        raise JaxresError(
            f"{path} does not give exactly one label on line{'s' * (len(lines) > 1)} {some(lines, 20)}. "
            "Correct or remove them; if an image may have any number of classes, pass --multi-label."
        )

    # "Cat" and "cat" are one class, which keeps its commonest spelling.
    spelling: dict[str, str] = {}
    for cell, _ in counts.most_common():
        for name in parts[cell]:
            spelling.setdefault(name.casefold(), name)
    classes = class_names.in_order(list(spelling.values()))
    if doubtful := [name for name in classes if name in ("NA", "-1", "?")]:
        console.say(
            f"{path} has the class {some(doubtful)}. If that marks a missing label, remove those lines."
        )
    places = {name.casefold(): index for index, name in enumerate(classes)}
    rows = label_rows([[places[name.casefold()] for name in parts[cell]] for cell in counts])
    row_of = {cell: index for index, cell in enumerate(counts)}
    labels = rows[np.fromiter(map(row_of.__getitem__, column.cells), np.int32, len(column.cells))]
    return labels if several else labels[:, 0], classes


def _parted(
    texts: list[str], several: bool | None, spaced: bool | None, known: Collection[str]
) -> list[list[str]]:
    whole = [[text] for text in texts]
    if all(text in known or re.fullmatch(r"\d+([.,]0+)?", text) for text in texts):
        return whole
    rows = [re.split(r"[\s,;|]+", text.strip("[]() ")) for text in texts]
    if all(len(row) == len(rows[0]) > 1 and all(map(_FLAG.fullmatch, row)) for row in rows):
        return [[str(place) for place, flag in enumerate(row) if float(flag) > 0] for row in rows]
    if all(map(_LISTED.fullmatch, texts)):
        return [_items(text[1:-1]) for text in texts]
    if several is False:
        return whole

    alone = {*texts, *known}
    for separator in ("[;|]", ",", *[r"\s"] * (spaced is not False)):
        parts = [_split(text, separator) for text in texts]
        parted = [names for text, names in zip(texts, parts, strict=True) if re.search(separator, text)]
        if separator == r"\s" and spaced:  # Tags seldom stand alone, but each occurs in many cells.
            uses = collections.Counter(name for names in parts for name in names)
            alone |= {name for name, count in uses.items() if count > 1}
        # "hot dog" beside "hot" and "dog" proves little, so most such cells must be made of known classes.
        plain = sum(all(name in alone or class_names.is_number(name) for name in names) for names in parted)
        if parted and (several or separator == "[;|]" or 2 * plain > len(parted)):
            return parts
    return whole


def _split(text: str, separator: str) -> list[str]:
    return [name for part in re.split(separator, text) if (name := part.strip(" '\""))]


def _items(inside: str) -> list[str]:
    """Of a list as Python, numpy or JSON prints it."""
    quoted = [single or double for single, double in re.findall(r"""'([^']*)'|"([^"]*)\"""", inside)]
    return quoted or _split(inside, "," if "," in inside or not inside.strip()[:1].isdigit() else r"\s")


def class_name(label: str) -> str:
    """A spreadsheet or pandas writes the class 3 as 3.0, or as 3,0."""
    return unicodedata.normalize("NFC", re.sub(r"^(-?\d+)[.,]0+$", r"\1", label))
