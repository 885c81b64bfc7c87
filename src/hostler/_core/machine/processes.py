"""A tree of processes: allow it enough open files, adopt its orphans, find them, and end them by id."""

from __future__ import annotations

import ctypes
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from hostler._core.errors import UsageError

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PF_EXITING = 0x4
_C_LIBRARY = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Make every descendant whose parent dies a child of this process, whatever its session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_on_parents_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _C_LIBRARY.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


class ChildWatch:
    """A descriptor that becomes readable on any handled signal, SIGCHLD among them."""

    def __init__(self) -> None:
        self.descriptor, self._writing_end = os.pipe()
        os.set_blocking(self.descriptor, False)
        os.set_blocking(self._writing_end, False)
        signal.set_wakeup_fd(self._writing_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def wait(self, seconds: float) -> None:
        select.select([self.descriptor], [], [], max(seconds, 0))
        with suppress(BlockingIOError):
            os.read(self.descriptor, 4096)

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._writing_end, b"\0")

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self.descriptor)
        os.close(self._writing_end)


def reap() -> Iterator[tuple[int, int]]:
    """Yield each child that has ended, with its exit status, or its signal's number made negative."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def end_children(watch: ChildWatch, spare: Collection[int] = (), patience: float = 0) -> None:
    """End and reap all children but those to spare, and in turn the orphans that they leave to us.

    Only children are signalled: their ids cannot be reused until we reap them.
    """
    deadline = time.monotonic() + patience
    asked: set[int] = set()
    while children := set(own_children()).difference(spare):
        patient = time.monotonic() < deadline
        for pid in children - asked if patient else children:
            try:
                os.kill(pid, signal.SIGTERM if patient else signal.SIGKILL)
            except PermissionError:  # Started through sudo.
                spare = {*spare, pid}
        asked |= children
        if not [pid for pid in children if os.waitpid(pid, os.WNOHANG)[0]]:
            watch.wait(deadline - time.monotonic() if patient else 1)
    if asked:
        watch.wake()  # A spared child may have ended while we waited.


def signal_group(pid: int, number: int) -> None:
    """Signal a worker and its process group, which it may not have made yet."""
    with suppress(ProcessLookupError, PermissionError):
        try:
            os.killpg(pid, number)
        except ProcessLookupError:
            os.kill(pid, number)


def handles(pid: int, number: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        return any(line.startswith(b"SigCgt:") and int(line.split()[1], 16) >> (number - 1) & 1 for line in file)
    return False


def is_dying(pid: int) -> bool:
    fields = _stat(str(pid))
    return sys.platform == "linux" and (not fields or bool(int(fields[6]) & _PF_EXITING))


def oom_kills() -> int:
    """Return how many processes the kernel has killed for memory since it started."""
    with suppress(OSError), open("/proc/vmstat", "rb") as file:
        return int(file.read().partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)
    return 0


def family_of(pid: int) -> list[int]:
    """Return a process and its descendants, each before its children."""
    children, family = _children_by_parent(), [pid]
    for member in family:
        family += children.pop(member, ())
    return family


def own_children() -> list[int]:
    me = os.getpid()
    with suppress(OSError), open(f"/proc/{me}/task/{me}/children", "rb") as file:
        return [int(pid) for pid in file.read().split()]
    # Some kernels are built without that file.
    return _children_by_parent().get(me, [])


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    with suppress(OSError):
        for name in filter(str.isdigit, os.listdir("/proc")):
            if fields := _stat(name):
                children.setdefault(int(fields[1]), []).append(int(name))
    return children


def _stat(pid: str) -> list[bytes]:
    """Return the fields that follow the program's name: state, parent, and so on."""
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, 512).rpartition(b")")[2].split(None, 7)
        finally:
            os.close(descriptor)
    except OSError:
        return []


def descriptors_needed(workers: int) -> int:
    """Return how many open files an agent needs for this many workers."""
    # For each: both ends of its connection and of two streams, its stdin, its control file, its port, and the
    # socket for its subprocesses.
    return 10 * workers + 64


def require_open_files(needed: int, who: str, option: str) -> None:
    """Raise a `UsageError` if the hard limit on open files is too low. `option` is the one that lowers the need."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most < needed:
        raise UsageError(
            f"{who} need {needed} open files, and `ulimit -Hn` allows {most}: lower {option}, or raise that"
        )


def allow_workers(count: int) -> None:
    """Raise this process's limit on open files as far as that many workers need, or as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = descriptors_needed(count)
    if 0 <= soft < needed:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
