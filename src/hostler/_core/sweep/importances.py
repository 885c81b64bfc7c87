"""Parameter importances, for the report of a sweep."""

from __future__ import annotations

import math
import warnings
from functools import partial
from typing import TYPE_CHECKING

from hostler._core.sweep.journal import SweepState
from hostler._core.sweep.spaces import Spaces
from hostler._core.sweep.study import build_study

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial

_FEWEST_TRIALS, _MOST_TRIALS = 8, 2000


def importances(state: SweepState, spaces: Spaces) -> list[dict[str, float]]:
    """Return each objective's importances by parameter, which add up to 1, or none if there are too few trials.

    They are by PED-ANOVA, which unlike Optuna's other methods needs no scikit-learn and is fast.
    """
    scored = [point for point in state.histories() if point.ended and point.values and "outside" not in point.record]
    if len(scored) < _FEWEST_TRIALS:
        return [{} for _ in state.directions]
    from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances

    sample = scored[:: math.ceil(len(scored) / _MOST_TRIALS)]
    study = build_study(spaces, sample, directions=state.directions)
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # Optuna warns about `target` and experimental features, which do not concern the user.
        for index, direction in enumerate(state.directions):
            varies = len({trial.values[index] for trial in study.trials}) > 1
            cost = partial(_cost, index, -1 if direction == "maximize" else 1)
            evaluator = PedAnovaImportanceEvaluator()
            found.append(get_param_importances(study, evaluator=evaluator, target=cost) if varies else {})
    return [{name: float(share) for name, share in shares.items()} for shares in found]


def _cost(index: int, sign: int, trial: FrozenTrial) -> float:
    return sign * float(trial.values[index])
