"""`non-finite` and `diverging`, from a training's loss."""

from __future__ import annotations

import math
from collections import deque
from statistics import median

from hostler._core.protocol.findings import Finding, Point

_WINDOW = 10
_LEAST_NOT_FINITE = 10
_LEAST_PAUSE = 1.0
# A rise counts once it has lasted for so many values, and then either for so long, or for so many steps and 5 s.
_LEAST_VALUES, _LONG_SECONDS, _MANY_STEPS = 20, 20, 200


class LossWatch:
    def __init__(self, name: str) -> None:
        self.name, self.place = name, ""
        # How many times its first level a healthy loss may reach. That of a value function rises with the returns.
        self.tolerance = 20.0
        self.is_supervised = False
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._first: float | None = None
        self._best = math.inf
        self._since_pause, self._usual_seconds = _WINDOW + 1, math.inf
        self._low = 0  # The latest values in a row that are not high.
        self._logged_at: float | None = None
        self._bad: list[tuple[int | None, float]] = []  # The latest values in a row that are not finite.
        self._high: list[tuple[int | None, float, float]] = []  # Those since it became high, with their times.

    def add_point(self, point: Point, now: float) -> Finding | None:
        """A loop without a loader that pauses may be gathering data of another scale, such as longer episodes."""
        if "seconds" in point:
            seconds, usual = point["seconds"][0], self._usual_seconds
            self._usual_seconds = seconds
            if seconds > max(_LEAST_PAUSE, 10 * usual) and not self.is_supervised and not self._high:
                self._since_pause = 0
        return self.add(point["step"], point["values"]["loss"], now)

    def add_logged(self, step: int | None, value: float, now: float) -> Finding | None:
        """A value that is logged seldom, such as an epoch's, counts once for each second since the one before."""
        seconds, self._logged_at = now - (self._logged_at or now), now
        if seconds < 2 or not math.isfinite(value):
            return self.add(step, value, now)
        found = [self.add(step, value, now) for _ in range(min(int(seconds), _WINDOW // 2))]
        return next(filter(None, found), None)

    def add(self, step: int | None, value: float, now: float) -> Finding | None:
        if not math.isfinite(value):
            self._bad.append((step, value))
            return self._not_finite() if len(self._bad) == _LEAST_NOT_FINITE else None
        self._bad.clear()
        self._recent.append(value)
        self._since_pause += 1
        if len(self._recent) < _WINDOW or self._since_pause < _WINDOW:
            return None
        level = median(self._recent)
        if self._first is None or self._since_pause == _WINDOW:
            self._first = max(level, self._first or level)
        self._best = min(self._best, level)
        # A loss that has diverged swings widely, so a rise is over only once the loss has stayed low.
        self._low = self._low + 1 if level <= self._limit() else 0
        if self._best <= 0 or self._low >= (2 * _LEAST_VALUES if self._high else 1):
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

    def _limit(self) -> float:
        """Return the level above which the loss is high. With a loader, so is one that is back at its start."""
        first = self._first or 0.0
        return min(self.tolerance * first, max(50 * self._best, 0.7 * first) if self.is_supervised else math.inf)

    def _not_finite(self) -> Finding:
        step, value = self._bad[0]
        since = "" if step is None else f" since step {step}"
        before = f", after {self._recent[-1]:.4g}" if self._recent else ", from its first value"
        advice = "lower the rate, clip the gradients, or look for NaN in the data and for a log or a division of 0"
        message = f"{self._subject()} has been {value}{since}{before}; {advice}"
        return {"kind": "non-finite", "rank": None, "step": step, "message": message}

    def _diverging(self) -> Finding | None:
        values, third = [value for _, _, value in self._high], len(self._high) // 3
        if len(values) < _LEAST_VALUES:
            return None
        middle, late = median(values[third:-third]), median(values[-third:])
        # It is recovering if, at its latest pace, it will be low again in as much time as it has been high.
        if self._low or late <= self._limit() or (late < middle and late * (late / middle) ** 3 <= self._limit()):
            return None
        rise = f"has risen from {self._best:.4g} to {late:.4g}, and has stayed high"
        step = self._high[0][0]
        since = "" if step is None else f" since step {step}"
        message = f"{self._subject()} {rise}{since}; lower the rate or warm it up, and clip the gradients"
        return {"kind": "diverging", "rank": None, "step": step, "message": message}

    def _subject(self) -> str:
        return f"{self.name} in {self.place}," if self.place else self.name
