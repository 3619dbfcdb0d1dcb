"""What a reading of a checkpoint rests on, beyond its tensors."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

Basis = Literal["stated", "measured", "convention"]
_OF_SCALING = {"mean", "std", "mean_image", "standardize", "channels"}
_OF_A_FILE = {"dialect", "prefix", "prototxt", "layout"}
"""The keywords that change nothing once a file has been read."""
_IMPLIED = {
    "mean": {"mean_image", "standardize"},
    "mean_image": {"mean", "standardize"},
    "std": {"standardize"},
    "standardize": {"mean", "mean_image", "std"},
}
Assumptions = tuple["Assumption", ...]


@dataclasses.dataclass(frozen=True)
class Assumption:
    """One thing that shapes do not show.

    Attributes:
        hint: the keyword that overrides it. That of the input's scaling is `mean`.
        text: a clause, such as "the activation is relu".
        basis: whether a file states it, the batch norms' statistics show it, or it is the custom.
        override: the flags that change it; none if nothing can any longer.
    """

    hint: str
    text: str
    basis: Basis
    override: tuple[str, ...]

    def __str__(self) -> str:
        measured = ", as its statistics show" * (self.basis == "measured")
        return f"{self.text}{measured} (override: {', '.join(self.override)})"

    def offering(self, keywords: Iterable[str]) -> "Assumption":
        """The same with only those of its flags that have these keywords."""
        kept = set(keywords)
        return dataclasses.replace(self, override=tuple(f for f in self.override if _keyword(f) in kept))

    @property
    def keywords(self) -> set[str]:
        """Those of its flags."""
        return set(map(_keyword, self.override))


ONE_LOGIT = Assumption(
    "task",
    "the sigmoid of its one logit is the probability of the second of two classes",
    "convention",
    ("--task",),
)


def of_a_model(assumptions: Assumptions) -> Assumptions:
    """The same without the flags that only the reading of a file takes."""
    return tuple(own.offering(own.keywords - _OF_A_FILE) for own in assumptions)


def replaced(assumptions: Assumptions, keywords: Iterable[str]) -> Assumptions:
    """What is still assumed once these keywords have values. A mean alone leaves the deviation assumed."""
    given = {name for keyword in keywords for name in (keyword, *_IMPLIED.get(keyword, ()))}
    left = []
    for own in assumptions:
        if own.hint in _OF_SCALING and not own.override and given & _OF_SCALING:
            continue
        if own.hint not in given:
            left.append(own.offering(own.keywords - (given & _OF_SCALING)))
        elif own.hint == "mean" and "std" in own.keywords - given:
            left.append(dataclasses.replace(own.offering(["std"]), hint="std"))
    return tuple(left)


def reworded(assumptions: Assumptions, old: object, new: object) -> Assumptions:
    """The same where they describe `new` in place of `old`."""
    return tuple(dataclasses.replace(own, text=own.text.replace(str(old), str(new))) for own in assumptions)


def after_training(assumptions: Assumptions) -> Assumptions:
    """Training fits the weights to the input's scaling, whatever they were first made for."""
    return tuple(
        dataclasses.replace(own, text=f"{own.text}; it has since been trained so", override=())
        if own.hint in _OF_SCALING and own.override
        else own
        for own in assumptions
    )


def doubts(assumptions: Assumptions) -> set[str]:
    """Which of `mean`, `std` and `channels` neither a file, nor the user, nor training has settled."""
    scaling = [own for own in assumptions if own.hint in _OF_SCALING]
    found = {name for own in scaling if own.basis != "stated" for name in own.keywords}
    found |= {"mean"} if "mean_image" in found else set()
    return (found & {"mean", "std", "channels"}) - {own.hint for own in scaling if own.basis == "stated"}


def _keyword(flag: str) -> str:
    """Of `--wiring NAME=VALUE`, it is the name."""
    return flag.split()[-1].partition("=")[0].removeprefix("--").replace("-", "_")
