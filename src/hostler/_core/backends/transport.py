"""The launcher's channel to an agent on another machine, over any pair of streams.

A back end supplies the `Streams`, such as those of `ssh`. `RemoteChannel` sends Hostler down them, and then carries the
messages. `bootstrap.py` is the other end.
"""

from __future__ import annotations

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from hostler._core import boot
from hostler._core.backends import bootstrap, bundle
from hostler._core.backends.programs import cannot_run
from hostler._core.protocol.endings import describe_status
from hostler._core.protocol.framing import PING_SECONDS, SILENCE_SECONDS, Reader
from hostler._core.protocol.messages import Ping, encode

_GREETING_SECONDS = 60
_CLOSING_SECONDS = 5
_MOST_NOISE = 1024 * 1024
_SOURCE = Path(bootstrap.__file__).read_bytes()


def loader_of(source: bytes) -> str:
    """Return code for `python -c` that reads this source from its input, and runs it.

    It has no character that any shell takes amiss within single quotes. A buffer of one byte reads nothing ahead.
    """
    return f"import io,sys;exec(io.BufferedReader(io.FileIO(0,closefd=False),1).read({len(source)}))"


LOADER = loader_of(_SOURCE)


class Streams(Protocol):
    """The standard streams of a `python -c LOADER` somewhere."""

    def write(self, data: bytes) -> None:
        """Write all of the data. Raise OSError once the other end has gone."""

    def read(self, seconds: float) -> bytes | None:
        """Return what has arrived: None if nothing came in time, and empty bytes once the other end has gone."""

    def close(self, patience: float) -> None:
        """Close the other end's input, and wait at most `patience` seconds for it to exit."""

    def explain_end(self) -> str: ...


class ProcessStreams:
    """The `Streams` of a local command, such as `ssh` or `srun`, that passes them on to the remote process."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        error_lines: int = 4,
        stderr: int | None = None,
    ) -> None:
        """`error_lines` is how many of the last lines of standard error explain the command's end.

        `stderr` is for a subclass that reads that stream itself, and passes the errors on to `_errors`.
        """
        self._program, self._error_lines = os.path.basename(command[0]), error_lines
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._last_error = ""
        try:
            # In its own session, Ctrl-C passes it by, and it has no terminal to ask for a password on.
            self._process = subprocess.Popen(
                command,
                env=environment,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors if stderr is None else stderr,
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            raise cannot_run(command[0], error) from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._reader = Reader(self._output)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._input.write(rest) :]

    def read(self, seconds: float) -> bytes | None:
        return self._reader.read_within(seconds)

    def close(self, patience: float) -> None:
        self._end_process(patience)
        with self._errors, self._output:
            self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 2048, 0))
            lines = self._errors.read().decode(errors="replace").splitlines()
        # `srun` adds a line of its own to a program's, and OpenMPI a paragraph.
        said = [line.strip() for line in lines if line.strip("-* \t")]
        self._last_error = " ".join(self._causes(said)[-self._error_lines :])

    def explain_end(self) -> str:
        ending = f"{self._program} {describe_status(self._process.returncode)}"
        return f"{ending}: {self._last_error}" if self._last_error else ending

    def _causes(self, lines: list[str]) -> list[str]:
        """Return the lines of standard error that may explain the end."""
        return lines

    def _end_process(self, patience: float) -> None:
        self._input.close()
        for number, seconds in ((None, patience), (signal.SIGTERM, 2), (signal.SIGKILL, None)):
            if number and self._process.poll() is None:
                os.killpg(self._process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)


class RemoteChannel:
    """A `Channel` over `Streams`: it bootstraps the agent, pings it, and takes a long silence for its loss.

    The first `receive` does the bootstrap, on the connection's reader thread. A thread of its own does the writing, so
    that a host that is cut off blocks nobody.
    """

    def __init__(
        self,
        streams: Streams,
        variables: Mapping[str, str] | None,
        hidden: Sequence[str] = (),
        *,
        main: str = boot.REMOTE_AGENT,
        packages: Sequence[str] = (),
        silence: int = SILENCE_SECONDS,
    ) -> None:
        """`hidden` are prefixes of variables to unset. Without `variables` the far end is an agent already.

        `--via` has another module's `main` run there, with more `packages`, and puts up with a shorter `silence`.
        """
        self._streams, self._packages = streams, tuple(packages)
        self._silence, self._has_heard = silence, False
        self._hello = None if variables is None else {"variables": dict(variables), "hidden": hidden, "main": main}
        self._outbox: queue.SimpleQueue[bytes | threading.Event | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="hostler-writer", daemon=True)
        self._is_greeted = False
        self._problem: str | None = None
        self._closing = threading.Lock()
        self._is_closed = False

    def send(self, data: bytes) -> None:
        self._outbox.put(data)

    def flush(self, seconds: float) -> None:
        if self._writer.is_alive():
            self._outbox.put(written := threading.Event())
            written.wait(seconds)

    def receive(self) -> bytes:
        try:
            if not self._is_greeted:
                self._is_greeted = True
                if not self._greet():
                    return b""
                self._writer.start()
            # Before its first word, it may still be receiving and unpacking the bundle.
            data = self._read(self._silence if self._has_heard else max(self._silence, SILENCE_SECONDS))
            self._has_heard = True
            return data
        except (OSError, ValueError):  # The streams were closed under us.
            return b""

    def close(self) -> None:
        with self._closing:
            if not self._is_closed:
                self._is_closed = True
                self._outbox.put(None)
                patience = _CLOSING_SECONDS if self._writer.ident and not self._problem else 0.5
                if self._writer.ident:
                    self._writer.join(patience)
                self._streams.close(patience)

    def explain_end(self) -> str:
        return self._problem or self._streams.explain_end()

    def _greet(self) -> bool:
        if self._hello is None:
            return True
        hello = json.dumps({**self._hello, "digest": bundle.digest(self._packages)}).encode()
        with suppress(OSError):  # It has gone already, and its last error says why.
            self._streams.write(_SOURCE + _sized(hello))
        heard = b""
        while not heard.partition(bootstrap.MARK)[2].endswith(b"\n"):
            if not (data := self._read(_GREETING_SECONDS)):
                return False
            heard = heard[-_MOST_NOISE:] + data
        answer = json.loads(heard.partition(bootstrap.MARK)[2])
        self._problem = answer.get("problem")
        if answer.get("needs_bundle"):
            self._streams.write(_sized(bundle.bundle(self._packages)))
        return self._problem is None

    def _read(self, seconds: int) -> bytes:
        # In slices, so that the time for which this process was suspended does not count.
        for _ in range(seconds):
            if (data := self._streams.read(1)) is not None:
                return data
        self._problem = f"it has not answered for {seconds} s: it is down, or cut off"
        return b""

    def _write(self) -> None:
        with suppress(OSError, ValueError):
            while True:
                try:
                    data = self._outbox.get(timeout=PING_SECONDS)
                except queue.Empty:
                    data = encode(Ping())
                if data is None:
                    return
                if isinstance(data, threading.Event):
                    data.set()
                else:
                    self._streams.write(data)


def python_command(python: str | None, loader: str = LOADER, may_be_missing: bool = False) -> list[str]:
    """Return the command that starts an agent with this interpreter.

    Without one, it is the launcher's own path where a host has that, and else `python3`. That is also taken in the
    place of one that `may_be_missing`.
    """
    if python is None or may_be_missing:
        path = python or sys.executable
        start = "p=$HOME/$0" if path.startswith("~/") else "p=$0"
        script = f'{start}; command -v "$p" >/dev/null || p=python3; exec "$p" -c "$1"'
        return ["sh", "-c", script, path.removeprefix("~/"), loader]
    if python.startswith("~/"):
        return ["sh", "-c", 'exec "$HOME/$0" -c "$1"', python[2:], loader]
    return [python, "-c", loader]


def _sized(data: bytes) -> bytes:
    return b"%010d" % len(data) + data
