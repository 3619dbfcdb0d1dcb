"""The classes in a table's label cells."""

import collections
import re
import unicodedata
from collections.abc import Collection

from jaxres.surgery import classes as class_names

Cell = str | tuple[str, ...]

_BLANK = {"", "#n/a", "n/a", "nan", "<na>", "null", "\\n"}
_LISTED = re.compile(r"[\[({].*[\])}]", re.DOTALL)
_FLAG = re.compile(r"(-1|0|1)(\.0*)?")


def is_blank(cell: Cell) -> bool:
    """Whether a cell is empty, or is what a spreadsheet, pandas or a database writes for that."""
    return not cell or (isinstance(cell, str) and cell.casefold() in _BLANK)


def classes_in(
    cells: Collection[Cell], several: bool | None, spaced: bool | None, known: Collection[str]
) -> dict[Cell, tuple[str, ...]]:
    """The classes in each distinct cell.

    Args:
        cells: texts, or names that are already parted.
        several: whether an image may have several classes, if the user has said.
        spaced: whether the rest of the table suggests that spaces part classes, or that they do not.
        known: the training classes, if these are other data's cells.
    """
    texts = [cell for cell in cells if isinstance(cell, str) and not is_blank(cell)]
    found = dict(zip(texts, _parted(texts, several, spaced, known), strict=True))
    return {cell: tuple(map(_name, found.get(cell, ()) if isinstance(cell, str) else cell)) for cell in cells}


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


def _name(label: str) -> str:
    """A spreadsheet or pandas writes the class 3 as 3.0, or as 3,0."""
    return unicodedata.normalize("NFC", re.sub(r"^(\d+)[.,]0+$", r"\1", label))
