"""Downsampling of a metric's values for charts and sparklines."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass

Point = tuple[int, float, float, float]  # Its place in the order of logging, step, time and value.

_MOST_GAPS = 200


@dataclass
class Gap:
    """Values in a row that are not finite."""

    steps: tuple[float, float]  # Of the first and the last.
    times: tuple[float, float]
    text: str  # The first: nan, inf or -inf.
    count: int = 1


class Curve:
    """A series of any length, in bounded memory.

    It divides the points into buckets, and keeps the lowest and the highest of each, so that no spike is lost.
    """

    def __init__(self, buckets: int = 1000, axis: str | None = None) -> None:
        self.axis = axis  # The metric whose values its steps are, if it has one.
        self.count = 0
        self.not_finite = 0
        self.gaps: list[Gap] = []  # The first few.
        self._open_gap: Gap | None = None
        self._most, self._length = buckets, 1
        self._lows: list[Point] = []
        self._highs: list[Point] = []
        self._first: Point | None = None
        self._last: Point | None = None

    def add(self, step: float | None, time: float, value: float) -> None:
        """Add a point. Without a step, its step is the number of values added before it."""
        if step is None:
            step = self.count + self.not_finite
        if not -math.inf < value < math.inf:
            self._add_to_gap(step, time, value)
            return
        self._open_gap = None
        point = self._last = (self.count, step, time, value)
        if self.count % self._length == 0:
            self._begin_bucket(point)
        elif value < self._lows[-1][3]:
            self._lows[-1] = point
        elif value > self._highs[-1][3]:
            self._highs[-1] = point
        self.count += 1

    def points(self) -> list[Point]:
        ends = [self._first, self._last] if self._first and self._last else []
        return sorted({*ends, *self._lows, *self._highs})

    def thinned(self, buckets: int) -> Curve:
        """Return a copy to read, with at most twice as many buckets as this."""
        other = copy.copy(self)
        while len(other._lows) > 2 * buckets:
            other._halve()
        return other

    def profile(self, width: int) -> list[float]:
        """Return at most `width` means over equal parts of the curve, scaled from 0 to 1, for a sparkline."""
        values = [point[3] / 2 for point in self.points()]  # Halved, so that no difference overflows.
        count = min(width, len(values))
        parts = (values[index * len(values) // count : (index + 1) * len(values) // count] for index in range(count))
        means = [sum(value / len(part) for value in part) for part in parts]
        low, high = min(means, default=0), max(means, default=0)
        return [0.5 if math.isclose(low, high) else (mean - low) / (high - low) for mean in means]

    def _begin_bucket(self, point: Point) -> None:
        self._first = self._first or point
        if len(self._lows) == 2 * self._most:
            self._halve()
        self._lows.append(point)
        self._highs.append(point)

    def _halve(self) -> None:
        self._length *= 2
        starts = range(0, len(self._lows), 2)
        self._lows = [min(self._lows[start : start + 2], key=_value) for start in starts]
        self._highs = [max(self._highs[start : start + 2], key=_value) for start in starts]

    def _add_to_gap(self, step: float, time: float, value: float) -> None:
        self.not_finite += 1
        if gap := self._open_gap:
            gap.steps, gap.times, gap.count = (gap.steps[0], step), (gap.times[0], time), gap.count + 1
        elif len(self.gaps) < _MOST_GAPS:
            self._open_gap = Gap((step, step), (time, time), str(value))
            self.gaps.append(self._open_gap)


def _value(point: Point) -> float:
    return point[3]
