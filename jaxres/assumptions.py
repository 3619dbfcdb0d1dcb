"""What a reading of a checkpoint rests on, beyond its tensors."""

import dataclasses
from typing import Literal

Basis = Literal["stated", "measured", "convention"]


@dataclasses.dataclass(frozen=True)
class Assumption:
    """One thing that shapes do not show.

    Attributes:
        hint: the keyword that overrides it. That of the input's scaling is `mean`.
        text: a clause, such as "the activation is relu".
        basis: whether a file states it, the batch norms' statistics show it, or it is the custom.
        override: the flags that change it.
    """

    hint: str
    text: str
    basis: Basis
    override: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.text} ({self.basis}; override: {', '.join(self.override)})"
