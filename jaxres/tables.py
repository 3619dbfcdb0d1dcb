"""Short tables, as text and for notebooks."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

_SHARES = ("miou", "accuracy", "map", "f1", "top1", "top5")
Rows = Sequence[Sequence[object]]


def as_text(rows: Rows) -> str:
    """Aligned columns; numbers go to the right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            str(cell).rjust(width) if isinstance(cell, int) else str(cell).ljust(width)
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    )


def scores(metrics: Mapping[str, Any]) -> str:
    """Evaluation metrics in one line."""
    skipped = f"; {metrics['skipped']:,} unreadable images skipped" if metrics.get("skipped") else ""
    shares = ", ".join(f"{name} {metrics[name]:.2%}" for name in _SHARES if name in metrics)
    return f"{shares}, loss {metrics['loss']:.4f} on {metrics['count']:,} images{skipped}"


def comparison(surgery: Mapping[str, Any]) -> list[list[str]]:
    """A table of a model's cost and score at each stage of surgery, under a header."""
    stages = surgery["stages"]
    main = [name for name in ("miou", "map", "top1") if name in stages["before"]][:1]
    formats = {"params": "{:,}", "macs": "{:,}", "latency_ms": "{:.2f}"} | dict.fromkeys(main, "{:.2%}")
    rows = [
        [stage, *(form.format(facts[name]) if name in facts else "" for name, form in formats.items())]
        for stage, facts in stages.items()
    ]
    return [["", "params", "MACs", "ms an image", *main], *rows]


def as_html(caption: str, rows: Rows) -> str:
    """An HTML table in which every cell stays text."""
    body = "".join(
        "<tr>"
        + "".join(f'<td style="text-align:left">{html.escape(str(cell))}</td>' for cell in row)
        + "</tr>"
        for row in rows
    )
    return f'<table><caption style="text-align:left">{html.escape(caption)}</caption>{body}</table>'
