"""What a score means: its name, its direction and its format."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxres.errors import JaxresError, some, suggestion

_MOST_LEADING = 6
_LIMITS = {"loss": (0, math.inf), "mae": (0, math.inf), "rmse": (0, math.inf), "r2": (-math.inf, 1)}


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

    @property
    def is_share(self) -> bool:
        """Whether it lies between 0 and 1."""
        return self.format.endswith("%") or self.name == "auc"

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the most that it can be, as far as is known."""
        return _LIMITS.get(self.name, (-math.inf, math.inf))

    def of(self, scores: Mapping[str, Any]) -> float | None:
        """Its value among these scores; None if it is absent or undefined."""
        value: float | None = scores.get(self.key, scores.get("heads", {}).get(self.head, {}).get(self.name))
        return value

    def shown(self, scores: Mapping[str, Any]) -> str:
        """Its value as text."""
        value = self.of(scores)
        return "" if value is None else format(value, self.format)

    def interval(self, scores: Mapping[str, Any]) -> str:
        """Its 95% interval as text, if the scores have one."""
        ends = scores.get("intervals", {}).get(self.key, ())
        return " to ".join(format(end, self.format) for end in ends)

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
    """A set's scores in one line, with each head's after them. The leading ones have their intervals."""
    skipped = f"; {scores['skipped']:,} unreadable images skipped" if scores.get("skipped") else ""
    first = leading(metrics, scores) or metrics[:1]

    def listing(head: str | None) -> str:
        return ", ".join(
            f"{m.name} {m.shown(scores)}"
            + f" (95%: {m.interval(scores)})" * bool(m in first and m.interval(scores))
            for m in metrics
            if m.head == head and m.of(scores) is not None
        )

    whole = f"{listing(None)} on {scores['count']:,} images{skipped}"
    return "; ".join([whole, *(f"{name}: {listing(name)}" for name in scores.get("heads", {}))])


def statement(metrics: Sequence[Metric], scores: Mapping[str, Any]) -> str:
    """A set's line, and below it what a reader must know before quoting it."""
    lines = [line(metrics, scores), *(f"  {caveat}" for caveat in caveats(scores))]
    if "without_copies" in scores:
        lines.append(f"  Without them: {line(metrics, scores['without_copies'])}")
    return "\n".join(lines)


def caveats(scores: Mapping[str, Any]) -> list[str]:
    """The ways in which a set's scores flatter the model."""
    seen = scores.get("seen_in_training", 0)
    if seen == scores["count"]:
        return ["These are training images, so this is no measure of how the model does on new ones."]
    found = ["These images chose the model, so new ones may score a little lower."] * scores.get(
        "chose_model", False
    )
    return found + [f"Training had {seen:,} of them, or a copy or their group."] * bool(seen)


def listed(metrics: Sequence[Metric], scores: Mapping[str, Any]) -> str:
    """Each metric that has a value, by name."""
    return ", ".join(f"{m.key} {m.shown(scores)}" for m in metrics if m.of(scores) is not None)
