"""Read the `parameters` of a W&B sweep file."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, Literal

from hostler._core.errors import UsageError, did_you_mean, naming
from hostler._core.sweep.spaces.data import brief, plain
from hostler._core.sweep.spaces.grammar import scalar
from hostler._core.sweep.spaces.kinds import MAX_EXPONENT, Choice, Fixed, Group, Interval, Shaped, Space

_BOUNDS = ("min", "max")
_ROUNDABLE = {
    "uniform": _BOUNDS,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
_KEYS: dict[str, tuple[str, ...]] = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    **_ROUNDABLE,
    **{f"q_{name}": (*keys, "q") for name, keys in _ROUNDABLE.items()},
}


def read_parameters(parameters: object) -> dict[str, Space]:
    if not isinstance(parameters, dict) or not parameters:
        raise UsageError("expected `parameters:` with names under it, such as `lr: {min: 0.001, max: 0.1}`")
    spaces = {}
    for name, entry in parameters.items():
        with naming(brief(name)):
            spaces[str(name)] = _space(entry)
    return spaces


def check_keys(entry: Mapping[Any, Any], known: Collection[str]) -> None:
    for key in entry:
        if key not in known:
            hint = did_you_mean(str(key), known) or f"; remove it (the keys here are {', '.join(known)})"
            raise UsageError(f'the key "{brief(key)}" is not supported{hint}')


def number(given: object, key: str) -> float:
    """Return a number, also one in quotes: files from YAML 1.1 tools hold 1e-4 as text."""
    value = scalar(given.strip()) if isinstance(given, str) else given
    if given is None:
        raise UsageError(f"{key} is missing; add it")
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e305:
        raise UsageError(f"{key} is {brief(repr(given))}; it must be a finite number, such as 10 or 0.5")
    return value


def whole_number(given: object, key: str) -> int:
    value = number(given, key)
    if value != int(value):
        raise UsageError(f"{key} is {value}; it must be a whole number")
    return int(value)


def _space(entry: object) -> Space:
    if not isinstance(entry, dict) or not entry:
        raise UsageError("expected `value: X`, `values: [X, Y]`, or `min` and `max`")
    if "parameters" in entry:
        check_keys(entry, ["parameters"])
        return Group(read_parameters(entry["parameters"]))
    name = str(entry.get("distribution") or _implied_distribution(entry)).strip().lower()
    if name not in _KEYS:
        hint = did_you_mean(name, _KEYS) or f"; use one of {', '.join(_KEYS)}"
        raise UsageError(f'"{brief(name)}" is no distribution{hint}')
    if "q" in entry and name in _ROUNDABLE:
        raise UsageError(f"{name} has no q; write `distribution: q_{name}`")
    check_keys(entry, ("distribution", *_KEYS[name]))
    if name == "constant":
        if "value" not in entry:
            raise UsageError("value is missing; add it")
        return Fixed(plain(entry["value"]))
    if name.startswith("categorical"):
        return _choice(entry.get("values"), entry.get("probabilities"))
    if name == "int_uniform":
        return Interval(whole_number(entry.get("min"), "min"), whole_number(entry.get("max"), "max"))
    q = number(entry.get("q", 1), "q") if name.startswith("q_") else None
    return _continuous(name.removeprefix("q_"), entry, q)


def _implied_distribution(entry: dict[str, Any]) -> str:
    if "value" in entry:
        return "constant"
    if "values" in entry:
        return "categorical"
    if "min" in entry or "max" in entry:
        check_keys(entry, ("distribution", *_BOUNDS, "q"))
        is_integer = all(isinstance(number(entry.get(key), key), int) for key in _BOUNDS)
        return "int_uniform" if is_integer and "q" not in entry else "uniform"
    if not set(entry) <= {"distribution", "mu", "sigma", "a", "b", "q"}:
        check_keys(entry, ("value", "values", *_BOUNDS, "distribution", "parameters"))
    raise UsageError("distribution is missing; add it")


def _choice(values: object, probabilities: object) -> Choice:
    if not isinstance(values, list):
        raise UsageError("values must be a list, such as `values: [16, 32]`")
    options = tuple(map(Fixed, plain(values)))
    if probabilities is None:
        return Choice(options)
    if not isinstance(probabilities, list):
        raise UsageError("probabilities must be a list, such as `probabilities: [0.8, 0.2]`")
    return Choice(options, tuple(number(weight, "a probability") for weight in probabilities))


def _continuous(name: str, entry: dict[str, Any], q: float | None) -> Space:
    if name == "beta":
        return Shaped("beta", number(entry.get("a", 1), "a"), number(entry.get("b", 1), "b"), q)
    shape: Literal["uniform", "log_uniform", "normal", "log_normal"]
    if name in ("normal", "log_normal"):
        shape = "normal" if name == "normal" else "log_normal"
        return Shaped(shape, number(entry.get("mu", 0), "mu"), number(entry.get("sigma", 1), "sigma"), q)
    bounds = Interval(number(entry.get("min"), "min"), number(entry.get("max"), "max"))
    low, high = float(bounds.low), float(bounds.high)
    if name in ("log_uniform", "inv_log_uniform"):
        if max(-low, high) > MAX_EXPONENT:
            raise UsageError(f"the bounds of {name} are exponents, and these are too large; use {name}_values")
        exponents = (low, high) if name == "log_uniform" else (-high, -low)
        low, high = map(math.exp, exponents)
    if q is None:
        return Interval(low, high, log=name != "uniform")
    shape = "uniform" if name == "uniform" else "log_uniform"
    return Shaped(shape, low, high, q)
