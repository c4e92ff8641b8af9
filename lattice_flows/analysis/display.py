"""Tables as text and as HTML."""

from collections.abc import Sequence
from html import escape
from typing import Any

Rows = Sequence[Sequence[Any]]


def text_table(rows: Rows) -> str:
    """Align rows in columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(str(c).ljust(w) for c, w in zip(row, widths, strict=True)).rstrip() for row in rows)


def html_table(rows: Rows) -> str:
    """Return a table whose first row is its head."""
    lines = (
        "".join(f'<{tag} style="text-align:left">{escape(str(cell))}</{tag}>' for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    )
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
