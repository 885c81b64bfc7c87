"""Means, intervals, differences and ranks. Every table, figure and verdict gets its numbers from here."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

Scores = Sequence[tuple[Hashable, float]]  # Each run's seed, which may be None, and its score.

MOST_SEEDS = 1000

_CONFIDENCE = 0.95
_POWER_QUANTILE = 0.8416  # Of the normal distribution, for a chance of 80% to see a difference that is there.


class Estimate(NamedTuple):
    """A mean of `n` values, their standard deviation, and half the width of the mean's 95% interval."""

    mean: float
    std: float | None
    n: int
    margin: float | None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    @property
    def sign(self) -> int:
        """1 if all of the interval is above 0, -1 if all is below, and else 0."""
        if self.margin is None or abs(self.mean) <= self.margin:
            return 0
        return 1 if self.mean > 0 else -1


def estimate(values: Sequence[float]) -> Estimate | None:
    """Return the mean with its interval by Student's t, or None without values. One NaN makes the mean NaN.

    Values that are all the same have no interval: their seeds have shown nothing of the spread.
    """
    if (count := len(values)) < 2:
        return Estimate(float(values[0]), None, 1, None) if values else None
    mean = float(statistics.mean(values)) if all(map(math.isfinite, values)) else sum(values) / count
    std = math.hypot(*(each - mean for each in values)) / math.sqrt(count - 1)
    margin = t_bound(count - 1) * std / math.sqrt(count)
    return Estimate(mean, std, count, margin if margin and math.isfinite(abs(mean) + margin) else None)


def difference(ours: Scores, theirs: Scores) -> Estimate | None:
    """Return how much higher our scores are than theirs, or None if a side has none.

    It is taken seed by seed, which cancels what a seed does to both. Sides without two seeds in common are compared
    as independent samples, by Welch's test.
    """
    if pairs := paired(ours, theirs):
        found = estimate([our - their for our, their in pairs])
        assert found
        depends_on_seed = len(set(pairs)) > 1
        return found._replace(margin=0.0) if found.std == 0 and depends_on_seed else found
    one, other = (estimate([score for _, score in side]) for side in (ours, theirs))
    if one is None or other is None:
        return None
    count, mean = min(one.n, other.n), one.mean - other.mean
    if one.std is None or other.std is None or not (one.margin or other.margin):
        return Estimate(mean, None, count, None)
    errors = one.std / math.sqrt(one.n), other.std / math.sqrt(other.n)
    if not math.isfinite(error := math.hypot(*errors)):
        return Estimate(mean, None, count, None)
    degrees = 1 / ((errors[0] / error) ** 4 / (one.n - 1) + (errors[1] / error) ** 4 / (other.n - 1))
    return Estimate(mean, math.hypot(one.std, other.std), count, t_bound(max(int(degrees + 1e-9), 1)) * error)


def paired(ours: Scores, theirs: Scores) -> list[tuple[float, float]]:
    """Return both scores of each seed that the sides share; or none, unless that is two seeds, each run once."""
    one, other = dict(ours), dict(theirs)
    if None in one or None in other or len(one) < len(ours) or len(other) < len(theirs):
        return []
    pairs = [(score, other[seed]) for seed, score in one.items() if seed in other]
    return pairs if len(pairs) > 1 else []


def significant_digits(low: float, high: float, least: int = 3) -> int:
    """Return how many digits the ends of an interval need, so that rounding does not make it look narrower."""
    size, width = max(abs(low), abs(high)), high - low
    if not 1e-9 * size < width < math.inf:  # Less than that is an error of rounding.
        return least
    return max(least, math.floor(math.log10(size)) - math.floor(math.log10(width)) + 2)


def is_ahead(ours: Scores, theirs: Scores, direction: str) -> bool:
    """Tell whether our scores are better than theirs by more than seeds can explain."""
    found = difference(ours, theirs)
    return found is not None and found.sign == (1 if direction == "maximize" else -1)


def seeds_to_tell(found: Estimate) -> int | None:
    """Return how many seeds would show a difference of this size four times in five; None if that is too many."""
    if not (found.std and found.mean and abs(found.std / found.mean) < math.sqrt(MOST_SEEDS)):
        return None
    ratio = abs(found.std / found.mean)
    count = max(found.n + 1, int((2.8 * ratio) ** 2))  # With a known spread, that many would do.
    while count <= MOST_SEEDS and count < ((t_bound(count - 1) + _POWER_QUANTILE) * ratio) ** 2:
        count += 1
    return count if count <= MOST_SEEDS else None


def mean_ranks(means: Mapping[K, Sequence[float | None]], direction: str) -> dict[K, float]:
    """Return the mean of each key's ranks in the tasks, given its mean score in each. The best rank is 1.

    Ties share their ranks. Keys that lack a task's score are left out, and do not push the others down.
    """
    sign = -1 if direction == "maximize" else 1
    costs = {key: [sign * each for each in own if each is not None and each == each] for key, own in means.items()}
    costs = {key: own for key, own in costs.items() if own and len(own) == len(means[key])}
    tasks = [sorted(column) for column in zip(*costs.values(), strict=True)]

    def rank(task: list[float], cost: float) -> float:
        return (bisect_left(task, cost) + bisect_right(task, cost) + 1) / 2

    return {key: statistics.fmean(map(rank, tasks, own)) for key, own in costs.items()}


@cache
def t_bound(degrees: int) -> float:
    """Return the t within which 95% of the distribution lies. SciPy has this, but is not a dependency."""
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
