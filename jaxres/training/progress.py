"""The loop's record of a run, and those who watch it."""

import dataclasses
from typing import Any

import numpy as np

Record = dict[str, Any]
"""`step`, `epoch`, `train` (means since the record before), and `lr` if it is known; a validation has `val`."""


class Watcher:
    """Is told how a run goes, on the first host. It cannot change the run."""

    def start(self, step: int) -> None:
        """Training begins, or resumes, after this step."""

    def before_step(self, step: int, images: np.ndarray, state: Any) -> None:
        """This step, counted from 1, is about to be made."""

    def record(self, record: Record) -> None:
        """A log or a validation was made."""

    def after_last_step(self, step: int, state: Any) -> None:
        """No further step will be made for now."""

    def close(self) -> None:
        """Training has ended, in any way."""


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds beside the state.

    Attributes:
        history: a record for each validation.
        logs: a record for each logged step.
        sums: of the training metrics since the last validation, with `steps` as their count.
        window: the same since the last log.
    """

    step: int = 0
    best_step: int = 0
    first_loss: float | None = None
    seconds: float = 0.0
    history: list[Record] = dataclasses.field(default_factory=list)
    logs: list[Record] = dataclasses.field(default_factory=list)
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    window: dict[str, float] = dataclasses.field(default_factory=dict)

    def record(self, step: int) -> Record | None:
        """The validation at a step, if it was made."""
        return next((record for record in reversed(self.history) if record["step"] == step), None)

    def add(self, metrics: dict[str, float]) -> None:
        """Counts one step's metrics."""
        self.first_loss = metrics["loss"] if self.first_loss is None else self.first_loss
        for sums in (self.sums, self.window):
            for name, value in (metrics | {"steps": 1}).items():
                sums[name] = sums.get(name, 0) + value

    def since_best(self) -> int:
        """The number of validations after the best one."""
        return sum(record["step"] > self.best_step for record in self.history) if self.best_step else 0


def means(sums: dict[str, float]) -> dict[str, float]:
    """Empties the sums, and returns their means."""
    count = sums.pop("steps")
    return {name: sums.pop(name) / count for name in list(sums)}
