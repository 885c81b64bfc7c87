"""Read Hydra's grammar for values, with its functions: choice, range, interval, tag, sort, shuffle and the casts.

Where Hydra would refuse ordinary text, it is taken as text.
"""

from __future__ import annotations

import random
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.sweep.spaces.data import MAX_CHOICES, brief, check_depth
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Interval, Steps

_DIGITS = r"[0-9](?:_?[0-9])*"
_UNSIGNED = r"(?:0|[1-9](?:_?[0-9])*)"
_INTEGER = re.compile(rf"[+-]?{_UNSIGNED}")
_FLOAT = re.compile(
    rf"[+-]?(?:(?:{_UNSIGNED}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?{_DIGITS})?|inf|nan)", re.IGNORECASE | re.ASCII
)
_KEYWORDS = {"null": None, "true": True, "false": False}
_LONGEST_NUMBER = 400

_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_ESCAPE = re.compile(r"\\([\\()\[\]{}:=, \t])")
_CALL = re.compile(r"([A-Za-z_][\w.]*)\s*\(")
_KEYWORD_ARGUMENT = re.compile(r"([A-Za-z_]\w*)\s*=(.*)", re.DOTALL)
_UNCLOSED = "a bracket is not closed; close it, or quote the value to keep it as text"
_CLOSER = {"(": ")", "[": "]", "{": "}"}
# Other tools' spellings: as fixed text they would sweep nothing, silently.
_FOREIGN = re.compile(r"(?:\w+\.)*(?:q?_?(?:log)?_?(?:uniform|normal|randint)|(?:lin|log)space|grid_search)")

Element = Fixed | Choice | Steps | Interval


def parse_value(text: str) -> Element:
    """Return the one value or the sweep that the text after `NAME=` stands for."""
    pieces = split_outside_brackets(text, ",")
    if pieces is None:
        if "," in text or _is_function(text):
            raise UsageError(_UNCLOSED)
        return Fixed(text, text)
    if len(pieces) == 1:
        return _element(text, 0)
    return Choice(tuple(_value(piece, 0) for piece in pieces))


def parse_values(text: str, separator: str = ",") -> tuple[Fixed, ...]:
    """Return the single values that stand between the separators."""
    pieces = split_outside_brackets(text, separator)
    if pieces is None:
        raise UsageError(_UNCLOSED)
    return tuple(_value(piece, 0) for piece in pieces)


def scalar(text: str) -> Any:
    """Return the null, bool or number that the text spells, or else the text."""
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _KEYWORDS.get(text.lower(), text)


def _element(typed: str, depth: int) -> Element:
    check_depth(depth)
    text = typed.strip()
    if _QUOTED.fullmatch(text):
        content = _unquote(text)
        return Fixed(content, content)
    if _is_function(text):
        return _function(text, depth)
    if text[:1] + text[-1:] == "[]" and (pieces := _items(text[1:-1])) is not None:
        return Fixed([_value(piece, depth + 1).value for piece in pieces], text)
    if text[:1] + text[-1:] == "{}" and (pieces := _items(text[1:-1])) is not None:
        pairs = [split_outside_brackets(piece, ":") or [] for piece in pieces]
        if all(len(pair) > 1 for pair in pairs):
            return Fixed({_key(key): _value(":".join(rest), depth + 1).value for key, *rest in pairs}, text)
    value = scalar(text)
    if isinstance(value, str):
        value = _ESCAPE.sub(r"\1", typed)
        return Fixed(value, value)
    return Fixed(value, text)


def _value(piece: str, depth: int) -> Fixed:
    element = _element(_trimmed(piece), depth)
    if not isinstance(element, Fixed):
        raise UsageError(f"{brief(piece.strip())} is a sweep inside a list; give it alone, or list its values")
    return element


def _key(piece: str) -> Any:
    key = _value(piece, 0).value
    if isinstance(key, list | dict):
        raise UsageError(f"{brief(piece.strip())} cannot be a key; use a name or a number")
    return key


def _trimmed(piece: str) -> str:
    text = piece.strip()
    if not text:
        raise UsageError("a value is missing; remove the stray comma or space, or write '' for empty text")
    backslashes = len(text) - len(text.rstrip("\\"))
    return piece.lstrip()[: len(text) + 1] if backslashes % 2 else text


def _is_function(text: str) -> bool:
    found = _CALL.match(text.lstrip())
    if found is None:
        return False
    name = found[1]
    if name in _FUNCTIONS:
        return True
    if _FOREIGN.fullmatch(name):
        raise UsageError(f"{name}() is no search space; write LOW..HIGH, LOW..HIGH:log or A,B, or quote it")
    if "," in text and (hint := did_you_mean(name, ["choice", "range", "interval"])):
        raise UsageError(f"{brief(name)}() is no search space{hint} To keep it as text, quote it")
    return False


def _function(text: str, depth: int) -> Element:
    name, _, rest = text.partition("(")
    pieces = _items(rest[:-1]) if rest.endswith(")") else None
    if pieces is None:
        raise UsageError(f"text follows the end of {name}(...); remove it, or quote the whole value")
    arguments: list[Element] = []
    keywords: dict[str, Element] = {}
    for piece in map(_trimmed, pieces):
        if keyword := _KEYWORD_ARGUMENT.fullmatch(piece):
            keywords[keyword[1]] = _element(_trimmed(keyword[2]), depth + 1)
        else:
            arguments.append(_element(piece, depth + 1))
    function, usage = _FUNCTIONS[name.strip()]
    try:
        return function(*arguments, **keywords)
    except UsageError:
        raise
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{name.strip()}() cannot take these arguments; write it as {usage}") from None


def _items(inside: str) -> list[str] | None:
    return split_outside_brackets(inside, ",") if inside.strip() else []


def split_outside_brackets(text: str, separator: str) -> list[str] | None:
    """Cut at the separators outside brackets and quotes. Return None if the brackets do not match."""
    pieces: list[str] = []
    closers: list[str] = []
    start = position = 0
    previous = ","
    while position < len(text):
        character = text[position]
        # Only a quote that begins a value opens a string: the one in `it's` does not.
        if character in "'\"" and previous in ",([{:=" and (quoted := _QUOTED.match(text, position)):
            position = quoted.end() - 1
        elif character == "\\":
            position += 1
        elif character in _CLOSER:
            closers.append(_CLOSER[character])
            check_depth(len(closers))
        elif character in ")]}":
            if not closers or closers.pop() != character:
                return None
        elif character == separator and not closers:
            pieces.append(text[start:position])
            start = position + 1
        if not character.isspace():
            previous = character
        position += 1
    return None if closers else [*pieces, text[start:]]


def _unquote(text: str) -> str:
    # As in Hydra, backslashes are escapes only where they stand before the enclosing kind of quote.
    def halve(run: re.Match[str]) -> str:
        return run[0][: len(run[0]) // 2] if text[run.end()] == text[0] else run[0]

    return re.sub(r"\\+", halve, text)[1:-1]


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


_FUNCTIONS: dict[str, tuple[Callable[..., Element], str]] = {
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
