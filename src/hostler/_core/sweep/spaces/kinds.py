"""The kinds of search space, as frozen dataclasses that validate their fields, and their form in `run.json`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from hostler._core.errors import UsageError
from hostler._core.sweep.spaces.data import MAX_CHOICES, MAX_INTEGER, MAX_PARAMETERS, brief, decode, encode

# Beyond this, exp() leaves the range of a float.
MAX_EXPONENT = 700


@dataclass(frozen=True)
class Fixed:
    """One value. `text` is how it was typed, so that `1.10` can reach a script as `1.10`."""

    value: Any
    text: str | None = None


@dataclass(frozen=True)
class Choice:
    """One of some values, equally likely unless `weights` says otherwise."""

    options: tuple[Fixed, ...]
    weights: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if not self.options:
            raise UsageError("there is nothing to choose from; give at least one value")
        if len(self.options) > MAX_CHOICES:
            raise UsageError(f"more than the limit of {MAX_CHOICES:,} choices; use a range")
        if self.weights is None:
            return
        if len(self.weights) != len(self.options):
            raise UsageError(f"{len(self.weights)} probabilities for {len(self.options)} values; give one each")
        _check_numbers(*self.weights)
        if min(self.weights) < 0 or not math.isclose(sum(self.weights), 1, abs_tol=0.011):
            raise UsageError("probabilities must be 0 or more, and add up to 1")


@dataclass(frozen=True)
class Steps:
    """Evenly spaced numbers. The list is never built, so it can be very long."""

    start: float
    step: float
    count: int

    def __post_init__(self) -> None:
        _check_numbers(self.start, self.step)
        if self.count < 1:
            raise UsageError("the range is empty; check the order of its ends and the sign of its step")
        if self.count > MAX_INTEGER:
            raise UsageError("the range has more than the limit of 2**53 values; use a larger step")
        _check_numbers(self.at(self.count - 1))

    @classmethod
    def before(cls, start: float, stop: float, step: float) -> Steps:
        """Return the steps from `start` that leave `stop` out."""
        count = math.ceil(_steps_between(start, stop, step))
        is_integer = all(isinstance(number, int) for number in (start, stop, step))
        return cls(start, step, count) if is_integer else cls(float(start), float(step), count)

    @classmethod
    def through(cls, start: float, last: float, step: float) -> Steps:
        """Return the steps from `start` that do not pass `last`."""
        return cls(start, step, math.floor(_steps_between(start, last, step)) + 1)

    def at(self, index: int) -> float:
        if isinstance(self.start, int) and isinstance(self.step, int):
            return self.start + index * self.step
        return float(exact(self.start) + index * exact(self.step))


@dataclass(frozen=True)
class Interval:
    """A number from `low` to `high`, both included: an integer if they and the step are integers."""

    low: float
    high: float
    step: float | None = None
    log: bool = False

    def __post_init__(self) -> None:
        _check_bounds(self.low, self.high, self.log)
        if self.step is None:
            return
        _check_numbers(self.step)
        if self.step <= 0:
            raise UsageError(f"the step is {self.step}; it must be above 0")
        if self.log:
            raise UsageError("a log scale cannot have a step; keep one of the two")
        self.steps()

    @property
    def is_integer(self) -> bool:
        return all(isinstance(number, int) for number in (self.low, self.high, self.step or 1))

    def steps(self) -> Steps | None:
        """Return all the values, or None if the interval is continuous."""
        if self.is_integer:
            return Steps.through(self.low, self.high, self.step or 1)
        return Steps.through(float(self.low), self.high, self.step) if self.step else None


@dataclass(frozen=True)
class Shaped:
    """A draw from a named distribution, rounded to a multiple of `q` if there is one.

    `a` and `b` are the bounds of a uniform, mu and sigma of a normal, and the two shapes of a beta.
    """

    shape: Literal["uniform", "log_uniform", "normal", "log_normal", "beta"]
    a: float
    b: float
    q: float | None = None

    def __post_init__(self) -> None:
        _check_numbers(self.a, self.b, self.q or 1)
        if self.q is not None and self.q <= 0:
            raise UsageError(f"q is {self.q}; it must be above 0")
        if self.shape in ("uniform", "log_uniform"):
            _check_bounds(self.a, self.b, self.shape == "log_uniform")
        elif self.shape == "beta":
            if min(self.a, self.b) <= 0:
                raise UsageError("a and b must be above 0")
        elif self.b <= 0:
            raise UsageError(f"sigma is {self.b}; it must be above 0")
        elif self.shape == "log_normal" and abs(self.a) + 7 * self.b > MAX_EXPONENT:
            raise UsageError("mu and sigma are too large; they describe the logarithm of the value")


@dataclass(frozen=True)
class Group:
    """Spaces whose values arrive together, as one dict."""

    members: Mapping[str, Space]


Swept = Choice | Steps | Interval | Shaped
Space = Fixed | Swept | Group
Spaces = Mapping[str, Space]


def leaves(spaces: Spaces, prefix: str = "") -> Iterator[tuple[str, Fixed | Swept]]:
    """Yield every space that is not a group, with its dotted name."""
    for name, space in spaces.items():
        if isinstance(space, Group):
            yield from leaves(space.members, f"{prefix}{name}.")
        else:
            yield prefix + name, space


def are_lists(spaces: Spaces) -> bool:
    """Tell whether every space was given as a list of equally likely values, so that a grid is meant."""
    return all(
        isinstance(space, Fixed | Steps) or (isinstance(space, Choice) and space.weights is None)
        for _, space in leaves(spaces)
    )


def check_spaces(spaces: Spaces) -> None:
    """Refuse too many parameters, and a dotted name that is also a member of a group."""
    seen: set[str] = set()
    for name, _ in leaves(spaces):
        if name in seen:
            raise UsageError(f"{name}: given both in a group and by its dotted name; keep one")
        seen.add(name)
        if len(seen) > MAX_PARAMETERS:
            raise UsageError(f"more than the limit of {MAX_PARAMETERS:,} parameters; use a config file")


def exact(number: float) -> Fraction:
    """Return the decimal that a number was written as, so that three steps of 0.1 make 0.3."""
    return Fraction(repr(number))


def _steps_between(start: float, end: float, step: float) -> Fraction:
    _check_numbers(start, end, step)
    if step == 0:
        raise UsageError("the step is 0; give another")
    return (exact(end) - exact(start)) / exact(step)


def _check_numbers(*numbers: object) -> None:
    for number in numbers:
        if isinstance(number, bool) or not isinstance(number, int | float):
            raise UsageError(f"expected a number, not {brief(repr(number))}")
        if isinstance(number, int) and abs(number) > MAX_INTEGER:
            raise UsageError("an integer is beyond the limit of 2**53; use a smaller one")
        # Stricter than finite: a sampler must be able to subtract the bounds.
        if not abs(number) < 1e305:
            raise UsageError(f"expected a finite number, not {number}")


def _check_bounds(low: float, high: float, log: bool) -> None:
    _check_numbers(low, high)
    if low > high:
        raise UsageError(f"the low bound {low} is above the high bound {high}; swap them")
    if log and low <= 0:
        raise UsageError(f"a log scale cannot reach {low}; start above 0, as in 1e-6")


def spaces_to_json(spaces: Spaces) -> list[dict[str, Any]]:
    """Return spaces as strict JSON: a list, because their order is the order of a grid.

    Old sweeps must resume: add to this format, never change it.
    """
    return [{"name": name, **_space_to_json(space)} for name, space in spaces.items()]


def spaces_from_json(stored: list[dict[str, Any]]) -> dict[str, Space]:
    """Undo `spaces_to_json`."""
    try:
        return {entry["name"]: _space_from_json(entry) for entry in stored}
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"cannot read the saved search spaces ({error}); they are damaged, or need a newer Hostler"
        ) from None


def _space_to_json(space: Space) -> dict[str, Any]:
    match space:
        case Fixed():
            return {"kind": "fixed", **_option_to_json(space)}
        case Choice(options, weights):
            stored = [_option_to_json(option) for option in options]
            return {"kind": "choice", "options": stored, "weights": list(weights) if weights else None}
        case Steps(start, step, count):
            return {"kind": "steps", "start": start, "step": step, "count": count}
        case Interval(low, high, step, log):
            return {"kind": "interval", "low": low, "high": high, "step": step, "log": log}
        case Shaped(shape, a, b, q):
            return {"kind": "shaped", "shape": shape, "a": a, "b": b, "q": q}
        case Group(members):
            return {"kind": "group", "members": spaces_to_json(members)}


def _space_from_json(entry: dict[str, Any]) -> Space:
    match entry["kind"]:
        case "fixed":
            return _option_from_json(entry)
        case "choice":
            weights = tuple(entry["weights"]) if entry["weights"] else None
            return Choice(tuple(map(_option_from_json, entry["options"])), weights)
        case "steps":
            return Steps(entry["start"], entry["step"], entry["count"])
        case "interval":
            return Interval(entry["low"], entry["high"], entry["step"], entry["log"])
        case "shaped":
            return Shaped(entry["shape"], entry["a"], entry["b"], entry["q"])
        case "group":
            return Group({member["name"]: _space_from_json(member) for member in entry["members"]})
    raise ValueError(f"unknown kind {entry['kind']}")


def _option_to_json(option: Fixed) -> dict[str, Any]:
    return {"value": encode(option.value), "text": option.text}


def _option_from_json(entry: dict[str, Any]) -> Fixed:
    return Fixed(decode(entry["value"]), entry["text"])
