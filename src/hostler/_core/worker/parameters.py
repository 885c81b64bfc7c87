"""A function's parameters, with those of the dataclasses among them, and their help text."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.values import is_too_large_for_json, to_json
from hostler._core.options.fields import as_flag
from hostler._core.options.redaction import is_secret_name
from hostler._core.worker.conversion import alternatives, is_switch, type_name

REQUIRED = inspect.Parameter.empty

_MOST_DEFAULT_BYTES = 1000


@dataclass(frozen=True, eq=False)
class Parameter:
    path: str  # Such as `optim.lr`.
    hint: Any
    default: Any
    annotated: bool
    by_position: bool = False
    group: Any = None  # The dataclass that `fields` make up.
    fields: tuple[Parameter, ...] = ()

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def walk(self) -> Iterator[Parameter]:
        yield self
        for field in self.fields:
            yield from field.walk()


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    supplied: tuple[Parameter, ...]  # Those that Hostler fills, such as `strategy`.
    takes_any: bool

    def by_path(self) -> dict[str, Parameter]:
        return {each.path: each for parameter in self.parameters for each in parameter.walk()}

    def plain_defaults(self) -> dict[str, Any]:
        """Return the defaults that are small, plain values, as JSON. Text under a name like `api_key` is left out."""
        return {
            path: to_json(each.default)
            for path, each in self.by_path().items()
            if not each.fields
            and _is_plain(each.default)
            and not (isinstance(each.default, str) and is_secret_name(each.name))
        }

    def takes_text(self, name: str) -> bool:
        parameter = self.by_path().get(name.replace("-", "_"))
        return parameter is not None and set(alternatives(parameter.hint)) - {type(None)} in ({str}, {Path})


def read_signature(function: Callable[..., Any], supplied: Collection[str] = ("strategy",)) -> Signature:
    name = getattr(function, "__name__", None) or getattr(_inner(function), "__name__", "the function")
    try:
        declared = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise UsageError(f"cannot read the parameters of {name}; wrap it in a function of your own") from None
    parameters = _parameters(function, "", REQUIRED, ())
    # `strategy: str` is the user's own parameter, such as a way of sampling.
    ours = tuple(each for each in parameters if each.path in supplied and not _is_wordy(each))
    takes_any = any(each.kind is each.VAR_KEYWORD for each in declared)
    return Signature(name, tuple(each for each in parameters if each not in ours), ours, takes_any)


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    is_simple = all(isinstance(item, int | float | str | PurePath | enum.Enum | None) for item in items)
    return is_simple and not is_too_large_for_json(value, _MOST_DEFAULT_BYTES)


def describe(function: Callable[..., Any]) -> str:
    """Return the docstring, and a line for each argument."""
    signature = read_signature(function)
    rows = []
    for each in signature.by_path().values():
        if not each.fields:
            flag = as_flag(each.path)
            usage = f"{flag}, --no-{flag[2:]}" if is_switch(each.hint) else f"{flag} {type_name(each.hint)}"
            rows.append((usage, "required" if each.default is REQUIRED else f"default: {to_json(each.default)!r}"))
    if signature.takes_any:
        rows.append(("--NAME text", "any other argument"))
    width = max((len(usage) for usage, _ in rows), default=0)
    lines = [f"  {usage:{width}}  {note}" for usage, note in rows] or ["  none"]
    about = inspect.cleandoc(_inner(function).__doc__ or "")
    about = "" if about.startswith(f"{signature.name}(") else about  # A dataclass's generated one.
    return "\n".join([*([about, ""] if about else []), f"arguments of {signature.name}:", *lines])


def _parameters(owner: Any, prefix: str, instance: Any, outer: tuple[Any, ...]) -> tuple[Parameter, ...]:
    factories = (
        {f.name: f.default_factory for f in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else {}
    )
    found = []
    for declared in inspect.signature(owner).parameters.values():
        if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
            continue
        default = declared.default
        if instance is not REQUIRED and instance is not None:
            default = getattr(instance, declared.name, default)
        elif callable(factory := factories.get(declared.name)):
            default = factory()
        annotation = _resolve(declared, owner)
        hint = _type_of(default) if annotation is REQUIRED else annotation
        group = next((each for each in alternatives(hint) if _is_dataclass_type(each) and each not in outer), None)
        path = prefix + declared.name
        fields = _parameters(group, f"{path}.", default, (*outer, group)) if group else ()
        by_position = declared.kind is declared.POSITIONAL_ONLY
        found.append(Parameter(path, hint, default, annotation is not REQUIRED, by_position, group, fields))
    return tuple(found)


def _resolve(declared: inspect.Parameter, owner: Any) -> Any:
    """Resolve a postponed annotation alone, so that one unknown name does not spoil the others."""
    if declared.annotation is REQUIRED:
        return REQUIRED
    inner = _inner(owner)
    if isinstance(inner, type):
        inner = next((base for base in inner.__mro__ if declared.name in inspect.get_annotations(base)), inner)
    module = sys.modules.get(getattr(inner, "__module__", ""))
    scope = {"Path": Path, **vars(typing), **getattr(module, "__dict__", {})}
    scope |= getattr(inner, "__globals__", {})
    holder = types.SimpleNamespace(__annotations__={"hint": declared.annotation})
    try:
        return typing.get_type_hints(holder, scope)["hint"]
    except Exception:
        return REQUIRED


def _inner(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function)


def _type_of(default: Any) -> Any:
    if isinstance(default, list | tuple):
        item = _type_of(default[0]) if len({type(each) for each in default}) == 1 else Any
        return types.GenericAlias(*((list, (item,)) if isinstance(default, list) else (tuple, (item, ...))))
    known = isinstance(default, int | float | str | dict | PurePath | enum.Enum)
    return type(default) if known or _is_dataclass_type(type(default)) else Any


def _is_dataclass_type(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


def _is_wordy(parameter: Parameter) -> bool:
    hints = alternatives(parameter.hint)
    return parameter.path == "strategy" and any(
        each is str or typing.get_origin(each) is typing.Literal or isinstance(each, enum.EnumMeta) for each in hints
    )
