"""What the frameworks' reducers share. A reducer tells `pickle` how to write an object, and how to make it again."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, Protocol

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


class Call:
    """A call that is made when the pickle is read. Its result takes its place."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.reduced: Reduced = function, arguments

    def __reduce__(self) -> Reduced:
        return self.reduced


class Buffers:
    """Hands memory to a pickler, which writes it without a copy.

    A pickler holds on to all that it has written. So each buffer is released when the next is asked for, and the host
    has only one tensor from a GPU, or from the other ranks, at a time.
    """

    def __init__(self) -> None:
        self._last: pickle.PickleBuffer | None = None

    def of(self, memory: Any) -> pickle.PickleBuffer:
        if self._last:
            self._last.release()
        self._last = pickle.PickleBuffer(memory)
        return self._last


class Reducer(Protocol):
    """The functions of each framework's module in this folder."""

    def is_tensor(self, value: Any) -> bool: ...

    def may_be_sharded(self) -> bool:
        """Tell, quickly, whether this process can have a tensor that it shares with others."""

    def sharding_of(self, tensor: Any) -> str | None:
        """Describe a tensor whose saving takes all ranks, as text that is the same on each. Else return None."""

    def gather(self, tensor: Any) -> Any:
        """Return all of a sharded tensor. All ranks must call this together."""

    def reduce(self, tensor: Any, buffers: Buffers) -> Reduced | None:
        """Return how to pickle a tensor, gathering it if it is sharded. None leaves that to the framework."""
