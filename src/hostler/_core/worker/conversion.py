"""Convert one argument, text from a command line or a value from a file, to its parameter's type."""

from __future__ import annotations

import collections.abc
import datetime
import enum
import json
import os
import types
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.job.values import as_number
from hostler._core.options.durations import parse_duration
from hostler._core.options.fields import boolean

_COLLECTIONS: dict[Any, Any] = {
    list: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    **dict.fromkeys((collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection), list),
}
_MAPPINGS = (dict, collections.abc.Mapping, collections.abc.MutableMapping)
_PLAIN = (str, int, float, list, dict, type(None))


def alternatives(hint: Any) -> list[Any]:
    """Return the members of a union, or the one type, without `Annotated` and aliases."""
    if get_origin(hint) is Annotated:
        return alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, types.UnionType):
        return [each for member in get_args(hint) for each in alternatives(member)]
    for inner in ("__value__", "__supertype__"):
        if not isinstance(hint, type) and hasattr(hint, inner):
            return alternatives(getattr(hint, inner))
    return [hint]


def is_switch(hint: Any) -> bool:
    return [each for each in alternatives(hint) if each is not type(None)] == [bool]


def is_collection(hint: Any) -> bool:
    return any((get_origin(each) or each) in _COLLECTIONS for each in alternatives(hint))


def is_mapping(hint: Any) -> bool:
    return any((get_origin(each) or each) in _MAPPINGS for each in alternatives(hint))


def type_name(hint: Any) -> str:
    if len(members := alternatives(hint)) > 1:
        return "|".join(map(type_name, members))
    if (choices := _choices(members[0])) is not None:
        return "|".join(choices)
    origin, items = get_origin(members[0]) or members[0], get_args(members[0])
    name = {Any: "text", str: "text", type(None): "none", ...: "..."}.get(origin) or getattr(origin, "__name__", "text")
    return f"{name}[{', '.join(map(type_name, items))}]" if items and origin in _COLLECTIONS else name


def convert(value: Any, hint: Any) -> Any:
    members = alternatives(hint)
    if type(None) in members:
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
            return None
        members.remove(type(None))
    if len(members) == 1:
        return _convert_to(value, members[0])
    if not isinstance(value, str) and type(value) in members:
        return value
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    # Text fits anything, so it is tried last; and "1" is a number before it is true.
    for member in sorted(members, key=lambda each: (each in (str, Any), each is bool, is_collection(each))):
        try:
            return _convert_to(value, member)
        except UsageError:
            continue
    raise _mismatch(value, f"of the type {type_name(hint)}")


def _convert_to(value: Any, hint: Any) -> Any:
    origin = get_origin(hint) or hint
    if (choices := _choices(hint)) is not None:
        return _choose(value, choices)
    if origin in _COLLECTIONS:
        return _collection(value, origin, get_args(hint))
    if origin in _MAPPINGS:
        return _mapping(value, get_args(hint) or (Any, Any))
    if hint in (int, float):
        return _number(value, hint)
    if hint is bool:
        return boolean(value)
    if not isinstance(value, _PLAIN) or not isinstance(hint, type) or hint in (Any, object):
        return value  # An object from a Python caller is passed on unchecked.
    build: Any = Path if hint is os.PathLike else hint
    if hint is str or hint is os.PathLike or issubclass(hint, PurePath):
        if value is None or isinstance(value, list | dict):
            raise _mismatch(value, "text")
        return build(str(value))
    if hint is datetime.timedelta:
        return datetime.timedelta(seconds=parse_duration(value))
    if not isinstance(value, str):
        return value
    try:
        return os.fsencode(value) if hint is bytes else getattr(hint, "fromisoformat", build)(value)
    except Exception:
        raise _mismatch(value, f"a {hint.__name__}") from None


def _number(value: Any, kind: type) -> Any:
    number = None if isinstance(value, bool) else as_number(value)
    if isinstance(value, str):
        for parse in (int, float):
            try:
                number = parse(value)
                break
            except ValueError:
                continue
    if number is None or (kind is int and isinstance(number, float) and not number.is_integer()):
        raise _mismatch(value, "a whole number" if kind is int else "a number")
    try:
        return kind(number)
    except OverflowError:
        raise _mismatch(value, "a number of a usable size") from None


def _choices(hint: Any) -> dict[str, Any] | None:
    if get_origin(hint) is Literal:
        return {str(getattr(choice, "name", choice)): choice for choice in get_args(hint)}
    if isinstance(hint, enum.EnumMeta):
        members: dict[str, Any] = dict(hint.__members__)
        return {m.value if isinstance(m.value, str) else name.lower(): m for name, m in members.items()}
    return None


def _choose(value: Any, choices: dict[str, Any]) -> Any:
    def loosely(name: Any) -> str:
        return str(name).lower().replace("-", "_")

    for spell in (str, loosely):
        for name, choice in choices.items():
            spellings = (name, choice, getattr(choice, "name", name), getattr(choice, "value", name))
            if spell(value) in map(spell, spellings):
                return choice
    raise UsageError(f'"{value}" is not one of {", ".join(choices)}{did_you_mean(str(value), choices)}')


def _collection(value: Any, origin: Any, item_hints: tuple[Any, ...]) -> Any:
    if isinstance(value, str):
        value = _split(value)
    elif isinstance(value, int | float):
        value = [value]
    elif not isinstance(value, list | tuple | set | frozenset):
        if isinstance(value, _PLAIN):
            raise _mismatch(value, "a list")
        return value
    if origin is tuple and item_hints and item_hints[-1] is not ...:
        if len(value) != len(item_hints):
            raise _mismatch(value, f"{len(item_hints)} values")
        return tuple(map(convert, value, item_hints))
    return _COLLECTIONS[origin](convert(item, item_hints[0] if item_hints else Any) for item in value)


def _split(text: str) -> list[Any]:
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("[]", "()"):
        try:
            return list(json.loads(f"[{inner[1:-1]}]"))
        except (ValueError, RecursionError):
            return [item.strip().strip("'\"") for item in inner[1:-1].split(",") if item.strip()]
    return [item.strip() for item in text.split(",")] if inner else []


def _mapping(value: Any, hints: tuple[Any, ...]) -> Any:
    try:
        mapping = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        mapping = None
    if not isinstance(mapping, collections.abc.Mapping):
        raise _mismatch(value, 'a mapping such as {"a": 1}')
    return {convert(key, hints[0]): convert(item, hints[1]) for key, item in mapping.items()}


def _mismatch(value: Any, expected: str) -> UsageError:
    if value is None:
        return UsageError(f"it is null or has no value: give {expected}")
    return UsageError(f'"{str(value)[:80]}" is not {expected}')
