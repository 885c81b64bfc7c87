"""`non-finite` and `diverging`, from a training's loss."""

from __future__ import annotations

import math
from collections import deque
from statistics import median

from hostler._core.protocol.findings import Finding

_WINDOW = 10
_LEAST_NOT_FINITE = 10
# A rise counts once it has lasted for so many values, and then either for so long, or for so many steps and 5 s.
_LEAST_VALUES, _LONG_SECONDS, _MANY_STEPS = 20, 20, 200


class LossWatch:
    def __init__(self, name: str, rank: int | None) -> None:
        self.name, self.place, self._rank = name, "", rank
        # How many times its first level a healthy loss may reach. That of a value function rises with the returns.
        self.tolerance = 20.0
        self.is_supervised = False
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._first: float | None = None
        self._best = math.inf
        self._bad: list[tuple[int | None, float]] = []  # The latest values in a row that are not finite.
        self._high: list[tuple[int | None, float, float]] = []  # Likewise those that are high, with their times.

    def add(self, step: int | None, value: float, now: float) -> Finding | None:
        if not math.isfinite(value):
            self._bad.append((step, value))
            return self._not_finite() if len(self._bad) == _LEAST_NOT_FINITE else None
        self._bad.clear()
        self._recent.append(value)
        if len(self._recent) < _WINDOW:
            return None
        level = median(self._recent)
        self._first, self._best = level if self._first is None else self._first, min(self._best, level)
        is_back_at_the_start = self.is_supervised and level > max(50 * self._best, 0.7 * self._first)
        if self._best <= 0 or not (level > self.tolerance * self._first or is_back_at_the_start):
            self._high.clear()
            return None
        self._high.append((step, now, value))
        if len(self._high) > 100 * _LEAST_VALUES:
            del self._high[1::2]
        first_step, began, _ = self._high[0]
        has_lasted = now - began >= (5 if (step or 0) - (first_step or 0) >= _MANY_STEPS else _LONG_SECONDS)
        return self._diverging() if has_lasted and len(self._high) % 5 == 0 else None

    def at_end(self) -> Finding | None:
        """Return what has not lasted for long, but never ended."""
        return self._not_finite() if len(self._bad) >= 2 else self._diverging()

    def _not_finite(self) -> Finding:
        step, value = self._bad[0]
        since = "" if step is None else f" since step {step}"
        before = f", after {self._recent[-1]:.4g}" if self._recent else ", from its first value"
        advice = "lower the rate, clip the gradients, or look for NaN in the data and for a log or a division of 0"
        message = f"{self._subject()} has been {value}{since}{before}; {advice}"
        return {"kind": "non-finite", "rank": self._rank, "step": step, "message": message}

    def _diverging(self) -> Finding | None:
        values, third = [value for _, _, value in self._high], len(self._high) // 3
        if len(values) < _LEAST_VALUES or median(values[-third:]) < 0.7 * median(values[-2 * third : -third]):
            return None  # It is recovering.
        rise = f"has risen from {self._best:.4g} to {median(self._recent):.4g}, and has stayed high"
        step = self._high[0][0]
        since = "" if step is None else f" since step {step}"
        message = f"{self._subject()} {rise}{since}; lower the rate or warm it up, and clip the gradients"
        return {"kind": "diverging", "rank": None, "step": step, "message": message}

    def _subject(self) -> str:
        return f"{self.name} in {self.place}," if self.place else self.name
