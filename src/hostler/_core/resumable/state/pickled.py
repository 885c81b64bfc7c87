"""The objects that are pickled whole and not walked: long containers and texts, tables, images and figures."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, cast

from hostler._core.integrations.pickling import Pickler
from hostler._core.resumable.rewriting import is_users
from hostler._core.resumable.state.memory import LARGE_BYTES

LONG = 1000  # Items of a container.
LEAST_ID = 2**40  # A smaller number that equals an object's address does so by chance.
_SAMPLES = 8
_MOST_SECONDS = 60  # Items that share their parts may take for ever to pickle without a memo.


class NotPlainError(Exception):
    """Pickling would lose something of it: the identity of weights, shared memory, or what `__getstate__` omits."""


@functools.cache
def _has_own_way(kind: Any) -> bool:
    methods = (getattr(kind, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    return any(is_users(each.__code__.co_filename) for each in methods if isinstance(each, FunctionType))


class _Pickler(Pickler):
    def __init__(self, file: Any, is_in_graph: Callable[[Any], bool] | None = None) -> None:
        super().__init__(file, protocol=5)
        self._is_in_graph, self._torch = is_in_graph, sys.modules["torch"]
        self._views = (self._torch.Tensor, getattr(sys.modules.get("numpy"), "ndarray", self._torch.Tensor))

    def reducer_override(self, value: Any) -> Any:
        nn, kind = self._torch.nn, cast("Any", type(value))
        if isinstance(value, nn.Parameter | nn.Module | self._torch.optim.Optimizer) or _has_own_way(kind):
            raise NotPlainError
        if (
            self._is_in_graph
            and kind in self._views
            and getattr(value, "layout", self._torch.strided) == self._torch.strided
            and self._is_in_graph(value)
        ):
            raise NotPlainError
        if kind is self._torch.Tensor and value.requires_grad:
            if value.is_leaf:
                raise NotPlainError
            return without_history, (value.detach(),)
        return super().reducer_override(value)


on_lost: Callable[[str], None] = print  # It is told what the code uses that could not be restored, and does not return.


def without_history(value: Any, name: str = "a tensor") -> Any:
    """Return a copy that needs gradients, as the original did, and that ends the run if they are computed."""
    with sys.modules["torch"].enable_grad():
        value.requires_grad_().register_hook(lambda _: on_lost(f"the autograd graph of {name}"))
        return value.clone()


class _Checksum:
    def __init__(self) -> None:
        self.value, self.size, self._deadline = 0, 0, time.monotonic() + _MOST_SECONDS

    def write(self, data: Any) -> None:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.value, self.size = zlib.crc32(data, self.value), self.size + len(data)
        if time.monotonic() > self._deadline:
            raise TimeoutError


def _summed(value: Any) -> _Checksum:
    pickler = _Pickler(checksum := _Checksum())
    pickler.fast = True  # With a memo, equal values give other bytes if they share their strings otherwise.
    pickler.dump(value)
    return checksum


def _samples(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | str | bytes):
        return list(value[:: len(value) // _SAMPLES or 1])
    items: Any = value.items() if isinstance(value, Mapping) else value
    last = () if isinstance(value, set | frozenset) else reversed(items)
    return [*itertools.islice(items, _SAMPLES // 2), *itertools.islice(last, _SAMPLES // 2)]


def is_refilled(value: Any) -> bool:
    """Tell whether it is a container of which only the items are pickled, so that it keeps its identity."""
    return isinstance(value, list | dict | set | deque)


def is_plain(container: Any) -> bool:
    """Tell from samples whether a long container can be pickled."""
    try:
        _Pickler(_Checksum()).dump(_samples(container))
    except Exception:
        return False
    first = next(iter(container))
    return not (
        isinstance(container, dict | set) and type(first) is int and LEAST_ID <= first < 2**48 and not first % 16
    )


def signature(value: Any) -> str | None:
    """Return a digest that takes little time, or None if the value can have none."""
    try:
        if type(value).__module__ in ("builtins", "collections"):
            return f"{type(value).__name__}-{len(value)}-{_summed(_samples(value)).value:08x}"
        return f"{type(value).__name__}-{value.shape}-{getattr(value, '_fingerprint', '')}"
    except Exception:
        return None


def digest(value: Any) -> str | None:
    """Return a digest of all of a large value. A small one has none, since it is simply saved."""
    try:
        summed = _summed(value)
    except Exception:  # Also if the training has just changed its length.
        return None
    return f"{signature(value)}-{summed.value:08x}" if summed.size >= LARGE_BYTES else None


def ids_within(value: Any) -> set[int]:
    (pickler := _Pickler(_Checksum())).dump(value)
    return set(pickler.memo.copy())


def dumps(values: Any, nodes: Mapping[int, int], is_in_graph: Callable[[Any], bool] | None = None) -> bytes:
    """Pickle the values. Of an object that is among the nodes, by its id, only its index is written."""
    own = {"persistent_id": staticmethod(lambda each: nodes.get(id(each)))} if nodes else {}
    type("Pickler", (_Pickler,), own)(buffer := io.BytesIO(), is_in_graph).dump(values)
    return buffer.getvalue()


def loads(data: bytes, node: Callable[[int], Any]) -> Any:
    return type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(node)})(io.BytesIO(data)).load()
