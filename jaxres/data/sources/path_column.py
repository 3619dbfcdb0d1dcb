"""The column whose values are the images' files, and the one with their masks."""

import posixpath

from jaxres.data import images
from jaxres.data.sources import split_column
from jaxres.data.sources.cells import words
from jaxres.data.sources.locating import Finder
from jaxres.data.sources.table import FILE_WORDS, Table, names_paths
from jaxres.errors import JaxresError

_MASK_WORDS = {"mask", "masks", "label", "labels", "annotation", "annotations", "seg", "segmentation", "gt"}
_SAMPLED = 100


def find(table: Table, given: str | None, finder: Finder) -> tuple[int, int | None]:
    """The place of the images, and that of their masks if the table lists pairs."""
    named = [place for place, column in enumerate(table.columns) if names_files(column)]
    pair = _image_and_mask(table, named)
    if given:
        place = table.find(given, "--path-column")
        return place, next(iter(set(pair) - {place})) if place in pair else None
    if pair:
        return pair[0], pair[1]
    if len(named) == 1 and len(table.columns) <= 2:
        return named[0], None
    photos = [place for place in named if not _MASK_WORDS.intersection(words(table.header[place]))] or named
    texts = [place for place, column in enumerate(table.columns) if isinstance(column[0], str)]
    found = _most_found(table, photos, finder) or _most_found(table, texts, finder)
    if not found:  # The error about missing files follows.
        likely = photos or [place for place in texts if names_paths(table.header[place])] or [0]
        return max(likely, key=lambda place: _speaks_of_files(table, place)), None
    if len({_stem(table.columns[place][-1]) for place in found}) > 1:
        found = [place for place in found if _speaks_of_files(table, place)] or found
    if any(
        len({_stem(table.columns[place][row]) for place in found}) > 1
        for row in (0, len(table.lines) // 2, -1)
    ):
        raise JaxresError(
            f"{table.origin} has several columns of files: {table.titles(found)}. Name the images' with --path-column."
        )
    # Of a file's name and its path, the path is meant.
    return max(found, key=lambda place: len(table.columns[place][0])), None


def names_files(column: list[object]) -> bool:
    """Whether most of a column's cells end as images' names do."""
    sample = [cell for cell in column[:: len(column) // _SAMPLED + 1] if cell]
    return 2 * sum(isinstance(cell, str) and images.is_named(cell) for cell in sample) > len(sample)


def _most_found(table: Table, places: list[int], finder: Finder) -> list[int]:
    """Those that name about as many different files as any. Class numbers may name a few by chance."""
    counts = {
        place: finder.count(table.columns[place])
        for place in places
        if not table.is_index(place) and not (table.is_label(place) and len(places) > 1)
    }
    most = max(counts.values(), default=0)
    return [place for place, count in counts.items() if count and count >= 0.9 * most]


def _speaks_of_files(table: Table, place: int) -> bool:
    return bool(FILE_WORDS.intersection(words(table.header[place])))


def _stem(cell: str) -> str:
    name = cell.replace("\\", "/").rpartition("/")[2].casefold()
    return posixpath.splitext(name)[0] if images.is_named(name) else name


def _image_and_mask(table: Table, named: list[int]) -> list[int]:
    """The two columns of a list of pairs, or nothing. A file's name beside its path is no pair."""
    others = [place for place in range(len(table.header)) if place not in named]
    if len(named) != 2 or any(map(table.is_label, others)):
        return []
    firsts = {
        place: next(filter(None, table.columns[place])).casefold().replace("\\", "/") for place in named
    }
    short, long = sorted(firsts.values(), key=len)
    if long.endswith("/" + short) or short == long:
        return []

    def like_a_mask(place: int) -> tuple[bool, bool, bool]:
        in_header, in_path = (
            bool(_MASK_WORDS.intersection(words(text))) for text in (table.header[place], firsts[place])
        )
        return in_header, in_path, firsts[place].endswith(".png")

    image, mask = sorted(named, key=like_a_mask)
    # Beside a column that could be the labels, a second file may be a thumbnail or another view.
    spare = [
        place for place in others if not table.is_index(place) and place != split_column.find(table, others)
    ]
    doubtful = any(any(table.columns[place]) for place in spare) and not any(like_a_mask(mask)[:2])
    return [] if doubtful or firsts[mask].endswith((".jpg", ".jpeg")) else [image, mask]
