"""The functions of Hydra's sweep grammar: choice, range, interval, tag, sort, shuffle and the casts."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.sweep.spaces.data import MAX_CHOICES, brief
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Interval, Steps

Element = Fixed | Choice | Steps | Interval


def call(name: str, arguments: list[Element], keywords: dict[str, Element]) -> Element:
    function, usage = FUNCTIONS[name]
    try:
        return function(*arguments, **keywords)
    except UsageError:
        raise
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{name}() cannot take these arguments; write it as {usage}") from None


def _choice(*options: Element) -> Choice:
    values = tuple(option for option in options if isinstance(option, Fixed))
    if len(values) < len(options):
        raise TypeError
    return Choice(values)


def _range(start: Element, stop: Element | None = None, step: Element | None = None) -> Steps:
    first, end = (0, _plain(start)) if stop is None else (_plain(start), _plain(stop))
    return Steps.before(first, end, 1 if step is None else _plain(step))


def _interval(start: Element, end: Element) -> Interval:
    checked = Interval(_plain(start), _plain(end))
    return Interval(float(checked.low), float(checked.high))


def _tag(*arguments: Element, sweep: Element | None = None) -> Element:
    *tags, tagged = arguments if sweep is None else (*arguments, sweep)
    if isinstance(tagged, Fixed):
        raise TypeError
    for tag in map(_plain, tags):
        if tag != "log":
            raise UsageError(f"the tag {brief(tag)} is not supported; the only tag is log")
        if not isinstance(tagged, Interval):
            raise UsageError("only an interval has a log scale; write tag(log,interval(LOW,HIGH))")
        tagged = replace(tagged, log=True)
    return tagged


def _sort(*arguments: Element, reverse: Element | None = None, **named: Element) -> Element:
    subject = _subject(arguments, named, "sweep", "list")
    descending = reverse is not None and bool(_plain(reverse))
    match subject:
        case Steps(_, step, count) if (step < 0) != descending:
            return Steps(subject.at(count - 1), -step, count)
        case Choice(options):
            return Choice(tuple(sorted(options, key=_plain, reverse=descending)))
        case Fixed(list() as items):
            return Fixed(sorted(items, reverse=descending))
        case Interval():
            raise TypeError
    return subject


def _shuffle(*arguments: Element, **named: Element) -> Element:
    subject = _subject(arguments, named, "sweep", "list")
    # Spaces are read before any seed is known, and one command must always mean the same trials.
    order = random.Random(0)
    if isinstance(subject, Steps):
        if subject.count > MAX_CHOICES:
            raise UsageError(f"cannot shuffle more than {MAX_CHOICES:,} values; use the random sampler")
        subject = Choice(tuple(Fixed(subject.at(index)) for index in range(subject.count)))
    match subject:
        case Choice(options):
            return Choice(tuple(order.sample(options, len(options))))
        case Fixed(list() as items):
            return Fixed(order.sample(items, len(items)))
    return Fixed([_plain(subject)])


def _cast(kind: type, *arguments: Element, **named: Element) -> Element:
    match _subject(arguments, named, "value"):
        case Fixed(value):
            return Fixed(_converted(kind, value))
        case Choice(options):
            return Choice(tuple(Fixed(_converted(kind, option.value)) for option in options))
        case Steps(start, step, count) as steps if kind in (int, float):
            return Steps.before(kind(start), kind(steps.at(count)), kind(step))
        case Interval(low, high, _, log) if kind in (int, float):
            return Interval(kind(low), kind(high), log=log)
    raise TypeError


def _converted(kind: type, value: Any) -> Any:
    if isinstance(value, list):
        return [_converted(kind, item) for item in value]
    if isinstance(value, dict):
        return {key: _converted(kind, item) for key, item in value.items()}
    if value is None:
        raise TypeError
    if kind is bool and isinstance(value, str):
        if value.lower() not in ("false", "true"):
            raise ValueError
        return value.lower() == "true"
    return str(value).lower() if kind is str and isinstance(value, bool) else kind(value)


def _glob(*arguments: Element, **named: Element) -> Element:
    raise UsageError("glob() is not supported, since it needs Hydra's config groups; list the choices: a,b")


def _subject(arguments: tuple[Element, ...], named: dict[str, Element], *keywords: str) -> Element:
    """Return what a function acts on: its one argument, or a choice of its several."""
    if not set(named) <= set(keywords):
        raise TypeError
    given = (*arguments, *named.values())
    return given[0] if len(given) == 1 else _choice(*given)


def _plain(element: Element) -> Any:
    if not isinstance(element, Fixed):
        raise TypeError
    return element.value


FUNCTIONS: dict[str, tuple[Callable[..., Element], str]] = {
    "choice": (_choice, "choice(a,b)"),
    "range": (_range, "range(START,STOP,STEP)"),
    "interval": (_interval, "interval(LOW,HIGH)"),
    "tag": (_tag, "tag(log,interval(LOW,HIGH))"),
    "sort": (_sort, "sort(3,1,2,reverse=true)"),
    "shuffle": (_shuffle, "shuffle(a,b,c)"),
    "glob": (_glob, "a,b"),
    "int": (partial(_cast, int), "int(interval(1,8)) or int(1.0,2.0)"),
    "float": (partial(_cast, float), "float(range(1,8)) or float(1,2)"),
    "str": (partial(_cast, str), "str(1,2)"),
    "bool": (partial(_cast, bool), "bool(0,1)"),
}
