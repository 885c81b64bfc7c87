"""The sampler of `--pruner auto`. It learns from pruned trials too, by how far each was behind the best one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.search_space import intersection_search_space
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hostler._core.sweep.optuna.auto_pruner import Checks
from hostler._core.sweep.optuna.distributions import QUANTILES
from hostler._core.sweep.optuna.unit_scale import Numeric, from_unit, to_unit

_RANDOM_TRIALS = 5
_LEADERS, _NEAR_LEADERS, _ANYWHERE = 3, 150, 50  # Candidates.
_SPREADS = (0.2, 0.2, 0.05)  # Of the steps from a leader, on the unit scale.
_OTHER_CHOICE = 0.25  # The chance that a candidate does not keep a leader's choice.
_OUTER_QUANTILE = 0.005  # The model favours the ends of a range, and those of a normal distribution are six sigma out.

Space = Mapping[str, BaseDistribution]

Array = NDArray[np.float64]

_NOISE = 0.05  # Its variance, for targets that are standard normal.
_FITTING_STEPS, _STEP_SIZE, _PRIOR_SPREAD = 12, 0.2, 0.75
_MOST_FOR_FITTING = 100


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
