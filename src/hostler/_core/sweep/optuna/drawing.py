"""Choosing a sweep's next point. A proposal of the sampler's that was tried, or is likely to fail, is drawn again.

Counting failures as the worst is not enough. Where the best points border on failing ones, as with the largest batch
that fits, a sampler draws around them, and so half of its trials fail.

`--enqueue` and `--from` give points that the sampler did not choose. One that the spaces do not hold is "outside": it
is run, listed and ranked, but the sampler does not see it.
"""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, distribution_to_json, json_to_distribution
from optuna.samplers import BaseSampler, PartialFixedSampler
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial, TrialState, create_trial

from hostler._core.errors import UsageError, naming
from hostler._core.sweep.journal import params_of
from hostler._core.sweep.optuna.distributions import Numeric, from_unit, locate, pick, suggest, to_unit
from hostler._core.sweep.optuna.in_memory_study import InMemoryStudy
from hostler._core.sweep.optuna.samplers import GridSampler
from hostler._core.sweep.points import TrialRecord
from hostler._core.sweep.spaces import SpaceFunction, Spaces
from hostler._core.sweep.spaces.data import encode, plain
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Swept
from hostler._core.sweep.spaces.relations import by_dotted_name, choose_point, is_same, named_leaves

_MOST_REPEATS = 3  # Then the sampler is taken to have settled on tried points.
_MOST_RISKY_DRAWS = 4
_RANDOM_DRAWS = 30
_RANDOM_DRAWS_WITHOUT_A_LIST = 1000

SAFE_RISK = 0.03

_FEWEST_FAILURES = 2
_MOVE = 0.02  # On the unit scale.
# After so many trials without a failure, any point may be tried. That corrects a model that is too cautious.
_QUIET_TRIALS = 20
_LEAST_EXPLAINED = 0.25  # Of the deviance. Below it, the failures are taken to have nothing to do with the parameters.
_MOST_FEATURES = 200
_RIDGE, _NEWTON_STEPS = 0.02, 12


class Drawer:
    """Draws points into a study, and remembers which were tried. `Search.ask` calls it, on the sampler's thread."""

    def __init__(self, spaces: Spaces | SpaceFunction, searched: Mapping[str, BaseDistribution]) -> None:
        self._spaces, self._searched = spaces, searched
        self._tried: set[bytes] = set()
        self._all_points = GridSampler({})  # To find the last untried ones. Those behind it are all tried.
        self._has_tried_all = False

    def note_tried(self, record: TrialRecord) -> None:
        self._tried.add(_identity(record))

    def is_tried(self, record: TrialRecord) -> bool:
        return _identity(record) in self._tried

    def propose(
        self, study: InMemoryStudy, number: int, sampler: BaseSampler, pins: Mapping[str, Pin] | None = None
    ) -> TrialRecord:
        """Draw once, in the place of any earlier proposal for this number."""
        trial, is_outside = study.begin_draw(number, sampler), False

        def choose(key: str, _names: tuple[str, ...], space: Fixed | Swept) -> Fixed:
            nonlocal is_outside
            if pins and (pin := pins.get(key)):
                is_outside |= pin.is_outside
                if pin.drawn is not None:
                    suggest(trial, key, self._searched[key])
                return pin.value
            return space if isinstance(space, Fixed) else pick(space, suggest(trial, key, self._searched[key]))

        texts: dict[str, str] = {}
        if callable(self._spaces):
            params = call_space_function(self._spaces, Renumbered(trial, number))
        else:
            params, texts = choose_point(self._spaces, choose)
        record = {"number": number, "params": encode(params), "texts": texts, **study.attributes(number)}
        if is_outside or (pins is not None and not is_within(trial)):
            return record | {"drawn": {}, "outside": True}
        return record | drawn_by(trial, with_distributions=callable(self._spaces))

    def propose_given(
        self, study: InMemoryStudy, number: int, sampler: BaseSampler, point: Mapping[str, Fixed]
    ) -> TrialRecord:
        """Draw a point that has these values. The sampler chooses the others."""
        pins: dict[str, Pin] = {}
        if callable(self._spaces):
            fixed = {name: given.value for name, given in point.items()}
        else:
            pins = pins_of(self._spaces, point)
            fixed = {k: self._searched[k].to_external_repr(p.drawn) for k, p in pins.items() if p.drawn is not None}
        record = self._propose_fixed(study, number, sampler, fixed, pins)
        if callable(self._spaces) and (unused := point.keys() - study.drawn(number).params.keys()):
            raise UsageError(f"the space function does not ask for {min(unused)}")
        return record

    def propose_untried(
        self, study: InMemoryStudy, number: int, sampler: BaseSampler, random: Callable[[], BaseSampler]
    ) -> TrialRecord | None:
        """Return an untried point that is unlikely to fail, or else the least likely one. None if all are tried."""
        if self._has_tried_all:
            return None
        model = FailureRisk.learnt_from(study.ended_sample())
        least_risky: tuple[float, TrialRecord, optuna.trial.FrozenTrial] | None = None
        for record in self._untried(study, number, sampler, random):
            risk = model.of(study.drawn(number)) if model else 0
            if risk <= SAFE_RISK:
                return record
            if least_risky is None or risk < least_risky[0]:
                least_risky = risk, record, study.drawn(number)
        if model and least_risky:
            moved = self._propose_fixed(study, number, random(), model.safer_than(least_risky[2]), {})
            if not (moved.get("outside") or self.is_tried(moved)) and model.of(study.drawn(number)) <= SAFE_RISK:
                return moved
            # A choice, and no number, makes it fail.
            for record in self._untried_at_random(study, number, random(), _RANDOM_DRAWS):
                if model.of(study.drawn(number)) <= SAFE_RISK:
                    return record
            study.go_back_to(number, least_risky[2])
            return least_risky[1]
        last = self._first_untried(study, number, random())
        self._has_tried_all = last is None
        return last

    def _propose_fixed(
        self, study: InMemoryStudy, number: int, sampler: BaseSampler, fixed: dict[str, Any], pins: Mapping[str, Pin]
    ) -> TrialRecord:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of a value that is out of range.
            return self.propose(study, number, PartialFixedSampler(fixed, sampler), pins)

    def _untried(
        self, study: InMemoryStudy, number: int, sampler: BaseSampler, random: Callable[[], BaseSampler]
    ) -> Iterator[TrialRecord]:
        """Yield a few untried points of the sampler's, or random ones if it has none."""
        repeats = found = 0
        while repeats < _MOST_REPEATS and found < _MOST_RISKY_DRAWS:
            if self.is_tried(record := self.propose(study, number, sampler)):
                repeats += 1
            else:
                found += 1
                yield record
        if found < _MOST_RISKY_DRAWS:
            yield from self._untried_at_random(study, number, random(), _RANDOM_DRAWS)

    def _untried_at_random(
        self, study: InMemoryStudy, number: int, random: BaseSampler, draws: int
    ) -> Iterator[TrialRecord]:
        records = (self.propose(study, number, random) for _ in range(draws))
        return (record for record in records if not self.is_tried(record))

    def _first_untried(self, study: InMemoryStudy, number: int, random: BaseSampler) -> TrialRecord | None:
        try:
            while not self._all_points.finished:
                record = self.propose(study, number, self._all_points)
                self._all_points.advance()
                if not self.is_tried(record):
                    return record
        except UsageError:  # Weighted or rounded values are drawn from a continuous range, and cannot be listed.
            self._all_points = GridSampler({})
            return next(self._untried_at_random(study, number, random, _RANDOM_DRAWS_WITHOUT_A_LIST), None)
        return None


def _identity(record: Mapping[str, Any]) -> bytes:
    """Return what tells a point from others. Spelling counts, since a script gets 1.10 and 1.1 as different text."""
    text = json.dumps([record["params"], record["texts"]], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


class FailureRisk:
    """A logistic regression of failure on the parameters and their squares."""

    def __init__(self, columns: Sequence[str], weights: NDArray[np.float64]) -> None:
        self._columns, self._weights = columns, weights

    @classmethod
    def learnt_from(cls, ended: Sequence[FrozenTrial]) -> FailureRisk | None:
        """Return the model, or None if there is nothing to avoid now, or nothing that tells failures from the rest."""
        failed = np.array([trial.state == TrialState.FAIL for trial in ended], dtype=float)
        if failed.sum() < _FEWEST_FAILURES or failed.all() or not failed[-_QUIET_TRIALS:].any():
            return None
        rows = [_features(trial.params, trial.distributions) for trial in ended]
        columns = list(dict.fromkeys(name for row in rows for name in row))[:_MOST_FEATURES]
        x = np.array([[row.get(name, 0.0) for name in columns] for row in rows])
        weights = np.zeros(len(columns))
        for _ in range(_NEWTON_STEPS):
            risk = _sigmoid(x @ weights)
            hessian = (x.T * (risk * (1 - risk))) @ x + _RIDGE * np.eye(len(columns))
            weights -= np.linalg.solve(hessian, x.T @ (risk - failed) + _RIDGE * weights)
        by_chance = _deviance(np.full_like(failed, failed.mean()), failed)
        explained = 1 - _deviance(_sigmoid(x @ weights), failed) / by_chance
        return cls(columns, weights) if explained >= _LEAST_EXPLAINED else None

    def of(self, trial: FrozenTrial) -> float:
        return self._risk(trial.params, trial.distributions)

    def safer_than(self, trial: FrozenTrial) -> dict[str, Any]:
        """Return the trial's values, with its numbers moved down the slope of the risk until that is low."""
        ranges = {name: each for name, each in trial.distributions.items() if isinstance(each, Numeric)}
        params, weights = dict(trial.params), dict(zip(self._columns, self._weights, strict=True))
        linear, square = (np.array([weights.get(name + end, 0) for name in ranges]) for end in ("", " squared"))
        places = np.array([to_unit(each, params[name]) for name, each in ranges.items()])
        for _ in range(round(1 / _MOVE)):
            slope = linear + 2 * square * (2 * places - 1)
            if self._risk(params, trial.distributions) <= SAFE_RISK or not slope.any():
                break
            places = np.clip(places - _MOVE * slope / np.linalg.norm(slope), 0, 1)
            params |= {
                name: from_unit(ranges[name], place) for name, place in zip(ranges, places.tolist(), strict=True)
            }
        return params

    def _risk(self, params: Mapping[str, Any], distributions: Mapping[str, BaseDistribution]) -> float:
        row = _features(params, distributions)
        return float(_sigmoid(np.array([row.get(name, 0.0) for name in self._columns]) @ self._weights))


def _features(params: Mapping[str, Any], distributions: Mapping[str, BaseDistribution]) -> dict[str, float]:
    """Return each number's place in its range, from -1 to 1, and its square; and 1 for each choice that was made."""
    features = {"": 1.0}
    for name, distribution in distributions.items():
        value = distribution.to_internal_repr(params[name])
        if isinstance(distribution, Numeric):
            place = 2 * to_unit(distribution, value) - 1
            features |= {name: place, f"{name} squared": place**2}
        else:
            features[f"{name}={value}"] = 1.0
    return features


def _sigmoid(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(1 / (1 + np.exp(-np.clip(logits, -30, 30))))


def _deviance(risk: NDArray[np.float64], failed: NDArray[np.float64]) -> float:
    return float(-np.log(np.where(failed, risk, 1 - risk)).sum())


class Renumbered:
    """An Optuna trial with the sweep's number: a study that keeps no history calls every trial 0."""

    def __init__(self, trial: BaseTrial, number: int) -> None:
        self._trial = trial
        self.number = number

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)


def call_space_function(function: SpaceFunction, trial: Renumbered) -> dict[str, Any]:
    label = f"the space function {getattr(function, '__name__', '')}".strip()
    try:
        given = function(trial)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{label} raised {type(error).__name__}: {error}") from error
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise UsageError(f"{label} returned a {type(given).__name__}; return a dict of parameters by name")
    params = {}
    for name, value in given.items():
        with naming(name):
            params[name] = plain(value)
    return params


def drawn_by(trial: BaseTrial, with_distributions: bool) -> dict[str, Any]:
    """Return the `drawn` of a trial's record, and its `distributions` if no spaces tell them."""
    params, distributions = trial.params, trial.distributions
    found: dict[str, Any] = {
        "drawn": {name: float(d.to_internal_repr(params[name])) for name, d in distributions.items()}
    }
    if with_distributions and distributions:
        found["distributions"] = {name: _as_json(name, each) for name, each in distributions.items()}
    return found


def is_within(trial: BaseTrial) -> bool:
    """Tell whether all of a trial's values lie in their ranges. Optuna only warns of a given one that does not."""
    try:
        create_trial(state=TrialState.RUNNING, params=trial.params, distributions=trial.distributions)
    except ValueError:
        return False
    return True


def _as_json(name: str, distribution: BaseDistribution) -> str:
    try:
        return distribution_to_json(distribution)
    except TypeError:
        raise UsageError(f"{name}: these choices cannot be saved with the sweep; choose among names") from None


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
