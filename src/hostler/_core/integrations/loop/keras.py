"""Check the weights that Keras's optimizers hold, on any back end, as the process ends. Their steps are compiled."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from hostler._core.integrations.hooking import call_after
from hostler._core.integrations.loop.reporting import rank_and_size
from hostler._core.integrations.loop.weights import report

# Each with its variables, and the places of those that were not finite as it was built. A GAN has two.
_latest: deque[tuple[Any, list[Any], set[int]]] = deque(maxlen=2)


def hook(module: ModuleType) -> None:
    call_after(module.BaseOptimizer, "build", _on_build)


def _on_build(optimizer: Any, variables: Sequence[Any], *_: Any, **__: Any) -> None:
    _check_at_exit()
    tensorflow = sys.modules.get("tensorflow")
    may_read = not (tensorflow and hasattr(tensorflow, "inside_function") and tensorflow.inside_function())
    _latest.append((optimizer, list(variables), _not_finite(variables) if may_read else set()))


@functools.cache
def _check_at_exit() -> None:
    atexit.register(_check, os.getpid())


def _check(pid: int) -> None:
    with suppress(Exception):  # A training that was interrupted on JAX has left no values.
        steps = [int(optimizer.iterations.numpy()) for optimizer, _, _ in _latest] if pid == os.getpid() else []
        last = next((count for count in reversed(steps) if count), None)
        problem = None
        for count, (_, variables, at_first) in zip(steps, _latest, strict=False):
            if count == last and (
                bad := _not_finite(variables) - (at_first if len(at_first) <= len(variables) / 2 else set())
            ):
                problem = f"{len(bad)} of its {len(variables)} weight tensors are NaN or infinite, by step {count}"
        if last:
            report(problem, rank_and_size()[0])


def _not_finite(variables: Sequence[Any]) -> set[int]:
    numpy, found = sys.modules["numpy"], set()
    for place, variable in enumerate(variables):
        with suppress(Exception):  # It is traced, or lies on other hosts.
            if not numpy.isfinite(variable.numpy()).all():
                found.add(place)
    return found
