"""Optuna's samplers by name, and our own for a grid and an ablation. `Search` calls them from `ask`."""

from __future__ import annotations

import hashlib
import importlib.util
from collections.abc import Sequence
from typing import Any

from optuna import samplers
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study
from optuna.trial import FrozenTrial

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.sweep.optuna.auto import AutoSampler
from hostler._core.sweep.spaces import SpaceFunction
from hostler._core.sweep.spaces.kinds import (
    Spaces,
    Steps,
    are_lists,
    leaves,
)
from hostler._core.sweep.spaces.listing import CONTINUOUS, ablation_points

_PACKAGES = {
    "random": [],
    "grid": [],
    "ablation": [],
    "tpe": [],
    "qmc": ["scipy"],
    "cmaes": ["cmaes"],
    "gp": ["scipy", "torch"],
}
FOR_AUTO_PRUNER = "pruning-gp"  # It cannot be asked for by this name.
LEARNING = ("tpe", "cmaes", "gp", FOR_AUTO_PRUNER)


def sampler_name(given: object, spaces: Spaces | SpaceFunction, objectives: int) -> str:
    """Return the name of the sampler to use, after checking that it suits the search and that it is installed."""
    if given is None:
        return "grid" if not callable(spaces) and are_lists(spaces) else "tpe"
    if not isinstance(given, str):
        raise UsageError(f"the sampler is a {type(given).__name__}; give a name or an Optuna sampler object")
    name = given.lower().replace("-", "").replace("_", "")
    if name not in _PACKAGES:
        hint = did_you_mean(name, _PACKAGES) or f"; use one of {', '.join(_PACKAGES)}"
        raise UsageError(f'there is no sampler "{given}"{hint}')
    if name == "cmaes" and objectives > 1:
        raise UsageError("the cmaes sampler takes one objective; use tpe for several")
    require(f"the {name} sampler", *_PACKAGES[name])
    return name


def require(user: str, *packages: str) -> None:
    """Raise a `UsageError` if one of the packages is missing. `user` names what needs them."""
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise UsageError(f"{user} needs {' and '.join(missing)}; run: pip install {' '.join(missing)}")


def sampler_for_trial(name: str, seed: int, number: int, warmup: int = 0) -> samplers.BaseSampler:
    """Return a sampler seeded for one trial, so that its draw is the same with or without a resume."""
    own_seed = _mixed(seed, number)
    if name == FOR_AUTO_PRUNER:
        return AutoSampler(own_seed, warmup)
    match name:
        case "tpe":
            # The constant liar keeps parallel trials from all being drawn at the same promising point.
            return samplers.TPESampler(seed=own_seed, constant_liar=True)
        case "qmc":
            # All trials share one scrambled sequence; the study counts the position in it.
            fallback = samplers.RandomSampler(own_seed)
            return samplers.QMCSampler(scramble=True, seed=_mixed(seed, -1), independent_sampler=fallback)
        case "cmaes":
            return samplers.CmaEsSampler(seed=own_seed)
        case "gp":
            return samplers.GPSampler(seed=own_seed)
    return samplers.RandomSampler(own_seed)


def _mixed(seed: int, number: int) -> int:
    # A sum would give seed 1 the trials of seed 0, shifted by one.
    return int.from_bytes(hashlib.blake2b(f"{seed}/{number}".encode(), digest_size=4).digest(), "big")


class GridSampler(BaseSampler):
    """Gives each point once, the last parameter changing fastest. It follows conditional spaces too.

    A point's grid index is a pair for each parameter: the index of its value, and the number of values. It holds
    only the current point. Optuna's GridSampler lists all, repeats points in parallel, and raises on the last `tell`.
    """

    def __init__(self, listed: Spaces) -> None:
        self._descending = {name for name, s in leaves(listed) if isinstance(s, Steps) and s.step < 0}
        self._next: list[int] | None = []
        self._grid_index: list[list[int]] = []

    @property
    def finished(self) -> bool:
        return self._next is None

    def advance(self) -> list[list[int]]:
        """Move on to the next point, and return the grid index of the point just drawn."""
        grid_index, self._grid_index = self._grid_index, []
        self.continue_after(grid_index)
        return grid_index

    def continue_after(self, grid_index: Sequence[Sequence[int]]) -> None:
        """Make the point after this grid index the next one."""
        unfinished = [position for position, (index, size) in enumerate(grid_index) if index + 1 < size]
        if unfinished:
            self._next = [index for index, _ in grid_index[: unfinished[-1] + 1]]
            self._next[-1] += 1
        else:
            self._next = None

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        match param_distribution:
            case CategoricalDistribution(choices=choices):
                return choices[self._next_index(param_name, len(choices))]
            case IntDistribution() | FloatDistribution() if param_distribution.step:
                low, high, step = param_distribution.low, param_distribution.high, param_distribution.step
                size = round((high - low) / step) + 1
                index = self._next_index(param_name, size)
                return Steps(low, step, size).at(size - 1 - index if param_name in self._descending else index)
        raise UsageError(f"{param_name}: {CONTINUOUS}")

    def _next_index(self, key: str, size: int) -> int:
        position, start = len(self._grid_index), self._next or []
        index = start[position] if position < len(start) else 0
        self._grid_index.append([index, size])
        return index


class AblationSampler(GridSampler):
    """Gives the baseline, and then each point that differs from it in one parameter."""

    def __init__(self, listed: Spaces) -> None:
        super().__init__(listed)
        self._points = ablation_points(listed)
        self._indices = next(self._points, None)

    @property
    def finished(self) -> bool:
        return self._indices is None

    def advance(self) -> list[list[int]]:
        self._indices = next(self._points, None)
        return []

    def continue_after(self, grid_index: Sequence[Sequence[int]]) -> None:
        """Do nothing: the points are few, and the search passes over those that it has tried."""

    def _next_index(self, key: str, size: int) -> int:
        return (self._indices or {}).get(key, 0)
