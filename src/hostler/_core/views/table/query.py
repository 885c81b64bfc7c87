"""Choose rows: by names and globs, and then by `--where`, `--sort` and `--limit`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from hostler._core.errors import UsageError
from hostler._core.job.values import as_text
from hostler._core.store.folder import Folder
from hostler._core.store.layout import TAGS
from hostler._core.views.names import find_named
from hostler._core.views.table.expressions import is_number, parse_expression
from hostler._core.views.table.index import rows_within
from hostler._core.views.table.rows import DAMAGE, Keys, Row, read_row

T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    """The rows that a query has chosen."""

    rows: list[Row]
    keys: Keys  # Of all rows that the names gave, chosen or not.
    filtered_by: list[str]  # Full keys.
    total: int  # Of the rows before the filter.


def is_glob(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def find_rows(root: Path, names: Sequence[str], refresh: Callable[[Folder], object]) -> list[Row]:
    """Return all runs, or the named ones, oldest first. A named sweep or model stands for the runs within it."""
    rows = [] if names else rows_within(root)
    for name in names:
        if not is_glob(name):
            refresh(folder := find_named(root, name))
            found = [read_row(folder)]
        else:
            found = _matching(root, name)
        rows += [inner for row in found for inner in opened(root, row)]
    return sorted({row.name: row for row in rows}.values(), key=lambda row: row.created or 0)


def with_tagged_trials(root: Path, rows: list[Row], where: Sequence[str]) -> list[Row]:
    """Add the sweeps' trials that have a tag, if the expressions ask for a tag."""
    if not any(re.search(r"\btags?\s*=", text) for text in where):
        return rows
    sweeps = [row for row in rows if row.kind == "sweep" and any(row.folder.path.glob(f"*/{TAGS}/*"))]
    tagged = [trial for sweep in sweeps for trial in opened(root, sweep) if trial.tags]
    return sorted([*rows, *tagged], key=lambda row: row.created or 0)


def opened(root: Path, row: Row) -> list[Row]:
    """Return a sweep's trials, a model's actions, or else the row itself."""
    if row.kind not in ("sweep", "model"):
        return [row]
    rows = rows_within(root, row.folder)
    if row.kind == "sweep":
        _add_scores(rows, row.folder)
    return rows


def filtered(rows: list[Row], where: Sequence[str]) -> Table:
    """Keep the rows that all of the expressions match."""
    keys = Keys(rows)
    expressions = [parse_expression(text, keys) for text in where]
    chosen = [row for row in rows if all(each.matches(row) for each in expressions)]
    return Table(chosen, keys, [key for each in expressions for key in each.keys], len(rows))


def sort_keys(sort: Sequence[str], full: Callable[[str], str]) -> list[tuple[str, bool]]:
    """Return each key of `--sort` in full, and whether it descends."""
    return [(full(key.removeprefix("-")), key.startswith("-")) for key in sort]


def ordered(
    items: Sequence[T], by: Sequence[tuple[str, bool]], value: Callable[[T, str], Any], limit: int | None
) -> list[T]:
    """Sort rows or groups, those without a value last, and keep the first few. Unsorted, the newest are kept."""
    result = list(items)
    for key, descends in reversed(by):
        pairs = [(value(item, key), item) for item in result]
        numbers = [pair for pair in pairs if is_number(pair[0]) and pair[0] == pair[0]]
        texts = [(as_text(own), item) for own, item in pairs if own is not None and not is_number(own)]
        result = [item for part in (numbers, texts) for _, item in sorted(part, key=lambda p: p[0], reverse=descends)]
        result += [item for own, item in pairs if own is None or own != own]
    if limit is None:
        return result
    return result[:limit] if by else result[-limit:]


def _matching(root: Path, pattern: str) -> list[Row]:
    outer, _, inner = pattern.rstrip("/").partition("/")
    rows = [row for row in rows_within(root) if fnmatchcase(row.name, outer)]
    if inner:
        children = (each for row in rows for each in opened(root, row) if each is not row)
        rows = [row for row in children if fnmatchcase(row.name.partition("/")[2], inner)]
    if not rows:
        raise UsageError(f'no run in {root} matches "{pattern}"; `hostler ls` lists them')
    return rows


def _add_scores(trials: list[Row], sweep: Folder) -> None:
    """Give trials the objective as their result, which only the sweep's journal has if it was a metric."""
    from hostler._core.sweep.journal import read_sweep

    try:
        entries = read_sweep(sweep).entries.values()
    except DAMAGE:
        return
    scores = {entry.folder(sweep).name: entry.values for entry in entries if entry.values}
    for row in trials:
        values = scores.get(row.name)
        row.result = values[0] if values and len(values) == 1 else values
