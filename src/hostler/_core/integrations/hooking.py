"""What all hooks share: finding the runtime to report to, and turning a hook's errors into warnings."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

_has_failed: set[str] = set()


def say(text: str) -> None:
    print(f"hostler: {text}", file=sys.stderr, flush=True)


@contextmanager
def guarded(doing: str) -> Iterator[None]:
    """Turn an error in the block into a warning, which is given once for each `doing`."""
    try:
        yield
    except Exception as error:
        if doing not in _has_failed:
            _has_failed.add(doing)
            say(f"warning: {doing} failed, and your code goes on without it: {type(error).__name__}: {error}")


def calling_frames() -> Iterator[FrameType]:
    """Yield this thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_called_from(*prefixes: str) -> bool:
    """Tell whether this thread is inside a module whose name has one of these starts."""
    return any(str(frame.f_globals.get("__name__")).startswith(prefixes) for frame in calling_frames())


def hooked_runtime() -> ManagedRuntime | None:
    """Return the runtime to report to. It is None without a launcher, and in an Experiment, which reports itself."""
    from hostler._core.worker import api
    from hostler._core.worker.managed import ManagedRuntime

    runtime = api.current()
    if not isinstance(runtime, ManagedRuntime) or is_called_from("hostler._core.experiment."):
        return None
    return runtime


def call_after(owner: Any, name: str, observer: Callable[..., None]) -> None:
    """Replace a function or method with one that also gives its arguments to `observer`, if it succeeds."""
    original, doing = getattr(owner, name), f"recording the metrics of {owner.__name__}.{name}"

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with guarded(doing):
            observer(*args, **kwargs)
        return result

    setattr(owner, name, observed)
