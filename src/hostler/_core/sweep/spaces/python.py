"""Read spaces from the values that a Python caller gives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

from hostler._core.errors import UsageError, naming
from hostler._core.sweep.spaces.command_line import space_from_text
from hostler._core.sweep.spaces.data import MAX_VALUES, brief, check_depth, plain
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Group, Interval, Space, Steps, check_spaces
from hostler._core.sweep.spaces.relations import read_key

SpaceFunction = Callable[[Any], Mapping[str, Any]]
"""Takes an `optuna.Trial`, and returns that trial's parameters."""


def spaces_from_python(given: Mapping[str, Any]) -> dict[str, Space]:
    """Return the spaces for a mapping of names to text, choices, Optuna distributions, groups or values."""
    if not isinstance(given, Mapping):
        raise UsageError(
            f"the spaces are a {type(given).__name__}; "
            'give a dict such as {"lr": "1e-4..1e-1:log"}, or a function of an Optuna trial'
        )
    spaces = _members(given, 0, itertools.count())
    check_spaces(spaces)
    return spaces


def _members(given: Mapping[str, Any], depth: int, seen: Iterator[int]) -> dict[str, Space]:
    check_depth(depth)
    spaces = {}
    for name, value in given.items():
        if not isinstance(name, str) or not name:
            raise UsageError(f"{brief(repr(name))} is no parameter name; use text")
        if next(seen) > MAX_VALUES:
            raise UsageError(f"holds more than the limit of {MAX_VALUES:,} values; use a config file")
        with naming(name):
            spaces[name] = _space(value, len(read_key(name).names), depth, seen)
    return spaces


def _space(value: Any, names: int, depth: int, seen: Iterator[int]) -> Space:
    if isinstance(value, str):
        space = space_from_text(value, names)
        # A caller who wanted the number 1.1 would not have written "1.10".
        if isinstance(space, Fixed) and space.text == value and not isinstance(space.value, list | dict):
            return Fixed(value, value)
        return space
    if isinstance(value, range):
        return Steps.before(value.start, value.stop, value.step)
    if isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value):
        return Group(_members(value, depth + 1, seen))
    if isinstance(value, Set):
        raise UsageError("a set has no order, so its trials could not be repeated; give a list")
    if type(value).__module__.startswith("optuna."):
        return _from_distribution(value)
    value = plain(value)
    return Choice(tuple(map(Fixed, value))) if isinstance(value, list | tuple) else Fixed(value)


def _from_distribution(given: object) -> Space:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if isinstance(given, CategoricalDistribution):
        return Choice(tuple(map(Fixed, plain(given.choices))))
    if isinstance(given, IntDistribution):
        return Interval(given.low, given.high, None if given.step == 1 else given.step, given.log)
    if isinstance(given, FloatDistribution):
        return Interval(float(given.low), float(given.high), plain(given.step), given.log)
    raise UsageError(f"a {type(given).__name__} is no search space; give an Optuna distribution")
