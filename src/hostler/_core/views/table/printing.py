"""A table of rows or groups as text that fits the terminal, or as CSV."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hostler._core.job.text import brief, csv_text, table, text_width
from hostler._core.options.durations import format_duration
from hostler._core.sweep.estimates import Estimate
from hostler._core.views.table.expressions import is_number
from hostler._core.views.table.groups import COUNT, FIGURES, Group, identity
from hostler._core.views.table.rows import OUTDATED, OWN_KEYS, Keys, Row

_WIDEST_CELL, _GAP = 24, 2
_FIRST_PARAMS, _FIRST_METRICS = 3, 2  # These get their room before any further one of either kind.
_MOST_DEFAULT_COLUMNS = 40
_HELD_OUT = re.compile(r"(^|[_/.-])(val|valid|validation|eval|test)($|[_/.-])", re.IGNORECASE)
_QUALITY = re.compile(r"loss|acc|f1|auc|error|mse|mae|bleu|rouge|wer|ppl|perplexity|reward|return|score", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"runtime|per_sec|flos|norm|^(epoch|step|lr|learning_rate|sps)$|time|^loop/(?!loss)", re.IGNORECASE
)
_FACTS = ("kind", "target", "findings")  # Columns that are no keys.


def main_metrics(rows: Sequence[Row]) -> list[str]:
    """Return the full keys of the numeric metrics, the most informative first, as far as their names show that."""
    counts = Counter(name for row in rows for name, value in row.metrics.items() if is_number(value))

    def rank(name: str) -> tuple[bool, bool, bool, int]:
        return bool(_BOOKKEEPING.search(name)), not _QUALITY.search(name), not _HELD_OUT.search(name), -counts[name]

    return [f"metrics.{name}" for name in sorted(counts, key=rank)]


def differing_params(rows: Sequence[Row]) -> list[str]:
    """Return the full keys of the parameters in which rows differ, first those that most rows have."""
    values: dict[str, set[Any]] = {}
    for row in rows:
        for name, value in row.params.items():
            values.setdefault(name, set()).add(identity(value))
    counts = Counter(name for row in rows for name in row.params)
    runs = sum(row.kind not in ("sweep", "unreadable") for row in rows)
    names = [name for name in values if len(values[name]) > 1 or counts[name] < runs or runs == 1]
    # Leave out output folders, which differ in every run.
    is_path = {name: all(isinstance(each, str) and "/" in each for each in values[name]) for name in names}
    names.sort(key=lambda name: (name != OUTDATED, is_path[name], len(values[name]) == 1, -counts[name]))
    return [f"params.{name}" for name in names]


def rows_text(
    rows: Sequence[Row], keys: Keys, chosen: Sequence[str], named: Sequence[str], width: int
) -> tuple[str, list[str]]:
    """Return the table, and the names of the columns that found no room.

    With `chosen` columns, it has just those. Otherwise it has the `named` ones, and as many others as fit.
    """
    if chosen:
        columns = dict.fromkeys(["name", *chosen])
        return _joined([_row_column(rows, keys, key, is_cut=False) for key in columns]), []
    params, metrics = differing_params(rows), main_metrics(rows)
    results = sum(row.result is not None and not isinstance(row.result, dict) for row in rows)
    own = (["tag"] if any(row.tags for row in rows) else []) + (["result"] if results else [])
    first = ["result", *metrics[:1]] if results > len(rows) / 2 else metrics[:1]
    facts = [fact for fact in _FACTS[:2] if len({getattr(row, fact) for row in rows}) > 1]
    needed = ["name", "status", *(["findings"] if any(row.findings for row in rows) else []), *named]
    by_worth = [*first, *params[:_FIRST_PARAMS], *own, *metrics[:_FIRST_METRICS], *params, *facts]
    by_worth += [*metrics[:4], "created", "seconds", *metrics]
    shown = _fitting({key: key in needed for key in [*needed, *by_worth]}, rows, keys, width)
    order = [
        "name",
        "status",
        "findings",
        "kind",
        "tag",
        *keys.params,
        "result",
        *metrics,
        *keys.metrics,
        "seconds",
        "created",
    ]
    text = _joined([shown[key] for key in dict.fromkeys([*order, "target"]) if key in shown])
    return text, [keys.short(key) for key in (*params, *metrics) if key not in shown]


def groups_text(
    groups: Sequence[Group], keys: Keys, needed: Sequence[str], others: Sequence[str], width: int
) -> tuple[str, list[str]]:
    """Return the table, with the `needed` figures and as many others as fit, and the names of the rest."""
    columns = [[keys.short(key), *(_cell(key, group.shared[key]) for group in groups)] for key in groups[0].shared]
    columns.append([COUNT.upper(), *(str(len(group.rows)) for group in groups)])
    left_out = []
    for key in dict.fromkeys([*needed, *others]):
        if key not in groups[0].shared and key != COUNT:
            column = [_heading(keys, key), *(_spread_cell(group.spread(key), len(group.rows)) for group in groups)]
            if key in needed or sum(map(_width, [*columns, column])) - _GAP <= width:
                columns.append(column)
            else:
                left_out.append(keys.short(key))
    return _joined(columns), left_out


def rows_csv(rows: Sequence[Row], keys: Keys, chosen: Sequence[str]) -> str:
    """Return the chosen columns, or else all."""
    columns = list(dict.fromkeys(["name", *(chosen or [*OWN_KEYS, *keys.params, *keys.metrics])]))

    def cell(row: Row, key: str) -> Any:
        if key == "created" and row.created:
            return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(row.created))
        return " ".join(row.tags) if key == "tag" else row.value(key)

    return csv_text([list(map(keys.short, columns)), *([cell(row, key) for key in columns] for row in rows)])


def groups_csv(groups: Sequence[Group], keys: Keys, by: Sequence[str], averaged: Sequence[str]) -> str:
    heading = [f"{keys.short(key)}.{figure}" for key in averaged for figure in FIGURES]
    lines: list[list[Any]] = [[*map(keys.short, by), COUNT, *heading]]
    for group in groups:
        figures = [figure for key in averaged for figure in (group.spread(key) or (None, None, 0))[:3]]
        lines.append([*group.shared.values(), len(group.rows), *figures])
    return csv_text(lines)


def _fitting(is_needed: dict[str, bool], rows: Sequence[Row], keys: Keys, width: int) -> dict[str, list[str]]:
    """Return the cells of the needed columns, and of each further one that there is still room for."""
    shown, used = {}, -_GAP
    for key in list(is_needed)[:_MOST_DEFAULT_COLUMNS]:
        if is_needed[key] or used + text_width(keys.short(key)) + _GAP <= width:
            column = _row_column(rows, keys, key, is_cut=key != "name")
            if is_needed[key] or used + _width(column) <= width:
                shown[key], used = column, used + _width(column)
    return shown


def _row_column(rows: Sequence[Row], keys: Keys, key: str, is_cut: bool) -> list[str]:
    cells = [_cell(key, getattr(row, key) if key in _FACTS else row.value(key)) for row in rows]
    if is_cut:
        # Paths differ at their ends.
        cells = [cell if len(cell) <= _WIDEST_CELL else f"{cell[:8]}…{cell[9 - _WIDEST_CELL :]}" for cell in cells]
    return [_heading(keys, key), *cells]


def _heading(keys: Keys, key: str) -> str:
    return key.upper() if key in (*OWN_KEYS, *_FACTS) else keys.short(key)


def _cell(key: str, value: Any) -> str:
    if value is None:
        return ""
    if key == "created":
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(value))
    if key == "seconds":
        return format_duration(value)
    return ",".join(value) if key in ("tag", "findings") and isinstance(value, list) else brief(value)


def _spread_cell(spread: Estimate | None, rows: int) -> str:
    if spread is None:
        return ""
    text = f"{spread.mean:.5g}" + ("" if spread.std is None else f" ± {spread.std:.2g}")
    return text if spread.n == rows else f"{text} (of {spread.n})"


def _width(column: Sequence[str]) -> int:
    return max(map(text_width, column)) + _GAP


def _joined(columns: Sequence[Sequence[str]]) -> str:
    return table(list(zip(*columns, strict=True)))
