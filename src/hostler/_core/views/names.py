"""The names that stand for another run: `@last`, and `SWEEP/best`."""

from __future__ import annotations

import os
from pathlib import Path

from hostler._core.errors import UsageError
from hostler._core.store.folder import Folder, find_folder, find_in_any_root

LAST, BEST = "@last", "best"


def find_named(root: Path, name: str) -> Folder:
    """Return the run within the root that a NAME stands for."""
    return find_folder(root, real_name(root, name))


def real_name(root: Path, name: str) -> str:
    """Return a name or a path with the run's own name in place of `@last` and of a sweep's `best`."""
    name = without_last(root, name)
    outer, _, inner = name.rstrip("/").rpartition("/")
    if outer and inner == BEST and any(Folder(path, "").exists() for path in (root / outer, Path(outer))):
        return f"{outer}/{_best_trial(find_in_any_root(root, outer))}"
    return name


def without_last(root: Path, name: str) -> str:
    first, slash, rest = name.partition("/")
    return _newest(root) + slash + rest if first == LAST else name


def _newest(root: Path) -> str:
    """Return the run that `@last` stands for. A model counts as being as new as its latest action."""
    from hostler._core.views.table.index import rows_within

    times = {}
    for row in rows_within(root):
        actions = rows_within(root, row.folder) if row.kind == "model" else []
        if row.kind != "unreadable":
            times[row.name] = max(each.created or 0 for each in (row, *actions))
    if not times:
        raise UsageError(f"{LAST} is the newest run, and there is none in {root}; --root says where they are")
    return max(times, key=times.__getitem__)


def _best_trial(sweep: Folder) -> str:
    """Return the path from a sweep to its best trial, which may be one of an earlier sweep."""
    from hostler._core.sweep.journal import read_sweep

    if sweep.record()["kind"] != "sweep":
        raise UsageError(f"{sweep.name} is no sweep, and so has no best trial: leave out /{BEST}")
    state = read_sweep(sweep)
    if len(state.directions) > 1:
        raise UsageError(
            f"{sweep.name} has several objectives, and so no one best trial: "
            f"name one of those that `{sweep.command('show')}` lists on the Pareto front"
        )
    if state.tasks:
        raise UsageError(
            f"{sweep.name} has a best trial for each {state.tasks.name}, and none over all: "
            f"name one of those that `{sweep.command('show')}` lists"
        )
    if not (leaders := state.leaders(1)):
        raise UsageError(
            f"no trial of {sweep.name} has a score, so none is the best; `{sweep.command('show')}` says why"
        )
    return os.path.relpath(state.folder_of(next(iter(leaders))).path, sweep.path)
