"""The kinds of a variable's value, reading its content, and putting saved content into it."""

from __future__ import annotations

import mmap
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Container, Iterator
from types import GeneratorType
from typing import Any

from hostler._core.integrations import generators
from hostler._core.integrations.digests import is_array, is_tensor
from hostler._core.integrations.users_code import is_users_class
from hostler._core.integrations.variables import owners
from hostler._core.integrations.variables.owners import CONTAINERS, is_keras_object, packages_of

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


def is_library_data(kind: type) -> bool:
    """Tell whether its objects are like a table, a sparse matrix or an estimator: data that changes in place."""
    return kind.__module__.startswith(("pandas", "scipy.sparse", "sklearn"))


def is_mapped(array: Any) -> bool:
    """Tell whether an array's memory is a file's."""
    while is_array(array):
        array = array.base
    return isinstance(array.obj if isinstance(array, memoryview) else array, mmap.mmap)


class Values:
    """Reads and sets the content of values. `apart` has the ids of those that are saved in another way."""

    def __init__(self, apart: Container[int]) -> None:
        self.apart = apart

    def content(self, value: Any) -> Any:
        """Return the data from which `refill` can restore a value. For most that is the value itself."""
        if (state := generators.state_of(value)) is not None:
            return state
        if has_state_dict(value):
            return value.state_dict()
        if variables := self._keras_variables(value):
            # An optimizer makes its variables at its first step, for the weights that it is then given.
            trained = value._trainable_variables if _is_keras_optimizer(value) else ()
            return list(trained), [each.numpy() for each in variables]
        return value

    def refill(self, value: Any, content: Any) -> bool:
        """Change a value in place, since the code may know it by other names too. Return whether that is possible."""
        if generators.state_of(value) is not None:
            generators.set_state(value, content)
        elif has_state_dict(value):
            value.load_state_dict(content)
        elif self._keras_variables(value):
            trained, arrays = content
            if trained and not value.built:
                value.build(trained)
            for variable, saved in zip(self._keras_variables(value), arrays, strict=True):
                variable.assign(saved)
        elif isinstance(value, list | deque | bytearray | UserList):
            value.clear()
            value.extend(content)
        elif isinstance(value, dict | set | UserDict):
            value.clear()
            value.update(content)
        elif is_tensor(value) and is_tensor(content):
            if (value.shape, value.dtype) != (content.shape, content.dtype):
                value.data = content
            elif 0 not in value.stride():  # Else it repeats another tensor's elements.
                value.data.copy_(content)
        elif is_array(value) and is_array(content) and value.shape == content.shape and value.flags.writeable:
            value[...] = content
        elif type(content) is type(value) and is_library_data(type(value)) and hasattr(value, "__dict__"):
            value.__setstate__(content.__getstate__()) if hasattr(value, "iloc") else vars(value).update(vars(content))
        else:
            return False
        return True

    def _keras_variables(self, value: Any) -> list[Any]:
        """The trained model's are in Keras's checkpoint."""
        return [each for each in keras_variables(value) if id(each) not in self.apart]


def keras_variables(value: Any) -> list[Any]:
    """Return those of a layer, a metric, an optimizer or a seed generator, or the variable itself."""
    kind = type(value)
    if not is_keras_object(value):
        return []
    if hasattr(kind, "get_weights") or hasattr(kind, "update_state") or _is_keras_optimizer(value):
        return list(value.variables)
    return [value.state] if kind.__name__ == "SeedGenerator" else [value] if hasattr(kind, "assign") else []


def _is_keras_optimizer(value: Any) -> bool:
    return is_keras_object(value) and hasattr(type(value), "apply_gradients")


def plain_copy(value: Any) -> Any:
    """Return a container's items in a built-in one, and a parameter's values in a tensor."""
    if isinstance(value, dict):
        return dict(OrderedDict.items(value) if isinstance(value, OrderedDict) else dict.items(value))
    if isinstance(value, list | deque | set):
        return list(value)
    return value.detach() if is_tensor(value) else value
