"""The runs that a comparison is about: those that were named, and those that their sweeps have yet to run."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.values import flatten, to_json
from hostler._core.options.fields import pick
from hostler._core.project.paths import is_same
from hostler._core.project.snapshot import files_of
from hostler._core.store.folder import Folder
from hostler._core.store.metric_log import MetricLog, read_metric_log
from hostler._core.sweep.directions import name_in_pattern
from hostler._core.sweep.journal import params_of, read_sweep
from hostler._core.sweep.points import JournalEntry, Result, TrialRecord
from hostler._core.sweep.settings import SearchOptions
from hostler._core.sweep.spaces import spaces_from_json
from hostler._core.sweep.spaces.data import encode
from hostler._core.sweep.spaces.listing import ablation_points, grid_points, on_grid, point_at
from hostler._core.sweep.spec import SweepSpec
from hostler._core.views.names import find_named
from hostler._core.views.table.groups import identity
from hostler._core.views.table.query import is_glob, matching, opened
from hostler._core.views.table.rows import DAMAGE, OUTDATED, Row, read_row

MISSING = "missing"  # The status of a trial that has not started.

_MOST_LISTED = 1000  # Points of a grid. Those beyond get no row until they have started.


def key_name(name: str) -> str:
    """Return a swept parameter's name as `ls` spells it."""
    return name.replace("-", "_").lstrip("+")


class Source:
    """A sweep, as far as it decides how its trials are compared."""

    def __init__(self, folder: Folder) -> None:
        self.name, self.state, search = folder.name, read_sweep(folder), folder.record()["search"]
        self.options = options = pick(SearchOptions, search["method"])
        self.spaces = spaces_from_json(search["spaces"])
        self.score, self.directions = options.score or "last", self.state.directions
        self.is_listed = bool(self.spaces) and SweepSpec(self.spaces, options).lists_points
        self.is_listed &= not search.get("objects_path")  # A sampler of the user's may do anything.
        count = len(self.directions)
        unnamed = ["result"] if count == 1 else [f"result {index}" for index in range(count)]
        self.objectives = list(options.metric or (["value"] if options.metric_regex else unnamed))
        self.titles = {"value": name_in_pattern(options.metric_regex)} if options.metric_regex else {}

    @cached_property
    def _ambiguous(self) -> set[str]:
        """The parameters that have one value under two spellings, as 1.1 and 1.10, which a script may tell apart."""
        spellings: dict[tuple[str, Any], set[str]] = {}
        for entry in self.state.entries.values():
            for name, text in entry.record["texts"].items():
                spellings.setdefault((name, identity(entry.record["params"].get(name))), set()).add(text)
        return {name for (name, _), texts in spellings.items() if len(texts) > 1}

    def swept(self, record: TrialRecord) -> dict[str, Any]:
        texts = {name: text for name, text in record.get("texts", {}).items() if name in self._ambiguous}
        return {key_name(name): value for name, value in flatten(to_json(params_of(record), exact=True) | texts)}

    def results(self) -> list[Result]:
        """Return each point: those of a grid in its order, even if they have not been drawn, and others best first."""
        state, results = self.state, self.state.points()
        if not self.is_listed:
            return results
        listed, ordered = on_grid(state.tasks.searched(self.spaces)), []
        is_complete = state.budget.get("trials") is None or state.status != "succeeded"
        drawn: dict[str, list[Result]] = {}
        for result in results:
            drawn.setdefault(_identity(result.record), []).append(result)
        points = grid_points(listed) if state.baseline is None else ablation_points(listed)
        for place, indices in enumerate(itertools.islice(points, _MOST_LISTED)):
            params, texts = point_at(listed, indices)
            record = {"params": encode(params), "texts": texts}
            if found := drawn.pop(_identity(record), None):
                ordered += found
            elif is_complete and place < (state.budget.get("trials") or _MOST_LISTED):
                ordered.append(_Undrawn(-1, False, state.seeds, tasks=state.tasks, drawn=record))
        return [*ordered, *itertools.chain.from_iterable(drawn.values())]


def _identity(record: TrialRecord) -> str:
    return repr([sorted(record[part].items()) for part in ("params", "texts")])


@dataclass
class _Undrawn(Result):
    """A point of a grid that has no trial yet."""

    drawn: TrialRecord = field(default_factory=dict)

    @property
    def record(self) -> TrialRecord:
        return self.drawn


@dataclass
class Member:
    """One run of a comparison."""

    row: Row
    source: Source | None = None
    swept: Mapping[str, Any] = field(default_factory=dict)
    objectives: Mapping[str, float] = field(default_factory=dict)  # As its sweep has scored it.
    is_finalist: bool = False
    is_of_own_task: bool = True  # Else its sweep has it by `--from`, and does not run that task itself.

    @property
    def seed(self) -> Any:
        params = self.row.params
        return identity(
            next((params[name] for name in ("hostler.seed", "seed", "random_seed") if name in params), None)
        )

    @cached_property
    def _code(self) -> dict[str, Path]:
        """The copies of its Python files and shell scripts, by their paths in the project."""
        try:
            top = Path(self.row.folder.record()["top"])
            files = files_of(self.row.folder.snapshots()[-1], top)
        except DAMAGE:
            return {}
        return {os.path.relpath(path, top): copy for path, copy in files.items() if path.suffix in (".py", ".sh")}

    def code_changes(self, other: Member) -> list[str]:
        """Return the files of code that both runs have, and that were edited between them."""
        ours, theirs = self._code, other._code
        return sorted(name for name in ours.keys() & theirs.keys() if not is_same(ours[name], theirs[name]))

    def read_log(self) -> MetricLog:
        """Return its curves. It has none if it has not started, or was an earlier sweep's and has been deleted."""
        return read_metric_log(self.row.folder) if self.row.created else MetricLog()

    def add_returned_values(self) -> None:
        """Count what it returned in a dict among its metrics, as `--metric` does."""
        if self.row.created and isinstance(result := read_row(self.row.folder).result, dict):
            self.row.metrics = dict(flatten(result)) | self.row.metrics


def find_members(root: Path, names: Sequence[str], refresh: Callable[[Folder], object]) -> list[Member]:
    """Return the named runs, each once. A sweep stands for its trials, and a model is one run."""
    members: dict[str, Member] = {}
    for name in names:
        if not is_glob(name):
            refresh(folder := find_named(root, name))
        for row in matching(root, name) if is_glob(name) else [read_row(folder)]:
            if row.kind == "unreadable" and not is_glob(name):
                raise UsageError(f"{row.name} cannot be read; `{row.folder.command('show')}` says why")
            found = members_of(root, row) if row.kind == "sweep" else [Member(row)]
            for member in found:
                if not (row.kind != "sweep" and member.row.name in members):
                    members[member.row.name] = member
    return list(members.values())


def members_of(root: Path, sweep: Row) -> list[Member]:
    source, rows = Source(sweep.folder), {row.name: row for row in opened(root, sweep)}
    state, members = source.state, []
    shared = _shared_params(row for row in rows.values() if row.status == "succeeded" and OUTDATED not in row.params)

    def add(row: Row | None, name: str, record: TrialRecord, entry: JournalEntry | None = None) -> None:
        swept = source.swept(record)
        row = row or Row(name, "", MISSING, "trial", params=shared | _seed_of(record, swept))
        row = replace(row, params=row.params | swept, status=entry.status if entry and entry.has_ended else row.status)
        if entry and not entry.has_ended and row.status not in (MISSING, "running"):
            row.status = "unfinished"  # A resume runs it again.
        objectives = dict(zip(source.objectives, (entry and entry.values) or (), strict=False))
        is_of_own_task = state.tasks.task_of(record) in state.tasks.values
        members.append(Member(row, source, swept, objectives, bool(record.get("finalist")), is_of_own_task))

    for result in source.results():
        for number, entry in result.entries.items():
            add(rows.get(name := state.folder_of(number).name), name, entry.record, entry)
        for task, seed in result.missing:
            add(None, f"{source.name}/#{len(members)}", state.tasks.with_task(result.record, task) | {"seed": seed})
    return members


def _seed_of(record: TrialRecord, swept: Mapping[str, Any]) -> dict[str, Any]:
    return {} if record.get("seed") is None else {"hostler.seed" if "seed" in swept else "seed": record["seed"]}


def _shared_params(rows: Iterable[Row]) -> dict[str, Any]:
    """Return the parameters that all of these have alike, which a trial that has not started will have too."""
    first, *others = [row.params for row in rows] or [{}]
    return {name: value for name, value in first.items() if all(own.get(name, ...) == value for own in others)}
