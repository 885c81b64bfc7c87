"""A sweep's state, rebuilt from its events. The events are its only state: `resume` and all views start here.

The sweep's loop keeps a `SweepState` up to date in the launcher. Other processes read theirs with `read_sweep`.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.values import to_json
from hostler._core.protocol.events import ErrorRecord, Event, Status
from hostler._core.store.events import moved_events, read_events
from hostler._core.store.folder import Folder
from hostler._core.store.layout import EARLIER_TRIALS
from hostler._core.store.places import moved
from hostler._core.store.secrets import for_view
from hostler._core.store.state import RunState, read_state, read_status, waiting_reason
from hostler._core.sweep.estimates import Estimate, difference, is_ahead
from hostler._core.sweep.points import (
    JournalEntry,
    Result,
    Seeds,
    Standing,
    TrialRecord,
    costs,
    group_trials,
    is_beaten,
    ranks_over_tasks,
    trial_folder,
)
from hostler._core.sweep.spaces import spaces_from_json
from hostler._core.sweep.spaces.data import decode, encode
from hostler._core.sweep.spaces.listing import on_grid, point_at
from hostler._core.sweep.tasks import Task, Tasks

Value = float | list[float] | None


_ENDED = ("succeeded", "stopped", "pruned", "failed")


@dataclass(frozen=True)
class TrialHistory:
    """What Optuna needs to know of a trial: its record, its reports and its result.

    Any status that `Search.tell` does not take means that the trial is running or was interrupted.
    """

    record: TrialRecord
    status: str = "running"
    values: object = None
    reports: Mapping[int, float] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return int(self.record["number"])

    @property
    def ended(self) -> bool:
        return self.status in _ENDED

    def usable_reports(self) -> dict[int, float]:
        """Return the finite reported values by step, without negative steps."""
        # JSON turns the steps into text.
        pairs = ((int(step), score(value, 1)) for step, value in self.reports.items())
        return {step: value[0] for step, value in pairs if step >= 0 and value}


def params_of(record: TrialRecord) -> dict[str, Any]:
    return dict(decode(record["params"]))


def score(values: object, objectives: int) -> list[float] | None:
    """Return one finite number for each objective, or None if the values are anything else."""
    items: list[Any] = list(values) if isinstance(values, list | tuple) else [values]
    if len(items) != objectives or any(isinstance(item, str | bytes) for item in items):
        return None
    try:
        numbers = [float(item) for item in items]
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


@dataclass(frozen=True)
class Trial:
    """One trial of a sweep, as `Sweep.trials` and `Sweep.best` give it.

    Attributes:
        label: The name of its run, which `hostler.Run` opens.
        status: As a run's.
        params: The parameters that the search chose.
        value: Its score; a list with several objectives; None if it has none.
        metrics: The last value of each metric.
        seed: Its seed under `--seeds`, and else None.
        outdated: For a trial of `--from` that ran other code or other arguments, a text that says so. Else None.

    Example:
        >>> best = hostler.sweep(lambda x: x * x, {"x": [2, 3]}).best
        >>> best.params, best.value, hostler.Run(best.label).result
        ({'x': 2}, 4.0, 4)
    """

    label: str
    status: str
    params: dict[str, Any]
    value: Value  # A list, where there are several objectives.
    metrics: dict[str, Any] = field(default_factory=dict, compare=False)  # Their last values.
    seed: int | None = None  # Under `--seeds`.
    outdated: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the trial as plain data, as `hostler show --json` prints it."""
        found = {"label": self.label, "status": self.status, "params": to_json(self.params), "value": self.value}
        optional = {"seed": self.seed, "outdated": self.outdated}
        return found | {"metrics": to_json(self.metrics)} | {k: v for k, v in optional.items() if v is not None}


@dataclass(frozen=True)
class Point:
    """One set of parameters and what its trials scored, as `Sweep.points` gives it.

    Attributes:
        params: The parameters that the search chose.
        mean, low, high: The mean score, and the ends of its 95% interval. They are lists with several objectives.
        n: How many trials have a score.
        labels: The names of its trials.
        outdated: As of its trials.
        difference: In an ablation, its `mean`, `low`, `high` and `n` less the baseline's, seed by seed.
        mean_rank, tasks: Under `--across`, the mean of its ranks, and its figures in each task by the task's name.
            Scores of different tasks are not averaged, so its own `mean`, `low` and `high` are None.

    Example:
        >>> point = hostler.sweep(lambda x: x + hostler.context().seed, {"x": [1, 5]}, seed=0, seeds=2).points[0]
        >>> point.params, point.mean, point.n
        ({'x': 1}, 1.5, 2)
    """

    params: dict[str, Any]
    mean: Value  # This and the interval's ends are lists, where there are several objectives.
    low: Value
    high: Value
    n: int
    labels: list[str]
    outdated: str | None = None
    difference: dict[str, Any] | None = None
    mean_rank: float | None = None
    tasks: dict[str, Point] | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the point as plain data, as `hostler show --json` prints it."""
        optional = ("outdated", "difference", "mean_rank", "tasks")
        found = {name: value for name, value in vars(self).items() if name not in optional or value}
        if self.tasks:
            found |= {"mean_rank": self.mean_rank, "tasks": {name: own.to_json() for name, own in self.tasks.items()}}
        return found | {"params": to_json(self.params)}


def as_trial(entry: JournalEntry, sweep: Folder, values: list[float] | None = None) -> Trial:
    """Return the trial as users see it. `values` take the place of its own."""
    values = values or entry.values
    value = values[0] if values and len(values) == 1 else values
    params, seed = params_of(entry.record), entry.record.get("seed")
    return Trial(entry.folder(sweep).name, entry.status, params, value, dict(entry.metrics or {}), seed, entry.outdated)


@dataclass
class SweepState:
    """A sweep's status and trials. Call `take` with each event, and then `settle`."""

    folder: Folder
    status: Status
    directions: list[str]
    seeds: Seeds = field(default_factory=Seeds)
    entries: dict[int, JournalEntry] = field(default_factory=dict)
    budget: dict[str, Any] = field(default_factory=dict)
    error: ErrorRecord | None = None
    reason: str | None = None
    seconds: float = 0.0
    findings: list[dict[str, Any]] = field(default_factory=list)
    cause: str | None = None
    pruning_metric: str | None = None  # The one that the result was found to follow.
    tasks: Tasks = field(default_factory=Tasks)
    baseline: dict[str, Any] | None = None  # An ablation's parameters, as a record has them.

    @classmethod
    def before_events(cls, folder: Folder, *, with_secrets: bool = False) -> SweepState:
        """Return the state that the sweep's `run.json` gives, with the trials of `--from`."""
        record = folder.record(with_secrets=with_secrets)
        search = record["search"]
        state = cls(folder, "pending", search["directions"], Seeds(**search.get("seeds", {})), budget=record["budget"])
        method = search["method"]
        if method.get("across") or method.get("sampler") == "ablation":
            spaces = spaces_from_json(search["spaces"])
            state.tasks = Tasks.of(spaces, method.get("across"))
            if method["sampler"] == "ablation":
                state.baseline = encode(point_at(on_grid(state.tasks.searched(spaces)), {})[0])
        if method.get("from_"):
            try:
                events = moved(json.loads((folder.path / EARLIER_TRIALS).read_bytes()), folder.moves())
                state.take_earlier(list(map(folder.secrets.reveal if with_secrets else for_view, events)))
            except (OSError, ValueError, KeyError, TypeError):
                raise UsageError(f"{folder.path / EARLIER_TRIALS} is damaged or missing; restore it") from None
        return state

    def take_earlier(self, events: Sequence[Event]) -> None:
        for event in events:
            self.take(event)
        for entry in self.entries.values():
            entry.is_elsewhere = entry.has_ended

    def take(self, event: Event) -> None:
        if event["event"] == "budget":
            if event["budget"].get("retry_rounds", 0) > self.budget.get("retry_rounds", 0):
                self.entries |= {number: JournalEntry(self.entries[number].record) for number in self.to_retry()}
            self.budget = event["budget"]
        elif event["event"] == "pruning-metric":
            self.pruning_metric = event["name"]
        elif event["event"] == "trial-asked":
            self.entries[event["record"]["number"]] = JournalEntry(event["record"])
        elif event["event"] == "trial-report" and (entry := self.entries.get(event["number"])):
            entry.reports[event["step"]] = event["value"]
        elif event["event"] == "trial-ended" and (entry := self.entries.get(event["number"])):
            entry.end(event)

    def settle(self, run: RunState) -> None:
        """Copy the sweep's status from its run state, and read those of unfinished trials from their folders."""
        self.status, self.error, self.reason, self.seconds = run.status, run.error, run.reason, run.seconds
        self.findings, self.cause = run.findings, run.cause()
        for number, entry in self.entries.items():
            if not entry.has_ended:
                entry.status = _unfinished_status(read_status(trial_folder(self.folder, number)), self.status)

    def to_retry(self) -> list[int]:
        """Return the failed trials, but for an earlier sweep's that are not points of this one."""
        failed = (entry for entry in self.entries.values() if entry.has_ended and entry.status == "failed")
        return [each.record["number"] for each in failed if not (each.is_elsewhere and each.record.get("outside"))]

    @property
    def has_results(self) -> bool:
        own = (entry for entry in self.entries.values() if not entry.is_elsewhere)
        return any(entry.has_ended and entry.status != "failed" for entry in own)

    def folder_of(self, number: int) -> Folder:
        return self.entries[number].folder(self.folder)

    def trial(self, number: int) -> Trial:
        return as_trial(self.entries[number], self.folder)

    def trials(self) -> list[Trial]:
        """Return all trials, each with its metrics."""
        return [self._with_metrics(number, self.trial(number)) for number in self.entries]

    def results(self) -> list[Result]:
        """Return the result of each point in each stage, in the order of their first trials."""
        results = group_trials(self.entries.values(), self.seeds, self.tasks)
        if self.tasks:
            ranks = ranks_over_tasks(results, self.directions[0])
            for result in results:
                result.mean_rank = None if result.first.outdated else ranks.get(result.point)
        return results

    @property
    def has_points(self) -> bool:
        """Whether its points say more than its trials do."""
        return bool(self.seeds.count or self.tasks or self.baseline is not None)

    def all_tasks(self) -> list[Task]:
        """Return the sweep's tasks, and then those that only trials of `--from` ran on."""
        tasks = list(self.tasks.values)
        for entry in self.entries.values():
            if entry.is_elsewhere and (task := self.tasks.task_of(entry.record)) not in tasks:
                tasks.append(task)
        return tasks

    def points_in(self, task: Task) -> list[Result]:
        """Return the results of the points that have run on a task, the best there first."""
        own = (result.in_task(task) for result in group_trials(self.entries.values(), self.seeds, self.tasks))
        return sorted((each for each in own if each.entries), key=lambda result: result.rank(self.directions))

    def from_baseline(self, result: Result) -> Estimate | None:
        """Return how much higher a point of an ablation scores than the baseline does on the same task."""
        if self.baseline is None or result.tasks or result.first.outdated:
            return None
        if self.tasks.without_task(result.first.record)["params"] == self.baseline:
            return None
        params = self.baseline | self.tasks.task_of(result.first.record).params
        own = {n: each for n, each in self.entries.items() if each.record["params"] == params and not each.outdated}
        return difference(result.by_seed, Result(0, False, self.seeds, own).by_seed)

    def histories(self) -> list[TrialHistory]:
        """Return the points as the sampler and the pruner know them."""
        searched = sorted((each for each in self.results() if not each.is_final), key=lambda r: not r.first.outdated)
        return sorted(
            {each.point: history_of(each, self.directions) for each in searched}.values(), key=lambda each: each.number
        )

    def points(self) -> list[Result]:
        """Return one result for each point, the best first. A finalist's is that of the final, once it has begun."""
        by_point: dict[tuple[int, str | None], Result] = {}
        for result in self.results():
            if (key := (result.point, result.first.outdated)) not in by_point or result.scores or result.has_failure:
                by_point[key] = result
        return sorted(by_point.values(), key=lambda result: result.rank(self.directions))

    def ranked(self) -> list[int]:
        """Return the trials' numbers, those of the best point first, and those without a score last."""
        counted = [number for result in self.points() for number in result.entries]
        return [*counted, *sorted(self.entries.keys() - set(counted))]

    def leaders(self, most: int | None = None) -> dict[int, Trial]:
        """Return a trial of each of the best points by its number, with the point's mean for its value.

        With several objectives, those are the points on the Pareto front. With tasks, the value is the mean rank, and
        the parameters name no task.
        """
        chosen = (
            self._front()
            if len(self.directions) > 1
            else [each for each in self.points() if each.means or each.mean_rank]
        )
        return dict(map(self._representative, chosen[:most]))

    def best(self) -> Trial | None:
        leaders = self.leaders(1) if len(self.directions) == 1 else {}
        return next((self._with_metrics(number, trial) for number, trial in leaders.items()), None)

    def pareto(self) -> list[Trial]:
        return [self._with_metrics(*self._representative(result)) for result in self._front()]

    def summary(self) -> dict[str, Any]:
        best = self.best()
        summary: dict[str, Any] = {
            "name": self.folder.name,
            "path": str(self.folder.path),
            "status": self.status,
            "reason": self.cause,
            "findings": self.findings,
            "counts": self.counts(),
            "trials": [trial.to_json() for trial in self.trials()],
            "best": best.to_json() if best else None,
            **({"waiting_for": waiting_reason(self.folder)} if self.status == "pending" else {}),
        }
        if len(self.directions) > 1:
            summary["pareto"] = [trial.to_json() for trial in self.pareto()]
        if self.tasks:
            summary["across"] = self.tasks.name
        if self.has_points:
            points = self.points()
            summary["points"] = [self.point(result).to_json() for result in points]
            summary["best_is_ahead"] = None if self.tasks else self._is_first_ahead(points)
        return summary

    def counts(self) -> dict[str, int]:
        """Return how many trials have each status, the commonest first."""
        return dict(Counter(str(entry.status) for entry in self.entries.values()).most_common())

    def _is_first_ahead(self, points: Sequence[Result]) -> bool | None:
        """Tell whether the best point can be told from the next, if both have all their seeds."""
        complete = [result.by_seed for result in points if result.standing == Standing.COMPLETE][:2]
        if len(complete) < 2 or len(self.directions) > 1:
            return None
        lead = difference(*complete)
        return is_ahead(complete[0], complete[1], self.directions[0]) if lead and lead.interval else None

    def point(self, result: Result) -> Point:
        means = result.means
        ends = [interval or (None, None) for interval in result.intervals]
        figures: list[Any] = [means, *map(list, zip(*ends, strict=True))] if means else [None] * 3
        mean, low, high = (each[0] if each and len(each) == 1 else each for each in figures)
        labels = [entry.folder(self.folder).name for entry in result.entries.values()]
        point = Point(params_of(result.record), mean, low, high, len(result.scores), labels, result.first.outdated)
        if result.tasks:
            parts = {self.tasks.label(task): result.in_task(task) for task in self.all_tasks()}
            tasks = {name: self.point(part) for name, part in parts.items() if part.entries}
            return replace(point, mean_rank=result.mean_rank, tasks=tasks)
        if found := self.from_baseline(result):
            low, high = found.interval or (None, None)
            return replace(point, difference={"mean": found.mean, "low": low, "high": high, "n": found.n})
        return point

    def _front(self) -> list[Result]:
        scored = [result for result in self.points() if result.scores]
        front: list[tuple[Result, list[float]]] = []
        # In this order, a point can be beaten only by one before it.
        for result in scored:
            own = costs(result.means or [], self.directions)
            if result.standing == scored[0].standing and not is_beaten(own, (other for _, other in front)):
                front.append((result, own))
        return [result for result, _ in front]

    def _representative(self, result: Result) -> tuple[int, Trial]:
        number = next(iter(result.scores))
        trial = as_trial(self.entries[number], self.folder, result.means)
        return number, replace(trial, params=params_of(result.record), value=result.mean_rank) if self.tasks else trial

    def _with_metrics(self, number: int, trial: Trial) -> Trial:
        if self.entries[number].metrics is not None or not (folder := self.folder_of(number)).exists():
            return trial
        return replace(trial, metrics=read_state(folder).metrics)


def history_of(result: Result, directions: Sequence[str] = ()) -> TrialHistory:
    """Return a point of the search as one Optuna trial. The pruner has followed its first seed.

    With tasks its value is its mean rank, which is negated if the sweep maximizes.
    """
    values = costs([result.mean_rank], directions) if result.mean_rank else result.means
    record = result.record | {"number": result.point}
    return TrialHistory(record, result.status, None if result.has_failure else values, result.first.reports)


def has_any_trial_begun(sweep: Folder) -> bool:
    """Tell whether the target of any trial has got its arguments, and so may have saved something."""
    return any(event["event"] == "params" for trial in sweep.children() for event in read_events(trial.events))


def read_sweep(folder: Folder, *, with_secrets: bool = False) -> SweepState:
    return replay(folder, read_events(folder.events, with_secrets=with_secrets), with_secrets=with_secrets)


def replay(folder: Folder, events: Iterable[Event], *, with_secrets: bool = False) -> SweepState:
    """Return the state that a sweep's events add up to."""
    state, run = SweepState.before_events(folder, with_secrets=with_secrets), RunState(folder, read_status(folder))
    for event in moved_events(events, folder.moves()):
        run.take(event)
        state.take(event)
    state.settle(run)
    return state


def _unfinished_status(own: Status, sweep: Status) -> Status:
    if own == "running":
        return own
    if sweep in ("running", "pending"):
        return "pending"
    return "lost" if sweep == "lost" else "stopped"
