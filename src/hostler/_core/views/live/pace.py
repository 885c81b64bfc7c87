"""The speed and the remaining time of a run or a sweep, for the live view."""

from __future__ import annotations

from dataclasses import dataclass

from hostler._core.options.durations import format_duration
from hostler._core.sweep.planner import Planner
from hostler._core.sweep.spaces.relations import count_points
from hostler._core.views.history import History
from hostler._core.views.sweep_history import SweepHistory

_STEP_COUNTS = ("max_steps", "total_steps", "num_steps", "steps")
_EPOCH_COUNTS = ("max_epochs", "num_epochs", "epochs")
_RECENT_TRIALS = 50


@dataclass(frozen=True)
class Pace:
    """Progress and speed, in steps or trials."""

    unit: str
    done: int | None
    total: int | None
    rate: float | None  # Units a second.
    time_limit_in: float | None

    @property
    def seconds_left(self) -> float | None:
        estimates = [] if self.time_limit_in is None else [self.time_limit_in]
        if self.total and self.rate and self.done is not None:
            estimates.append((self.total - self.done) / self.rate)
        return max(min(estimates), 0) if estimates else None

    def phrases(self) -> list[str]:
        parts = []
        if self.done is not None:
            parts.append(f"{self.unit} {self.done:,}" + (f" of {self.total:,}" if self.total else ""))
        if self.rate and self.rate >= 1:
            parts.append(f"{self.rate:,.{0 if self.rate >= 100 else 1}f} {self.unit}s/s")
        elif self.rate:
            parts.append(f"{format_duration(1 / self.rate)} a {self.unit}")
        if (left := self.seconds_left) is not None:
            parts.append(f"{'at most' if left == self.time_limit_in else 'about'} {format_duration(round(left))} left")
        return parts


def pace_of_run(history: History) -> Pace:
    steps, step = history.recent_steps, history.state.step
    rate = (steps[-1][1] - steps[0][1]) / (steps[-1][0] - steps[0][0]) if len(steps) > 1 else None
    total = _planned_steps(history)
    return Pace("step", step, total if total and (step or 0) <= total else None, rate, _time_limit_in(history))


def pace_of_sweep(history: SweepHistory) -> Pace:
    entries = [entry for entry in history.sweep.entries.values() if not entry.is_elsewhere]
    took, slots = [entry.seconds for entry in entries if entry.seconds], max(len(history.slots), 1)
    recent = (took[slots:] or took)[-_RECENT_TRIALS:]  # The first in each slot includes the template's start-up.
    rate = slots * len(recent) / sum(recent) if recent else None
    points = min(filter(None, (history.sweep.budget["trials"], _grid_size(history))), default=None)
    total = points and Planner(history.sweep, prunes=False).trials_in_all(points)
    return Pace("trial", sum(entry.has_ended for entry in entries), total, rate, _time_limit_in(history))


def _planned_steps(history: History) -> int | None:
    """Guess the total number of steps from the action's options, or from arguments with common names."""
    action = history.job.action if history.job else None
    is_action = bool(action and action.name)
    given = {**history.state.params, **(action.settings if action and is_action else {})}
    names: tuple[str, ...] = _STEP_COUNTS
    # Epochs are the steps only where the steps go up one by one, and nothing else counts epochs.
    longest = max((curve.count for curve in history.curves.values()), default=0)
    if not is_action and "epoch" not in history.curves and longest >= (history.state.step or 0):
        names += _EPOCH_COUNTS
    return next((given[name] for name in names if type(given.get(name)) is int), None)


def _time_limit_in(history: History) -> float | None:
    limit = history.job.settings.time_limit if history.job else None
    if limit is None or history.launched is None or history.is_over:
        return None
    left = history.launched + limit - history.now
    return left if left > 0 else None  # It is stopping, or was resumed with another limit.


def _grid_size(history: SweepHistory) -> int | None:
    """Return the number of a grid's points that no earlier sweep has run."""
    records = [entry.record for entry in history.sweep.entries.values()]
    if not history.spaces or not any("dials" in record for record in records):
        return None
    from hostler._core.sweep.optuna.grid import on_grid

    earlier = {repr(record["params"]) for record in records if "from" in record and "outside" not in record}
    return count_points(on_grid(history.spaces)) - len(earlier)
