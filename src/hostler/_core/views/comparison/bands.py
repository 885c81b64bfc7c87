"""The mean of several runs' curves, with its interval. The runs need not have logged at the same steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hostler._core.errors import UsageError
from hostler._core.store.metric_log import MetricLog, as_number
from hostler._core.sweep.estimates import estimate
from hostler._core.sweep.scores import is_mean, window

Array = NDArray[np.float64]
Line = tuple[Array, Array]  # Rising places along the x axis, and the value at each. NaN leaves a gap.

_MOST_PLACES = 400


@dataclass(frozen=True)
class Band:
    """A mean curve and the ends of its 95% interval, which are NaN where there is none."""

    x: Array
    mean: Array
    low: Array
    high: Array


def line_of(log: MetricLog, name: str, along: str, smoothing: str | float, run: str) -> Line | None:
    """Return a run's curve along `step`, `time` or another metric, or None if it has none.

    `smoothing` is the weight of an exponential average, or a score such as `mean:20` for the mean of the last values.
    """
    series = log.last_series(name)
    rows = [(row, value) for row in series.rows if (value := as_number(row[3])) is not None] if series else []
    if not rows:
        return None
    values = smoothed(np.array([value for _, value in rows]), smoothing)
    if along == "step":
        x = np.array([place if row[1] is None else row[1] for place, (row, _) in enumerate(rows)], float)
    elif along == "time":
        x = np.array([log.clock.seconds_at(row[2]) for row, _ in rows])
    else:
        other = log.last_series(along)
        known = [(row, value) for row in other.rows if (value := as_number(row[3])) is not None] if other else []
        if not known:
            return None
        # A logger that takes one value a call may log the other metric just after this one, at the same step.
        at_step = {row[1]: value for row, value in known if row[1] is not None}
        at_step = at_step if len(at_step) == len(known) else {}
        before = np.searchsorted([row[0] for row, _ in known], [row[0] for row, _ in rows], "right") - 1
        earlier = [known[place][1] if place >= 0 else math.nan for place in before]
        x = np.array(
            [
                at_step.get(row[1], last) if row[1] is not None else last
                for (row, _), last in zip(rows, earlier, strict=True)
            ]
        )
    x, values = x[np.isfinite(x)], values[np.isfinite(x)]
    if along != "time" and (np.diff(x) < 0).any():
        raise UsageError(f"the {along} of {name} goes down in {run}: give --x time, or a metric that only rises")
    places, index, counts = np.unique(x, return_inverse=True, return_counts=True)
    return (places, np.bincount(index, values) / counts) if len(places) else None


def smoothed(values: Array, smoothing: str | float) -> Array:
    """Return the values smoothed. Those that are not finite become NaN, and have no effect on the others."""
    result, is_finite = np.full(len(values), math.nan), np.isfinite(values)
    finite = values[is_finite]
    if isinstance(smoothing, str):
        size = max(window(smoothing, len(finite)), 1) if is_mean(smoothing) else 1
        # Not by differences of a running sum, which one huge early value would spoil for good.
        sums = np.convolve(finite, np.ones(size))[: len(finite)] if len(finite) else finite
        finite = sums / np.minimum(np.arange(1, len(finite) + 1), size)
    elif smoothing:
        total, means = 0.0, []
        for count, value in enumerate(finite.tolist(), start=1):
            total = total * smoothing + value * (1 - smoothing)
            means.append(total / (1 - smoothing**count))  # Without that, it would begin near zero.
        finite = np.array(means)
    result[is_finite] = finite
    return result


def band_of(lines: Sequence[Line]) -> Band:
    """Return the band where every run has a curve. A mean of those that went further would pass for the group's."""
    start, end = max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines)
    x = np.unique(np.concatenate([own[(own >= start) & (own <= end)] for own, _ in lines]))
    if len(lines) == 1:
        return Band(x, lines[0][1], *np.full((2, len(x)), math.nan))
    if len(x) > _MOST_PLACES:
        x = x[np.linspace(0, len(x) - 1, _MOST_PLACES).round().astype(int)]
    columns = np.array([np.interp(x, *line) for line in lines]).T.tolist()
    found = [each for column in columns if (each := estimate(column))]
    ends = np.array([each.interval or (math.nan, math.nan) for each in found]).reshape(-1, 2)
    return Band(x, np.array([each.mean for each in found]), ends[:, 0], ends[:, 1])
