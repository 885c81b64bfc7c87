"""Conversion of a `TrialHistory` to Optuna's `FrozenTrial`, for `Search` and `build_study`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, json_to_distribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from hostler._core.sweep.journal import TrialHistory, score
from hostler._core.sweep.optuna.distributions import option_index, pick, searched, shown
from hostler._core.sweep.points import TrialRecord
from hostler._core.sweep.spaces import SpaceFunction, Spaces
from hostler._core.sweep.spaces.data import decode
from hostler._core.sweep.spaces.kinds import Choice, Fixed, leaves


def state_and_values(trial: TrialHistory, objectives: int) -> tuple[TrialState, list[float] | None]:
    """Return a trial's Optuna state and values. A trial that ended without a usable score has failed."""
    if not trial.ended:
        return TrialState.RUNNING, None
    if trial.status == "pruned":
        reports = trial.usable_reports()
        return TrialState.PRUNED, score(reports[max(reports)] if reports else None, objectives)
    values = None if trial.status == "failed" else score(trial.values, objectives)
    return (TrialState.COMPLETE if values else TrialState.FAIL), values


class TrialConverter:
    """Builds the Optuna trials of one search, in two forms. It has no mutable state.

    `for_sampler` has the distributions that the sampler searched. `for_display` has the values that the trial was
    given, for optuna-dashboard and the user's own analysis. `distributions` explains why the two differ.
    """

    def __init__(self, spaces: Spaces | SpaceFunction, objectives: int) -> None:
        named = () if callable(spaces) else leaves(spaces)
        self._swept = {name: space for name, space in named if not isinstance(space, Fixed)}
        self.objectives = objectives
        self.searched = {name: searched(space) for name, space in self._swept.items()}
        self._shown = {name: shown(space) for name, space in self._swept.items()}

    def for_sampler(self, record: TrialRecord) -> FrozenTrial:
        """Return the trial as it was just after its draw."""
        distributions = _distributions(record, self.searched)
        return create_trial(
            state=TrialState.RUNNING,
            params=_external(record["drawn"], distributions),
            distributions=distributions,
            system_attrs=decode(record.get("trial_attrs", {})),
            user_attrs=decode(record.get("user_attrs", {})),
        )

    def for_display(self, trial: TrialHistory) -> FrozenTrial:
        """Return the trial with the values that it was really given, and all that is known of it."""
        record = trial.record
        drawn = dict(record["drawn"])
        for name in drawn.keys() & self._swept.keys():
            if isinstance(space := self._swept[name], Choice):
                drawn[name] = option_index(space, drawn[name])
            else:
                drawn[name] = pick(space, drawn[name]).value
        distributions = _distributions(record, self._shown)
        state, values = state_and_values(trial, self.objectives)
        return create_trial(
            state=state,
            values=values,
            params=_external(drawn, distributions),
            distributions=distributions,
            intermediate_values=trial.usable_reports(),
            user_attrs={**record.get("user_attrs", {}), "number": trial.number, "params": record["params"]},
        )


def _distributions(record: TrialRecord, known: Mapping[str, BaseDistribution]) -> dict[str, BaseDistribution]:
    asked_for = {name: json_to_distribution(text) for name, text in record.get("distributions", {}).items()}
    return {name: each for name, each in {**known, **asked_for}.items() if name in record["drawn"]}


def _external(drawn: Mapping[str, float], distributions: Mapping[str, BaseDistribution]) -> dict[str, Any]:
    return {name: distribution.to_external_repr(drawn[name]) for name, distribution in distributions.items()}
