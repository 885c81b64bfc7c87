"""Notice which of the project's files a run has written itself. It reads those as they are, not from its snapshot."""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_EVENTS = frozenset({"open", "os.rename", "os.link", "os.symlink", "os.remove", "subprocess.Popen"})
_WRITING = os.O_WRONLY | os.O_RDWR
_CLOCK_LAG = 0.02  # Files get their times from a coarser clock.


class OwnWrites:
    """The files that Python has written in any process or attempt of a run, and those that a program has for it.

    An audit hook sees Python's writes, however they are spelled. Those of another program cannot be seen, so a file
    counts if it has changed while this process waited for that program.
    """

    def __init__(self, record: str, snapshot: str, is_frozen: Callable[[str], bool]) -> None:
        """All processes append to the file `record`. `is_frozen` tells whether a real path has a copy in `snapshot`."""
        self._record, self._snapshot, self._is_frozen = record, os.path.basename(snapshot), is_frozen
        self._paths: set[str] = set()
        self._bytes_read = 0
        self._waits: list[tuple[float, float]] = []
        self._last_start: float | None = None  # Of a subprocess.

    def __contains__(self, path: str) -> bool:
        """Tell whether the run has written the file with this real path."""
        with suppress(OSError, ValueError):
            if os.path.getsize(self._record) > self._bytes_read:
                with open(self._record, "rb") as file:
                    data = file.read()
                lines = map(json.loads, data.split(b"\n")[:-1])
                self._paths.update(written for snapshot, written in lines if snapshot == self._snapshot)
                self._bytes_read = len(data)
        if path in self._paths:
            return True
        changed = os.path.getctime(path) if self._waits and os.path.isfile(path) else 0
        return any(began - _CLOCK_LAG <= changed <= ended for began, ended in self._waits)

    def watch(self) -> None:
        sys.addaudithook(self._on_event)
        os.system = self._timed(os.system, time.time)
        os.system.__module__ = "os"  # So that it can be pickled, as for `Pool.map(os.system, commands)`.

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event == "subprocess.Popen":
            if self._last_start is None:
                popen = sys.modules["subprocess"].Popen
                popen.wait = self._timed(popen.wait, lambda: self._last_start or time.time())
            self._last_start = time.time()
        elif event == "open":
            if arguments[2] & _WRITING:
                self._add(arguments[0])
        elif arguments[-1] == -1:  # Else the name counts from an open folder, as in `shutil.rmtree`.
            self._add(arguments[0] if event == "os.remove" else arguments[1])

    def _add(self, file: Any) -> None:
        if isinstance(file, int):
            return
        with suppress(OSError, ValueError):  # The call itself then reports what is wrong with the path.
            path = os.path.realpath(os.fsdecode(file))
            if path not in self._paths and self._is_frozen(path):
                self._paths.add(path)
                with open(self._record, "ab") as record:
                    record.write(json.dumps([self._snapshot, path]).encode() + b"\n")

    def _timed(self, wait: Callable[..., Any], start: Callable[[], float]) -> Any:
        @functools.wraps(wait)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = start()
            result = wait(*arguments, **keywords)
            if not self._waits or self._waits[-1][0] != began:  # A process that has ended may be waited for again.
                self._waits.append((began, time.time()))
            return result

        return timed
