"""What a rewritten module calls: `with loop(LINE): for x in items(ITERABLE)`, and `while head() or TEST`."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from types import CodeType, FrameType, TracebackType
from typing import Any, Protocol

from hostler._core.resumable import clocks

NOTHING: Any = object()


class PassOver(BaseException):
    """Raised at a loop's head, it ends the loop as a `break` would."""


class Listener(Protocol):
    steps: int  # Rises with each step of the training.

    def on_entry(self, loop: Loop) -> None: ...

    def on_head(self, loop: Loop) -> bool:
        """Return whether the loop is to go into its body with the `item` that it has, and not take another."""

    def on_exit(self, loop: Loop, error: BaseException | None) -> None: ...

    def end(self, error: BaseException | None) -> None: ...


session: Listener | None = None
active: list[Loop] = []  # The main thread's, outermost first.
passed_results: list[Any] = []  # What the function of a loop that was passed over is to return.

_main_thread = threading.get_ident()
_is_compiling: Callable[[], bool] = bool


def _forget() -> None:
    global session
    session = None


os.register_at_fork(after_in_child=_forget)


class Loop:
    """One execution of a `for` or `while` statement."""

    def __init__(self, listener: Listener, frame: FrameType, line: int, cells: Any) -> None:
        self.listener, self.frame, self.line, self.cells = listener, frame, line, cells
        self.site: tuple[CodeType, int] = frame.f_code, line
        self.depth = len(active)
        self.iterator = self.item = self.result = NOTHING
        self.steps = self.steps_at_entry = listener.steps  # At its latest head.
        self.is_watched = True  # The listener is to hear of each head, and not only of those after a step.
        self.scalars: dict[str, Any] = {}  # The frame's numbers and texts at its latest head.
        self.time = 0.0  # Of its latest head after a step.
        self.last_pass: tuple[float, int] | None = None  # The seconds and steps between the two latest such heads.
        self.can_return: bool | None = None

    def __enter__(self) -> None:
        self.listener.on_entry(self)
        active.append(self)

    def __exit__(self, _: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
        try:
            if session:
                session.on_exit(self, error)
        finally:
            del active[self.depth :]
        return isinstance(error, PassOver)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self.head():
            self.item = NOTHING
            self.item = next(self.iterator)
        return self.item

    def head(self) -> bool:
        return (self.is_watched or self.steps != self.listener.steps) and session is not None and session.on_head(self)


def loop(line: int, cells: Any = None) -> Any:
    if _is_compiling() or session is None or threading.get_ident() != _main_thread:
        return nullcontext()
    return Loop(session, sys._getframe(1), line, cells)


def items(iterable: Iterable[Any]) -> Iterable[Any]:
    if _is_compiling() or not active or active[-1].frame is not sys._getframe(1):
        return iterable
    own = active[-1]
    own.iterator = iter(iterable)
    return own


def head() -> bool:
    return not _is_compiling() and bool(active) and active[-1].frame is sys._getframe(1) and active[-1].head()


def returning(value: Any) -> Any:
    if not _is_compiling() and active and active[0].frame is sys._getframe(1):
        active[0].result = value
    return value


def results() -> list[Any]:
    return passed_results


def clock(function: Any) -> Any:
    return function if _is_compiling() or session is None else clocks.adjusted(function, sys._getframe(1))


def hide_from_compiler() -> None:
    """In code that `torch.compile` traces, a loop is as it was written."""
    global _is_compiling
    _is_compiling = sys.modules["torch"].compiler.is_compiling
