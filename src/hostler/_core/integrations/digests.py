"""Digests of weights, examples and other values, which agree between processes and take little time."""

from __future__ import annotations

import hashlib
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

_SAMPLES = 256
_MOST_DEPTH = 6


def digest(value: object) -> str:
    """Return a digest of a value's content. Of a long list it covers samples, and of an unknown object the type."""
    hashed = hashlib.sha256()
    for part in _parts(value, 0):
        hashed.update(part if isinstance(part, bytes) else repr(part).encode(errors="replace"))
    return hashed.hexdigest()[:12]


def spread(length: int, most: int = _SAMPLES) -> list[int]:
    """Return up to `most` indices, evenly spread, with the first and the last."""
    return list(range(length)) if length <= most else [(length - 1) * each // (most - 1) for each in range(most)]


def is_tensor(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return (numpy := sys.modules.get("numpy")) is not None and isinstance(value, numpy.ndarray | numpy.generic)


def _parts(value: Any, depth: int) -> Iterator[object]:
    if value is None or isinstance(value, bool | int | float | str | bytes):
        yield value
    elif is_tensor(value):
        yield from _tensor_parts(value)
    elif depth > _MOST_DEPTH:
        yield type(value).__name__
    elif isinstance(value, Mapping):
        yield len(value)
        for key in sorted(islice(value, _SAMPLES), key=repr):  # Their order may come from a set's.
            yield from _parts((key, value[key]), depth + 1)
    elif isinstance(value, list | tuple | deque):
        yield len(value)
        for index in spread(len(value)):
            yield from _parts(value[index], depth + 1)
    elif isinstance(value, set | frozenset):
        yield len(value), sorted(map(digest, value)) if len(value) <= _SAMPLES else None
    elif hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        with suppress(TypeError, ValueError, RuntimeError, NotImplementedError):  # It has no values to give.
            yield from _array_parts(sys.modules["numpy"].asarray(value), depth)
    else:
        yield type(value).__name__


def _array_parts(array: Any, depth: int) -> Iterator[object]:
    numpy = sys.modules["numpy"]
    yield array.shape, str(array.dtype)
    samples = array.flat[spread(array.size)] if array.size else array.ravel()
    if array.dtype.hasobject:
        yield from _parts(samples.tolist(), depth + 1)
        return
    yield samples.tobytes()
    # A large one may be mapped from a file, and reading all of that would take minutes.
    if 0 < array.nbytes <= 1 << 28:
        raw = numpy.ascontiguousarray(array).reshape(-1).view("uint8")
        yield int(raw[: len(raw) // 4 * 4].view("uint32").sum(dtype="uint32"))


def _tensor_parts(tensor: Any) -> Iterator[object]:
    """Cover every bit by a sum of whole numbers, which needs no copy, and is the same on every device."""
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return
    tensor = getattr(tensor, "ds_tensor", tensor)  # This rank's part, under DeepSpeed and as a DTensor.
    tensor = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
    yield tuple(tensor.shape), str(tensor.dtype)
    is_ordinary = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not is_ordinary or tensor.is_meta or not tensor.numel() or not tensor.untyped_storage().size():
        return
    raw = tensor.reshape(-1).contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if len(raw) < 2048:  # All of it, as of one example's tokens.
        yield bytes(raw.tolist())
        return
    yield raw[:: len(raw) // 1024 | 1].tolist()
    if raw.storage_offset() % 4:
        raw = raw.clone()
    if len(raw) >= 4:
        yield int(raw[: len(raw) // 4 * 4].view(torch.int32).sum(dtype=torch.int32))
