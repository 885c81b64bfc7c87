"""Reads and sets the variables of an owner: the user's module, class, function or object, or a PyTorch module."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from hostler._core.integrations.users_code import is_users_class, is_users_module, names_used_by
from hostler._core.job.target import is_users_code

Address = tuple[str, ...]  # A root's name, and the variables that lead on from it.

SCALARS = (type(None), bool, int, float, str, bytes)
CONTAINERS = (list, tuple, dict, set, deque)
_MOST_ITEMS = 16  # Of a container whose items are owners.
_OF_METRICS = ("_update_count", "_computed", "_increment_called")  # Those of TorchMetrics.
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")


def is_module(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and issubclass(type(value), torch.nn.Module)


@functools.cache
def packages_of(kind: type) -> frozenset[str]:
    """Return the packages that define a class and its bases."""
    return frozenset(str(each.__module__).partition(".")[0] for each in type.mro(kind))


def is_keras_object(value: object) -> bool:
    kind: Any = type(value)
    return not packages_of(kind).isdisjoint(("keras", "tf_keras", "tensorflow"))


def is_owner(value: Any) -> bool:
    """Tell whether a value is followed variable by variable. It goes by types alone, so that no proxy's code runs."""
    kind: Any = type(value)
    if kind is FunctionType:
        return is_users_module(str(value.__globals__.get("__name__"))) and is_users_code(value.__code__.co_filename)
    if kind in (MethodType, staticmethod, classmethod, functools.partial):
        return is_owner(value.func if kind is functools.partial else value.__func__)
    if issubclass(kind, type):
        return is_users_class(value)
    if issubclass(kind, (*SCALARS, *CONTAINERS, ModuleType)):
        return False
    if is_users_class(kind):
        return packages_of(kind).isdisjoint(("enum", "numpy", "random"))
    return f"{kind.__module__}.{kind.__name__}" in _NAMESPACES or (is_module(value) and not is_keras_object(value))


def users_method(held: Any, name: str) -> Any:
    """Return an object's method if the user has written it, as a callback's hook."""
    method = getattr(held, name, None)
    return method if is_owner(method) else None


def kind_of(owner: Any) -> object:
    """Return what another owner must have in common with this one, for its variables alone to tell them apart."""
    if type(owner) in (MethodType, functools.partial):
        return kind_of(getattr(owner, "func" if type(owner) is functools.partial else "__func__"))
    return owner.__code__ if type(owner) is FunctionType else owner if inspect.isclass(owner) else type(owner)


def owners_within(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return the owners in a short container, each with a name."""
    if not issubclass(type(value), (list, tuple, dict)) or len(value) > _MOST_ITEMS:
        return []
    items = dict.items(value) if isinstance(value, dict) else enumerate(value)
    return [(f"{name}[{key}]", each) for key, each in items if is_owner(each)]


class _Attributes:
    """Shares another object's `__dict__`."""


def beside_items(value: Any) -> _Attributes | None:
    """Return an owner of the attributes that the user's subclass of a container has beside its items."""
    kind: Any = type(value)
    if not (issubclass(kind, CONTAINERS) and kind.__dictoffset__ and is_users_class(kind)) or vars(value) is value:
        return None
    (owner := _Attributes()).__dict__ = vars(value)
    return owner


def variables_of(owner: Any, has_saved_weights: bool = False) -> Iterator[tuple[str, Any]]:
    kind: Any = type(owner)
    if kind in (MethodType, staticmethod, classmethod):
        yield from (("__func__", owner.__func__), ("__self__", getattr(owner, "__self__", None)))
    elif kind is functools.partial:
        yield from ((str(key), each) for key, each in (*enumerate((owner.func, *owner.args)), *owner.keywords.items()))
    elif kind is FunctionType:
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                yield name, cell.cell_contents
        defaults = (*(owner.__defaults__ or ()), *(owner.__kwdefaults__ or {}).values())
        yield from ((f"default {index}", each) for index, each in enumerate(defaults) if type(each) not in SCALARS)
        yield from list(vars(owner).items())
    elif issubclass(kind, type | ModuleType):
        # Python and `torch.compile` keep their own things under such names.
        yield from ((k, v) for k, v in list(vars(owner).items()) if not k.startswith("__") or type(v) is FunctionType)
        yield from ((f"base {index}", each) for index, each in enumerate(owner.__bases__ if kind is type else ()))
    else:
        yield from _of_module(owner, has_saved_weights) if is_module(owner) else _of_object(owner)
        if is_users_class(kind):
            yield "__class__", kind


def _of_object(owner: Any) -> Iterator[tuple[str, Any]]:
    kind: Any = type(owner)
    yield from list(_attributes(owner).items())
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            yield name, slot.__get__(owner)


def attributes_of(owner: Any) -> Any:
    """Return an object's attributes, quickly, since a data set may have millions of objects."""
    kind: Any = type(owner)
    return dict(_of_object(owner)) if _slots(kind) else _attributes(owner)


def _attributes(owner: Any) -> dict[str, Any]:
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else {}


@functools.cache
def _slots(kind: type) -> dict[str, Any]:
    members = (each for base in type.mro(kind) if is_users_class(base) for each in vars(base).items())
    return {name: each for name, each in members if type(each) is MemberDescriptorType}


def _of_module(owner: Any, has_saved_weights: bool) -> Iterator[tuple[str, Any]]:
    torch = sys.modules["torch"]
    for name, value in list(vars(owner).items()):
        is_own = is_users_class(type(owner)) and name not in names_used_by(torch.nn.Module)
        if not name.startswith("_") or is_own or name in _OF_METRICS:
            yield name, value
    yield from ((name, each) for name, each in owner._modules.items() if each is not None)
    for name, buffer in owner._buffers.items():
        if not has_saved_weights or name in owner._non_persistent_buffers_set:
            yield name, buffer
    for name, parameter in owner._parameters.items():
        if parameter is not None:
            if not has_saved_weights:
                yield name, parameter
            yield f"{name}.requires_grad", parameter.requires_grad


def assign(owner: Any, name: str, value: Any) -> None:
    """Set one of the `variables_of` an owner, without running the user's code."""
    kind: Any = type(owner)
    if kind is FunctionType and name in owner.__code__.co_freevars:
        owner.__closure__[owner.__code__.co_freevars.index(name)].cell_contents = value
    elif issubclass(kind, type):
        type.__setattr__(owner, name, value)
    elif name in _slots(kind):
        _slots(kind)[name].__set__(owner, value)
    elif not is_module(owner):
        _attributes(owner)[name] = value
    elif name.endswith(".requires_grad"):
        owner._parameters[name.partition(".")[0]].requires_grad_(value)
    else:
        sys.modules["torch"].nn.Module.__setattr__(owner, name, value)


def delete(owner: Any, name: str) -> None:
    if issubclass(type(owner), type):
        type.__delattr__(owner, name)
    else:
        _attributes(owner).pop(name, None)


def count_hooks(module: Any) -> int:
    """Return how many hooks the user's code, or pruning, has registered on a PyTorch module."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values())
    return sum(is_owner(each) or type(each).__module__.startswith("torch.nn.utils") for each in hooks)


def assigned_with(names: set[str], functions: Iterable[FunctionType]) -> set[str]:
    """Return all names that a function assigns, if it assigns one of these."""
    found: set[str] = set()
    for code in (each.__code__ for each in functions):
        if not names.isdisjoint((*code.co_names, *code.co_freevars)):
            stores = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
            stored = {each.argval for each in dis.get_instructions(code) if each.opname in stores}
            found |= stored if stored & names else set()
    return found


def reached_from(starts: Iterable[Any]) -> tuple[set[int], set[tuple[str, str]]]:
    """Return the ids of the owners that these objects and their code lead to, and the globals, with their modules."""
    seen, read, waiting = set[int](), set[tuple[str, str]](), [each for each in starts if is_owner(each)]
    while waiting:
        if id(owner := waiting.pop()) in seen:
            continue
        seen.add(id(owner))
        held = [value for _, value in variables_of(owner, has_saved_weights=True)]
        codes = [owner.__code__] if type(owner) is FunctionType else []
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            for name in owner.__globals__.keys() & code.co_names:
                read.add((owner.__globals__["__name__"], name))
                held.append(owner.__globals__[name])
        waiting += filter(is_owner, held)
    return seen, read
