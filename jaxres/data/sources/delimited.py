"""Reading a list file, a CSV or a TSV as people save them: what parts the cells, and which rows are data."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from jaxres import files
from jaxres.data import account, images
from jaxres.data.sources import parts
from jaxres.data.sources.cells import words
from jaxres.data.sources.locating import Finder
from jaxres.data.sources.table import PATH_WORDS, Table, names_paths, plain
from jaxres.errors import JaxresError, brief, some

Row = tuple[int, list[str]]
"""A line number, and that line's cells."""

EXAMPLE = "Give an image's path and its label on each line, such as `cats/1.jpg 0` or `cats/1.jpg,cat`."
_LARGEST = 4 << 30
_SAMPLED = 500
_MOST_TITLES = 20
_LIST = " "
"""Stands for the separator of a list file, in which a path and its label may both hold spaces."""
_SPACES = "spaces"
"""Stands for that of a table in which every run of spaces parts two cells."""
_ENDS_PATH = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, images.SUFFIXES))}))[\"']?(?:\s+(.*))?", re.IGNORECASE
)


def read(path: files.Path, finder: Finder, path_column: str | None = None) -> Table:
    """Reads the table. Titles, comments and empty rows are passed over."""
    text = _text(path)
    head = "".join(
        itertools.islice((line for line in io.StringIO(text[:1_000_000]) if line.strip()), _SAMPLED)
    )
    try:
        separator = _separator(head, finder)
        sample = itertools.islice(_rows(text[:1_000_000], separator), _SAMPLED)
        header, first_line, width = _beginning(path, list(sample), finder, path_column)
        lines, cells = _regular(text, separator, first_line, width) or _irregular(
            path, _rows(text, separator), separator, first_line, width
        )
    except csv.Error as error:
        raise JaxresError(
            f"{path} is not a table ({brief(error)}). Close any open quotes. {EXAMPLE}"
        ) from error
    columns = [cells[place::width] for place in range(width)]
    if header and any(map(any, columns[len(header) :])):
        raise JaxresError(
            f"The rows of {path} have more cells than its header ({some(header)}). Name every column, and put "
            "quotes around a cell that holds the separator, such as a number with a decimal comma."
        )
    return Table(str(path), header + [""] * (width - len(header)), columns, lines)


def _text(path: files.Path) -> str:
    if path.stat().length > _LARGEST:
        raise JaxresError(f"{path} is over 4 GB, too large for a list of images. Check the path.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise JaxresError(f"{path} is a spreadsheet. Save it as CSV, and name that file.")
    if path.suffix.lower() in (".zip", ".gz", ".tgz", ".tar"):
        raise JaxresError(f"{path} is an archive. Unpack it, and name the folder or the list inside.")
    return files.read_text(path).replace("\r\n", "\n").replace("\r", "\n")


def _separator(head: str, finder: Finder) -> str:
    """The one that cuts the most lines into an image's name and more."""

    cuts = {
        separator: [cells for _, cells in _rows(head, separator) if sum(map(bool, cells)) > 1]
        for separator in ("\t", ",", ";", "|", _LIST)
    }
    named = {key: sum(any(map(images.is_named, cells)) for cells in rows) for key, rows in cuts.items()}
    tied = [key for key in cuts if named[key] == max(named.values())]

    def score(key: str) -> tuple[int, int]:
        """Only the files can tell if the paths have no suffix, or if a label before them holds a separator."""
        found = sum(any(map(finder.has, cells)) for cells in cuts[key][: 2 * _MOST_TITLES])
        return found, 0 if found or named[key] else len(cuts[key])

    best = max(tied, key=score) if len(tied) > 1 else tied[0]
    return _SPACES if best == _LIST and _has_spaced_columns(head) else best


def _has_spaced_columns(head: str) -> bool:
    """Whether each line has the same three or more words, under as many names or with a part's name among them."""
    rows = [cells for _, cells in _rows(head, _SPACES)]
    start = next((n for n, cells in enumerate(rows) if any(map(images.is_named, cells))), 1)
    body = rows[start:]
    if len(widths := set(map(len, body))) != 1 or min(widths) < 3:
        return False
    has_header = start > 0 and len(rows[start - 1]) in widths and any(map(names_paths, rows[start - 1]))
    return has_header or any(all(map(parts.is_named, column)) for column in zip(*body, strict=True))


def _rows(text: str, separator: str) -> Iterator[Row]:
    lines = (match[0] for match in re.finditer(".*\n?", text))  # A StringIO would take four bytes a letter.
    if separator == _LIST:
        rows: Iterable[Row] = enumerate(map(_path_and_label, lines), 1)
    elif separator == _SPACES:
        rows = enumerate(([cell.strip("\"'") for cell in line.split()] for line in lines), 1)
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return (row for row in rows if any(row[1]) and not _is_comment(row[1], separator))


def _is_comment(cells: list[str], separator: str) -> bool:
    return cells[0].startswith("# ") or (cells[0] == "#" and separator in (_LIST, _SPACES))


def _path_and_label(line: str) -> list[str]:
    """Both may hold spaces, so the path ends with the image's suffix, or else before the last word."""
    cells = line.strip().rsplit(None, 1)
    if cells and not images.is_named(cells[0]) and (match := _ENDS_PATH.fullmatch(line.strip())):
        cells = [match[1], match[2] or ""]
    return [_unquoted(cell) for cell in cells] if '"' in line or "'" in line else cells


def _unquoted(cell: str) -> str:
    return cell.strip("\"'") if cell.startswith(('"', "'")) else cell


def _beginning(
    path: files.Path, rows: list[Row], finder: Finder, path_column: str | None
) -> tuple[list[str], int, int]:
    """The header, if there is one; the line on which the data starts; and the number of columns."""
    has_suffixes = any(images.is_named(cell) for _, cells in rows for cell in cells)
    is_file = images.is_named if has_suffixes else finder.has
    filled = [row for row in rows if sum(map(bool, row[1])) > 1 or any(map(is_file, row[1]))]
    start = _first_row([cells for _, cells in filled], finder, path_column)
    if start >= len(filled):
        raise JaxresError(f"{path} lists no images. {EXAMPLE}")
    header_line, header = filled[start - 1] if start else (0, [])
    body = [cells for _, cells in filled[start:]]
    is_sure = any(map(names_paths, header))
    if len(header) < len(body[0]) and not is_sure:  # A title that holds the separator.
        header = []
    # A row with one cell is a title above the data, and an entry that lacks something below a header.
    first_line = min(
        line
        for line, cells in rows
        if line >= filled[start][0] or (line > header_line and (is_sure or _is_like(cells, body)))
    )
    if titles := [line for line, _ in rows if line < (header_line if header else first_line)]:
        account.note("Titles", f"what {path.name} has down to line {titles[-1]} is no data")
    return header, first_line, max(len(header), collections.Counter(map(len, body)).most_common(1)[0][0])


def _first_row(rows: list[list[str]], finder: Finder, path_column: str | None) -> int:
    """Where the data starts, below any titles and the header."""

    def is_header(cells: list[str]) -> bool:
        named = (own and own <= PATH_WORDS for own in map(set, map(words, cells)))
        return any(named) or bool(
            path_column and not path_column.isdecimal() and plain(path_column) in map(plain, cells)
        )

    top = list(enumerate(rows[:_MOST_TITLES]))
    start = next((n for n, cells in enumerate(rows) if any(map(images.is_named, cells))), None)
    if start is None:  # The paths have no suffix.
        start = next((n for n, cells in top if any(map(finder.has, cells))), None)
    if start is None:
        start = next((n + 1 for n, cells in top if is_header(cells) or any(map(names_paths, cells))), 0)
    body = rows[start:]
    while start and _is_like(above := rows[start - 1], body):
        # pandas numbers its columns, and Roboflow calls those of classes by their names, which may be 0 and 1.
        if list(filter(None, above)) == [str(n) for n in range(sum(map(bool, above)))] or is_header(above):
            break
        start -= 1
    # What stands between the header and the files, such as a row of units, must not pass for the header.
    if (
        start > 1
        and is_header(rows[start - 2])
        and not any(map(names_paths, rows[start - 1]))
        and not rows[start - 1][0]
    ):
        return start - 1
    return start


def _is_like(cells: list[str], body: list[list[str]]) -> bool:
    """Whether a row has a cell of a row below or one that differs only in its digits, and so is data too."""
    shapes = {(place, re.sub(r"\d+", "0", cell)) for row in body for place, cell in enumerate(row) if cell}
    return any((place, re.sub(r"\d+", "0", cell)) in shapes for place, cell in enumerate(cells))


def _regular(
    text: str, separator: str, first_line: int, width: int
) -> tuple[Sequence[int], list[str]] | None:
    """As `_irregular`, but ten times faster, if every line is whole and there are no quotes and no comments."""
    body = text.split("\n", first_line - 1)[-1].rstrip("\n") + "\n"
    is_list = separator in (_LIST, _SPACES)
    cut = " " if is_list else separator
    # With all else taken out, such lines are all the same.
    kept = ('\n"' + cut + ("\t'" if is_list else "")).encode()
    marks = body.encode().translate(None, bytes(set(range(256)).difference(kept)))
    if marks != (cut * (width - 1) + "\n").encode() * marks.count(b"\n") or "# " in body:
        return None
    cells = body[:-1].replace("\n", cut).split(cut)
    if not body.isascii() or (not is_list and (" " in body or "\t" in body)):
        cells = list(map(str.strip, cells))
    if not all(cells if is_list else cells[::width]):  # A row may be empty.
        return None
    return range(first_line, first_line + len(cells) // width), cells


def _irregular(
    path: files.Path, rows: Iterable[Row], separator: str, first_line: int, width: int
) -> tuple[Sequence[int], list[str]]:
    """The line number of each row of data, and all their cells, row after row."""
    lines, odd = [], []
    found: list[str] = []
    for line, cells in rows:
        if line < first_line:
            continue
        if len(cells) != width:
            if any(cells[width:]):
                odd.append(str(line))
            cells = [*cells, *[""] * width][:width]
        lines.append(line)
        found += cells
    if "\n" in "".join(found):
        for index, cell in enumerate(found):
            # A note may have several lines, but none with as many cells as a row.
            if any(rest.count(separator) >= width - 1 for rest in cell.split("\n")[1:]):
                row = index // width
                where = f"on line {lines[row - 1] + 1}" if row else "in the first row"
                raise JaxresError(f"A cell {where} of {path} runs on over further rows. Close its quotes.")
    if odd:
        raise JaxresError(
            f"Lines {some(odd, 10)} of {path} do not fit the columns of the others. Correct them, and put "
            "quotes around a cell that holds the separator."
        )
    return lines, found
