"""A table of any format, as columns of text."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxres.data.sources.cells import words
from jaxres.errors import JaxresError, some, suggestion

LABEL_NAMES = (
    ("label", "labels"),
    ("class", "classes", "class name", "classname", "label name", "category", "target", "tags"),
    ("class id", "label id", "category id", "class index", "y"),
)
"""What a column of labels is called, the likeliest first."""
FILE_WORDS = {"path", "filepath", "file", "filename", "fname", "image", "img", "imagepath"}
PATH_WORDS = FILE_WORDS | {"id", "name"}


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The rows of data, before it is known what each column is for. Columns go by their place.

    Attributes:
        origin: where it is, for messages.
        header: each column's name, or "".
        columns: each column's cells. A cell is a text or, where the format has lists, a tuple of names.
        lines: each row's line number, or its number where the format has no lines.
        classes: for a column of class numbers, the names that the file states.
    """

    origin: str
    header: list[str]
    columns: list[list[Any]]
    lines: Sequence[int]
    classes: Mapping[int, Sequence[str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def names(self) -> list[str]:
        """The header in plain words: `patient id` for `PatientID`."""
        return list(map(plain, self.header))

    @functools.cached_property
    def _distinct(self) -> dict[int, set[Any]]:
        return {}

    def values(self, place: int) -> set[Any]:
        """A column's different cells."""
        if place not in self._distinct:
            self._distinct[place] = set(self.columns[place])
        return self._distinct[place]

    def title(self, place: int) -> str:
        """A column's name for a message."""
        return self.header[place] or f"column {place + 1}"

    def titles(self, places: Iterable[int]) -> str:
        """Several of those."""
        return some([self.title(place) for place in places], 10)

    def is_index(self, place: int) -> bool:
        """pandas writes its index as a column without a name, and calls it "Unnamed: 0" the next time."""
        name = self.header[place]
        return name.startswith("Unnamed: ") or (not place and not name and any(self.header))

    def is_label(self, place: int) -> bool:
        """Whether a column has one of the usual names of labels."""
        return any(self.names[place] in names for names in LABEL_NAMES)

    def find(self, name: str, flag: str) -> int:
        """The column that an option names, by its name or by its number from 1."""
        for header, wanted in ((self.header, name), (self.names, plain(name))):
            if wanted and header.count(wanted) > 1:
                raise JaxresError(f"{self.origin} has several columns '{name}'. Give {flag} a number from 1.")
            if wanted and wanted in header:
                return header.index(wanted)
        if name.isdecimal() and 1 <= int(name) <= len(self.header):
            return int(name) - 1
        known = f"one of {some(list(filter(None, self.header)), 10)}, or " if any(self.header) else ""
        raise JaxresError(
            f"{self.origin} has no column '{name}'.{suggestion(name, self.header)} "
            f"Give {flag} {known}a number from 1."
        )


def joined(origin: str, tables: Sequence[Table], splits: Sequence[str] | None) -> Table:
    """The rows of several tables, whose columns are matched by name, and a column with each table's part."""
    keys = [[name or place for place, name in enumerate(own.header)] for own in tables]
    names = list(dict.fromkeys(key for own in keys for key in own))
    columns: list[list[Any]] = [[] for _ in names]
    classes: dict[int, Sequence[str]] = {}
    for table, own in zip(tables, keys, strict=True):
        if len(set(own)) < len(own):
            raise JaxresError(f"{table.origin} has two columns of one name. Rename one.")
        for place, name in enumerate(names):
            columns[place] += table.columns[own.index(name)] if name in own else [""] * len(table.lines)
        for place, stated in table.classes.items():
            if classes.setdefault(names.index(own[place]), stated) != stated:
                raise JaxresError(
                    f"The files of {origin} name different classes. Keep those of one set together."
                )
    header = [name if isinstance(name, str) else "" for name in names]
    if splits:
        header.append("split")
        columns.append([split for table, split in zip(tables, splits, strict=True) for _ in table.lines])
    return Table(origin, header, columns, [line for table in tables for line in table.lines], classes)


def plain(name: str) -> str:
    """A column's name in plain words."""
    return " ".join(words(name))


def names_paths(name: str) -> bool:
    """Whether a column's name speaks of files or ids."""
    named = set(words(name))
    return bool(named & PATH_WORDS) and not named & {"class", "label", "category"}
