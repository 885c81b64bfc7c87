"""Gaussian-process regression in NumPy, for `AutoSampler`. Optuna's own needs PyTorch, and is slower."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_NOISE = 0.05  # Its variance, for targets that are standard normal.
_FITTING_STEPS, _STEP_SIZE, _PRIOR_SPREAD = 12, 0.2, 0.75
_MOST_FOR_FITTING = 100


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
    """Return them times the root of 5, as the kernel uses them."""
    squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
    return np.asarray(np.sqrt(5 * np.maximum(squares, 0)))


def _matern(distances: Array) -> Array:
    return np.asarray((1 + distances + distances**2 / 3) * np.exp(-distances))
