"""The early-stopping rule of `--pruner auto`. `auto_sampler.py` has the sampler that goes with it."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from functools import cache

from optuna import pruners
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

_CHECKS = (0.1, 0.25, 0.5)  # As shares of a whole trial's values.
_EARLY_SHARE = 0.1  # So many of the trials pass the first check, even if they are behind the best.
_FEWEST_TO_JUDGE, _MOST_TO_JUDGE = 3, 30  # Trials, by which a check is judged.
_PATIENCE = 3  # A trial may take so many times as long again to reach the best.
_ENDED = (TrialState.COMPLETE, TrialState.PRUNED)


class Checks:
    """Where trials are compared with the best one, as counts of their values. The complete trials decide that."""

    def __init__(self, ended: Sequence[FrozenTrial], direction: StudyDirection, warmup: int) -> None:
        self._sign = -1 if direction == StudyDirection.MAXIMIZE else 1
        self._ended = ended
        complete = [each for each in ended if each.state == TrialState.COMPLETE]
        self.best = min(complete, key=self.final_cost)
        length = self._length = statistics.median_high(len(each.intermediate_values) for each in complete)
        earliest = 1 + sum(step < warmup for step in self.best.intermediate_values) if warmup else 1
        self.counts = sorted({max(round(share * length), earliest) for share in _CHECKS} - {length})

    @classmethod
    def of(cls, trials: Sequence[FrozenTrial], direction: StudyDirection, warmup: int) -> Checks | None:
        """Return None until a trial with a curve is complete."""
        ended = [each for each in trials if each.state in _ENDED and each.intermediate_values]
        return cls(ended, direction, warmup) if any(each.state == TrialState.COMPLETE for each in ended) else None

    def final_cost(self, trial: FrozenTrial) -> float:
        return self._sign * float(trial.values[0])

    def cost_at(self, trial: FrozenTrial, count: int) -> float:
        """Return the mean of the last fifth of the first values, since single ones are noisy. Lower is better."""
        steps = sorted(trial.intermediate_values)[:count]
        return self._sign * statistics.fmean(trial.intermediate_values[step] for step in steps[-(count // 5 or 1) :])

    def misleads(self, count: int) -> bool:
        """Tell whether, of two trials that went on from this count, the one that was ahead has mostly fallen behind."""
        went_on = [each for each in self._ended if len(each.intermediate_values) > count]
        judged = went_on[:: 1 + len(went_on) // _MOST_TO_JUDGE]
        cost_at = cache(lambda index, at: self.cost_at(judged[index], at))
        agreement = 0
        for a, b in itertools.combinations(range(len(judged)), 2):
            later = min(len(judged[each].intermediate_values) for each in (a, b))
            product = (cost_at(a, count) - cost_at(b, count)) * (cost_at(a, later) - cost_at(b, later))
            agreement += (product > 0) - (product < 0)
        return len(judged) >= _FEWEST_TO_JUDGE and agreement < 0

    def is_catching_up(self, trial: FrozenTrial, count: int) -> bool:
        """Tell whether a trial will reach the best in time, if it goes on gaining at its recent rate."""
        before = count - (count // 3 or 1)
        if before < 1:
            return False
        gap, earlier = (self.cost_at(trial, at) - self.cost_at(self.best, at) for at in (count, before))
        return (earlier - gap) / (count - before) * min(_PATIENCE * count, self._length - count) >= gap


class AutoPruner(pruners.BasePruner):
    """Stops a trial that is behind the best complete one at a check, and is not catching up with it."""

    def __init__(self, warmup: int = 0) -> None:
        self._warmup = warmup

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        everyone, count = study.get_trials(deepcopy=False), len(trial.intermediate_values)
        checks = Checks.of(everyone, study.direction, self._warmup)
        if checks is None or count not in checks.counts or checks.misleads(count):
            return False
        own = checks.cost_at(trial, count)
        if own <= checks.cost_at(checks.best, count) or checks.is_catching_up(trial, count):
            return False
        if count != checks.counts[0]:
            return True
        rivals = sorted(checks.cost_at(each, count) for each in everyone if len(each.intermediate_values) >= count)
        return own > rivals[max(int(_EARLY_SHARE * len(rivals)) - 1, 0)]
