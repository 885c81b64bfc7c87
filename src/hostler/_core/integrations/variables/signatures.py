"""Tells that a value has changed, by a checksum of all its content."""

from __future__ import annotations

import ctypes
import gc
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hostler._core.integrations.digests import digest, is_array, is_tensor
from hostler._core.integrations.variables import owners
from hostler._core.integrations.variables.owners import CONTAINERS, SCALARS
from hostler._core.integrations.variables.values import Values, is_iterator, is_library_data, is_mapped, plain_copy

_MOST_COPIED_BYTES = 1 << 16
_PART_BYTES = 1 << 27  # Of an array, which `digest` reads whole.
_MOST_BORROWED_BYTES = 1 << 30  # Of a tensor on another's memory, which may be mapped from a file.


@dataclass
class _Signature:
    checksum: int = 0
    held: list[Any] = field(default_factory=list, compare=False)  # So that their ids are not used again.

    def write(self, data: Any) -> None:
        self.checksum = zlib.crc32(data, self.checksum)


def signature(value: Any, values: Values) -> object:
    """Return something that changes when the value does."""
    if issubclass(type(value), SCALARS):
        return type(value), value if value == value else "nan"
    with suppress(Exception):  # It is a proxy, or a tensor that has no values here.
        return None if id(value) in values.apart else _Signer(values).sign(value)
    return None


class _Signer(pickle.Pickler):
    """Pickles into a checksum, which goes through built-in containers at C's speed. Nothing loads such a pickle."""

    def __init__(self, values: Values, is_in_library: bool = False) -> None:
        self._signature = _Signature()
        super().__init__(self._signature, protocol=5)
        self._values, self._is_in_library = values, is_in_library
        self._readers: dict[type, Callable[[Any], Any]] = {}

    def sign(self, value: Any) -> _Signature:
        self.dump(value)
        return self._signature

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is tuple:
            return NotImplemented
        if id(value) in self._values.apart:
            return tuple, (), id(value)
        if kind not in self._readers:
            self._readers[kind] = self._reader_for(value)
        state = self._readers[kind](value)
        return state if state is NotImplemented else (tuple, (), state)

    def _reader_for(self, value: Any) -> Callable[[Any], Any]:
        kind: Any = type(value)
        if issubclass(kind, CONTAINERS):
            return list if issubclass(kind, tuple) else plain_copy
        if is_tensor(value):
            return _of_tensor
        if is_array(value):
            return self._of_array
        if self._values.content(value) is not value:
            return self._values.content
        if is_library_data(kind):
            return self._of_library_data
        if owners.is_module(value) and owners.is_owner(value):
            return lambda each: list(owners.variables_of(each))
        if (owners.is_owner(value) and not callable(value)) or kind.__module__ == "collections":
            return owners.attributes_of
        return self._identity

    def _identity(self, value: Any) -> Any:
        if self._is_in_library:  # It may have been made for this pickle.
            return type(value).__name__
        self._signature.held.append(value)
        return id(value), _position(value) if is_iterator(value) else None

    def _of_array(self, array: Any) -> Any:
        if is_mapped(array):  # The file keeps its changes.
            return self._identity(array)
        if array.dtype.hasobject:
            return array.tolist()
        if array.nbytes <= _MOST_COPIED_BYTES:
            return array.shape, zlib.crc32(array.tobytes())
        rows = max(len(array) * _PART_BYTES // array.nbytes, 1)
        return [digest(array[start : start + rows]) for start in range(0, len(array), rows)]

    def _of_library_data(self, value: Any) -> Any:
        if (column := getattr(value, "__dict__", {}).get("_pa_array")) is not None:  # A change replaces it.
            self._signature.held.append(column)
            return id(column)
        if self._is_in_library:
            return NotImplemented
        inner = _Signer(self._values, is_in_library=True).sign(value)
        self._signature.held += inner.held
        return inner.checksum


def _of_tensor(tensor: Any) -> Any:
    """Read its values, since its count of changes misses those made through `.data`."""
    if type(tensor).__name__ == "DTensor" or type(tensor).__name__.startswith("Uninitialized") or tensor.is_sparse:
        return None
    is_plain = type(tensor).__name__ in ("Tensor", "Parameter") and tensor.is_cpu and not tensor.is_quantized
    if is_plain and tensor.nbytes <= _MOST_COPIED_BYTES and tensor.is_contiguous() and tensor.data_ptr():
        return tuple(tensor.shape), zlib.crc32(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
    if is_plain and tensor.nbytes > _MOST_BORROWED_BYTES and not tensor.untyped_storage().resizable():
        return digest(tensor.detach().reshape(-1)[:: tensor.numel() // 4096 | 1])
    return digest(tensor)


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
