"""Saves and restores what a training changes in callbacks, models and metrics, and their libraries do not save.

Examples are the patience of early stopping, a metric's best value so far, and a layer that has been unfrozen. Only
plain data is kept, and only if it has changed since the training began: what the set-up made, such as a folder's name
or the time of the start, belongs to the attempt.
"""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from hostler._core.integrations import generators
from hostler._core.integrations.digests import digest, is_array, is_tensor
from hostler._core.integrations.pickling import Pickler
from hostler._core.job.target import is_users_code

Address = tuple[str, ...]  # A root's name, and the attributes that lead on from it.
Root = tuple[str, Any, Collection[str]]  # A name, an object, and its attributes to leave alone.

_MOST_DEPTH, _MOST_ITEMS = 3, 16
_SCALARS = (type(None), bool, int, float, str, bytes)
_CONTAINERS = (list, tuple, dict, set, deque)
_PLAIN_PACKAGES = ("builtins", "collections", "numpy", "random", "argparse", "types", "jax")
_LIBRARIES = ("hostler", "torch", "transformers", "accelerate", "deepspeed", "lightning", "pytorch_lightning", "keras")
_PREFIXES = (f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/")  # A quick way to rule out thousands of modules.
_SMALL = 4096  # Elements.


class Attributes:
    """Follows the attributes of some objects, and of the user's objects and the PyTorch modules that those hold.

    The weights of `model` are left to the library's checkpoint.
    """

    def __init__(self, roots: Callable[[], Iterable[Root]], model: Any = None) -> None:
        self._roots, self._model = roots, model
        self._at_start: dict[Address, object] | None = None
        self._restored: set[Address] = set()

    def start(self) -> None:
        """Note the values as the training begins, after the code's own hooks for that."""
        self._at_start = {address: _signature(value) for address, _, value in self._walk()}

    def changes(self) -> dict[Address, bytes]:
        found = {}
        for address, _, value in self._walk() if self._at_start is not None else ():
            assert self._at_start is not None
            if address in self._restored or self._at_start.get(address, self) != _signature(value):
                with suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
                    found[address] = _dumps(value)
        return found

    def restore(self, changes: Mapping[Address, bytes], root: str | None = None) -> None:
        """Restore what `changes` returned: all of it, or what lies in one root."""
        wanted = {address: value for address, value in changes.items() if root in (None, address[0])}
        owners: dict[Address, Any] = {}
        for _ in self._walk(owners) if wanted else ():
            pass
        for address, pickled in wanted.items():
            if (owner := owners.get(address[:-1])) is not None:
                _assign(owner, address[-1], pickle.loads(pickled))
                self._restored.add(address)

    def _walk(self, owners: dict[Address, Any] | None = None) -> Iterator[tuple[Address, Any, Any]]:
        """Yield each attribute's address, owner and value. Fill `owners` with the objects on the way."""
        roots = [each for each in self._roots() if each[1] is not None]
        seen = {id(owner) for _, owner, _ in roots}
        saved = {id(each) for each in self._model.modules()} if self._model is not None else set()
        queue = deque[tuple[Address, Any, Collection[str], int]](((name,), one, left, 0) for name, one, left in roots)
        while queue:
            address, owner, left_alone, depth = queue.popleft()
            if owners is not None:
                owners[address] = owner
            for name, value in _attributes(owner, has_saved_weights=id(owner) in saved):
                if name in left_alone:
                    continue
                inner = _inner_objects(name, value)
                if not inner:
                    yield (*address, name), owner, value
                for label, each in inner:
                    if id(each) not in seen and (depth < _MOST_DEPTH or _is_module(each)):
                        seen.add(id(each))
                        queue.append(((*address, label), each, (), depth + (not _is_module(each))))


@functools.cache
def names_used_by(kind: type) -> frozenset[str]:
    """Return the names that a library's class and its bases use, among them all attributes that are its own."""
    names: set[str] = set()
    for member in (each for base in kind.__mro__ for each in vars(base).values()):
        function = inspect.unwrap(member) if inspect.isfunction(member) else getattr(member, "fset", None)
        names.update(getattr(getattr(function, "__code__", None), "co_names", ()))
    return frozenset(names)


def is_users_class(kind: type) -> bool:
    return _is_users_module(kind.__module__)


def users_globals() -> dict[str, dict[str, Any]]:
    """Return the variables of each of the user's modules."""
    spaces = {name: vars(each) for name, each in list(sys.modules.items()) if type(each) is type(sys)}
    outside = (name for name, each in spaces.items() if not str(each.get("__file__")).startswith(_PREFIXES))
    return {name: spaces[name] for name in outside if _is_users_module(name)}


@functools.cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    is_library = name.partition(".")[0] in _LIBRARIES  # Also if it is installed from a clone.
    return name == "__main__" or (bool(file) and is_users_code(str(file)) and not is_library)


def numbered(callbacks: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Name each callback by its class, so that adding one of another class does not rename it."""
    counts: dict[str, int] = {}
    for each in callbacks:
        name = type(each).__name__
        counts[name] = counts.get(name, 0) + 1
        yield f"{name}-{counts[name]}", each


def _is_module(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def _is_followed(value: object) -> bool:
    if isinstance(value, (*_SCALARS, *_CONTAINERS, type)):
        return False
    return _is_module(value) or (is_users_class(type(value)) and hasattr(value, "__dict__"))


def _inner_objects(name: str, value: Any) -> list[tuple[str, Any]]:
    if _is_followed(value):
        return [(name, value)]
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key}]", each) for key, each in items if _is_followed(each)]
    return []


def _attributes(owner: Any, has_saved_weights: bool) -> Iterator[tuple[str, Any]]:
    if not _is_module(owner):
        yield from list(vars(owner).items())
        return
    is_metric = hasattr(owner, "_update_count")
    for name, value in list(vars(owner).items()):
        is_own = is_users_class(type(owner)) and name not in names_used_by(sys.modules["torch"].nn.Module)
        if not name.startswith("_") or is_own or (is_metric and name in ("_update_count", "_computed")):
            yield name, value
    yield from ((name, each) for name, each in owner._modules.items() if each is not None)
    for name, buffer in owner._buffers.items():
        if not has_saved_weights or name in owner._non_persistent_buffers_set:
            yield name, buffer
    for name, parameter in owner._parameters.items():
        if parameter is not None:
            yield f"{name}.requires_grad", parameter.requires_grad
            if not has_saved_weights and not sys.modules["torch"].nn.parameter.is_lazy(parameter):
                yield f"{name}.data", parameter.detach()


def _signature(value: Any, depth: int = 0) -> object:
    """Return something that changes when the value does, without reading all of a large one."""
    if isinstance(value, _SCALARS):
        return value if value == value else "nan"
    if is_tensor(value):
        if sys.modules["torch"].nn.parameter.is_lazy(value):
            return None
        # Not by the count of its changes, which misses those made through `.data`.
        flat = value.detach().reshape(-1) if type(value).__name__ == "Tensor" and not value.is_sparse else None
        return None if flat is None else digest(flat[:: len(flat) // _SMALL | 1])
    if is_array(value):
        return digest(value.flat[:: value.size // _SMALL | 1])
    if isinstance(value, _CONTAINERS):
        ends = list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
        if isinstance(value, list | deque) and value:
            ends.append(value[-1])
        return len(value), [_signature(each, depth + 1) for each in ends] if depth < _MOST_DEPTH else None
    return digest(generators.state_of(value))


class _PlainPickler(Pickler):
    """Refuses all but data. A copy of a file, a logger or a parameter could not stand for the original."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_named = isinstance(value, type) or inspect.isroutine(value)
        is_torch_data = kind.__module__.startswith("torch") and kind.__name__.endswith(
            ("Tensor", "Storage", "Generator", "Size", "dtype", "device")
        )
        if is_named or is_torch_data or kind.__module__.partition(".")[0] in _PLAIN_PACKAGES:
            return super().reducer_override(value)
        raise pickle.PicklingError(kind.__name__)


def _dumps(value: Any) -> bytes:
    if inspect.isroutine(value) or type(value).__name__ == "DTensor":
        raise pickle.PicklingError(type(value).__name__)
    return _PlainPickler.dumps(value)


def _assign(owner: Any, name: str, value: Any) -> None:
    """Change containers and generators in place, since the code may know them by other names too."""
    parameter, _, part = name.partition(".")
    current = vars(owner).get(name)
    if part == "data":
        owner._parameters[parameter].data.copy_(value)
    elif part:
        owner._parameters[parameter].requires_grad_(value)
    elif _is_module(owner) and name in owner._buffers:
        owner._buffers[name] = value
    elif type(current) is not type(value):
        vars(owner)[name] = value
    elif isinstance(current, list | deque):
        current.clear()
        current.extend(value)
    elif isinstance(current, dict | set):
        current.clear()
        current.update(value)
    elif generators.state_of(current) is None:
        vars(owner)[name] = value
    else:
        generators.set_state(current, generators.state_of(value))
