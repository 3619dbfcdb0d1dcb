"""The columns that say which images belong together, such as those of one patient."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from jaxres.data import account
from jaxres.data.sources import cells, numbers
from jaxres.data.sources.columns import Column
from jaxres.data.sources.table import Table, plain
from jaxres.errors import JaxresError

_PEOPLE = ("patient", "mrn", "participant", "donor")
_KINDS = (
    *_PEOPLE,
    *("subject", "person", "individual", "animal", "case", "lesion", "specimen", "slide", "study", "exam"),
    *("series", "scan", "session", "video", "sequence", "scene", "group"),
)
"""The wider groups come first."""
_ONLY_WITH_ID = (
    "pat",
    "subj",
    "mouse",
    "user",
    "writer",
    "speaker",
    "visit",
    "encounter",
    "sample",
    "volume",
    "wsi",
    "clip",
)
_ID = "(?:instance ?)?(?:id|uid|uuid|identifier|no|nr|nbr|num|number|idx|index|key|ref|code|name)"
_ANY_KIND = "|".join(_KINDS + _ONLY_WITH_ID)
# An `age group id` is no group, but an `anon patient id` is.
_NAME = re.compile(
    rf"(?:.* (?!group))?(?P<kind>{_ANY_KIND}) ?{_ID}|id ?(?P<last>{_ANY_KIND})|(?P<bare>{'|'.join(_KINDS)})"
)
_UNKNOWN = cells.BLANK | {"unknown", "-1", "na", "?", "-", "none"}
_MOST_KINDS = 10
"""Up to this many words under a name such as `lesion` or `subject` are kinds of thing, and not single ones."""


def find(table: Table, free: Sequence[int], given: str | None, required: bool) -> list[int]:
    """The column that `--group-column` names, or else those of the free ones that clearly name groups.

    Args:
        table: the data.
        free: the columns that have no other use.
        given: the option.
        required: it is an error if the table lacks the given column.
    """
    if given and given.casefold() == "none":
        return []
    if given:
        there = required or plain(given) in table.names
        return [table.find(given, "--group-column")] if there else []
    found = {}
    for place in free:
        if not (match := _NAME.fullmatch(table.names[place])):
            continue
        values = list(
            itertools.islice(itertools.filterfalse(_is_unknown, table.values(place)), _MOST_KINDS + 1)
        )
        numbered = len(values) > 2 and all(re.search(r"\d", str(value)) for value in values)
        are_ids = not match["bare"] or match["bare"] in _PEOPLE or numbered or len(values) > _MOST_KINDS
        if values and are_ids:
            found[place] = (_KINDS + _ONLY_WITH_ID).index(match["kind"] or match["last"] or match["bare"])
    return sorted(found, key=found.__getitem__)


def read(
    table: Table, places: list[int], labels: Sequence[Sequence[object]], given: bool
) -> np.ndarray | None:
    """Each row's group, or "". Rows that share a value in any of the columns are in one group."""
    if not given:
        places = [place for place in places if _parts_the_set(table, place, labels)]
    if not places:
        return None
    columns = [_numbered(table, place) for place in places]
    names, codes = columns[0] if len(places) == 1 else _joined(table, places, columns)
    sizes = np.bincount(codes)[1:]
    if sizes.max(initial=0) > 1 or given:
        shared = " or ".join(map(table.title, places))
        account.note(
            "Groups",
            f"images that share their {shared} belong together: {np.count_nonzero(sizes):,} groups of up to "
            f"{sizes.max(initial=0):,}{'' if given else ' (--group-column none turns this off)'}",
        )
    groups: np.ndarray = names[codes]
    return groups


def _is_unknown(cell: object) -> bool:
    return str(cell).casefold() in _UNKNOWN


def _parts_the_set(table: Table, place: int, labels: Sequence[Sequence[object]]) -> bool:
    """Whether a hold-out can follow these groups. It cannot if they are the classes, as in telling faces apart."""
    count = len(table.values(place))
    if count == 1:
        return False
    for own in labels:
        are_classes = count == len(set(own)) == len(set(zip(own, table.columns[place], strict=True)))
        # Each patient may well have a measurement of their own.
        if are_classes and count < len(own) and numbers.evidence(Column("", own, table.lines)) == "classes":
            account.note(
                "Groups",
                f"none by {table.title(place)}, as each is a class of its own (--group-column keeps them together)",
            )
            return False
    return True


def _numbered(table: Table, place: int) -> tuple[np.ndarray, np.ndarray]:
    """A column's groups in sorted order, starting with "" for none, and each row's place among them."""
    distinct = list(table.values(place))
    texts = list(map(str.casefold, map(str, distinct)))
    if re.search(
        r"[^!-~\n]|[.,]0", "\n".join(texts)
    ):  # Plain ids, of which there may be a million, need no mending.
        texts = list(map(cells.class_name, texts))
    names = ["", *sorted(set(texts) - _UNKNOWN)]
    number_of = dict(zip(names, itertools.count())) | dict.fromkeys(_UNKNOWN, 0)
    of_cell = dict(zip(distinct, map(number_of.__getitem__, texts), strict=True))
    return np.array(names), np.fromiter(map(of_cell.__getitem__, table.columns[place]), int, len(table.lines))


def _joined(
    table: Table, places: list[int], columns: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """The same for several. A group is called by its first value in the widest one, as another table would call it."""
    from scipy import sparse

    names = np.concatenate(
        [columns[0][0]]
        + [
            np.char.add(f"{table.names[place]} ", own)
            for place, (own, _) in zip(places[1:], columns[1:], strict=True)
        ]
    )
    rows, starts = len(table.lines), np.cumsum([0, *(len(own) for own, _ in columns)])
    # A graph of the values and, after them, the rows. Each row is linked to its values.
    links = np.concatenate(
        [
            np.stack([len(names) + np.flatnonzero(codes), start + codes[codes > 0]])
            for start, (_, codes) in zip(starts, columns, strict=False)
        ],
        axis=1,
    )
    graph = sparse.coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(len(names) + rows,) * 2)
    components = sparse.csgraph.connected_components(graph, directed=False)[1]
    firsts = np.unique(components, return_index=True)[1][components[len(names) :]]
    largest = np.bincount(firsts).max()
    if 2 * largest > rows and largest > min(np.bincount(codes)[1:].max() for _, codes in columns):
        raise JaxresError(
            f"{table.titles(places)} in {table.origin} all name groups, and together they join {largest:,} of the "
            f"{rows:,} images into one. Name the one that must stay on one side with --group-column, or give it none."
        )
    return names, np.where(firsts < len(names), firsts, 0)
