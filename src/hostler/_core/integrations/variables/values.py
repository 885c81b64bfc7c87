"""What is done with a variable's value: telling that it has changed, and putting saved content into it."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Container, Iterator
from itertools import islice
from types import GeneratorType
from typing import Any

from hostler._core.integrations import generators
from hostler._core.integrations.digests import digest, is_array, is_tensor, spread
from hostler._core.integrations.users_code import is_users_class
from hostler._core.integrations.variables import owners
from hostler._core.integrations.variables.owners import CONTAINERS, SCALARS, is_keras_object, packages_of

_MOST_DEPTH = 4
_SAMPLES = 32  # Of a container's items. Of a dict's at the top, eight times as many.
_MOST_SCALARS = 100_000  # A container of up to so many is compared whole.
_MOST_ELEMENTS = 1 << 22  # So is an array.
# Their objects with a `state_dict` are in the library's checkpoint, or need all ranks to give one.
_TRAINERS = ("transformers", "accelerate", "deepspeed", "lightning", "pytorch_lightning", "lightning_fabric")


def has_state_dict(value: Any) -> bool:
    """Tell whether it is like an optimizer, a scheduler or a moving average of weights."""
    kind: Any = type(value)
    if not hasattr(kind, "load_state_dict") or not hasattr(kind, "state_dict") or hasattr(kind, "__iter__"):
        return False
    if is_users_class(kind):
        return any(each.__module__.startswith("torch.optim") for each in type.mro(kind))
    is_shared = kind.__module__.startswith("torch.distributed") or not packages_of(kind).isdisjoint(_TRAINERS)
    return not is_shared and not owners.is_module(value)


def is_data(value: Any) -> bool:
    """Tell whether it is a container, an array or a table."""
    return issubclass(type(value), CONTAINERS) or hasattr(type(value), "shape")


def is_iterator(value: Any) -> bool:
    """Tell whether it is one of Python's iterators or a `DataLoader`'s, and may have items left."""
    kind = type(value)
    is_known = kind.__module__ in ("builtins", "itertools") or kind.__name__.endswith("DataLoaderIter")
    return is_known and issubclass(kind, Iterator) and not (kind is GeneratorType and value.gi_frame is None)


class Values:
    """Reads and sets the content of values. `apart` has the ids of those that are saved in another way."""

    def __init__(self, apart: Container[int]) -> None:
        self._apart = apart

    def signature(self, value: Any, depth: int = 0) -> object:
        """Return something that changes when the value does, without reading all of a large one."""
        kind: Any = type(value)
        if issubclass(kind, SCALARS):
            return kind, value if value == value else "nan"
        if depth > _MOST_DEPTH or (depth and id(value) in self._apart):
            return kind
        if issubclass(kind, CONTAINERS):
            return len(value), self._items_signature(value, depth)
        if is_tensor(value):
            if sys.modules["torch"].nn.parameter.is_lazy(value) or kind.__name__ == "DTensor" or value.is_sparse:
                return None
            # Not by the count of its changes, which misses those made through `.data`.
            return digest(value if value.numel() <= _MOST_ELEMENTS else value.detach().reshape(-1)[:: _stride(value)])
        if is_array(value):
            return digest(value if value.size <= _MOST_ELEMENTS else value.flat[:: _stride(value)])
        if (content := self.content(value)) is not value:
            return self.signature(content, depth)
        if "pandas" in packages_of(kind) and hasattr(kind, "iloc"):
            return value.shape, digest(value.iloc[spread(len(value))])
        if owners.is_owner(value) and not callable(value):
            return [(name, self.signature(each, depth + 1)) for name, each in owners.variables_of(value, True)]
        return _Same(value), self.signature(_position(value), depth + 1) if is_iterator(value) else None

    def _items_signature(self, value: Any, depth: int) -> object:
        items = dict.values(value) if isinstance(value, dict) else value
        if len(value) <= (_SAMPLES if depth else _MOST_SCALARS) and set(map(type, items)) <= set(SCALARS):
            return list(dict.items(value) if isinstance(value, dict) else value)
        if isinstance(value, dict):
            samples = list(islice(dict.items(value), _SAMPLES if depth else 8 * _SAMPLES))
            return [(self.signature(key, _MOST_DEPTH), self.signature(each, depth + 1)) for key, each in samples]
        samples = (
            [*islice(value, _SAMPLES)] if isinstance(value, set) else [value[i] for i in spread(len(value), _SAMPLES)]
        )
        return [self.signature(each, depth + 1) for each in samples]

    def content(self, value: Any) -> Any:
        """Return the data from which `refill` can restore a value. For most that is the value itself."""
        if (state := generators.state_of(value)) is not None:
            return state
        if has_state_dict(value):
            return value.state_dict()
        if variables := self._keras_variables(value):
            return [each.numpy() for each in variables]
        return value

    def refill(self, value: Any, content: Any) -> bool:
        """Change a value in place, since the code may know it by other names too. Return whether that is possible."""
        if generators.state_of(value) is not None:
            generators.set_state(value, content)
        elif has_state_dict(value):
            value.load_state_dict(content)
        elif variables := self._keras_variables(value):
            for variable, saved in zip(variables, content, strict=True):
                variable.assign(saved)
        elif isinstance(value, list | deque):
            value.clear()
            value.extend(content)
        elif isinstance(value, dict | set):
            value.clear()
            value.update(content)
        elif is_tensor(value) and is_tensor(content):
            if (value.shape, value.dtype) != (content.shape, content.dtype):
                value.data = content
            elif 0 not in value.stride():  # Else it repeats another tensor's elements.
                value.data.copy_(content)
        elif is_array(value) and is_array(content) and value.shape == content.shape and value.flags.writeable:
            value[...] = content
        else:
            return False
        return True

    def _keras_variables(self, value: Any) -> list[Any]:
        """Return those of a layer, or the variable itself. The trained model's are in Keras's checkpoint."""
        if not is_keras_object(value):
            return []
        is_layer = hasattr(type(value), "get_weights")
        found = value.variables if is_layer else [value] if hasattr(type(value), "assign") else []
        return [each for each in found if id(each) not in self._apart]


class _Same:
    """Equals what holds the same object. Holding it keeps its id from being used again."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def _stride(value: Any) -> int:
    return int(value.numel() if is_tensor(value) else value.size) // 4096 | 1


def _position(iterator: Any) -> Any:
    """Return what shows how far an iterator has come."""
    if frame := getattr(iterator, "gi_frame", None):
        return [frame.f_lasti, *frame.f_locals.values(), *_referents(iterator)]
    if hasattr(iterator, "_num_yielded"):
        return iterator._num_yielded
    if type(iterator).__name__ == "count":
        return repr(iterator)
    return iterator.__length_hint__() if hasattr(iterator, "__length_hint__") else _referents(iterator)


def _referents(iterator: Any) -> list[Any]:
    """Return the iterators, and the lists or tuples of them, that this one takes its items from."""
    return [each for each in gc.get_referents(iterator) if type(each) in (list, tuple) or is_iterator(each)]


def plain_copy(value: Any) -> Any:
    """Return a container's items in a built-in one, and a parameter's values in a tensor."""
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, list | deque | set):
        return list(value)
    return value.detach() if is_tensor(value) else value
