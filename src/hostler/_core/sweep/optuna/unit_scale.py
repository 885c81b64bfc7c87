"""A parameter's numbers on a scale from 0 to 1, for the models that are fitted to trials."""

from __future__ import annotations

import math

from optuna.distributions import FloatDistribution, IntDistribution

Numeric = FloatDistribution | IntDistribution


def to_unit(distribution: Numeric, value: float) -> float:
    if distribution.single():
        return 0.5
    scale = math.log if distribution.log else float
    low, high = scale(distribution.low), scale(distribution.high)
    return (scale(value) - low) / (high - low)


def from_unit(distribution: Numeric, place: float) -> float:
    """Return the distribution's value that is nearest to a place."""
    low, high, step = distribution.low, distribution.high, distribution.step
    value = (
        math.exp((1 - place) * math.log(low) + place * math.log(high))
        if distribution.log
        else low + place * (high - low)
    )
    return min(max(low + round((value - low) / step) * step if step else value, low), high)
