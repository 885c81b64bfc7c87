"""Tells the launcher when another training begins, so that its metrics are another stage of the curves."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hostler._core.integrations.hooking import calling_frames, guarded, hooked_runtime
from hostler._core.integrations.identity import call_site

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

_uses: Counter[str] = Counter()  # Of each place.
_last: tuple[weakref.ref[Any], list[tuple[Any, int]]] | None = None  # The latest training's trainer, and its callers.


def begin_training(trainer: Any) -> None:
    """Call this at the start of `train` or `fit`. A loop that calls it again on the same object stays in its stage."""
    global _last
    with guarded("telling this training's metrics from others"):
        callers = [(frame.f_code, frame.f_lineno) for frame in calling_frames()][2:]
        if _last and _last[0]() is trainer and _last[1] == callers:
            return
        _last = weakref.ref(trainer), callers
        if runtime := hooked_runtime():
            key = f"{type(trainer).__name__}-{next_key(runtime)}"
            runtime.mark_curves({"event": "stage", "kind": "training", "key": key})


def next_key(runtime: ManagedRuntime, more: Sequence[str] = ()) -> str:
    """Name what the user's code is about to begin, alike in each attempt: `CALLS-VARIABLES-COUNT`.

    Counting alone would not do, since a later attempt may skip what has been finished.
    """
    arguments = sys.argv[1:] if runtime.is_subprocess else []  # A shell script may run one program several times.
    place = "-".join(call_site([*(each for each in arguments if each not in runtime.resume_args), *more]))
    _uses[place] += 1
    return f"{place}-{_uses[place]}"
