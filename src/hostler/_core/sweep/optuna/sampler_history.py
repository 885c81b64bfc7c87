"""The ended trials as a learning sampler sees them: failures count as the worst, and TPE gets only a sample.

Optuna's samplers ignore failed trials, and so go on drawing where they fail. TPE's time grows with each trial it gets.
"""

from __future__ import annotations

import bisect
import copy
import math
from collections import deque
from collections.abc import Sequence
from operator import attrgetter

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

# The sample. TPE takes no more than 25 trials for its good ones.
_BEST, _FRONT, _LATEST, _SPREAD, _FAILURES = 25, 50, 125, 125, 50

_NUMBER = attrgetter("number")


class SamplerHistory:
    """Collects ended trials, on the sampler's thread. What it gives does not depend on the order of their ends."""

    def __init__(self, directions: Sequence[StudyDirection], is_like_tpe: bool) -> None:
        """A sampler like TPE needs only a sample, and learns from pruned trials."""
        self._signs = [-1 if direction == StudyDirection.MAXIMIZE else 1 for direction in directions]
        self._is_like_tpe = is_like_tpe
        self._ended: list[FrozenTrial] = []
        self._best: list[FrozenTrial] = []
        self._failed: deque[FrozenTrial] = deque(maxlen=_FAILURES)

    def add(self, trial: FrozenTrial) -> None:
        bisect.insort(self._ended, trial, key=_NUMBER)
        if trial.state == TrialState.FAIL:
            self._failed.append(trial)
        elif trial.values and len(self._signs) == 1:
            bisect.insort(self._best, trial, key=self._rank)
            del self._best[_BEST:]
        elif trial.values and not any(self._is_as_good(other, trial) for other in self._best):
            self._best = [*(other for other in self._best if not self._is_as_good(trial, other)), trial]

    def sample(self) -> list[FrozenTrial]:
        """Return all trials while they are few. Later: the best, the latest, failures, and a share of the rest."""
        older = self._ended[:-_LATEST]
        spread = older[:: math.ceil(len(older) / _SPREAD) or 1]
        best = self._best[:: math.ceil(len(self._best) / _FRONT) or 1]
        chosen = {trial.number: trial for trial in (*spread, *self._ended[-_LATEST:], *best, *self._failed)}
        return [chosen[number] for number in sorted(chosen)]

    def for_sampler(self) -> list[FrozenTrial]:
        trials = self.sample() if self._is_like_tpe else list(self._ended)
        scores = [trial.values for trial in trials if trial.state == TrialState.COMPLETE]
        if not self._failed or not scores:
            return trials
        worst = [sign * _beyond([sign * values[i] for values in scores]) for i, sign in enumerate(self._signs)]
        return [self._as_the_worst(trial, worst) if trial.state == TrialState.FAIL else trial for trial in trials]

    def _as_the_worst(self, failed: FrozenTrial, values: list[float]) -> FrozenTrial:
        trial = copy.copy(failed)
        if self._is_like_tpe and len(values) == 1:  # Any complete trial would rank above the pruned ones.
            trial.state, trial.intermediate_values = TrialState.PRUNED, {}
        else:
            trial.state, trial.values = TrialState.COMPLETE, values
        return trial

    def _rank(self, trial: FrozenTrial) -> tuple[float, float, int]:
        """Return a sort key that ranks as TPE does: complete trials first, and then those that were pruned latest."""
        reached = math.inf if trial.state == TrialState.COMPLETE else trial.last_step or 0
        return -reached, self._signs[0] * trial.values[0], trial.number

    def _is_as_good(self, one: FrozenTrial, other: FrozenTrial) -> bool:
        return all(sign * a <= sign * b for sign, a, b in zip(self._signs, one.values, other.values, strict=True))


def _beyond(costs: Sequence[float]) -> float:
    """Return a cost that is a little worse than all of these."""
    return max(costs) + (0.1 * max(costs) - 0.1 * min(costs) or 1)
