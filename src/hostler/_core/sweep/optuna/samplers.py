"""Optuna's samplers by name, for `Search`."""

from __future__ import annotations

import hashlib
import importlib.util

from optuna import samplers

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.sweep.optuna.auto import AutoSampler
from hostler._core.sweep.spaces import SpaceFunction, Spaces
from hostler._core.sweep.spaces.kinds import are_lists

_PACKAGES = {"random": [], "grid": [], "tpe": [], "qmc": ["scipy"], "cmaes": ["cmaes"], "gp": ["scipy", "torch"]}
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
