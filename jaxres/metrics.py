"""What a score means: its name, its direction and its format."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxres.errors import JaxresError, some, suggestion

_MOST_LEADING = 6


@dataclasses.dataclass(frozen=True)
class Metric:
    """Describes one of a task's scores.

    Attributes:
        name: its key among the scores, and what `--metric` calls it.
        title: what the report calls it; by default its name.
        higher_is_better: the direction in which the best model lies.
        format: a format specification, such as ".2%" or ".3g".
        head: with several heads, the one that it is of.
    """

    name: str
    title: str = ""
    higher_is_better: bool = True
    format: str = ".2%"
    head: str | None = None

    @property
    def key(self) -> str:
        """Its name, after that of its head."""
        return self.name if self.head is None else f"{self.head}/{self.name}"

    def of(self, scores: Mapping[str, Any]) -> float | None:
        """Its value among these scores; None if it is absent or undefined."""
        value: float | None = scores.get(self.key, scores.get("heads", {}).get(self.head, {}).get(self.name))
        return value

    def shown(self, scores: Mapping[str, Any]) -> str:
        """Its value as text."""
        value = self.of(scores)
        return "" if value is None else format(value, self.format)

    def merit(self, scores: Mapping[str, Any]) -> tuple[float, float]:
        """Greater for a better model. Of two with the same score, the one with the lower loss is better."""
        value = self.of(scores)
        if value is None or math.isnan(value):
            return -math.inf, -scores["loss"]
        return value if self.higher_is_better else -value, -scores["loss"]


LOSS = Metric("loss", "Loss", higher_is_better=False, format=".4f")
TOP1, TOP5 = Metric("top1", "Top-1"), Metric("top5", "Top-5")
BALANCED_ACCURACY = Metric("balanced_accuracy", "Balanced accuracy")
MACRO_F1, AUC = Metric("macro_f1", "Macro F1"), Metric("auc", "AUC", format=".4f")
MAP, F1 = Metric("map", "Mean average precision"), Metric("f1", "F1")
MIOU, PIXEL_ACCURACY = Metric("miou", "Mean IoU"), Metric("accuracy", "Pixel accuracy")


def to_json(metrics: Sequence[Metric]) -> list[dict[str, Any]]:
    """As a run stores them, so that its report needs no task."""
    return [dataclasses.asdict(metric) for metric in metrics]


def stored(record: Mapping[str, Any]) -> list[Metric]:
    """Those that a stored file describes. Format version 1 describes none, and knows only these."""
    if "scores" not in record:
        return [MIOU, PIXEL_ACCURACY, MAP, F1, TOP1, TOP5, LOSS]
    return [Metric(**fields) for fields in record["scores"]]


def ranked(metrics: Sequence[Metric], chosen: str | None = None) -> list[Metric]:
    """A task's metrics and the loss. The one that chooses the best model comes first."""
    known = {metric.key.casefold(): metric for metric in (*metrics, LOSS)}
    if chosen is None:
        return list(known.values())
    first = known.get(chosen.casefold()) or known.get(chosen.casefold().replace("-", "_"))
    if first is None:
        keys = [metric.key for metric in known.values()]
        raise JaxresError(
            f"--metric cannot be '{chosen}'.{suggestion(chosen, keys)} This task has {some(keys, 20)}."
        )
    return [first, *(metric for metric in known.values() if metric != first)]


def leading(metrics: Sequence[Metric], scores: Mapping[str, Any]) -> list[Metric]:
    """Where there is room for few: of those that these scores have, each head's first, but never the loss."""
    firsts: dict[str | None, Metric] = {}
    for metric in metrics:
        if metric.name != "loss" and metric.of(scores) is not None:
            firsts.setdefault(metric.head, metric)
    return list(firsts.values())[:_MOST_LEADING]


def line(metrics: Sequence[Metric], scores: Mapping[str, Any]) -> str:
    """A set's scores in one line, with each head's after them."""
    skipped = f"; {scores['skipped']:,} unreadable images skipped" if scores.get("skipped") else ""
    whole = f"{listed([m for m in metrics if m.head is None], scores)} on {scores['count']:,} images{skipped}"
    each = [
        f"{name}: {listed([dataclasses.replace(m, head=None) for m in metrics if m.head == name], own)}"
        for name, own in scores.get("heads", {}).items()
    ]
    return "; ".join([whole, *each])


def listed(metrics: Sequence[Metric], scores: Mapping[str, Any]) -> str:
    """Each metric that has a value, by name."""
    return ", ".join(f"{m.key} {m.shown(scores)}" for m in metrics if m.of(scores) is not None)
