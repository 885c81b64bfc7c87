"""The user's terminal, or whatever stands in its place: workers' output, and Hostler's own messages."""

from __future__ import annotations

import codecs
import os
import re
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

STDOUT, STDERR = 1, 2

_MAX_UNFINISHED_ROWS = 8
_NOT_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-ln-z]|[\x00-\x08\x0b-\x1a]")


class _Stream:
    def __init__(self, file: Any, original: Any) -> None:
        self._file = file
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.descriptor: int | None = None
        # A notebook, or a redirection within Python, takes text through its own object.
        if file is not None and file is original:
            with suppress(OSError, ValueError):
                self.descriptor = file.fileno()
                file.flush()

    def size(self) -> list[int] | None:
        if self.descriptor is None or not os.isatty(self.descriptor):
            return None
        columns, rows = os.get_terminal_size(self.descriptor)
        return [columns or 80, rows or 24]

    def identity(self) -> object:
        return self if self.descriptor is None else os.fstat(self.descriptor)[1:3]

    def write(self, data: bytes) -> None:
        if self.descriptor is not None:
            rest = memoryview(data)
            while rest:
                try:
                    rest = rest[os.write(self.descriptor, rest) :]
                except BlockingIOError:
                    select.select([], [self.descriptor], [])
        elif self._file is not None:
            self._file.write(self._decoder.decode(data))
            self._file.flush()


class Console:
    """The launcher's stdout and stderr. Reader threads write workers' output to it, and the loop its messages."""

    def __init__(self, stdout_is_taken: bool = False, verbose: bool = False) -> None:
        """With `stdout_is_taken`, by a JSON summary, the workers' output all goes to stderr."""
        stderr = _Stream(sys.stderr, sys.__stderr__)
        self._streams = {
            STDOUT: stderr if stdout_is_taken else _Stream(sys.stdout, sys.__stdout__),
            STDERR: stderr,
        }
        self._verbose = verbose
        self.on_closed: Callable[[], object] = lambda: None
        self.sizes = [self._streams[number].size() for number in (STDOUT, STDERR)]
        self.is_one_file = self._streams[STDOUT].identity() == stderr.identity()
        self._lock = threading.Lock()
        self._unfinished: dict[tuple[int, int], bytes] = {}
        self._rows_drawn = 0
        self._mid_line = False
        self._broken: set[int] = set()

    def say(self, text: str) -> None:
        # The other thread may be stuck behind a pager, and this one must go on.
        locked = self._lock.acquire(timeout=0.5)
        line = f"hostler: {text}\n".encode(errors="replace")
        self._write(STDERR, b"\n" + line if self._mid_line else line)
        if locked:
            self._lock.release()

    def explain(self, text: str) -> None:
        if self._verbose:
            self.say(text)

    def write(self, stream: int, data: bytes) -> None:
        with self._lock:
            self._write(stream, data)

    def end_line(self) -> None:
        if self._mid_line:
            self.write(STDERR, b"\n")

    def show_unfinished(self, rank: int, stream: int, line: bytes) -> None:
        """Keep a worker's progress bar, or its prompt, in a row of its own below the finished lines."""
        if self.sizes[stream - 1] and self.sizes[STDERR - 1]:
            with self._lock:
                if line:
                    self._unfinished[rank, stream] = _NOT_COLOUR.sub(b"", line[:4096])
                elif self._unfinished.pop((rank, stream), None) is None:
                    return
                self._write(STDERR, b"")

    def _write(self, stream: int, data: bytes) -> None:
        if self._rows_drawn:
            self._put(STDERR, b"\r" + b"\x1b[A" * (self._rows_drawn - 1) + b"\x1b[J")
        self._put(stream, data)
        if data and (stream == STDERR or self.is_one_file):
            self._mid_line = not data.endswith(b"\n")
        rows = [line for _, line in sorted(self._unfinished.items())[:_MAX_UNFINISHED_ROWS]]
        self._rows_drawn = len(rows)
        if rows:
            # With wrapping off, a row stays one row and can be found again.
            self._put(STDERR, b"\x1b[?7l" + b"\x1b[m\n".join(rows) + b"\x1b[m\x1b[?7h")

    def _put(self, stream: int, data: bytes) -> None:
        if data and stream not in self._broken:
            try:
                self._streams[stream].write(data)
            except BrokenPipeError:
                self._broken.add(stream)
                self.on_closed()
            except (OSError, ValueError):
                self._broken.add(stream)  # A closed terminal or a full disk: the logs still get it all.
