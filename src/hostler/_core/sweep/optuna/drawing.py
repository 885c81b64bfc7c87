"""Choosing a sweep's next point. A proposal of the sampler's that was tried, or is likely to fail, is drawn again."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, PartialFixedSampler

from hostler._core.errors import UsageError
from hostler._core.sweep.optuna.distributions import pick, suggest
from hostler._core.sweep.optuna.failure_risk import SAFE_RISK, FailureRisk
from hostler._core.sweep.optuna.given_points import Pin, pins_of
from hostler._core.sweep.optuna.grid import GridSampler
from hostler._core.sweep.optuna.in_memory_study import InMemoryStudy
from hostler._core.sweep.optuna.space_functions import Renumbered, call_space_function, drawn_by, is_within
from hostler._core.sweep.points import TrialRecord
from hostler._core.sweep.spaces import SpaceFunction, Spaces
from hostler._core.sweep.spaces.data import encode
from hostler._core.sweep.spaces.kinds import Fixed, Swept
from hostler._core.sweep.spaces.relations import choose_point

_MOST_REPEATS = 3  # Then the sampler is taken to have settled on tried points.
_MOST_RISKY_DRAWS = 4
_RANDOM_DRAWS = 30
_RANDOM_DRAWS_WITHOUT_A_LIST = 1000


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
                if not self.is_tried(record := self.propose(study, number, self._all_points)):
                    self._all_points.advance()
                    return record
                self._all_points.advance()
        except UsageError:  # Weighted or rounded values are drawn from a continuous range, and cannot be listed.
            self._all_points = GridSampler({})
            return next(self._untried_at_random(study, number, random, _RANDOM_DRAWS_WITHOUT_A_LIST), None)
        return None


def _identity(record: Mapping[str, Any]) -> bytes:
    """Return what tells a point from others. Spelling counts, since a script gets 1.10 and 1.1 as different text."""
    text = json.dumps([record["params"], record["texts"]], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=12).digest()
