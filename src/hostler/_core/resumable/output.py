"""Holds back what the code prints and logs while it does something for the second time."""

from __future__ import annotations

import os
import sys
from collections import deque
from typing import Any

from hostler._core.integrations.loop import steps
from hostler._core.worker import managed

_held: deque[str] = deque(maxlen=100)
_streams: list[Any] = []


def mute() -> None:
    """The streams stay the same objects, since loggers keep them."""
    managed.is_muted = steps.is_muted = True
    _streams[:] = [each for each in (sys.__stdout__, sys.__stderr__) if each]
    for stream in _streams:
        stream.write = Write(stream)


class Write:
    """Stands for a stream's method. Code may keep it, and call it after the stream has been unmuted."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __call__(self, text: str) -> int:
        if not _streams:
            return int(type(self.stream).write(self.stream, text))
        _held.append(text)
        return len(text)


def unmute(shows_last: bool = False) -> None:
    managed.is_muted = steps.is_muted = False
    for stream in _streams:
        vars(stream).pop("write", None)
    _streams.clear()
    if shows_last and sys.__stderr__:
        sys.__stderr__.write("".join(_held))
    _held.clear()


def say(text: str) -> None:
    os.write(2, f"hostler: {text}\n".encode(errors="replace"))


os.register_at_fork(after_in_child=unmute)
