"""How likely a point is to fail, from the trials so far.

Counting failures as the worst is not enough. Where the best points border on failing ones, as with the largest batch
that fits, a sampler draws around them, and so half of its trials fail.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from hostler._core.sweep.optuna.unit_scale import Numeric, from_unit, to_unit

SAFE_RISK = 0.03

_FEWEST_FAILURES = 2
_MOVE = 0.02  # On the unit scale.
_QUIET_TRIALS = (
    20  # After so many without a failure, any point may be tried. That corrects a model that is too cautious.
)
_LEAST_EXPLAINED = 0.25  # Of the deviance. Below it, the failures are taken to have nothing to do with the parameters.
_MOST_FEATURES = 200
_RIDGE, _NEWTON_STEPS = 0.02, 12


class FailureRisk:
    """A logistic regression of failure on the parameters and their squares."""

    def __init__(self, columns: Sequence[str], weights: NDArray[np.float64]) -> None:
        self._columns, self._weights = columns, weights

    @classmethod
    def learnt_from(cls, ended: Sequence[FrozenTrial]) -> FailureRisk | None:
        """Return the model, or None if there is nothing to avoid now, or nothing that tells failures from the rest."""
        failed = np.array([trial.state == TrialState.FAIL for trial in ended], dtype=float)
        if failed.sum() < _FEWEST_FAILURES or failed.all() or not failed[-_QUIET_TRIALS:].any():
            return None
        rows = [_features(trial.params, trial.distributions) for trial in ended]
        columns = list(dict.fromkeys(name for row in rows for name in row))[:_MOST_FEATURES]
        x = np.array([[row.get(name, 0.0) for name in columns] for row in rows])
        weights = np.zeros(len(columns))
        for _ in range(_NEWTON_STEPS):
            risk = _sigmoid(x @ weights)
            hessian = (x.T * (risk * (1 - risk))) @ x + _RIDGE * np.eye(len(columns))
            weights -= np.linalg.solve(hessian, x.T @ (risk - failed) + _RIDGE * weights)
        explained = 1 - _deviance(_sigmoid(x @ weights), failed) / _deviance(
            np.full_like(failed, failed.mean()), failed
        )
        return cls(columns, weights) if explained >= _LEAST_EXPLAINED else None

    def of(self, trial: FrozenTrial) -> float:
        return self._risk(trial.params, trial.distributions)

    def safer_than(self, trial: FrozenTrial) -> dict[str, Any]:
        """Return the trial's values, with its numbers moved down the slope of the risk until that is low."""
        ranges = {name: each for name, each in trial.distributions.items() if isinstance(each, Numeric)}
        params, weights = dict(trial.params), dict(zip(self._columns, self._weights, strict=True))
        linear, square = (np.array([weights.get(name + end, 0) for name in ranges]) for end in ("", " squared"))
        places = np.array([to_unit(each, params[name]) for name, each in ranges.items()])
        for _ in range(round(1 / _MOVE)):
            slope = linear + 2 * square * (2 * places - 1)
            if self._risk(params, trial.distributions) <= SAFE_RISK or not slope.any():
                break
            places = np.clip(places - _MOVE * slope / np.linalg.norm(slope), 0, 1)
            params |= {
                name: from_unit(ranges[name], place) for name, place in zip(ranges, places.tolist(), strict=True)
            }
        return params

    def _risk(self, params: Mapping[str, Any], distributions: Mapping[str, BaseDistribution]) -> float:
        row = _features(params, distributions)
        return float(_sigmoid(np.array([row.get(name, 0.0) for name in self._columns]) @ self._weights))


def _features(params: Mapping[str, Any], distributions: Mapping[str, BaseDistribution]) -> dict[str, float]:
    """Return each number's place in its range, from -1 to 1, and its square; and 1 for each choice that was made."""
    features = {"": 1.0}
    for name, distribution in distributions.items():
        value = distribution.to_internal_repr(params[name])
        if isinstance(distribution, Numeric):
            place = 2 * to_unit(distribution, value) - 1
            features |= {name: place, f"{name} squared": place**2}
        else:
            features[f"{name}={value}"] = 1.0
    return features


def _sigmoid(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(1 / (1 + np.exp(-np.clip(logits, -30, 30))))


def _deviance(risk: NDArray[np.float64], failed: NDArray[np.float64]) -> float:
    return float(-np.log(np.where(failed, risk, 1 - risk)).sum())
