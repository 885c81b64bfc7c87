"""Formatting of users' values as text that is short and safe to print."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hostler._core.job.values import as_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(text_width, column)) for column in zip(*cells, strict=True)]
    padded = (
        [cell + " " * (width - text_width(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


def text_width(text: str) -> int:
    """Return how many columns of a terminal a text takes. A Chinese character takes two, and an accent none."""
    if text.isascii():  # The usual case, which saves the import.
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = as_text(value)
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text  # A spreadsheet would run it as a formula.


def pairs(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={brief(value)}" for name, value in values.items())


def brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, dict) and value:
        return "{" + ", ".join(f"{printable(str(name))}: {brief(item)}" for name, item in [*value.items()][:12]) + "}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(text if len(text) <= 200 else text[:197] + "...")


def strict_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False)


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot move the cursor."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def some_of(names: Sequence[str], most: int = 8) -> str:
    """Return the first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
