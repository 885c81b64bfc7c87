"""Read spaces from the `NAME=SPACE` arguments of `hostler sweep`, and from the values that a Python caller gives."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

from hostler._core.errors import UsageError, naming
from hostler._core.job.placeholders import PLACEHOLDER
from hostler._core.sweep.spaces.data import MAX_TEXT, MAX_VALUES, brief, check_depth, plain
from hostler._core.sweep.spaces.grammar import parse_value, parse_values, split_outside_brackets
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Group, Interval, Space, Steps, check_spaces
from hostler._core.sweep.spaces.relations import KEY, NAME, read_key

_ASSIGNMENT = re.compile(rf"({KEY})=(.*)", re.DOTALL)
_DIGITS = r"[0-9](?:_?[0-9]){0,40}"
_NUMBER = rf"[+-]?(?:(?:{_DIGITS}(?:\.{_DIGITS})?|\.{_DIGITS})(?:[eE][+-]?[0-9]{{1,4}})?|inf)"
_SHORT_FORM = re.compile(rf"({_NUMBER}) *(\.\.+) *({_NUMBER})(?:\.(?!\.))? *((?::|\.\.).*)?", re.DOTALL)
_FORMS = "write LOW..HIGH, LOW..HIGH:STEP or LOW..HIGH:log"

SpaceFunction = Callable[[Any], Mapping[str, Any]]
"""Takes an `optuna.Trial`, and returns that trial's parameters."""


def spaces_from_arguments(arguments: Sequence[str]) -> tuple[dict[str, Space], list[str]]:
    """Return the spaces among the arguments after TARGET, and the other arguments, which are the target's own.

    Spaces end at the first argument with a leading dash. If that argument is `--`, it is dropped.
    """
    spaces: dict[str, Space] = {}
    others: list[str] = []
    for index, argument in enumerate(arguments):
        if argument.startswith("-"):
            if argument != "--":
                others.append(argument)
            others.extend(arguments[index + 1 :])
            break
        if argument.startswith("=") and others:
            raise UsageError(f"{brief(others[-1])}: write NAME=SPACE as one argument, with no space before the =")
        if assignment := _ASSIGNMENT.fullmatch(argument):
            name, text = assignment.groups()
            if name in spaces:
                raise UsageError(f"{name}: given twice; keep one, or list both values as {name}=a,b")
            spaces[name] = parse_space(name, text)
        elif re.match(rf"{NAME}(,{NAME})*\[{NAME}[!<>]?=", argument):
            raise UsageError(f"{brief(argument)}: write a condition as NAME[OTHER=A,B]=SPACE, listing the values")
        else:
            others.append(argument)
    check_spaces(spaces)
    return spaces, others


def spaces_in_command(arguments: Sequence[str]) -> tuple[dict[str, Space], list[str]]:
    """Return the spaces of a command such as `torchrun --nproc-per-node 2 train.py lr=1,2`, and the rest.

    They stand after its script, or else at its end.
    """
    for position, argument in enumerate(arguments, 1):
        if argument.endswith(".py") and arguments[position:] and _ASSIGNMENT.fullmatch(arguments[position]):
            spaces, rest = spaces_from_arguments(arguments[position:])
            return spaces, [*arguments[:position], *rest]
    start = len(arguments)
    while start and _ASSIGNMENT.fullmatch(arguments[start - 1]):
        start -= 1
    if 0 < start < len(arguments) and re.fullmatch(r"--?[\w.-]*\w", arguments[start - 1]):
        start += 1  # It is that flag's value.
    rest = list(arguments[:start])
    return spaces_from_arguments(arguments[start:])[0], rest[:-1] if rest[-1:] == ["--"] else rest


def parse_space(name: str, text: str) -> Space:
    """Return the space that `name=text` stands for. Text that is no space is one fixed value."""
    with naming(brief(f"{name}={text}")):
        return space_from_text(text, len(read_key(name).names))


def parse_point(text: str) -> dict[str, Fixed]:
    """Return the values in text such as `lr=0.01 opt=adam`."""
    point = {}
    for argument in filter(None, split_outside_brackets(" ".join(text.splitlines()), " ") or [text]):
        if not (assignment := re.fullmatch(rf"({NAME})=(.*)", argument)):
            raise UsageError(f"{brief(argument)} is not NAME=VALUE; write a point as 'lr=0.01 opt=adam'")
        name, value = assignment[1], parse_space(*assignment.groups())
        if name in point or not isinstance(value, Fixed):
            raise UsageError(f"{name} has several values; give it one, and repeat the option for another point")
        point[name] = value
    if not point:
        raise UsageError("the point is empty; write it as 'lr=0.01 opt=adam'")
    return point


def space_from_text(text: str, names: int = 1) -> Space:
    """Return the space that text stands for. `names` counts the parameters that are paired in it."""
    if len(text) > MAX_TEXT:
        raise UsageError(f"longer than the limit of {MAX_TEXT // 1024} KiB; pass a file's path")
    if names > 1:
        rows = tuple(map(_row, split_outside_brackets(text, ",") or [text]))
        return Choice(rows) if len(rows) > 1 else rows[0]
    if short_form := _SHORT_FORM.fullmatch(text.strip()):
        return _interval(*short_form.groups())
    if PLACEHOLDER.search(text) and not set(text) & set(",'\""):  # Hydra's grammar would take its braces for a dict.
        return Fixed(text)
    space = parse_value(text)
    if isinstance(space, Choice) and not set(text) & set("'\""):
        for option in space.options:
            if _SHORT_FORM.fullmatch(option.text or ""):
                raise UsageError(f"a range cannot be one of several choices; {_FORMS}")
    return space


def _row(text: str) -> Fixed:
    """Return the values of paired parameters for one trial, from `64:2` or `[64,2]`."""
    cells = parse_values(text, ":")
    if any(_SHORT_FORM.fullmatch(cell.text or "") for cell in cells):
        raise UsageError("paired parameters take single values; for a range, use a condition, as in depth[width=64]")
    return cells[0] if len(cells) == 1 else Fixed([cell.value for cell in cells], text)


def _interval(low: str, dots: str, high: str, suffix: str | None) -> Interval:
    if dots != "..":
        raise UsageError(f"a range has two dots; {_FORMS}")
    match [part.strip().lower() for part in (suffix or "").split(":")]:
        case [""]:
            step, log = None, False
        case ["", "log"]:
            step, log = None, True
        case ["", size] if re.fullmatch(_NUMBER, size):
            step, log = _number(size), False
        case _:
            raise UsageError(f'"{brief(suffix)}" is neither a step nor a scale; {_FORMS}')
    return Interval(_number(low), _number(high), step, log)


def _number(text: str) -> float:
    return int(text) if text.lstrip("+-").replace("_", "").isdigit() else float(text)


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
