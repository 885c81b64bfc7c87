"""The local back end, and the channel to an agent on this machine, which other back ends use too."""

from __future__ import annotations

import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from hostler._core import boot
from hostler._core.backends.base import Backend
from hostler._core.job.hosts import Host
from hostler._core.protocol.endings import describe_status
from hostler._core.protocol.framing import Reader

_RLIMIT_LOCKS = 10  # The `resource` module has no name for it.
_PATIENCE_SECONDS = 5  # A process that waits for a device may take any time to die.


class Local(Backend):
    """Runs one agent as a child of the launcher."""

    can_keep_agent = True

    def start_agent(self, host: Host, variables: Mapping[str, str]) -> LocalChannel:
        return LocalChannel(variables, self.request.stdin, is_apart=self.settings.install)


class LocalChannel:
    """Starts an agent as a child process, and talks to it over a pair of sockets."""

    def __init__(self, variables: Mapping[str, str], stdin: bool, is_apart: bool = False) -> None:
        """An agent that `is_apart` runs from a copy of Hostler, and so sees no other package of this environment."""
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)  # The caller's program may have set a default.
        self._reader = Reader(self._socket)
        command = boot.command(boot.AGENT, theirs.fileno())
        if is_apart:
            command[1] = os.path.join(_unpacked_bundle(), "hostler/_core/boot.py")
        with theirs:
            # In its own session a terminal's Ctrl-C passes it by, and a worker may still read that terminal.
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdin=None if stdin and _has_stdin() else subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._mark = mark(self._process.pid)  # It starts no process before its first message.

    def send(self, data: bytes) -> None:
        self._continue_agent()
        with suppress(OSError):
            self._socket.sendall(data)

    def flush(self, seconds: float) -> None:
        """Do nothing, since `send` writes at once."""

    def receive(self) -> bytes:
        try:
            return self._reader.read()
        except OSError:
            return b""

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._continue_agent()
        if self._process.wait() != 0 and self._mark is not None:
            end_marked(self._mark)
        self._socket.close()

    def explain_end(self) -> str:
        return describe_status(self._process.wait())

    def _continue_agent(self) -> None:
        """Undo any SIGSTOP: a stopped agent would never act on a stop or a kill, and the launcher waits for that."""
        self._process.send_signal(signal.SIGCONT)


def _unpacked_bundle() -> str:
    from hostler._core.backends import bootstrap, bundle

    cache = bootstrap.cache_folder()
    home = os.path.join(cache, bundle.digest()) if cache else ""
    return home if os.path.isdir(home) else bootstrap.install(bundle.bundle(), cache, bundle.digest())


def _has_stdin() -> bool:
    """Tell whether this process has a standard input.

    If it was closed, descriptor 0 is some file of our own, and those are not inheritable.
    """
    try:
        return os.get_inheritable(0)
    except OSError:
        return False


def mark(pid: int) -> int | None:
    """Mark a child that has no children yet. Return the mark, or None if this system does not allow one."""
    if sys.platform == "linux":
        value = 2**61 + int.from_bytes(os.urandom(7), "big")
        with suppress(OSError, ValueError):
            resource.prlimit(pid, _RLIMIT_LOCKS, (value, resource.prlimit(pid, _RLIMIT_LOCKS)[1]))
            return value
    return None


def end_marked(value: int) -> None:
    """Kill every process that has the mark, and any that those start meanwhile."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        killed = [name for name in os.listdir("/proc") if name.isdigit() and _kill_if_marked(int(name), value)]
        if not killed:
            return
        time.sleep(0.01)


def _kill_if_marked(pid: int, value: int) -> bool:
    """Return whether the process has the mark and was still alive."""
    with suppress(OSError):  # It has ended, or is another user's.
        if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == value:
            os.kill(pid, signal.SIGKILL)
            with open(f"/proc/{pid}/stat", "rb") as file:
                return file.read().rpartition(b")")[2].split()[:1] != [b"Z"]
    return False
