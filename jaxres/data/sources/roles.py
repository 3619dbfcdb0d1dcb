"""What each column of a table is for: files, labels, parts or groups. It is decided from all the rows."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxres.data import account
from jaxres.data.sources import cells, delimited, group_column, split_column
from jaxres.data.sources.columns import Column, Parser
from jaxres.data.sources.table import LABEL_NAMES, Table, plain
from jaxres.errors import JaxresError
from jaxres.settings import DataOptions

_NO_LABELS = {"text", "caption", "captions", "prompt", "objects"}
_AXES = {"x", "y", "z"}


@dataclasses.dataclass(frozen=True)
class Entries:
    """The rows of a table, by what their cells are for.

    Attributes:
        lines: each entry's line number.
        labels: the label columns. Where each class has a column, there is one, of the names of those that are set.
        splits: each entry's "train", "val" or "test", if a column says so.
        groups: each entry's group, if columns say so.
    """

    lines: Sequence[int]
    paths: list[str]
    labels: list[Column]
    splits: np.ndarray | None = None
    groups: np.ndarray | None = None

    def take(self, chosen: np.ndarray) -> "Entries":
        """The entries for which a boolean mask is true."""
        lines, paths = (list(itertools.compress(own, chosen.tolist())) for own in (self.lines, self.paths))
        splits, groups = (None if own is None else own[chosen] for own in (self.splits, self.groups))
        return Entries(lines, paths, [column.take(chosen) for column in self.labels], splits, groups)  # type: ignore[arg-type]


def entries(table: Table, path: int, mask: int | None, options: DataOptions, parser: Parser) -> Entries:
    """The entries, given the places of the images and of any masks."""
    usual = [name for name in parser.usual_columns if plain(name) in table.names]
    if (
        parser.are_flags
        and not isinstance(options.task, dict)
        and not all(cells.are_flags(table.values(table.names.index(plain(name)))) for name in usual)
    ):
        usual = []  # A class may have the name of another column.
    named = [table.find(name, "--label-column") for name in options.label_column or usual]
    if len(set(named)) < len(named):
        raise JaxresError(f"--label-column names a column of {table.origin} twice. Name each once.")
    named = named or ([] if mask is None else [mask])
    free = [
        place
        for place, column in enumerate(table.columns)
        if place != path and place not in named and any(column) and not table.is_index(place)
    ]
    # The only column is the labels, whatever it is called, unless it is called a split.
    is_only = not named and len(free) == 1 and table.names[free[0]] != "split"
    split = None if is_only else split_column.find(table, free)
    free = [place for place in free if place != split]
    groups = group_column.find(table, free, options.group_column, not parser.is_for_validation)
    if not named and (
        empty := [
            i for i, name in enumerate(table.names) if name in LABEL_NAMES[0] and not any(table.columns[i])
        ]
    ):
        raise JaxresError(
            f"{table.title(empty[0])} is empty in {table.origin}. Fill it, or name another with --label-column."
        )
    # Alone beside the paths, a person's id is what is to be learned.
    if named or options.group_column or split is not None or len(groups) < len(free):
        free = [place for place in free if place not in groups]
    else:
        groups = []

    places, are_flags = (
        (named, parser.are_flags and len(named) > 1) if named else _labels(table, free, parser)
    )
    if any(table.header) or len(table.header) > 2:
        unused = [place for place in free if place not in places]
        account.note(
            "Columns",
            f"images in {table.title(path)}; labels in {table.titles(places)}"
            + (f"; not used: {table.titles(unused)}" if unused else ""),
        )
    labels = (
        [_set_flags(table, places)] if are_flags else [_column(table, i, len(places) > 1) for i in places]
    )
    found = Entries(
        table.lines,
        table.columns[path],
        labels,
        None if split is None else split_column.read(table, split, options.skip_missing),
        group_column.read(table, groups, [own.cells for own in labels], bool(options.group_column)),
    )
    return with_labels(found, table.origin)


def with_labels(found: Entries, origin: str) -> Entries:
    """The entries without those in no part, and without a test part that has no labels, as a competition's."""
    if found.splits is None:
        return found
    kept, tests = found.splits != "", found.splits == "test"
    if tests.any() and not tests.all() and all(_is_unlabelled(own, tests) for own in found.labels):
        account.note(
            "Test", f"the {tests.sum():,} test images of {origin} have no labels, so they are not scored"
        )
        kept &= ~tests
    return found if kept.all() else found.take(kept)


def _is_unlabelled(column: Column, tests: np.ndarray) -> bool:
    """Whether the test rows have nothing but marks for a missing label, which no other row has as a class."""
    own: list[Any] = list(itertools.compress(column.cells, tests.tolist()))
    if all(map(cells.is_missing, own)) or all(isinstance(cell, tuple) and not cell for cell in own):
        return True
    mark = str(own[0])
    return (
        cells.class_name(mark).casefold() in ("-1", "?", "na", "none", "unknown", "unlabeled", "unlabelled")
        and set(map(str, own)) == {mark}
        and sum(str(cell) == mark for cell in column.cells) == len(own)
    )


def _labels(table: Table, free: list[int], parser: Parser) -> tuple[list[int], bool]:
    """The label columns, where none is named, and whether each is one class of a single task."""
    if not free:
        named = " If a column holds them, name it with --label-column." if len(table.header) > 2 else ""
        raise JaxresError(f"{table.origin} has paths but no labels. {delimited.EXAMPLE}{named}")
    if len(free) == 1:
        if table.names[free[0]] in _NO_LABELS:
            raise JaxresError(
                f"{table.origin} has only {table.title(free[0])} beside its images, which holds captions or boxes as "
                "a rule. Add a column of labels, or name that one with --label-column."
            )
        return free, False
    all_flags = all(table.header[place] and cells.are_flags(table.values(place)) for place in free)
    # Among three or more columns of flags, "target" is a class like the others.
    for names in LABEL_NAMES[: 1 if all_flags and len(free) > 2 else None]:
        found = [place for place in free if table.names[place] in names]
        if len(found) == 1 and table.names[found[0]] == "y" and "x" in table.names:
            found = free if all(table.names[place] in _AXES for place in free) else []
            if found:
                return found, False
        if len(found) == 1:
            return found, False
        if found:
            break
    if all_flags:
        # -1 beside 0 is a label that is not known, and only a head of its own can leave one out.
        marks = {cells.class_name(cell) for place in free for cell in table.values(place)}
        return free, parser.are_flags or not {"-1", "0"} <= marks
    raise JaxresError(
        f"{table.origin} has several columns that could be the labels: {table.titles(free)}. "
        "Name one with --label-column, or several."
    )


def _column(table: Table, place: int, among_others: bool) -> Column:
    name, column = table.header[place] or (str(place + 1) if among_others else ""), table.columns[place]
    if broken := {cell for cell in table.values(place) if "\n" in cell}:
        line = next(line for line, cell in zip(table.lines, column, strict=True) if cell in broken)
        raise JaxresError(
            f"The label that ends on line {line} of {table.origin} has several lines. Close its quotes, or join them."
        )
    is_plural = not among_others and table.names[place] in ("tags", "labels", "classes")
    return Column(name, column, table.lines, table.classes.get(place, ()), is_plural or None)


def _set_flags(table: Table, places: list[int]) -> Column:
    """One column, with the names of each row's columns that say yes."""
    for place in places:
        if odd := {cell for cell in table.values(place) if not cells.are_flags([cell])}:
            line, cell = next(
                row for row in zip(table.lines, table.columns[place], strict=True) if row[1] in odd
            )
            raise JaxresError(
                f"{table.title(place)} is one class of {table.origin}, so it takes 0 or 1, but line {line} has {cell}. "
                "Correct it, or leave out --task and --multi-label to give each column a head."
            )
    marks = {
        cells.class_name(cell) if not cells.is_blank(cell) else "" for i in places for cell in table.values(i)
    }
    if absent := [mark or "an empty cell" for mark in ("", "-1") if mark in marks]:
        meaning = f"each column is a class, and {' or '.join(absent)} means that it is absent"
        other = " (to leave it out of the loss, name the columns with --label-column, without --task or --multi-label)"
        account.note("Labels", meaning + (other if "0" in marks else ""))
    names = [table.header[place] or str(place + 1) for place in places]
    rows = list(zip(*(table.columns[place] for place in places), strict=True))
    own = {
        row: tuple(name for name, cell in zip(names, row, strict=True) if cells.FLAGS.get(cell.casefold()))
        for row in set(rows)
    }
    return Column("", list(map(own.__getitem__, rows)), table.lines)
