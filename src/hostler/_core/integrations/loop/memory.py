"""Notice that a training's memory keeps rising, and look for the variable that holds it."""

from __future__ import annotations

import itertools
import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hostler._core.integrations.loop.reporting import report_finding, users_line
from hostler._core.integrations.users_code import users_frames
from hostler._core.protocol.findings import MemorySeries, growth_text

_MEANT_TO_FILL = re.compile(r"replay|buffer|memory|experience|transition|rollout|cache|dataset", re.IGNORECASE)
_SECONDS_BETWEEN_LOOKS = 3
_MOST_VARIABLES = 300  # Of one frame or object.
_MOST_OBJECTS, _DEPTH = 2000, 4
_CONTAINERS = (list, dict, set, deque)


def _sizes() -> tuple[int, int]:
    """Return the bytes that this process has reserved, and those that it has touched, but for files' pages."""
    with suppress(OSError):
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            reserved, resident, shared = map(int, os.read(descriptor, 200).split()[:3])
        finally:
            os.close(descriptor)
        return reserved * os.sysconf("SC_PAGE_SIZE"), (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0, 0


class MemoryWatch:
    """Samples once a second. Memory that was reserved beforehand, as by `numpy.zeros`, is only being filled."""

    def __init__(self) -> None:
        self._resident, self._reserved, self._device = MemorySeries(), MemorySeries(), MemorySeries()
        self._next, self._latest = 0.0, 0
        self._lengths: tuple[float, dict[str, int]] | None = None

    def sample(self, step: int) -> int:
        """Return the resident bytes."""
        if (now := time.monotonic()) < self._next:
            return self._latest
        self._next, (reserved, self._latest) = now + 1, _sizes()
        self._resident.add(now, step, self._latest)
        self._reserved.add(now, step, reserved)
        cuda = sys.modules["torch"].cuda
        self._device.add(now, step, cuda.memory_allocated() if cuda.is_initialized() else 0)
        if growth := self._device.growth():
            self._explain(now, step, growth_text("the GPU's memory", growth))
        elif (growth := self._resident.growth()) and self._reserved.rise_since(growth.seconds) > growth.bytes / 2:
            self._explain(now, step, growth_text("memory", growth))
        else:
            self._lengths = None
        return self._latest

    def _explain(self, now: float, step: int, text: str) -> None:
        if self._lengths and now - self._lengths[0] < _SECONDS_BETWEEN_LOOKS:
            return
        containers = dict(_containers())
        before, self._lengths = self._lengths, (now, {name: len(each) for name, each in containers.items()})
        if before is None:
            return
        grown = {name: each for name, each in containers.items() if len(each) > before[1].get(name, len(each))}
        with_graph = [name for name, each in grown.items() if getattr(_last(each), "grad_fn", None) is not None]
        is_bounded = any(
            getattr(each, "maxlen", None) and not isinstance(_last(each), float) for each in grown.values()
        )
        if not with_graph and (is_bounded or any(map(_MEANT_TO_FILL.search, grown))):
            self._next = now + 30
            return
        advice = "look for tensors that are kept from step to step, as in `total += loss`, and detach them"
        holding = with_graph or [name for name, each in grown.items() if not isinstance(_last(each), int | float)]
        if holding:
            advice = f"`{holding[0]}` has grown to {len(grown[holding[0]]):,} items"
            advice += (
                ", each with its graph: keep `.item()` or `.detach()`" if with_graph else ": keep fewer, or numbers"
            )
        report_finding("memory-growth", step, f"{text}, in the loop around {users_line()}; {advice}")
        self._next = float("inf")


def resident_bytes() -> int:
    return _sizes()[1]


def _containers() -> Iterator[tuple[str, Any]]:
    """Yield those that the user's variables hold, themselves or in attributes, the nearest first."""
    pending: deque[tuple[str, Any, int]] = deque()
    for frame in users_frames():
        variables = itertools.islice({**frame.f_globals, **frame.f_locals}.items(), _MOST_VARIABLES)
        pending += [(name, value, 1) for name, value in variables if not name.startswith("__")]
    seen: set[int] = set()
    dataset = sys.modules["torch"].utils.data.Dataset
    while pending and len(seen) < _MOST_OBJECTS:
        name, value, depth = pending.popleft()
        kind = type(value)  # Unlike `isinstance`, this runs none of the object's code.
        if id(value) in seen or issubclass(kind, type(sys) | type | str | int | float):
            continue
        seen.add(id(value))
        if issubclass(kind, _CONTAINERS):
            yield name, value
        elif depth < _DEPTH:
            with suppress(TypeError, AttributeError):
                attributes = list(object.__getattribute__(value, "__dict__").items())[:_MOST_VARIABLES]
                if issubclass(kind, dataset) or _MEANT_TO_FILL.search(kind.__name__):
                    name += f" ({'Dataset' if issubclass(kind, dataset) else kind.__name__})"
                pending += [(f"{name}.{key}", each, depth + 1) for key, each in attributes]


def _last(container: Any) -> Any:
    if isinstance(container, set) or not container:
        return None
    return container[next(reversed(container))] if isinstance(container, dict) else container[-1]
