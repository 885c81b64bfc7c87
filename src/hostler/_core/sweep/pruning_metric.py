"""Find the logged metric that a sweep's result follows, for a pruner that was given no `--metric`."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Curve = Sequence[tuple[int, float]]  # A metric's finite values, each with its step.

ENOUGH_TRIALS = 5  # To judge a metric by how it ranks them.

_KEPT_TRIALS = 20
_LEAST_AGREEMENT = 0.6  # For that many, as Kendall's tau: four of five pairs are in the order of their results.


@dataclass(frozen=True)
class FinishedTrial:
    """A trial's result, and the curves that its chief logged, by name."""

    number: int
    result: float
    curves: Mapping[str, Curve]
    point: int = 0


class MetricFinder:
    """Compares finished trials' results with their metrics. `SweepLoop` calls it on the loop.

    The first metric logged would not do: under `--maximize` it is often a loss, and the best trials would be pruned.
    """

    def __init__(self, direction: str) -> None:
        self.trials: deque[FinishedTrial] = deque(maxlen=_KEPT_TRIALS)
        self._best = max if direction == "maximize" else min

    def add(self, trial: FinishedTrial) -> str | None:
        """Return the metric's name, if the trials so far tell it."""
        self.trials.append(trial)
        # A trial that logged nothing, such as one that gave up at once, speaks for no metric and against none.
        trials = [each for each in self.trials if each.curves]
        names = [name for name in trial.curves if all(name in each.curves for each in trials)]
        equal = [name for name in names if all(self._is_result(each, name) for each in trials)]
        # Several may equal one result by chance.
        if len(equal) == 1 or (equal and len({each.result for each in trials}) > 1):
            return equal[0]
        if len(trials) < ENOUGH_TRIALS or not names:
            return None
        closest = max(names, key=lambda name: _agreement(trials, name))
        least = _LEAST_AGREEMENT * math.sqrt(ENOUGH_TRIALS / len(trials))  # Chance explains less with more trials.
        return closest if _agreement(trials, closest) >= least else None

    def _is_result(self, trial: FinishedTrial, name: str) -> bool:
        """Tell whether the result is the metric's last or best value, to the precision of a float32."""
        values = [value for _, value in trial.curves[name]]
        return any(math.isclose(trial.result, value, rel_tol=1e-6) for value in (values[-1], self._best(values)))


def _agreement(trials: Sequence[FinishedTrial], name: str) -> float:
    """Return 1 if the metric's last values rank the trials as their results do, and -1 for the reverse."""
    signs = []
    for first, second in itertools.combinations(trials, 2):
        if first.result != second.result:
            ours, theirs = first.curves[name][-1][1], second.curves[name][-1][1]
            signs.append(0 if ours == theirs else 1 if (ours < theirs) == (first.result < second.result) else -1)
    return sum(signs) / len(signs) if signs else 0
