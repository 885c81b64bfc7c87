"""How much of the differences between a sweep's scores each parameter explains, where that can be told from noise.

The scores are fitted as a sum of one curve for each parameter. Optuna's PED-ANOVA was tried first. It compares where
the best trials lie with where all lie, and a learning sampler makes both the same in just the parameters that matter.
"""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostler._core.job.values import as_text
from hostler._core.sweep.estimates import t_bound
from hostler._core.sweep.journal import SweepState, TrialHistory

Array = NDArray[np.float64]

FEWEST_POINTS = 8

_MOST_POINTS, _MOST_KNOTS, _POINTS_PER_KNOT, _MOST_CHOICES = 1000, 7, 6, 30
_LEAST_GAIN = 0.1  # A parameter must take this share off the error of predicting a left-out point.
_LEAST_SHARE = 0.01  # Less than this may be the misfit of another parameter's curve.
_RIDGE = 1e-6


def scored_points(state: SweepState) -> list[tuple[int, list[float]]]:
    """Return each point's number and values. Those of a pruned one are estimated.

    Without the pruned points, the rest would hardly differ in the parameter that got those pruned.
    """
    ended = [each for each in state.histories() if each.ended and not each.record.keys() & {"outside", "outdated"}]
    ended = ended[:: math.ceil(len(ended) / _MOST_POINTS) or 1]
    complete = [(each, each.values) for each in ended if isinstance(each.values, list)]
    curves = [(sorted(each.usable_reports().items()), values[0]) for each, values in complete[-50:]]
    estimates = [(each, _estimate(each, curves)) for each in ended if each.status == "pruned" and not each.values]
    return [(each.number, values) for each, values in (*complete, *estimates) if values]


def _estimate(pruned: TrialHistory, complete: Sequence[tuple[list[tuple[int, float]], float]]) -> list[float] | None:
    """Return its last value, plus what complete trials have typically gained from that step on."""
    if not (reports := pruned.usable_reports()):
        return None
    step, value = max(reports.items())
    places = ((curve, bisect.bisect_right(curve, (step, math.inf)), final) for curve, final in complete)
    gains = [final - curve[place - 1][1] for curve, place, final in places if place]
    return [value + statistics.median(gains)] if gains else None


def importances(
    params: Mapping[str, Sequence[Any]], scores: Sequence[float], direction: str, logs: Sequence[str] = ()
) -> dict[str, float]:
    """Return the share of each parameter whose effect is clear, the largest first. The rest of 1 is unexplained.

    `params` has each one's value at each point, or None where it does not apply. `logs` names those on a log scale.
    """
    if len(scores) < FEWEST_POINTS or len(set(scores)) < 2:
        return {}
    costs = np.array(scores) / max(map(abs, scores)) * (-1 if direction == "maximize" else 1)
    bad = np.quantile(costs, 0.9)
    if bad > costs.min():  # A few diverged trials would otherwise be all that there is to explain.
        costs = np.minimum(costs, 2 * bad - costs.min())
    costs = (costs - costs.mean()) / costs.std()
    bases = {name: basis for name, values in params.items() if (basis := _basis(values, name in logs)) is not None}
    chosen = _choose({name: at_points for name, (at_points, _) in bases.items()}, costs)
    weights, residuals, _ = _fit([bases[name][0] for name in chosen], costs)
    parts = np.split(weights[1:], np.cumsum([bases[name][0].shape[1] for name in chosen]))
    # Over the whole range, and not over the points, which a sampler has crowded where the curve is best.
    variances = {name: float((bases[name][1] @ own).var()) for name, own in zip(chosen, parts, strict=False)}
    total = sum(variances.values()) + float(residuals.var())
    shares = sorted(((name, each / total) for name, each in variances.items()), key=lambda pair: -pair[1])
    return {name: share for name, share in shares if share >= _LEAST_SHARE}


def _basis(values: Sequence[Any], is_log: bool) -> tuple[Array, Array] | None:
    """Return the columns that a parameter's curve is made of: at the points, and evenly over its range."""
    texts = list(map(as_text, values))
    choices = list(dict.fromkeys(texts))
    given = [value for value in values if value is not None]
    if len(choices) < 2:
        return None
    if not all(type(value) in (int, float) and abs(value) < 1e150 for value in given) or len(set(given)) < 3:
        if len(choices) > min(_MOST_CHOICES, len(values) // 2):
            return None
        columns = np.eye(len(choices))[:, 1:]
        return columns[[choices.index(text) for text in texts]], columns
    numbers = np.log(np.array(given, float)) if is_log else np.array(given, float)
    count = min(max(len(given) // _POINTS_PER_KNOT, 3), _MOST_KNOTS)
    distinct = np.unique(numbers)
    # Halfway between even spacing and the quantiles, so that both the far ends and the crowded part get some.
    even, crowded = np.linspace(distinct[0], distinct[-1], count), np.quantile(distinct, np.linspace(0, 1, count))
    knots = distinct if len(distinct) <= count else (even + crowded) / 2

    def lines(at: Array) -> Array:
        return np.stack([np.interp(at, knots, peak) for peak in np.eye(len(knots))[1:]], axis=1)

    applies = np.array([value is not None for value in values])
    at_points = np.tile(lines(numbers).mean(axis=0), (len(values), 1))  # Its parent explains where it does not apply.
    at_points[applies] = lines(numbers)
    return at_points, lines(distinct if len(distinct) <= count else np.linspace(distinct[0], distinct[-1], 50))


def _choose(bases: Mapping[str, Array], costs: Array) -> list[str]:
    """Add the parameter that predicts left-out points best, for as long as that is better by more than chance."""
    chosen: list[str] = []
    errors = _fit([], costs)[2]
    while candidates := [name for name in bases if name not in chosen]:
        tried = {name: _fit([bases[each] for each in (*chosen, name)], costs)[2] for name in candidates}
        name = min(tried, key=lambda name: float(tried[name].mean()))
        gains = errors - tried[name]
        is_large = gains.mean() > errors.mean() * min(_LEAST_GAIN, 8 / len(costs))
        by_chance = t_bound(len(costs) - 1) / 2 * gains.std(ddof=1) / math.sqrt(len(costs))
        if not (is_large and gains.mean() > by_chance) or errors.mean() < _RIDGE:
            break
        chosen.append(name)
        errors = tried[name]
    return chosen


def _fit(bases: Sequence[Array], costs: Array) -> tuple[Array, Array, Array]:
    """Return the least-squares weights, the residuals, and each point's squared error when it is left out."""
    x = np.hstack([np.ones((len(costs), 1)), *bases])
    solver = np.linalg.solve(x.T @ x + _RIDGE * np.eye(x.shape[1]), x.T)
    weights = solver @ costs
    residuals, leverages = costs - x @ weights, (x * solver.T).sum(axis=1)
    # A point that alone decides a weight is predicted no better than by the mean.
    left_out = np.where(leverages < 0.999, residuals / np.maximum(1 - leverages, 1e-3), costs)
    return weights, residuals, left_out**2
