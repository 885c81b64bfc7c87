"""Choose rows: by names and globs, and then by `--where`, `--sort` and `--limit`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hostler._core.errors import UsageError
from hostler._core.job.values import as_text, flatten, to_json
from hostler._core.store.folder import Folder
from hostler._core.store.layout import TAGS
from hostler._core.views.names import find_named
from hostler._core.views.table.expressions import is_number, parse_expression
from hostler._core.views.table.index import rows_within
from hostler._core.views.table.rows import DAMAGE, OUTDATED, Keys, Row, read_row

if TYPE_CHECKING:
    from hostler._core.sweep.points import JournalEntry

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
            found = matching(root, name)
        rows += [inner for row in found for inner in opened(root, row)]
    rows.sort(key=lambda row: OUTDATED in row.params)  # A trial that two of the sweeps have keeps its mark.
    return sorted({row.name: row for row in rows}.values(), key=lambda row: row.created or 0)


def with_tagged_trials(root: Path, rows: list[Row], where: Sequence[str]) -> list[Row]:
    """Add the sweeps' trials that have a tag, if the expressions ask for a tag."""
    if not any(re.search(r"\btags?\s*=", text) for text in where):
        return rows
    sweeps = [row for row in rows if row.kind == "sweep" and any(row.folder.path.glob(f"*/{TAGS}/*"))]
    trials = ((sweep, trial) for sweep in sweeps for trial in opened(root, sweep))
    tagged = [trial for sweep, trial in trials if trial.tags and trial.name.startswith(f"{sweep.name}/")]
    return sorted([*rows, *tagged], key=lambda row: row.created or 0)


def opened(root: Path, row: Row) -> list[Row]:
    """Return a sweep's trials, a model's actions, or else the row itself."""
    if row.kind not in ("sweep", "model"):
        return [row]
    rows = rows_within(root, row.folder)
    if row.kind == "sweep":
        return _as_trials(rows, row)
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


def matching(root: Path, pattern: str) -> list[Row]:
    outer, _, inner = pattern.rstrip("/").partition("/")
    rows = [row for row in rows_within(root) if fnmatchcase(row.name, outer)]
    if inner:
        children = (each for row in rows for each in opened(root, row) if each is not row)
        rows = [row for row in children if fnmatchcase(row.name.partition("/")[2], inner)]
    if not rows:
        raise UsageError(f'no run in {root} matches "{pattern}"; `hostler ls` lists them')
    return rows


def _as_trials(own: list[Row], sweep: Row) -> list[Row]:
    """Return all trials, those of `--from` included. Only the journal has an objective that was a metric."""
    from hostler._core.sweep.journal import params_of, read_sweep

    try:
        state = read_sweep(sweep.folder)
    except (UsageError, *DAMAGE):
        return own
    rows, earlier = {row.name: row for row in own}, []
    for row in own:
        row.result = None
    counted = {number for result in state.points() for number in result.entries}
    for number, entry in state.entries.items():
        folder, values = entry.folder(sweep.folder), entry.values
        if entry.is_elsewhere:
            # Its folder may have been deleted, or be another run's by now.
            row = read_row(folder)
            params = {name.replace("-", "_"): value for name, value in flatten(to_json(params_of(entry.record)))}
            if row.kind != "trial" or not _is_trial(folder, entry):
                row = Row(folder.name, str(folder.path), kind="trial", seconds=entry.seconds)
                row.params = {"seed": entry.record["seed"]} if "seed" in entry.record else {}
            row.params = params | row.params | ({OUTDATED: entry.outdated} if entry.outdated else {})
            row.status, row.metrics = entry.status, row.metrics or dict(entry.metrics or {})
            earlier.append(rows.setdefault(folder.name, row))
        if folder.name in rows:
            rows[folder.name].result = values[0] if values and len(values) == 1 else values
            rows[folder.name].is_superseded = number not in counted
    return [*earlier, *own]


def _is_trial(folder: Folder, entry: JournalEntry) -> bool:
    draw: dict[str, Any] = folder.record().get("draw", {})
    return bool(
        draw.get("seed") == entry.record.get("seed")
        and draw.get("params", {}).items() <= entry.record["params"].items()
    )
