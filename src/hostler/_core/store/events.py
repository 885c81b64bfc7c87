"""`events.jsonl`: one JSON object a line, appended by one writer at a time. `protocol/events.py` has their types."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, cast

from hostler._core.protocol.events import EndedEvent, EndStatus, ErrorRecord, Event
from hostler._core.store.places import Move, moved
from hostler._core.store.secrets import Secrets, for_view

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_WITH_GIVEN_VALUES = ("params", "config", "attempt", "budget", "trial-asked")
_MAY_HOLD_SECRETS = (
    *_WITH_GIVEN_VALUES,
    "result",
    "finding",
    "failure",
    "ended",
    "trial-ended",
    "job-failed",
    "aborted",
)
_TAIL_BYTES = 4096
_ENCODER = json.JSONEncoder(allow_nan=False)


class EventWriter:
    """Appends events to a file, each with the time. One thread of one process writes a file at a time."""

    def __init__(self, path: Path) -> None:
        self._run = path.parent
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        size = os.fstat(self._descriptor).st_size
        self._torn = size > 0 and os.pread(self._descriptor, 1, size - 1) != b"\n"
        self.unwritten: list[str] = []  # Lines.

    def write(self, event: Event, *, may_wait: bool = False) -> Event:
        """Append an event, with stand-ins for its secrets, and return it as it will be read.

        One that `may_wait` is written by `flush`, or with the next one that may not.
        """
        timed = {"event": event["event"], "time": time.time_ns() // 1000 / 1e6, **event}
        stored = Secrets(self._run).hide(timed) if event["event"] in _MAY_HOLD_SECRETS else timed
        self.unwritten.append(_ENCODER.encode(stored))
        if not may_wait:
            self.flush()
        return cast("Event", stored)

    def flush(self) -> None:
        if self.unwritten:
            # A torn line is ended first, so that it does not spoil the next one too.
            data = ("\n" * self._torn + "\n".join(self.unwritten) + "\n").encode()
            self.unwritten, self._torn = [], True
            while data:
                data = data[os.write(self._descriptor, data) :]
            self._torn = False

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def is_at(self, path: Path) -> bool:
        """Tell whether the file is still at this path. If that cannot be checked, as in an outage of NFS, assume so."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), path.stat())
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    def close(self) -> None:
        os.close(self._descriptor)


def append_event(path: Path, event: Event) -> None:
    with closing(EventWriter(path)) as events:
        events.write(event)


def ended_event(status: EndStatus, reason: str | None = None, error: ErrorRecord | None = None) -> EndedEvent:
    return {"event": "ended", "status": status, "reason": reason, "error": error}


def read_events(path: Path, offset: int = 0, *, with_secrets: bool = False) -> Iterator[Event]:
    secrets = Secrets(path.parent) if with_secrets else None
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if event := parse_event(line, secrets):
                yield event


def moved_events(events: Iterable[Event], moves: Sequence[Move]) -> Iterable[Event]:
    """Return events with the paths that are right after these moves of the project."""
    if not moves:
        return events
    return (event if event["event"] in ("metrics", "loop") else moved(event, moves, event["time"]) for event in events)


class EventReader:
    """Reads a file that may be growing: each call goes on from the last complete line."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self._path, self.offset = path, offset

    def new_events(self) -> Iterator[Event]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self.offset += len(line)
                if event := parse_event(line):
                    yield event


def last_event(path: Path) -> Event | None:
    """Return the last line's event, at a cost that does not grow with the file."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        size, length = file.seek(0, os.SEEK_END), _TAIL_BYTES
        while True:
            file.seek(max(size - length, 0))
            lines = file.read(length).splitlines()
            if len(lines) > 1 or length >= size:
                return parse_event(lines[-1]) if lines else None
            length *= 8
    return None


def parse_event(line: bytes, secrets: Secrets | None = None) -> Event | None:
    """Return a line's event, or None if it is damaged. Without `secrets`, those in it stay hidden."""
    try:
        event = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    if not (isinstance(event, dict) and "event" in event and "time" in event):
        return None
    if event["event"] in _WITH_GIVEN_VALUES:
        event = secrets.reveal(event) if secrets else for_view(event)
    return cast("Event", event)


def pack_metrics(values: Mapping[str, Any]) -> dict[str, Any]:
    """Spell NaN and infinities as text, which strict JSON can hold."""
    return {k: json.dumps(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}


def unpack_metrics(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: float(value) if value in _NOT_FINITE else value for name, value in values.items()}
