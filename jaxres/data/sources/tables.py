"""Reading a list file, a CSV or a TSV as people save them: which rows are data, and which columns are meant."""

import collections
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxres import files
from jaxres.data import images
from jaxres.data.sources import folders
from jaxres.data.sources.cells import Cell, words
from jaxres.data.sources.columns import Parser
from jaxres.errors import JaxresError, brief, some, suggestion
from jaxres.settings import DataOptions

Row = tuple[int, list[str]]
"""A line number, and that line's cells."""

_LARGEST = 4 << 30
_SAMPLED = 500
_PATH_WORDS = {"path", "filepath", "file", "filename", "fname", "image", "img", "imagepath", "id", "name"}
_LABEL_NAMES = (
    ("label", "labels"),
    ("class", "classes", "class name", "classname", "label name", "category", "target", "tags"),
    ("class id", "label id", "category id", "class index", "y"),
)
_SPLIT_OF = {word: split for split, spellings in folders.SPLITS.items() for word in spellings}
_ENDS_PATH = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, images.SUFFIXES))}))[\"']?(?:\s+(.*))?", re.IGNORECASE
)
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
_SPLIT_MARKS = _SPLIT_OF | {word: "val" if flag else "train" for word, flag in _FLAGS.items() if word}
_EXAMPLE = "Give an image's path and its label on each line, such as `cats/1.jpg 0` or `cats/1.jpg,cat`."


@dataclasses.dataclass
class Table:
    """The entries of a list.

    Attributes:
        lines: each entry's line number.
        labels: the cells of each label column, by its name. Where each class has a column, there is one, of the
            names of those that are set.
        splits: each entry's "train", "val" or "test", if a column says so.
        plural: the header calls the labels "tags" or the like.
    """

    lines: Sequence[int] = ()
    paths: list[str] = dataclasses.field(default_factory=list)
    labels: dict[str, list[Cell]] = dataclasses.field(default_factory=dict)
    splits: list[str] = dataclasses.field(default_factory=list)
    plural: bool = False

    def take(self, chosen: list[bool]) -> "Table":
        """The entries for which `chosen` is true."""
        lines, paths, splits = (
            list(itertools.compress(own, chosen)) for own in (self.lines, self.paths, self.splits)
        )
        labels = {name: list(itertools.compress(own, chosen)) for name, own in self.labels.items()}
        return Table(lines, paths, labels, splits, self.plural)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Columns:
    """Where the data starts, and the places of its cells. `flags` names the columns of single classes."""

    first_line: int
    width: int
    path: int
    labels: dict[int, str]
    flags: dict[int, str]
    split: int | None
    plural: bool


def read(path: files.Path, options: DataOptions, parser: Parser) -> Table:
    """Reads the entries. Titles, a header, comments and empty rows are passed over."""
    text = _text(path)
    head = "".join(
        itertools.islice((line for line in io.StringIO(text[:1_000_000]) if line.strip()), _SAMPLED)
    )
    try:
        separator = _separator(head)
        columns = _columns(
            path, list(itertools.islice(_rows(text[:1_000_000], separator), _SAMPLED)), options, parser
        )
        return _regular(text, separator, columns) or _entries(path, _rows(text, separator), columns)
    except csv.Error as error:
        raise JaxresError(
            f"{path} is not a table ({brief(error)}). Close any open quotes. {_EXAMPLE}"
        ) from error


def _text(path: files.Path) -> str:
    if path.stat().length > _LARGEST:
        raise JaxresError(f"{path} is over 4 GB, too large for a list of images. Check the path.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise JaxresError(f"{path} is a spreadsheet. Save it as CSV, and name that file.")
    if path.suffix.lower() in (".zip", ".gz", ".tgz", ".tar"):
        raise JaxresError(f"{path} is an archive. Unpack it, and name the folder or the list inside.")
    return files.read_text(path).replace("\r\n", "\n").replace("\r", "\n")


def _separator(head: str) -> str:
    """The one that cuts the most lines into an image's name and more. A space stands for a list file."""

    def score(separator: str) -> tuple[int, int]:
        rows = [cells for _, cells in _rows(head, separator) if sum(map(bool, cells)) > 1]
        return sum(any(map(images.is_named, cells)) for cells in rows), len(rows)

    return max("\t,;| ", key=score)


def _rows(text: str, separator: str) -> Iterator[Row]:
    lines = (match[0] for match in re.finditer(".*\n?", text))  # A StringIO would take four bytes a letter.
    if separator == " ":
        rows: Iterable[Row] = enumerate(map(_path_and_label, lines), 1)
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return (row for row in rows if any(row[1]) and not row[1][0].startswith("# "))


def _path_and_label(line: str) -> list[str]:
    """Both may hold spaces, so the path ends with the image's suffix, or else before the last word."""
    cells = line.strip().rsplit(None, 1)
    if cells and not images.is_named(cells[0]) and (match := _ENDS_PATH.fullmatch(line.strip())):
        return [match[1].lstrip("\"'"), (match[2] or "").strip("\"'")]
    return cells


def _plain(name: str) -> str:
    return " ".join(words(name))


def _columns(path: files.Path, rows: list[Row], options: DataOptions, parser: Parser) -> _Columns:
    filled = [row for row in rows if sum(map(bool, row[1])) > 1 or any(map(images.is_named, row[1]))]
    named = collections.Counter(
        i for _, cells in filled for i, cell in enumerate(cells) if images.is_named(cell)
    )
    start = _first_row([cells for _, cells in filled], options.path_column)
    if start >= len(filled):
        raise JaxresError(f"{path} lists no images. {_EXAMPLE}")
    body = [cells for _, cells in filled[start:]]
    width = collections.Counter(map(len, body)).most_common(1)[0][0]
    header = [*(filled[start - 1][1] if start else ()), *[""] * width][:width]
    values = [{cells[i] for cells in body if i < len(cells)} for i in range(width)]

    pair = _image_and_mask(header, body, named)
    if options.path_column:
        at = _named(path, header, options.path_column, "--path-column")
    elif pair:
        at = pair[0]
    elif named:
        # Of a file's name and its path, the path is meant.
        at = max(named, key=lambda i: (named[i], sum(map(len, values[i])) if i < width else 0))
    else:
        at = next((i for i, name in enumerate(header) if _names_paths(name)), 0)
    others = [i for i in range(width) if i != at and any(values[i])]
    splits = (i for i in others if {value.casefold() for value in values[i]} <= _SPLIT_OF.keys())
    marks = (i for i in others if _plain(header[i]) == "is valid")  # As fastai's tables have it.
    split = next(itertools.chain(splits, marks), None) if len(others) > 1 else None
    candidates = [i for i in pair or range(width) if i not in (at, split)]
    labels, flags = _label_columns(path, header, values, candidates, options, parser)
    plural = [_plain(name) for name in labels.values()] in (["tags"], ["labels"], ["classes"])
    return _Columns(filled[start][0], width, at, labels, flags, split, plural)


def _image_and_mask(header: list[str], body: list[list[str]], named: dict[int, int]) -> list[int]:
    """The two columns of a list of pairs, or nothing. A file's name beside its path is no pair."""
    columns = sorted(i for i, count in named.items() if 2 * count > len(body) and i < len(body[0]))
    others = (_plain(name) for i, name in enumerate(header) if i not in columns)
    if any(name in names for name in others for names in _LABEL_NAMES):
        return []
    cells = sorted((body[0][i].casefold() for i in columns), key=len)
    if len(columns) != 2 or cells[1].replace("\\", "/").endswith("/" + cells[0]) or cells[0] == cells[1]:
        return []

    def like_a_mask(i: int) -> tuple[bool, bool]:
        named = set(words(header[i] if i < len(header) else ""))
        return bool(named & {"mask", "label", "annotation"}), body[0][i].casefold().endswith(".png")

    image, mask = sorted(columns, key=like_a_mask)
    return [] if body[0][mask].casefold().endswith((".jpg", ".jpeg")) else [image, mask]


def _first_row(rows: list[list[str]], path_column: str | None) -> int:
    """Where the data starts, below any titles and the header."""
    start = next((n for n, cells in enumerate(rows) if any(map(images.is_named, cells))), None)
    if start is None:  # The paths have no suffix, so only a header can show where they start.
        for n, cells in enumerate(rows):
            named = [set(words(cell)) for cell in cells]
            if path_column and _plain(path_column) in map(_plain, cells):
                return n + 1
            if any(own and own <= _PATH_WORDS for own in named) or (not n and any(map(_names_paths, cells))):
                return n + 1
        return 0
    # A row that shares a label with the rest is data, whatever its file is called. pandas numbers its columns.
    seen = {place for cells in rows[start:] for place in enumerate(cells) if place[1]}
    while (
        start and not seen.isdisjoint(enumerate(rows[start - 1])) and not "".join(rows[start - 1]).isdecimal()
    ):
        start -= 1
    return start


def _names_paths(name: str) -> bool:
    named = set(words(name))
    return bool(named & _PATH_WORDS) and not named & {"class", "label", "category"}


def _named(path: files.Path, header: list[str], name: str, flag: str) -> int:
    plain = [_plain(cell) for cell in header]
    if _plain(name) in plain:
        return plain.index(_plain(name))
    if name.isdecimal() and 1 <= int(name) <= len(header):
        return int(name) - 1
    known = f"one of {some([cell for cell in header if cell], 10)}, or " if any(header) else ""
    raise JaxresError(
        f"{path} has no column '{name}'.{suggestion(name, header)} Give {flag} {known}a number from 1."
    )


def _label_columns(
    path: files.Path,
    header: list[str],
    values: list[set[str]],
    others: list[int],
    options: DataOptions,
    parser: Parser,
) -> tuple[dict[int, str], dict[int, str]]:
    """The names of the label columns by their places; or else the same of the columns of single classes."""
    usual = [name for name in parser.usual_columns if _plain(name) in map(_plain, header)]
    if wanted := options.label_column or usual:
        places = [_named(path, header, name, "--label-column") for name in wanted]
        named = {i: header[i] or (str(i + 1) if len(places) > 1 else "") for i in places}
        if len(set(named.values())) < len(places):
            raise JaxresError(
                f"--label-column names two columns of {path} that have one name. Name each once."
            )
        return ({}, named) if parser.are_flags and len(named) > 1 else (named, {})
    # pandas writes its index as a column without a name, and calls it "Unnamed: 0" the next time.
    indexes = [
        i for i in others if header[i].startswith("Unnamed: ") or (not i and not header[i] and any(header))
    ]
    others = [i for i in others if any(values[i]) and i not in indexes]
    all_flags = all(header[i] and {value.casefold() for value in values[i]} <= _FLAGS.keys() for i in others)
    # Among three or more columns of flags, "target" is a class like the others.
    for names in _LABEL_NAMES[: 1 if all_flags and len(others) > 2 else None]:
        if len(found := [i for i in others if _plain(header[i]) in names]) == 1:
            point = {i: header[i] for i in others if _plain(header[i]) in ("x", "y")}
            return (point if found[0] in point else {found[0]: header[found[0]]}), {}
    if len(others) == 1:
        return {others[0]: header[others[0]]}, {}
    if not others:
        raise JaxresError(f"{path} has paths but no labels. {_EXAMPLE}")
    if all_flags:
        return {}, {i: header[i] for i in others}
    raise JaxresError(
        f"{path} has several columns that could be the labels: {some([header[i] or str(i + 1) for i in others], 10)}. "
        "Name one with --label-column, or several."
    )


def _regular(text: str, separator: str, columns: _Columns) -> Table | None:
    """The entries, ten times faster, if every line is whole and no cell has a space, a quote or a comment."""
    if columns.flags or columns.split is not None:
        return None
    body, cut = text.split("\n", columns.first_line - 1)[-1].rstrip() + "\n", re.escape(separator)
    cell = rf"""[^\s"'#{cut}]++"""
    if not re.fullmatch(rf"(?:{cell}(?:{cut}{cell}){{{columns.width - 1}}}\n)*+", body):
        return None
    cells = body.replace(separator, "\n").split()
    paths = cells[columns.path :: columns.width]
    labels: Any = {name: cells[place :: columns.width] for place, name in columns.labels.items()}
    return Table(
        range(columns.first_line, columns.first_line + len(paths)), paths, labels, plural=columns.plural
    )


def _entries(path: files.Path, rows: Iterable[Row], columns: _Columns) -> Table:
    lines: list[int] = []
    table, odd = (
        Table(lines, labels={name: [] for name in columns.labels.values() or [""]}, plural=columns.plural),
        [],
    )
    shared: dict[Cell, Cell] = {}  # One object for each distinct label.
    last = max(columns.width, columns.path + 1)
    for line, cells in rows:
        if line < columns.first_line:
            continue
        if len(cells) != last:
            if any(cells[last:]):
                odd.append(str(line))
            cells = [*cells, *[""] * last][:last]
        for place, name in columns.labels.items():
            if "\n" in cells[place]:
                first = table.lines[-1] + 1 if table.lines else columns.first_line
                raise JaxresError(
                    f"The label on line {first} of {path} runs on over further lines. Close its quotes."
                )
            table.labels[name].append(shared.setdefault(cells[place], cells[place]))
        if columns.flags:
            flags = tuple(name for i, name in columns.flags.items() if _FLAGS.get(cells[i].casefold()))
            table.labels[""].append(shared.setdefault(flags, flags))
            if any(cells[i].casefold() not in _FLAGS for i in columns.flags):
                odd.append(str(line))
        if columns.split is not None:
            table.splits.append(_SPLIT_MARKS.get(cells[columns.split].casefold(), ""))
            odd += [str(line)] * (not table.splits[-1])
        lines.append(line)
        table.paths.append(cells[columns.path])
    if odd:
        raise JaxresError(
            f"Lines {some(odd, 10)} of {path} do not fit the columns of the others. Correct them, and put "
            "quotes around a cell that holds the separator."
        )
    return table
