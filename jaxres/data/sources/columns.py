"""Labels as a table or a Python program gives them, before a task has read them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from jaxres.data.dataset import Dataset


@dataclasses.dataclass(frozen=True)
class Column:
    """One label for each image.

    Attributes:
        name: its header, if it has one.
        cells: a table's texts, or a program's values.
        lines: in a table, each cell's line number.
        classes: the class names that the data states.
        spaced: whether the rest of the table suggests that spaces part classes, or that they do not.
    """

    name: str
    cells: Any
    lines: Sequence[int] | None = None
    classes: Sequence[str] = ()
    spaced: bool | None = None

    def take(self, chosen: np.ndarray) -> "Column":
        """The labels for which a boolean mask is true."""
        cells = (
            self.cells[chosen]
            if isinstance(self.cells, np.ndarray)
            else list(itertools.compress(self.cells, chosen))
        )
        lines = None if self.lines is None else list(itertools.compress(self.lines, chosen))
        return dataclasses.replace(self, cells=cells, lines=lines)


class Parser(Protocol):
    """Reads labels for a task. `jaxres.tasks.parsing` has the one implementation."""

    @property
    def usual_columns(self) -> Sequence[str]:
        """The label columns to take of those that a table has, if none were named."""

    @property
    def are_flags(self) -> bool:
        """Whether several label columns are the classes of one multi-label task."""

    @property
    def is_for_validation(self) -> bool:
        """Whether this is `--val`, read after the training data."""

    @property
    def knows_task(self) -> bool:
        """Whether the options, the training data or a trained model say what the labels are for."""

    def parse(self, images: Dataset, columns: list[Column]) -> Dataset:
        """The images with these labels."""

    def kind_of_batch(self, labels: np.ndarray) -> str:
        """The task that a batch's labels are for."""
