"""What a score means: its name, its direction and its format."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Metric:
    """Describes one of a task's scores.

    Attributes:
        name: its key among the scores, and what `--metric` calls it.
        title: what the report calls it; by default its name.
        higher_is_better: the direction in which the best model lies.
        format: a format specification, such as ".2%" or ".3g".
    """

    name: str
    title: str = ""
    higher_is_better: bool = True
    format: str = ".2%"

    def of(self, scores: Mapping[str, Any]) -> float | None:
        """Its value among these scores; None if it is absent or undefined."""
        value: float | None = scores.get(self.name)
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


def leading(metrics: Sequence[Metric], scores: Mapping[str, Any]) -> list[Metric]:
    """Where there is room for few: the first that these scores have, but for the loss."""
    return [metric for metric in metrics if metric != LOSS and metric.of(scores) is not None][:1]


def line(metrics: Sequence[Metric], scores: Mapping[str, Any]) -> str:
    """A set's scores in one line."""
    skipped = f"; {scores['skipped']:,} unreadable images skipped" if scores.get("skipped") else ""
    return f"{listed(metrics, scores)} on {scores['count']:,} images{skipped}"


def listed(metrics: Sequence[Metric], scores: Mapping[str, Any]) -> str:
    """Each metric that has a value, by name."""
    return ", ".join(f"{m.name} {m.shown(scores)}" for m in metrics if m.of(scores) is not None)
