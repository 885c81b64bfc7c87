"""A sweep's trials as its journal has them, and its points: the trials that share parameters. Nothing here does I/O.

A point has a trial for each seed and each task. With `--finalists` it has a result in the search, and perhaps one in
the final.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

from hostler._core.protocol.endings import error_line
from hostler._core.protocol.events import ErrorRecord, Status, TrialEndedEvent
from hostler._core.store.folder import Folder
from hostler._core.sweep.estimates import Estimate, Scores, estimate, mean_ranks
from hostler._core.sweep.tasks import Task, Tasks

_SEED_LIMIT = 2**32

# How the `outdated` of a record begins. The earlier sweep's name follows.
OTHER_CODE, OTHER_ARGUMENTS = "earlier code", "other arguments"


TrialRecord = dict[str, Any]
"""One draw, as strict JSON. Old sweeps must resume: add to this format, never change it.

`number`, `params` (see `data.encode`), and `drawn`: Optuna's internal number for each parameter.
Where there are any: `texts`, the values as typed; `distributions`, those that a space function asked for;
`dials`, the grid index; `user_attrs`, `trial_attrs` and `study_attrs`, which Optuna holds for a sampler;
`enqueued`, the text that asked for the point; `outside`, true if the spaces do not hold it; `from`, the label and
path of a trial of an earlier sweep; `outdated`, why that cannot be compared with this sweep's own.
Under `--seeds` or `--across`: `point`, its point's number. Under `--seeds`: `seed`, and `finalist`.
"""


@dataclass
class JournalEntry:
    """What the journal says of one trial. `SweepState.take` updates it."""

    record: TrialRecord
    status: Status = "running"
    has_ended: bool = False  # Its end is in the journal. Otherwise it runs again on a resume.
    values: list[float] | None = None
    error: ErrorRecord | None = None
    reason: str | None = None
    seconds: float | None = None
    reports: dict[int, float] = field(default_factory=dict)
    metrics: dict[str, Any] | None = None  # None where only the trial's own folder has them.
    changed: dict[str, Any] = field(default_factory=dict)  # What its program made of parameters that it changed.
    is_elsewhere: bool = False  # It ran in an earlier sweep's folder.

    @property
    def point(self) -> int:
        return int(self.record["point" if "point" in self.record else "number"])

    @property
    def outdated(self) -> str | None:
        return self.record.get("outdated") if self.is_elsewhere else None

    def end(self, event: TrialEndedEvent) -> None:
        self.has_ended, self.status, self.values = True, event["status"], event["values"]
        self.error, self.reason, self.seconds = event["error"], event["reason"], event["seconds"]
        self.metrics, self.changed = event.get("metrics"), event.get("changed", {})

    def note(self) -> str:
        """Return why the trial has no score, if it failed or was pruned; or why its score does not count."""
        if self.outdated and not self.error:
            return self.outdated
        if self.status == "pruned" and self.reports:
            step, value = max(self.reports.items())
            return f"{value:.6g} at step {step}"
        return error_line(self.error) if self.error else ""

    def folder(self, sweep: Folder) -> Folder:
        if not self.is_elsewhere:
            return trial_folder(sweep, self.record["number"])
        origin = self.record["from"]
        return Folder(Path(os.path.normpath(sweep.path / origin["path"])), origin["label"])


def trial_folder(sweep: Folder, number: int) -> Folder:
    return sweep.child(f"{number:04}")


@dataclass(frozen=True)
class Seeds:
    """The seeds that a sweep runs its points with. Without a count, its trials get none of their own."""

    count: int | None = None
    finalists: int | None = None
    first: int = 0

    def of_stage(self, is_final: bool) -> list[int | None]:
        if self.count is None:
            return [None]
        offsets = range(1, self.count + 1) if is_final else range(1 if self.finalists else self.count)
        return [(self.first + offset) % _SEED_LIMIT for offset in offsets]

    def trials_for(self, points: int) -> int:
        """Return how many trials so many points come to in one task, if none is pruned."""
        return points * len(self.of_stage(False)) + min(self.finalists or 0, points) * (self.count or 0)


class Standing(IntEnum):
    """Results are ranked by this first, and by their means within it."""

    COMPLETE = 0
    UNFINISHED = 1  # Some seeds are still to come.
    SEARCH_ONLY = 2  # The one seed that the search gave it, in a sweep with finalists.
    PARTLY_FAILED = 3
    OUTDATED = 4
    UNSCORED = 5


@dataclass
class Result:
    """The trials of one point in one stage, by their numbers."""

    point: int
    is_final: bool
    seeds: Seeds
    entries: dict[int, JournalEntry] = field(default_factory=dict)
    tasks: Tasks = field(default_factory=Tasks)
    mean_rank: float | None = None  # Over the tasks. `SweepState.results` sets it.

    def in_task(self, task: Task) -> Result:
        """Return the part of it that ran on one task."""
        own = {number: entry for number, entry in self.entries.items() if self.tasks.task_of(entry.record) == task}
        return Result(self.point, self.is_final, self.seeds, own)

    @property
    def record(self) -> TrialRecord:
        """The point's own, which names no task."""
        return self.tasks.without_task(self.first.record)

    @property
    def first(self) -> JournalEntry:
        return next(iter(self.entries.values()))

    @property
    def is_pruned(self) -> bool:
        return any(entry.status == "pruned" for entry in self.entries.values())

    @property
    def has_failure(self) -> bool:
        return any(entry.status == "failed" for entry in self.entries.values())

    @property
    def missing(self) -> list[tuple[Task, int | None]]:
        """The task and the seed of each trial that is still to be added. All tasks get a seed before the next."""
        if self.is_pruned or any(entry.outdated for entry in self.entries.values()):
            return []
        seeds, missing = self.seeds.of_stage(self.is_final), []
        for task in self.tasks.values:
            own = self.in_task(task).entries if self.tasks else self.entries
            given = {entry.record.get("seed") for entry in own.values()}
            if len(own) < len(seeds):
                missing += [(place, task, seed) for place, seed in enumerate(seeds) if seed not in given]
        return [(task, seed) for _, task, seed in sorted(missing, key=lambda each: each[0])]

    @property
    def has_ended(self) -> bool:
        return all(entry.has_ended for entry in self.entries.values()) and not self.missing

    @property
    def status(self) -> str:
        """The point's status for the sampler."""
        if not self.has_ended:
            return "running"
        return "pruned" if self.is_pruned else "failed" if self.has_failure else "succeeded"

    @property
    def scores(self) -> dict[int, list[float]]:
        return {number: entry.values for number, entry in self.entries.items() if entry.values}

    @property
    def by_seed(self) -> Scores:
        """The first objective's scores."""
        return [(entry.record.get("seed"), entry.values[0]) for entry in self.entries.values() if entry.values]

    @property
    def estimates(self) -> list[Estimate]:
        """One for each objective. Scores of different tasks have no mean: see `in_task`."""
        columns = () if self.tasks else zip(*self.scores.values(), strict=True)
        return [found for column in columns if (found := estimate(column))]

    @property
    def means(self) -> list[float] | None:
        """The mean of each objective."""
        return [each.mean for each in self.estimates] or None

    @property
    def intervals(self) -> list[tuple[float, float] | None]:
        return [each.interval for each in self.estimates]

    @property
    def standing(self) -> Standing:
        if not self.scores:
            return Standing.UNSCORED
        if self.first.outdated:
            return Standing.OUTDATED
        if any(entry.has_ended and not entry.values for entry in self.entries.values()):
            return Standing.PARTLY_FAILED
        if self.seeds.finalists and not self.is_final:
            return Standing.SEARCH_ONLY
        return Standing.COMPLETE if self.has_ended else Standing.UNFINISHED

    def rank(self, directions: Sequence[str]) -> tuple[Standing, list[float], int]:
        """Return what results are sorted by, the best first."""
        if self.tasks:
            return self.standing, [self.mean_rank or math.inf], self.point
        return self.standing, costs(self.means or [], directions), self.point


def group_trials(entries: Iterable[JournalEntry], seeds: Seeds, tasks: Tasks | None = None) -> list[Result]:
    results: dict[tuple[int, bool, str | None], Result] = {}
    for entry in entries:
        key = entry.point, bool(entry.record.get("finalist")), entry.outdated
        results.setdefault(key, Result(*key[:2], seeds, tasks=tasks or Tasks())).entries[entry.record["number"]] = entry
    return list(results.values())


def ranks_over_tasks(results: Iterable[Result], direction: str) -> dict[int, float]:
    """Return the mean rank of each point that has a score in every task, by its number."""
    means = {
        result.point: [own.means[0] if own.means else None for own in map(result.in_task, result.tasks.values)]
        for result in results
        if not result.first.outdated
    }
    return mean_ranks(means, direction)


def costs(values: Sequence[float], directions: Sequence[str]) -> list[float]:
    """Return the values with the maximised ones negated, so that lower is always better."""
    return [float(-v if direction == "maximize" else v) for v, direction in zip(values, directions, strict=False)]


def is_beaten(own: Sequence[float], others: Iterable[Sequence[float]]) -> bool:
    """Tell whether any of the other costs is as low in every objective, and lower in one."""
    return any(other != own and all(map(float.__le__, other, own)) for other in others)
