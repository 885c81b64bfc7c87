"""`--pruner auto`: its early-stopping rule, and a sampler that learns from how far each pruned trial was behind."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna import pruners
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.search_space import intersection_search_space
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hostler._core.sweep.optuna.distributions import QUANTILES, Numeric, from_unit, to_unit

# As shares of a whole trial's values. Pruning earlier or harder, once the first values were seen to keep the trials'
# order, gained little, since complete trials take most of the time. It lost where the best settings start slowly.
_CHECKS = (0.1, 0.25, 0.5)
_EARLY_SHARE = 0.1  # So many of the trials pass the first check, even if they are behind the best.
_FEWEST_TO_JUDGE, _MOST_TO_JUDGE = 3, 30  # Trials, by which a check is judged.
_PATIENCE = 3  # A trial may take so many times as long again to reach the best.
_ENDED = (TrialState.COMPLETE, TrialState.PRUNED)

_RANDOM_TRIALS = 8  # With five, a search that drew only bad ones could stay near the best of those.
_LEADERS, _NEAR_LEADERS, _ANYWHERE = 3, 150, 50  # Candidates.
_SPREADS = (0.2, 0.2, 0.05)  # Of the steps from a leader, on the unit scale.
_OTHER_CHOICE = 0.25  # The chance that a candidate does not keep a leader's choice.
_OUTER_QUANTILE = 0.005  # The model favours the ends of a range, and those of a normal distribution are six sigma out.

Space = Mapping[str, BaseDistribution]

Array = NDArray[np.float64]

_NOISE = 0.05  # Its variance, for targets that are standard normal.
_FITTING_STEPS, _STEP_SIZE, _PRIOR_SPREAD = 12, 0.2, 0.75
_MOST_FOR_FITTING = 100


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


class AutoSampler(BaseSampler):
    """Draws the candidate with the best upper bound, under a Gaussian process of the trials' ranks.

    Parameters that only some trials have are left to TPE. One sampler serves one trial, so it fits its model once.
    """

    def __init__(self, seed: int, warmup: int) -> None:
        self._random, self._warmup = np.random.default_rng(seed), warmup
        self._others = TPESampler(seed=seed, multivariate=False, constant_liar=True)
        self._fitted: tuple[GaussianProcess, list[FrozenTrial]] | None = None

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        shared = intersection_search_space(study.get_trials(deepcopy=False), include_pruned=True)
        return {name: distribution for name, distribution in shared.items() if not distribution.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if self._fitted is None:
            known = [each for each in study.get_trials(deepcopy=False) if search_space.keys() <= each.params.keys()]
            ranked = _ranked(known, study.direction, self._warmup)
            if not search_space or len(ranked) < _RANDOM_TRIALS:
                return {}
            targets = [-NormalDist().inv_cdf((place + 0.5) / len(ranked)) for place in range(len(ranked))]
            # A running trial counts as an average one, so that the next is drawn elsewhere.
            running = [each for each in known if each.state == TrialState.RUNNING]
            x = _encoded([each.params for each in (*ranked, *running)], search_space)
            self._fitted = GaussianProcess(x, np.array(targets + [0] * len(running))), ranked[:_LEADERS]
        model, leaders = self._fitted
        candidates = self._candidates(leaders, search_space)
        mean, deviation = model.predict(_encoded(candidates, search_space))
        return candidates[int(np.argmax(mean + deviation))]

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._others.sample_independent(study, trial, param_name, param_distribution)

    def _candidates(self, leaders: Sequence[FrozenTrial], space: Space) -> list[dict[str, Any]]:
        random, count = self._random, _NEAR_LEADERS + _ANYWHERE
        parents, spreads = random.integers(len(leaders), size=count), random.choice(_SPREADS, count)
        is_near = np.arange(count) < _NEAR_LEADERS
        columns = []
        for name, distribution in space.items():
            own = [distribution.to_internal_repr(leader.params[name]) for leader in leaders]
            if isinstance(distribution, CategoricalDistribution):
                others = random.integers(len(distribution.choices), size=count)
                numbers = np.where(is_near & (random.random(count) > _OTHER_CHOICE), np.array(own)[parents], others)
                columns.append([distribution.to_external_repr(number) for number in numbers])
            else:
                assert isinstance(distribution, Numeric)
                near = np.array([to_unit(distribution, value) for value in own])[parents] + random.normal(0, spreads)
                edge = _OUTER_QUANTILE if distribution == QUANTILES else 0
                places = np.clip(np.where(is_near, near, random.random(count)), edge, 1 - edge)
                columns.append([from_unit(distribution, place) for place in places.tolist()])
        return [dict(zip(space, values, strict=True)) for values in zip(*columns, strict=True)]


def _ranked(trials: Sequence[FrozenTrial], direction: StudyDirection, warmup: int) -> list[FrozenTrial]:
    """Return the ended trials by how far they were behind the best at their end, without those pruned for no reason."""
    checks, sign = Checks.of(trials, direction, warmup), -1 if direction == StudyDirection.MAXIMIZE else 1
    pruned = [each for each in trials if each.state == TrialState.PRUNED]
    counts = {len(each.intermediate_values) for each in pruned} - {0}
    misleading = {count for count in counts if checks and checks.misleads(count)}

    def gap(trial: FrozenTrial) -> float:
        if trial.state == TrialState.COMPLETE:
            return sign * float(trial.values[0]) - (checks.final_cost(checks.best) if checks else 0)
        if not (checks and (count := len(trial.intermediate_values))):
            return math.inf  # It has failed.
        return max(checks.cost_at(trial, count) - checks.cost_at(checks.best, count), math.ulp(0))

    complete = [each for each in trials if each.state == TrialState.COMPLETE]
    return sorted([*complete, *(each for each in pruned if len(each.intermediate_values) not in misleading)], key=gap)


def _encoded(points: Sequence[Mapping[str, Any]], space: Space) -> Array:
    """Return a row for each point. Two different choices are as far apart as the ends of a range."""
    columns = []
    for name, distribution in space.items():
        numbers = [distribution.to_internal_repr(point[name]) for point in points]
        if isinstance(distribution, CategoricalDistribution):
            columns.append(np.equal.outer(numbers, range(len(distribution.choices))) * math.sqrt(0.5))
        else:
            assert isinstance(distribution, Numeric)
            columns.append(np.array([[to_unit(distribution, number)] for number in numbers]))
    return np.hstack(columns)


class GaussianProcess:
    """A Matérn 5/2 process on the unit cube, with a length scale for each dimension that is fitted to the data."""

    def __init__(self, x: Array, y: Array) -> None:
        stride = math.ceil(len(x) / _MOST_FOR_FITTING)
        self._scales = _fit_scales(x[::stride], y[::stride])
        self._x = x / self._scales
        self._inverse = np.linalg.inv(_matern(_distances(self._x, self._x)) + _NOISE * np.eye(len(x)))
        self._weights = self._inverse @ y

    def predict(self, x: Array) -> tuple[Array, Array]:
        """Return the mean and the standard deviation at each point."""
        similar = _matern(_distances(x / self._scales, self._x))
        variance = 1 - ((similar @ self._inverse) * similar).sum(axis=1)
        return similar @ self._weights, np.sqrt(np.maximum(variance, 0))


def _fit_scales(x: Array, y: Array) -> Array:
    """Climb the marginal likelihood. A log-normal prior keeps the scales sensible while the points are few."""
    prior = 0.5 * math.log(x.shape[1] / 7)  # Points are further apart in more dimensions.
    logs = np.full(x.shape[1], prior)
    for step in range(_FITTING_STEPS):
        scaled = x / np.exp(logs)
        distances = _distances(scaled, scaled)
        inverse = np.linalg.inv(_matern(distances) + _NOISE * np.eye(len(x)))
        weights = inverse @ y
        by_pair = (np.outer(weights, weights) - inverse) * 5 / 6 * (1 + distances) * np.exp(-distances)
        gradient = 2 * (by_pair.sum(axis=1) @ scaled**2 - (scaled * (by_pair @ scaled)).sum(axis=0))
        gradient -= (logs - prior) / _PRIOR_SPREAD**2
        logs += _STEP_SIZE * (1 - step / _FITTING_STEPS) * np.clip(gradient, -2, 2)
    return np.asarray(np.exp(logs))


def _distances(a: Array, b: Array) -> Array:
    """Return the distances between points, times the root of 5, as the kernel uses them."""
    squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
    return np.asarray(np.sqrt(5 * np.maximum(squares, 0)))


def _matern(distances: Array) -> Array:
    return np.asarray((1 + distances + distances**2 / 3) * np.exp(-distances))
