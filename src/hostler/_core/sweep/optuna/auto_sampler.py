"""The sampler of `--pruner auto`. It learns from pruned trials too, by how far each was behind the best one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.search_space import intersection_search_space
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hostler._core.sweep.optuna.auto_pruner import Checks
from hostler._core.sweep.optuna.distributions import QUANTILES
from hostler._core.sweep.optuna.gaussian_process import Array, GaussianProcess
from hostler._core.sweep.optuna.unit_scale import Numeric, from_unit, to_unit

_RANDOM_TRIALS = 5
_LEADERS, _NEAR_LEADERS, _ANYWHERE = 3, 150, 50  # Candidates.
_SPREADS = (0.2, 0.2, 0.05)  # Of the steps from a leader, on the unit scale.
_OTHER_CHOICE = 0.25  # The chance that a candidate does not keep a leader's choice.
_OUTER_QUANTILE = 0.005  # The model likes the ends of a range, and those of a normal distribution are six sigma out.

Space = Mapping[str, BaseDistribution]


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
