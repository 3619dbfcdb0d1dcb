"""Short tables, as text and for notebooks."""

import html
from collections.abc import Sequence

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


def as_html(caption: str, rows: Rows) -> str:
    """An HTML table in which every cell stays text."""
    body = "".join(
        "<tr>" + "".join(f'<td style="text-align:left">{html.escape(str(cell))}</td>' for cell in row) + "</tr>"
        for row in rows
    )
    return f'<table><caption style="text-align:left">{html.escape(caption)}</caption>{body}</table>'
