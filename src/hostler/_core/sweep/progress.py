"""How far a sweep has come, for whoever shows it. Its size does not grow with the sweep."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from hostler._core.sweep.journal import Trial
from hostler._core.sweep.points import costs


@dataclass
class Active:
    """A trial that is running."""

    label: str
    params: dict[str, Any]
    devices: str
    began: float = field(default_factory=time.monotonic)
    last_value: float | None = None


@dataclass
class Progress:
    """A sweep's counts, running trials and best result. `SweepLoop` updates it, and gives it to its `Display`."""

    directions: list[str]
    swept: list[str] | None  # The names worth showing; None for all.
    total: int | None
    slots: int
    deadline: float | None
    counts: Counter[str] = field(default_factory=Counter)
    active: dict[int, Active] = field(default_factory=dict)
    best: Trial | None = None  # Of the best point that has ended, with its mean.
    typical_seconds: float | None = None

    def add(self, status: str, seconds: float | None) -> None:
        self.counts[status] += 1
        if seconds is not None:
            # Recent trials count most: the first ones paid for the template.
            self.typical_seconds = 0.7 * (self.typical_seconds or seconds) + 0.3 * seconds

    def reaches(self, value: float) -> bool:
        """Tell whether the best so far is at least as good as this."""
        best = self.best and self.best.value
        return isinstance(best, float) and costs([best], self.directions) <= costs([value], self.directions)

    def seconds_left(self) -> float | None:
        estimates = [] if self.deadline is None else [self.deadline - time.monotonic()]
        if self.total is not None and self.typical_seconds is not None:
            estimates.append((self.total - self.counts.total()) * self.typical_seconds / self.slots)
        return max(min(estimates), 0) if estimates else None


class Display(Protocol):
    """Shows a running sweep on the terminal. It is called on the loop."""

    def refresh(self, progress: Progress) -> None: ...

    def trial_ended(self, progress: Progress, trial: Trial, note: str | None) -> None: ...

    def say(self, text: str) -> None: ...

    def close(self) -> None: ...
