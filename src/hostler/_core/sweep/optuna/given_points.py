"""Points that the sampler did not choose, from `--enqueue` and `--from`, in the terms of this sweep's spaces.

A point that the spaces do not hold is "outside": it is run, listed and ranked, but the sampler does not see it.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from optuna.distributions import json_to_distribution
from optuna.trial import FixedTrial

from hostler._core.errors import UsageError
from hostler._core.sweep.journal import params_of
from hostler._core.sweep.optuna.distributions import locate
from hostler._core.sweep.optuna.space_functions import call_space_function, drawn_by, is_within
from hostler._core.sweep.points import TrialRecord
from hostler._core.sweep.spaces import SpaceFunction, Spaces
from hostler._core.sweep.spaces.data import encode
from hostler._core.sweep.spaces.keys import is_same
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Swept
from hostler._core.sweep.spaces.relations import by_dotted_name, choose_point, named_leaves


@dataclass(frozen=True)
class Pin:
    """The value that a given point has for one space."""

    value: Fixed
    drawn: float | None = None  # Optuna's internal number, if the space is searched and holds the value.
    is_outside: bool = False


def pins_of(spaces: Spaces, point: Mapping[str, Fixed]) -> dict[str, Pin]:
    """Return, by their dotted keys, the pins of the spaces that a point gives a value for."""
    pins = {}
    for key, names, space in named_leaves(spaces):
        if given := [point.get(name) for name in names] if point.keys() & set(names) else None:
            pins[key] = _pin(space, given)
    return pins


def in_these_spaces(spaces: Spaces | SpaceFunction, record: TrialRecord) -> TrialRecord:
    """Return the sampler's part of the record of another sweep's trial, as if this sweep had drawn it."""
    found = _by_function(spaces, record) if callable(spaces) else _by_spaces(spaces, record)
    return found or {"params": record["params"], "texts": record["texts"], "drawn": {}, "outside": True}


def _by_spaces(spaces: Spaces, record: TrialRecord) -> TrialRecord | None:
    values = by_dotted_name(params_of(record))
    pins = pins_of(spaces, {name: Fixed(value, record["texts"].get(name)) for name, value in values.items()})
    drawn = {}

    def choose(key: str, _names: tuple[str, ...], _space: Fixed | Swept) -> Fixed:
        if key not in pins or pins[key].is_outside:
            raise LookupError(key)
        if (number := pins[key].drawn) is not None:
            drawn[key] = number
        return pins[key].value

    try:
        params, texts = choose_point(spaces, choose)
    except LookupError:
        return None
    if by_dotted_name(params).keys() != values.keys():
        return None
    return {"params": encode(params), "texts": texts, "drawn": drawn}


def _by_function(function: SpaceFunction, record: TrialRecord) -> TrialRecord | None:
    """Call the function with the other trial's values, and see whether it then gives that trial's parameters."""
    theirs = {name: json_to_distribution(text) for name, text in record.get("distributions", {}).items()}
    suggested = {name: each.to_external_repr(record["drawn"][name]) for name, each in theirs.items()}
    trial: Any = FixedTrial(by_dotted_name(params_of(record)) | suggested, record["number"])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of a value that is out of range.
            params = call_space_function(function, trial)
    except UsageError:
        return None
    if not (is_within(trial) and is_same(params, Fixed(params_of(record)))):
        return None
    return {"params": encode(params), "texts": {}, **drawn_by(trial, with_distributions=True)}


def _pin(space: Fixed | Swept, given: list[Fixed | None]) -> Pin:
    value = given[0] if len(given) == 1 else _row(space, given)
    assert value
    if isinstance(space, Fixed):
        return Pin(space) if is_same(space.value, value) else Pin(value, is_outside=True)
    located = locate(space, value)
    return Pin(located[1], located[0]) if located else Pin(value, is_outside=True)


def _row(space: Fixed | Swept, given: list[Fixed | None]) -> Fixed:
    """Return the first values of paired parameters that agree with the given ones; or else those, filled up."""
    assert isinstance(space, Fixed | Choice)
    rows = space.options if isinstance(space, Choice) else (space,)
    for row in rows:
        if all(cell is None or is_same(value, cell) for value, cell in zip(row.value, given, strict=True)):
            return row
    return Fixed([cell.value if cell else value for value, cell in zip(rows[0].value, given, strict=True)])
