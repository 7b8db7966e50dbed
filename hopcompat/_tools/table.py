"""Rows of text, for a terminal or a notebook."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence


def as_text(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)


def as_html(caption: str, rows: Sequence[Sequence[str]]) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row) + "</tr>"

    lines = [line(rows[0], "th"), *(line(row, "td") for row in rows[1:])]
    return f"<table><caption>{html.escape(caption)}</caption>{''.join(lines)}</table>"


def short(line: str) -> str:
    """A `file:line`, from the working directory."""
    return line.removeprefix(os.getcwd() + os.sep)
