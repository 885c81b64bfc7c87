"""Translate between our search spaces and trials, and Optuna's distributions and trials.

Optuna samples uniformly. A space with another shape is searched by its quantile, and so has two
distributions: the one that a sampler searches, and the one that a reader of the study is shown.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    json_to_distribution,
)
from optuna.trial import FrozenTrial, Trial, TrialState, create_trial

from hostler._core.job.secrets import hidden
from hostler._core.sweep.journal import TrialHistory, score
from hostler._core.sweep.points import TrialRecord
from hostler._core.sweep.spaces import SpaceFunction, Spaces
from hostler._core.sweep.spaces.data import decode
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Interval, Shaped, Steps, Swept, exact, leaves
from hostler._core.sweep.spaces.relations import is_same

# A normal's quantile function is infinite at 0 and 1.
QUANTILES = FloatDistribution(1e-9, 1 - 1e-9)

Numeric = FloatDistribution | IntDistribution


def searched(space: Swept) -> BaseDistribution:
    """Return the distribution from which the sampler draws for this space."""
    match space:
        case Shaped("uniform" | "log_uniform" as shape, low, high):
            return FloatDistribution(low, high, log=shape == "log_uniform")
        case Shaped() | Choice(weights=tuple()):
            return QUANTILES
        case Steps() if _too_fine(space):
            return IntDistribution(0, space.count - 1)
        case Interval(step=step) if step and (steps := space.steps()):
            return searched(steps)
    return shown(space)


def shown(space: Swept) -> BaseDistribution:
    """Return the distribution that describes this space's real values."""
    match space:
        case Choice(options):
            return CategoricalDistribution(_labels(options))
        case Steps(_, step, count):
            low, high = sorted((space.at(0), space.at(count - 1)))
            if isinstance(low, int):
                return IntDistribution(low, int(high), step=int(abs(step)))
            return FloatDistribution(low, high, step=None if _too_fine(space) else abs(step))
        case Interval(low, high, _, log):
            if log and space.is_integer:
                return IntDistribution(int(low), int(high), log=True)
            steps = space.steps()
            return shown(steps) if steps else FloatDistribution(low, high, log=log)
        case Shaped(shape, a, b):
            ends = [a, b] if shape.endswith("uniform") else [QUANTILES.low, QUANTILES.high]
            values = [_shaped(space, end) for end in ends] + (ends if shape == "uniform" else [])
            return FloatDistribution(min(values), max(values), log="log" in shape and min(values) > 0)


def suggest(trial: Trial, name: str, distribution: BaseDistribution) -> float:
    """Have the sampler draw one parameter, and return Optuna's internal number for it."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.to_internal_repr(trial.suggest_categorical(name, distribution.choices))
    assert isinstance(distribution, Numeric)
    draw: Any = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    drawn: float = draw(name, distribution.low, distribution.high, step=distribution.step, log=distribution.log)
    return drawn


def locate(space: Swept, given: Fixed) -> tuple[float, Fixed] | None:
    """Undo `pick`: return the number for a value, and the value as the space has it. None if it is not in the space."""
    if isinstance(space, Choice):
        equal = [index for index, option in enumerate(space.options) if is_same(option.value, given)]
        if not equal:
            return None
        index = next((index for index in equal if space.options[index].text == given.text), equal[0])
        if space.weights is None:
            return index, space.options[index]
        middle = (sum(space.weights[:index]) + space.weights[index] / 2) / sum(space.weights)
        return min(max(middle, QUANTILES.low), QUANTILES.high), space.options[index]
    if type(given.value) not in (int, float) or not abs(given.value) < 1e305:
        return None
    distribution = searched(space)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    drawn = min(max(_unpick(space, given.value), distribution.low), distribution.high)
    picked = pick(space, drawn)
    if not math.isclose(picked.value, given.value, rel_tol=1e-9):
        return None
    is_rounded = isinstance(picked.value, int) or (isinstance(space, Shaped) and space.q)
    return drawn, picked if is_rounded or not isinstance(space, Shaped) else Fixed(float(given.value))


def _unpick(space: Steps | Interval | Shaped, value: float) -> float:
    match space:
        case Steps(start, step, count) if _too_fine(space):
            index = round((exact(value) - exact(start)) / exact(step))
            return index if step > 0 else count - 1 - index
        case Interval() if steps := space.steps():
            return _unpick(steps, value)
        case Shaped("beta", a, b):
            from scipy.special import betainc

            return float(betainc(a, b, min(max(value, 0), 1)))
        case Shaped("normal", a, b):
            return NormalDist(a, b).cdf(value)
        case Shaped("log_normal", a, b):
            return NormalDist(a, b).cdf(math.log(value)) if value > 0 else 0
    return float(value)


def pick(space: Swept, drawn: float) -> Fixed:
    """Return the value that a number drawn from `searched(space)` stands for."""
    match space:
        case Choice(options):
            return options[option_index(space, drawn)]
        case Steps(_, step, count) if _too_fine(space):
            return Fixed(space.at(int(drawn) if step > 0 else count - 1 - int(drawn)))
        case Steps(start, step):
            return Fixed(space.at(round((exact(drawn) - exact(start)) / exact(step))))
        case Interval():
            steps = space.steps()
            return pick(steps, drawn) if steps else Fixed(drawn)
        case Shaped():
            return Fixed(_shaped(space, drawn))


def option_index(choice: Choice, drawn: float) -> int:
    if choice.weights is None:
        return int(drawn)
    totals = list(itertools.accumulate(choice.weights))
    return bisect.bisect_right(totals, drawn * totals[-1])


def _too_fine(steps: Steps) -> bool:
    """Say whether Optuna's float arithmetic would lose or refuse some steps. Those are searched by index."""
    last = steps.at(steps.count - 1)
    if isinstance(last, int):
        return False
    rounded = exact(last) != exact(steps.start) + (steps.count - 1) * exact(steps.step)
    return rounded or max(abs(steps.start), abs(last)) > 1e6 * abs(steps.step)


def _shaped(space: Shaped, drawn: float) -> float:
    value = drawn
    if space.shape == "beta":
        from scipy.special import betaincinv

        value = float(betaincinv(space.a, space.b, drawn))
    elif space.shape.endswith("normal"):
        value = NormalDist(space.a, space.b).inv_cdf(drawn)
        if space.shape == "log_normal":
            value = math.exp(value)
    if space.q is None:
        return value
    rounded = round(exact(value) / exact(space.q)) * exact(space.q)
    return int(rounded) if isinstance(space.q, int) else float(rounded)


def _labels(options: tuple[Fixed, ...]) -> list[Any]:
    """Return the values if Optuna can hold them and tell them apart, which it cannot with 1 and True."""
    values = [option.value for option in options]
    if all(map(_storable, values)) and len(set(values)) == len(values):
        return values
    texts = [option.text or repr(option.value) for option in options]
    return texts if len(set(texts)) == len(texts) else [f"{text} #{n}" for n, text in enumerate(texts)]


def _storable(value: Any) -> bool:
    return value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def to_unit(distribution: Numeric, value: float) -> float:
    if distribution.single():
        return 0.5
    scale = math.log if distribution.log else float
    low, high = scale(distribution.low), scale(distribution.high)
    return (scale(value) - low) / (high - low)


def from_unit(distribution: Numeric, place: float) -> float:
    """Return the distribution's value that is nearest to a place."""
    low, high, step = distribution.low, distribution.high, distribution.step
    if distribution.log:
        value = math.exp((1 - place) * math.log(low) + place * math.log(high))
    else:
        value = low + place * (high - low)
    return min(max(low + round((value - low) / step) * step if step else value, low), high)


class TrialConverter:
    """Builds the Optuna trials of one search, in two forms. It has no mutable state.

    `for_sampler` has the distributions that the sampler searched. `for_display` has the values that the trial was
    given, for optuna-dashboard and the user's own analysis. The module's docstring says why the two differ.
    """

    def __init__(self, spaces: Spaces | SpaceFunction, objectives: int) -> None:
        named = () if callable(spaces) else leaves(spaces)
        self._swept = {name: space for name, space in named if not isinstance(space, Fixed)}
        self._objectives = objectives
        self.searched = {name: searched(space) for name, space in self._swept.items()}
        self._shown = {name: shown(space) for name, space in self._swept.items()}

    def state_and_values(self, trial: TrialHistory) -> tuple[TrialState, list[float] | None]:
        """Return a trial's Optuna state and values. A trial that ended without a usable score has failed."""
        if not trial.ended:
            return TrialState.RUNNING, None
        if trial.status == "pruned":
            reports = trial.usable_reports()
            return TrialState.PRUNED, score(reports[max(reports)] if reports else None, self._objectives)
        values = None if trial.status == "failed" else score(trial.values, self._objectives)
        return (TrialState.COMPLETE if values else TrialState.FAIL), values

    def for_sampler(self, record: TrialRecord) -> FrozenTrial:
        """Return the trial as it was just after its draw."""
        distributions = _distributions(record, self.searched)
        return create_trial(
            state=TrialState.RUNNING,
            params=_external(record["drawn"], distributions),
            distributions=distributions,
            system_attrs=decode(record.get("trial_attrs", {})),
            user_attrs=decode(record.get("user_attrs", {})),
        )

    def for_display(self, trial: TrialHistory) -> FrozenTrial:
        """Return the trial with the values that it was really given, and all that is known of it."""
        record = trial.record
        drawn = dict(record["drawn"])
        for name in drawn.keys() & self._swept.keys():
            if isinstance(space := self._swept[name], Choice):
                drawn[name] = option_index(space, drawn[name])
            else:
                drawn[name] = pick(space, drawn[name]).value
        distributions = _distributions(record, self._shown)
        state, values = self.state_and_values(trial)
        return create_trial(
            state=state,
            values=values,
            params=_external(drawn, distributions),
            distributions=distributions,
            intermediate_values=trial.usable_reports(),
            user_attrs={**record.get("user_attrs", {}), "number": trial.number, "params": hidden(record["params"])},
        )


def _distributions(record: TrialRecord, known: Mapping[str, BaseDistribution]) -> dict[str, BaseDistribution]:
    asked_for = {name: json_to_distribution(text) for name, text in record.get("distributions", {}).items()}
    return {name: each for name, each in {**known, **asked_for}.items() if name in record["drawn"]}


def _external(drawn: Mapping[str, float], distributions: Mapping[str, BaseDistribution]) -> dict[str, Any]:
    return {name: distribution.to_external_repr(drawn[name]) for name, distribution in distributions.items()}
