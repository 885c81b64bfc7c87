"""A sweep's trials as its journal has them, and its points: the trials that share parameters. Nothing here does I/O.

Without `--seeds` a point is one trial. With `--finalists` it has a result in the search, and perhaps one in the final.
"""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from hostler._core.protocol.endings import error_line
from hostler._core.protocol.events import ErrorRecord, Status, TrialEndedEvent
from hostler._core.store.folder import Folder

_SEED_LIMIT = 2**32

_CONFIDENCE = 0.95

# How the `outdated` of a record begins. The earlier sweep's name follows.
OTHER_CODE, OTHER_ARGUMENTS = "earlier code", "other arguments"


TrialRecord = dict[str, Any]
"""One draw, as strict JSON. Old sweeps must resume: add to this format, never change it.

`number`, `params` (see `data.encode`), and `drawn`: Optuna's internal number for each parameter.
Where there are any: `texts`, the values as typed; `distributions`, those that a space function asked for;
`dials`, the grid index; `user_attrs`, `trial_attrs` and `study_attrs`, which Optuna holds for a sampler;
`enqueued`, the text that asked for the point; `outside`, true if the spaces do not hold it; `from`, the label and
path of a trial of an earlier sweep; `outdated`, why that cannot be compared with this sweep's own.
Under `--seeds`: `point`, its point's number; `seed`; and `finalist`.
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
        self.metrics = event.get("metrics")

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
        """Return how many trials so many points come to, if none is pruned."""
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
    def missing_seeds(self) -> list[int | None]:
        wanted, given = self.seeds.of_stage(self.is_final), {each.record.get("seed") for each in self.entries.values()}
        is_closed = self.is_pruned or any(entry.outdated for entry in self.entries.values())
        return [] if is_closed or len(self.entries) >= len(wanted) else [s for s in wanted if s not in given]

    @property
    def has_ended(self) -> bool:
        return not self.missing_seeds and all(entry.has_ended for entry in self.entries.values())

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
    def means(self) -> list[float] | None:
        """The mean of each objective."""
        scores = list(self.scores.values())
        if len(scores) < 2:
            return scores[0] if scores else None
        return [statistics.mean(column) for column in zip(*scores, strict=True)]

    @property
    def intervals(self) -> list[tuple[float, float] | None]:
        """One for each objective. Seeds that all give one number have shown nothing of its spread."""
        columns = zip(*self.scores.values(), strict=True)
        return [interval_of_mean(column) if len(set(column)) > 1 else None for column in columns]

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
        return self.standing, costs(self.means or [], directions), self.point


def group_trials(entries: Iterable[JournalEntry], seeds: Seeds) -> list[Result]:
    results: dict[tuple[int, bool, str | None], Result] = {}
    for entry in entries:
        key = entry.point, bool(entry.record.get("finalist")), entry.outdated
        results.setdefault(key, Result(*key[:2], seeds)).entries[entry.record["number"]] = entry
    return list(results.values())


def interval_of_difference(one: Result, other: Result) -> tuple[float, float] | None:
    """Return the interval of the first objective's difference, seed by seed, which cancels what a seed does to both."""
    if not (one.intervals[0] or other.intervals[0]):
        return None
    ours, theirs = (
        {entry.record.get("seed"): entry.values[0] for entry in each.entries.values() if entry.values}
        for each in (one, other)
    )
    return interval_of_mean([value - theirs[seed] for seed, value in ours.items() if seed in theirs])


def costs(values: Sequence[float], directions: Sequence[str]) -> list[float]:
    """Return the values with the maximised ones negated, so that lower is always better."""
    return [float(-v if direction == "maximize" else v) for v, direction in zip(values, directions, strict=False)]


def is_beaten(own: Sequence[float], others: Iterable[Sequence[float]]) -> bool:
    """Tell whether any of the other costs is as low in every objective, and lower in one."""
    return any(other != own and all(map(float.__le__, other, own)) for other in others)


def interval_of_mean(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the interval's ends, or None for a single value."""
    if len(values) < 2:
        return None
    mean = statistics.mean(values)
    half = _t_bound(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return (mean - half, mean + half) if math.isfinite(abs(mean) + half) else None


@cache
def _t_bound(degrees: int) -> float:
    """Return the t within which that share of the distribution lies. SciPy has this, but is not a dependency."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _share_within(middle, degrees) < _CONFIDENCE else (low, middle)
    return math.sqrt(degrees) * math.tan(low)


def _share_within(angle: float, degrees: int) -> float:
    """Return P(|T| < sqrt(degrees) * tan(angle)), by Abramowitz and Stegun's series 26.7.3 and 26.7.4."""
    is_odd = degrees % 2
    term, total = math.cos(angle) if is_odd else 1.0, 0.0
    for power in range(is_odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if is_odd else math.sin(angle) * total
