"""Make a lock exclude a sweep's other trials, although each may have a copy of its own of the locked file.

A trial lists the copy that it locks in a folder that all trials share. Before that it tries the same lock on the copies
that are listed there. So the system releases a lock as it always does, also if its process is killed.
"""

from __future__ import annotations

import errno
import fcntl
import math
import os
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hostler._core.files import hooks
from hostler._core.files.claims import one_at_a_time, opened_to_lock
from hostler._core.files.isolated import TrialView
from hostler._core.files.process import ProcessFiles
from hostler._core.project.paths import name_of

_SHORTEST_PAUSE, _LONGEST_PAUSE, _SECONDS_BEFORE_NOTE = 0.001, 0.05, 5


class Request(NamedTuple):
    """A call of `flock` or `lockf`, but for its file."""

    function: Callable[..., None]
    operation: int
    part: tuple[int, ...] = ()  # The bytes of the file, as `lockf` takes them.

    def try_on(self, descriptor: int) -> bool:
        try:
            self.function(descriptor, self.operation | fcntl.LOCK_NB, *self.part)
        except (BlockingIOError, PermissionError):
            return False
        return True


class Copies(NamedTuple):
    """The list of one path's locked copies. An entry's name begins with its copy's inode."""

    folder: str
    name: str  # The path, for the user.
    actual: str
    inode: str

    @property
    def own_entry(self) -> str:
        return f"{self.folder}/{self.inode} {zlib.crc32(os.fsencode(self.actual)):x}"

    def take_if_free(self, request: Request, take: Callable[[], bool]) -> bool | None:
        """Return what `take` does, or None if another copy has the lock."""
        os.makedirs(self.folder, exist_ok=True)
        with one_at_a_time(self.folder):
            return None if any(self._is_held(name, request) for name in os.listdir(self.folder)) else take()

    def _is_held(self, name: str, request: Request) -> bool:
        if name.partition(" ")[0] == self.inode:  # The system's own lock serves for the same file.
            return False
        flags = os.O_RDWR if request.function.__name__ == "lockf" and request.operation & fcntl.LOCK_EX else os.O_RDONLY
        with suppress(OSError), opened_to_lock(f"{self.folder}/{name}", flags) as descriptor:
            if not request.try_on(descriptor):
                return True
        if request.operation & fcntl.LOCK_EX and not request.part:  # It has no lock at all.
            os.unlink(f"{self.folder}/{name}")
        return False

    def add_and_lock(self, request: Request, descriptor: int) -> bool:
        with suppress(FileNotFoundError):
            os.unlink(self.own_entry)
        os.symlink(self.actual, self.own_entry)
        return request.try_on(descriptor)

    def add_stand_in(self, request: Request, is_inherited: bool) -> bool:
        """Lock a new file in the copy's place, until this process has ended, and any that have inherited it."""
        descriptor = os.open(f"{self.own_entry} {os.urandom(4).hex()}", os.O_RDWR | os.O_CREAT, 0o666)
        os.set_inheritable(descriptor, is_inherited)
        return request.try_on(descriptor)


def hook() -> None:
    for usual in (fcntl.flock, fcntl.lockf):
        replacement = hooks.Replacement(partial(_lock, usual))
        vars(replacement).update(__name__=usual.__name__, __qualname__=usual.__name__, __module__="fcntl")
        setattr(fcntl, usual.__name__, replacement)


def _lock(usual: Callable[..., None], file: Any, operation: int, *part: int) -> None:
    descriptor = file.fileno() if hasattr(file, "fileno") else file
    is_taking = (operation & ~fcntl.LOCK_NB) in (fcntl.LOCK_SH, fcntl.LOCK_EX)
    is_the_codes = is_taking and hooks.text_of(".") is not None
    if not (copies := is_the_codes and hooks.unhooked(copies_of, hooks.files, descriptor, usual.__name__)):
        return usual(file, operation, *part)
    request = Request(usual, operation, part)
    seconds = 0 if operation & fcntl.LOCK_NB else math.inf
    while not wait_and_take(copies, request, partial(copies.add_and_lock, request, descriptor), seconds, descriptor):
        if not seconds:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        time.sleep(_LONGEST_PAUSE / 10)
    return None


def copies_of(files: ProcessFiles, descriptor: int, kind: str) -> Copies | None:
    """Return the list for an open file, or None if all trials have that same file."""
    view = files.view
    with suppress(OSError):
        actual = os.readlink(f"/proc/self/fd/{descriptor}")
        if isinstance(view, TrialView) and os.path.isabs(actual) and os.path.exists(actual):
            path = files.place(actual).path
            if not (view.live.is_given(path) or view.live.has_folder(path.rpartition("/")[0])):
                folder, inode = view.claims.folder_of_locks(path, kind), str(os.stat(actual).st_ino)
                return Copies(folder, name_of(path, view.top), actual, inode)
    return None


def wait_and_take(
    copies: Copies, request: Request, take: Callable[[], bool], seconds: float, descriptor: int
) -> bool | None:
    """Return what `take` does once no other copy has the lock, or None if one still has it after that many seconds."""
    pause, began, has_said = _SHORTEST_PAUSE, time.monotonic(), False
    while (is_taken := hooks.unhooked(copies.take_if_free, request, take)) is None:
        if request.function.__name__ == "flock":
            # As the system does when a lock changes its kind. Else two that share one would wait for each other.
            request.function(descriptor, fcntl.LOCK_UN)
        if (waited := time.monotonic() - began) >= seconds:
            break
        if waited > _SECONDS_BEFORE_NOTE and not has_said:
            print(f"hostler: waiting for the lock on {copies.name}", file=sys.stderr, flush=True)
            has_said = True
        time.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
    return is_taken
