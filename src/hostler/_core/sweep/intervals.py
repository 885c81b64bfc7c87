"""The 95% confidence interval of a mean, by Student's t."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from functools import cache

_CONFIDENCE = 0.95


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
