"""Calling a user's space function, and recording what it asked Optuna for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.trial import BaseTrial, TrialState, create_trial

from hostler._core.errors import UsageError, naming
from hostler._core.sweep.spaces import SpaceFunction
from hostler._core.sweep.spaces.data import plain


class Renumbered:
    """An Optuna trial with the sweep's number: a study that keeps no history calls every trial 0."""

    def __init__(self, trial: BaseTrial, number: int) -> None:
        self._trial = trial
        self.number = number

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)


def call_space_function(function: SpaceFunction, trial: Renumbered) -> dict[str, Any]:
    label = f"the space function {getattr(function, '__name__', '')}".strip()
    try:
        given = function(trial)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{label} raised {type(error).__name__}: {error}") from error
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise UsageError(f"{label} returned a {type(given).__name__}; return a dict of parameters by name")
    params = {}
    for name, value in given.items():
        with naming(name):
            params[name] = plain(value)
    return params


def drawn_by(trial: BaseTrial, with_distributions: bool) -> dict[str, Any]:
    """Return the `drawn` of a trial's record, and its `distributions` if no spaces tell them."""
    params, distributions = trial.params, trial.distributions
    found: dict[str, Any] = {
        "drawn": {name: float(d.to_internal_repr(params[name])) for name, d in distributions.items()}
    }
    if with_distributions and distributions:
        found["distributions"] = {name: _as_json(name, each) for name, each in distributions.items()}
    return found


def is_within(trial: BaseTrial) -> bool:
    """Tell whether all of a trial's values lie in their ranges. Optuna only warns of a given one that does not."""
    try:
        create_trial(state=TrialState.RUNNING, params=trial.params, distributions=trial.distributions)
    except ValueError:
        return False
    return True


def _as_json(name: str, distribution: BaseDistribution) -> str:
    try:
        return distribution_to_json(distribution)
    except TypeError:
        raise UsageError(f"{name}: these choices cannot be saved with the sweep; choose among names") from None
