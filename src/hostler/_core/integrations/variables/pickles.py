"""Pickles variables one by one, so that one may fail alone, while an object that several hold stays one object."""

from __future__ import annotations

import dataclasses
import functools
import io
import marshal
import math
import mmap
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from hostler._core.integrations.digests import is_array, is_tensor
from hostler._core.integrations.pickling import Pickler
from hostler._core.integrations.users_code import is_users_class
from hostler._core.integrations.variables import owners, values
from hostler._core.integrations.variables.owners import SCALARS, Address

# An object that each attempt has, or a tensor on its memory; or else one by its number in a variable's pickle.
Reference = tuple[Address, "str | int"]

_ITSELF, _DETACHED = "itself", "detached"
_DATA_PACKAGES = {
    *("builtins", "collections", "copyreg", "types", "functools", "itertools", "typing", "abc", "argparse", "array"),
    *("random", "pathlib", "datetime", "decimal", "fractions", "enum", "numpy", "jax", "jaxlib", "pandas", "scipy"),
    *("pyarrow", "polars", "pytz", "zoneinfo", "dateutil", "sklearn", "PIL"),
}
_OTHER_DATA = ("BytesIO", "EagerTensor", "EvalPrediction", "BatchEncoding")
_TORCH_DATA = ("Tensor", "Parameter", "Storage", "Generator", "Size", "dtype", "device", "layout")


class TooLargeError(Exception):
    """A pickle has grown past its limit."""


class Writer:
    """Pickles the variables of one save. It only refers to the `lasting` objects, which the next attempt has too."""

    def __init__(self, lasting: Mapping[Address, Any]) -> None:
        self._known: dict[object, Reference] = {}
        self._held: list[Any] = []  # So that their ids are not used again.
        for address, each in lasting.items():
            self._known.setdefault(id(each), (address, _ITSELF))
            # A `state_dict` has other tensors on the same memory.
            if is_tensor(each) and (memory := _memory_of(each)):
                self._known.setdefault(memory, (address, _DETACHED))

    def is_first_address(self, address: Address, value: Any) -> bool:
        return self._known.get(id(value)) == (address, _ITSELF)

    def dumps(self, value: Any, most_bytes: float, *, is_content: bool, address: Address | None = None) -> bytes:
        """Pickle a value, or the content of a lasting object. With an `address`, later pickles may refer to this."""

        def reference(each: Any) -> Reference | None:
            if type(each) in SCALARS or (is_content and each is value):
                return None
            return self._known.get(id(each)) or (self._known.get(_memory_of(each)) if is_tensor(each) else None)

        kind = type("Pickler", (_DataPickler,), {"persistent_id": staticmethod(reference), "known": self._known})
        (pickler := kind(buffer := _Bounded(most_bytes))).dump(value)
        for identity, (number, each) in pickler.memo.copy().items():
            is_shared = type(each) not in (*SCALARS, tuple) and not _is_named(type(each))
            if address and is_shared and not (is_content and each is value):
                self._known.setdefault(identity, (address, number))
                self._held.append(each)
        return buffer.getvalue()

    def can_dump(self, value: Any) -> bool:
        with suppress(Exception):
            return bool(self.dumps(value, math.inf, is_content=False))
        return False


class Reader:
    """Loads what a `Writer` has pickled. `lasting` returns this attempt's object at an address."""

    def __init__(self, pickles: Mapping[Address, bytes], lasting: Callable[[Address], Any]) -> None:
        self._pickles, self._lasting = pickles, lasting
        self._loaded: dict[Address, tuple[Any, dict[int, Any]]] = {}  # Each value, and the objects in it.

    def load(self, address: Address) -> Any:
        if address not in self._loaded:
            kind = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(self._referred)})
            unpickler = kind(io.BytesIO(self._pickles[address]))
            self._loaded[address] = unpickler.load(), unpickler.memo.copy()
        return self._loaded[address][0]

    def _referred(self, reference: Reference) -> Any:
        address, how = reference
        if isinstance(how, str):
            return self._lasting(address).detach() if how == _DETACHED else self._lasting(address)
        self.load(address)
        return self._loaded[address][1][how]


def _is_named(kind: type) -> bool:
    """Tell whether its objects are pickled by name: classes, and the functions of Python, C and Cython."""
    return issubclass(kind, type) or kind is FunctionType or kind.__name__.endswith("_function_or_method")


def _memory_of(tensor: Any) -> object:
    with suppress(RuntimeError):  # It is sparse.
        if type(tensor).__name__ in ("Tensor", "Parameter") and tensor.data_ptr():
            return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return None


class _Bounded(io.BytesIO):
    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most_bytes:
            raise TooLargeError
        return super().write(data)


class _DataPickler(Pickler):
    """Refuses all but data and models. A copy of a file, a logger or a trainer could not stand for the original."""

    has_met_model = False  # Its parts may be of any library, as a config is.
    known: Mapping[object, Reference]

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is FunctionType and "<" in value.__qualname__ and not value.__closure__ and owners.is_owner(value):
            return rebuild_function, (marshal.dumps(value.__code__), value.__module__, value.__defaults__)
        if is_array(value) and values.is_mapped(value):
            if type(value.base) is mmap.mmap and getattr(value, "filename", None) and value.mode != "c":
                order, mode = "C" if value.flags.c_contiguous else "F", "r" if value.mode == "r" else "r+"
                return kind, (value.filename, value.dtype, mode, value.offset, value.shape, order)
            if value.flags.writeable:  # A copy would not write to the file.
                raise pickle.PicklingError(kind.__name__)
        if variables := values.keras_variables(value):
            return self._reduce_keras_object(value, variables)
        self.has_met_model |= owners.is_module(value)
        if not _is_named(kind) and not self._is_data(kind):
            raise pickle.PicklingError(kind.__name__)
        return super().reducer_override(value)

    def _reduce_keras_object(self, value: Any, variables: list[Any]) -> Any:
        if any(id(each) in self.known for each in variables):  # A copy would not share them.
            raise pickle.PicklingError(type(value).__name__)
        if value is variables[0] and type(value).__module__.startswith("keras"):
            return functools.partial(sys.modules["keras"].Variable, dtype=value.dtype, trainable=value.trainable), (
                value.numpy(),
            )
        return NotImplemented

    def _is_data(self, kind: type) -> bool:
        if kind.__name__ in _OTHER_DATA:
            return True
        libraries = {each for each in type.mro(kind) if not is_users_class(each)}
        packages = {each.__module__.partition(".")[0] for each in libraries} - _DATA_PACKAGES
        if kind.__name__ == "DTensor" or not packages.isdisjoint(("keras", "tf_keras", "tensorflow", "hostler")):
            return False
        is_optimizer = any(each.__module__.startswith("torch.optim") for each in libraries)
        is_torch_data = packages == {"torch"} and (kind.__name__.endswith(_TORCH_DATA) or is_optimizer)
        is_record = issubclass(kind, tuple | dict) or dataclasses.is_dataclass(kind)  # Such as a model's output.
        return not packages or is_torch_data or is_record or self.has_met_model


def rebuild_function(code: bytes, module: str, defaults: tuple[Any, ...] | None) -> FunctionType:
    """Return a function that has no name to be found by, such as a `defaultdict`'s lambda. Checkpoints name this."""
    return FunctionType(marshal.loads(code), vars(sys.modules[module]), None, defaults)
