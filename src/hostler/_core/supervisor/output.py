"""One worker's output: cut into complete lines, kept in its log, and shown."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hostler._core.store.files import size_of
from hostler._core.store.secrets import Secrets
from hostler._core.workload.console import Console

LONGEST_LINE = 8 * 1024 * 1024

_OVERWRITTEN = re.compile(rb"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)
# In the stack that Python prints at a crash: our own frames, and a list of every compiled module.
_CRASH_NOISE = re.compile(r'  File "(<frozen |.*/hostler/_core/)|Extension modules: ')
_UNFINISHED_SECONDS = 0.45  # After which the start of a line is logged without its end.
_TAIL_BYTES, _TAIL_LINES = 64 * 1024, 20


class Output:
    """Writes one worker's output to its log and to the console. It is called on its agent's reader thread."""

    def __init__(
        self,
        log: Path,
        console: Console | None,
        rank: int,
        prefix: bytes,
        on_lines: Callable[[bytes], None] | None,
    ) -> None:
        """Without a prefix the worker is alone, and the console gets its bytes just as they come."""
        self._path, self._console, self._on_lines = log, console, on_lines
        self._rank, self._prefix = rank, prefix
        self._log: int | None = None
        self._secrets = Secrets(log.parent.parent)
        self._start = size_of(log)
        self._unfinished = {1: bytearray(), 2: bytearray()}  # Each stream's last line.
        self._logged = {1: 0, 2: 0}  # How much of that is in the log already.
        self._began = {1: 0.0, 2: 0.0}
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._redrawn = {1: b"", 2: b""}  # The last state of a line that a carriage return has ended.

    @property
    def indent(self) -> int:
        return len(self._prefix)

    def feed(self, stream: int, data: bytes) -> None:
        if self._console and not self._prefix:
            self._console.write(stream, data)
        with self._lock:
            self._cut(stream, data)
            if not self._unfinished[stream] or len(self._unfinished[stream]) <= len(data):
                self._began[stream] = time.monotonic()
            if self._unfinished[stream] and self._timer is None:
                self._start_timer()

    def _start_timer(self) -> None:
        self._timer = threading.Timer(_UNFINISHED_SECONDS, self._log_unfinished)
        self._timer.daemon = True
        self._timer.start()

    def _log_unfinished(self) -> None:
        with self._lock:
            self._timer = None
            for stream, pending in self._unfinished.items():
                if len(pending) == self._logged[stream]:
                    continue
                if time.monotonic() - self._began[stream] >= _UNFINISHED_SECONDS:
                    self.log_only(bytes(pending[self._logged[stream] :]))
                    self._logged[stream] = len(pending)
                elif self._timer is None:
                    self._start_timer()

    def _cut(self, stream: int, data: bytes) -> None:
        pending = self._unfinished[stream]
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end:
            complete = bytes(pending) + data[:end]
            pending[:] = data[end:]
            self._take(stream, complete)
        else:
            pending += data
            if len(pending) > LONGEST_LINE:
                self._finish_line(stream)
        if self._console and self._prefix:
            line = bytes(pending[:4096]) or self._redrawn[stream].rstrip(b"\r")
            self._console.show_unfinished(self._rank, stream, line and self._prefix + line)

    def log_only(self, text: bytes) -> None:
        """Add to the log, and show nothing."""
        with self._lock, suppress(OSError):  # A full disk must not end the training, which may save elsewhere.
            if self._log is None:
                self._path.parent.mkdir(exist_ok=True)
                self._log = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            if self._secrets.are_in(text):  # The log keeps what the program printed, so it becomes private.
                os.fchmod(self._log, 0o600)
            os.write(self._log, text)

    def close(self) -> None:
        for stream in self._unfinished:
            with self._lock:
                if self._unfinished[stream] or self._redrawn[stream]:
                    self._finish_line(stream)
            if self._console:
                self._console.show_unfinished(self._rank, stream, b"")
        if not self._path.exists():
            self.log_only(b"")
        if self._log is not None:
            os.close(self._log)
            self._log = None

    def tail(self) -> list[str]:
        """Return the last lines of this attempt's log."""
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, self._start))
            lines = _OVERWRITTEN.sub(b"", file.read()).decode(errors="replace").splitlines()
            return [line[:500] for line in lines if line.strip() and not _CRASH_NOISE.match(line)][-_TAIL_LINES:]
        return []

    def _finish_line(self, stream: int) -> None:
        pending, self._unfinished[stream] = self._unfinished[stream], bytearray()
        self._take(stream, bytes(pending) + b"\n")

    def _take(self, stream: int, complete: bytes) -> None:
        self.log_only(complete[self._logged[stream] :])
        self._logged[stream] = 0
        if self._on_lines:
            self._on_lines(complete)
        if not (self._console and self._prefix):
            return
        text = self._redrawn[stream] + complete
        if b"\r" in text:
            # Of a line that redraws itself only the last state is printed; the log has them all.
            text = _OVERWRITTEN.sub(b"", text)
        end = text.rfind(b"\n") + 1
        redrawn = text[end:].rstrip(b"\r")
        self._redrawn[stream] = redrawn and redrawn + b"\r"
        if end:
            self._console.show_unfinished(self._rank, stream, b"")
            lines = text[: end - 1].replace(b"\r", b"").replace(b"\n", b"\n" + self._prefix)
            self._console.write(stream, self._prefix + lines + b"\n")
