"""Optuna's pruners by name, and a pruner for W&B's `early_terminate`. `Search.report` calls the pruner."""

from __future__ import annotations

from optuna import pruners
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.sweep.optuna.auto import AutoPruner
from hostler._core.sweep.spaces import EarlyTerminate

_NAMED: dict[str, type[pruners.BasePruner]] = {
    "auto": AutoPruner,
    "median": pruners.MedianPruner,
    "halving": pruners.SuccessiveHalvingPruner,
    "hyperband": pruners.HyperbandPruner,
    "none": pruners.NopPruner,
}


def make_pruner(given: object, objectives: int, warmup: int = 0) -> pruners.BasePruner | None:
    """Return the pruner, or None if no trial is ever to be pruned."""
    if isinstance(given, str):
        if given.lower() not in _NAMED:
            hint = did_you_mean(given, _NAMED) or f"; use one of {', '.join(_NAMED)}"
            raise UsageError(f'there is no pruner "{given}"{hint}')
        given = AutoPruner(warmup) if given.lower() == "auto" else _NAMED[given.lower()]()
    elif isinstance(given, EarlyTerminate):
        given = BandPruner(given)
    if given is None or isinstance(given, pruners.NopPruner):
        return None
    if not isinstance(given, pruners.BasePruner):
        raise UsageError(f"the pruner is a {type(given).__name__}; give a name or an Optuna pruner object")
    if objectives > 1:
        raise UsageError("a pruner compares trials on one objective; drop the pruner, or keep one metric")
    return given


def compares_trials(pruner: pruners.BasePruner) -> bool:
    """Return whether the pruner is known to rank trials in the sweep's direction. A threshold, say, has its own."""
    ranking = pruners.PercentilePruner | pruners.SuccessiveHalvingPruner | pruners.HyperbandPruner
    return isinstance(pruner, ranking | pruners.PatientPruner | AutoPruner)


def is_stateful(pruner: pruners.BasePruner) -> bool:
    """Return whether the pruner may store attributes on trials, as halving does. A resume must then replay it."""
    return not isinstance(pruner, pruners.PercentilePruner | BandPruner | AutoPruner)


class BandPruner(pruners.BasePruner):
    """At each check, stops a trial that is outside the best 1/eta of those that got as far."""

    def __init__(self, rule: EarlyTerminate) -> None:
        self._rule = rule
        self._checks = rule.checks()

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        count = len(trial.intermediate_values)
        if count not in self._checks:
            return False
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1

        def losses(of: FrozenTrial) -> list[float]:
            return [sign * value for _, value in sorted(of.intermediate_values.items())]

        everyone = study.get_trials(deepcopy=False)
        rivals = sorted(losses(other)[count - 1] for other in everyone if len(other.intermediate_values) >= count)
        own = losses(trial)[-1] if self._rule.strict else min(losses(trial))
        return own > rivals[int(len(rivals) / self._rule.eta)]
