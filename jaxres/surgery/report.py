"""The account of a restore."""

import dataclasses
from collections.abc import Mapping

from jaxres import paths, tables
from jaxres.errors import JaxresError, some

TAKEN = ("loaded", "renamed", "cast", "adapted")
STATUSES = (*TAKEN, "skipped", "missing", "unused", "shape clash", "training state")


@dataclasses.dataclass(frozen=True)
class Row:
    """What happened to a target tensor, a source tensor, or a pair of them.

    Attributes:
        status: one of `STATUSES`.
        target: the key in the target, if it has the tensor.
        source: the key in the source, if it has the tensor.
        detail: the shapes of a clash, the dtypes of a cast, or how the tensor was adapted.
    """

    status: str
    target: str | None
    source: str | None
    detail: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class RestoreReport:
    """Every tensor of the target and of the source, each in exactly one row.

    `report["missing"]` lists the paths of one status.
    """

    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()

    def __getitem__(self, status: str) -> list[str]:
        if status not in STATUSES:
            raise KeyError(f"{status!r} is not one of {', '.join(STATUSES)}")
        return [path for row, path in self.paths().items() if row.status == status]

    @property
    def counts(self) -> Mapping[str, int]:
        """The number of rows of each status."""
        return {status: sum(row.status == status for row in self.rows) for status in STATUSES}

    def taken(self) -> dict[str, str]:
        """The source's key for each key of the target that was filled."""
        return {
            row.target: row.source for row in self.rows if row.status in TAKEN and row.target and row.source
        }

    def paths(self) -> dict[Row, str]:
        """Each row's path: in the target if it is there, otherwise in the source."""
        targets = paths.paths_of([row.target for row in self.rows if row.target])
        sources = paths.paths_of([row.source for row in self.rows if row.source])
        return {row: targets[row.target] if row.target else sources[row.source or ""] for row in self.rows}

    def summary(self, status: str) -> list[str]:
        """The fewest prefixes that cover one status."""
        return paths.summarize(self[status], self.paths().values())

    def _table(self) -> tuple[str, tables.Rows]:
        counts, rows = self.counts, []
        for status in filter(counts.get, STATUSES):
            detail = next(row.detail for row in self.rows if row.status == status)
            listed = some(self.summary(status), 6)
            rows.append((status, counts[status], f"{listed}  ({detail})" if detail else listed))
        taken, total = len(self.taken()), sum(bool(row.target) for row in self.rows)
        return " ".join([f"Restored {taken} of {total} tensors.", *self.notes]), rows

    def __repr__(self) -> str:
        caption, rows = self._table()
        return f"{caption}\n{tables.as_text(rows)}"

    def _repr_html_(self) -> str:
        return tables.as_html(*self._table())


class RestoreError(JaxresError):
    """A restore left a gap that no rule explains. `report` says what it would have done."""

    def __init__(self, problem: str, report: RestoreReport, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.problem, self.report = problem, report
