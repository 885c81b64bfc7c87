"""Bind arguments from a command line, and values from a file or a caller, to a function's parameters."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.options.fields import as_flag, boolean
from hostler._core.worker.conversion import convert, is_collection, is_mapping, is_switch
from hostler._core.worker.parameters import REQUIRED, Parameter, Signature

_ABSENT: Any = object()
_WHERE_TO_LOOK = "; --help after the target lists its own, and Hostler's options go before the target"


@dataclass(frozen=True)
class Arguments:
    signature: Signature
    values: dict[str, Any]
    given: dict[str, Any]  # For the record: a dataclass stands as the fields that were given.

    def call(self, function: Callable[..., Any], strategy: Any) -> Any:
        named = {each.path: strategy for each in self.signature.supplied} | self.values
        leading = [each for each in (*self.signature.supplied, *self.signature.parameters) if each.by_position]
        if leading:
            order = list(inspect.signature(function).parameters)
            leading.sort(key=lambda each: order.index(each.path))
        return function(*[named.pop(each.path, each.default) for each in leading], **named)


def bind_arguments(
    signature: Signature,
    argv: Sequence[str],
    params: Mapping[str, Any],
    on_unknown: Callable[[str], None] | None = None,
) -> Arguments:
    """Convert arguments to the function's parameters. The command line wins over `params`.

    With `on_unknown`, what the function does not take is passed there, not refused.
    """
    known = signature.by_path()
    found = dict(_by_path(params, known, ""))
    reader, rest = ArgumentReader(signature), list(argv)
    while rest:
        if not reader.take(rest):
            problem = f'{signature.name} cannot place "{rest.pop(0)}": write each argument as --name value'
            if on_unknown is None:
                raise UsageError(problem)
            on_unknown(problem)
    found |= reader.values

    extra = {}
    for path in [path for path in found if path not in known]:
        owner = known.get(path.rpartition(".")[0])
        if owner and is_mapping(owner.hint):
            mapping = _convert(found.get(owner.path, {}), owner)
            found[owner.path] = {**mapping, path.rpartition(".")[2]: found[path]}
        elif signature.takes_any and not (owner and owner.group):
            extra[path] = found[path]
        else:
            hint = did_you_mean(as_flag(path), map(as_flag, known)) or _WHERE_TO_LOOK
            problem = f"{signature.name} has no argument {as_flag(path)}{hint}"
            if on_unknown is None:
                raise UsageError(problem)
            on_unknown(problem)
    values, given = _build_all(signature.parameters, found, signature.name, check_missing=True)
    return Arguments(signature, values | extra, given | extra)


class ArgumentReader:
    """Takes `--name value` and its variants off the front of a command line."""

    def __init__(self, signature: Signature) -> None:
        self.values: dict[str, Any] = {}
        self._known = signature.by_path()
        self._collected: dict[str, list[str]] = {}

    def knows(self, argument: str) -> bool:
        path = _path_in(argument)
        return argument.startswith("--") and (path in self._known or self._negated(path) is not None)

    def take(self, argv: list[str]) -> bool:
        if not argv[0].startswith("--") or not _path_in(argv[0]):
            return False
        argument = argv.pop(0)
        path, inline = _path_in(argument), argument.partition("=")[2] if "=" in argument else None
        parameter = self._known.get(path)
        if parameter is None and inline is None and (negated := self._negated(path)):
            self.values[negated] = False
        elif parameter and is_collection(parameter.hint):
            items = self._collected.setdefault(path, [])
            items += [] if inline is None else [inline]
            while inline is None and argv and not argv[0].startswith("--"):
                items.append(argv.pop(0))
            self.values[path] = items[0] if len(items) == 1 else items
        else:
            self.values[path] = self._next_value(argv, parameter) if inline is None else inline
        return True

    def _next_value(self, argv: list[str], parameter: Parameter | None) -> Any:
        if parameter is None:
            return argv.pop(0) if argv and not argv[0].startswith("--") else "true"
        if is_switch(parameter.hint):
            try:
                boolean(argv[0])
            except (IndexError, UsageError):
                return True
        elif not argv or self.knows(argv[0]):
            raise UsageError(f"{as_flag(parameter.path)} needs a value: write {as_flag(parameter.path)}=VALUE")
        return argv.pop(0)

    def _negated(self, path: str) -> str | None:
        group, dot, name = path.rpartition(".")
        for candidate in (path.removeprefix("no_"), group + dot + name.removeprefix("no_")):
            if candidate != path and candidate in self._known and is_switch(self._known[candidate].hint):
                return candidate
        return None


def _path_in(argument: str) -> str:
    return argument[2:].partition("=")[0].replace("-", "_")


def _by_path(params: Mapping[str, Any], known: dict[str, Parameter], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in params.items():
        path = prefix + str(name).replace("-", "_")
        if isinstance(value, Mapping) and path in known and known[path].group:
            yield from _by_path(value, known, f"{path}.")
        else:
            yield path, value


def _build_all(
    parameters: Sequence[Parameter], found: dict[str, Any], function: str, check_missing: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    values, given, missing = {}, {}, []
    for parameter in parameters:
        value, record = _build(parameter, found, function)
        if value is not _ABSENT:
            values[parameter.name], given[parameter.name] = value, record
        elif parameter.default is REQUIRED and check_missing:
            missing.append(as_flag(parameter.path))
    if missing:
        raise UsageError(f"{function} needs {', '.join(missing)}: add {missing[0]} VALUE")
    return values, given


def _build(parameter: Parameter, found: dict[str, Any], function: str) -> tuple[Any, Any]:
    value = found.get(parameter.path, _ABSENT)
    if not parameter.group:
        value = value if value is _ABSENT else _convert(value, parameter)
        return value, value
    if isinstance(value, str | int | float | list):
        if str(value).lower() not in ("none", "null"):
            example = as_flag(parameter.fields[0].path) if parameter.fields else "its fields"
            raise UsageError(f"{as_flag(parameter.path)} is a group of arguments: set one, such as {example}")
        value = None
    any_field_given = any(path.startswith(f"{parameter.path}.") for path in found)
    if not any_field_given and (value is not _ABSENT or parameter.default is not REQUIRED):
        return value, value
    base = parameter.default if value is _ABSENT else value
    has_base = isinstance(base, parameter.group)
    values, given = _build_all(parameter.fields, found, function, check_missing=not has_base)
    try:
        return dataclasses.replace(base, **values) if has_base else parameter.group(**values), given
    except (ValueError, TypeError, AssertionError) as error:
        raise UsageError(f"{as_flag(parameter.path)}: {error}") from None


def _convert(value: Any, parameter: Parameter) -> Any:
    if value is None and parameter.default is None:
        return None
    try:
        return convert(value, parameter.hint)
    except UsageError as error:
        is_text = isinstance(value, str) or (isinstance(value, list) and all(isinstance(v, str) for v in value))
        if not parameter.annotated and not is_text:
            return value  # A default's type is only a guess, and this value has one of its own.
        raise UsageError(f"{as_flag(parameter.path)}: {error}") from None
