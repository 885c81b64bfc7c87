"""Opening the user's files from within a worker, without an effect that its code could notice.

Closing any descriptor of a file releases all of the process's `lockf` locks on it, SQLite's among them. So a
descriptor of a locked file stays open, and is used again. Reads leave the access time alone, since that tells whether
a program has read the file.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Literal

SQLITE_HEADER = b"SQLite format 3\0"

_NO_ACCESS_TIME = getattr(os, "O_NOATIME", 0)
_FLAGS = {"rb": os.O_RDONLY, "ab": os.O_WRONLY | os.O_APPEND | os.O_CREAT}
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`, which begins with the lock's type.
_COPIED_AT_ONCE = 1 << 20

_kept: dict[int, tuple[str, os.stat_result]] = {}  # By descriptor: its mode and its file.


@contextmanager
def opened(path: str | os.PathLike[str], mode: Literal["rb", "ab"] = "rb") -> Iterator[BinaryIO]:
    """Open a file as `open` does, for a `with` block."""
    descriptor = _take_kept(path, mode) if _kept else None
    if descriptor is None:
        is_unnoticed = mode == "rb" and keeps_access_time(os.stat(path))
        descriptor = os.open(path, _FLAGS[mode] | _NO_ACCESS_TIME * is_unnoticed, 0o666)
    try:
        with open(descriptor, mode, closefd=False) as file:
            yield file
    finally:
        _close_unless_locked(descriptor, mode)


def keeps_access_time(status: os.stat_result) -> bool:
    """Tell whether `opened` can read a file without setting its access time. Only the owner may, and only on Linux."""
    return bool(_NO_ACCESS_TIME) and status.st_uid == os.geteuid()


def copy_file(source: str, destination: str) -> None:
    """Copy a file with its mode and times, as `shutil.copy2` does."""
    with opened(source) as content, open(destination, "wb") as copy:
        shutil.copyfileobj(content, copy, _COPIED_AT_ONCE)
    shutil.copystat(source, destination)


def _take_kept(path: str | os.PathLike[str], mode: str) -> int | None:
    """Return a kept descriptor of this file, if there is one, and close those whose locks have gone."""
    wanted, found = None, None
    with suppress(FileNotFoundError):
        wanted = os.stat(path)
    for descriptor, its_mode, status in _take_all_kept():
        if found is None and its_mode == mode and wanted and os.path.samestat(wanted, status):
            os.lseek(descriptor, 0, os.SEEK_SET)
            found = descriptor
        else:
            _close_unless_locked(descriptor, its_mode)
    return found


def _take_all_kept() -> Iterator[tuple[int, str, os.stat_result]]:
    for descriptor in list(_kept):
        with suppress(KeyError, OSError):  # Another thread has taken it, or the code has closed it.
            mode, status = _kept.pop(descriptor)
            if os.path.samestat(os.fstat(descriptor), status):
                yield descriptor, mode, status


def _close_unless_locked(descriptor: int, mode: str) -> None:
    if _is_locked(descriptor):
        _kept[descriptor] = mode, os.fstat(descriptor)
    else:
        os.close(descriptor)


def _is_locked(descriptor: int) -> bool:
    """Tell whether any process has a lock on the file. Only Linux shows our own, so elsewhere any database may."""
    with suppress(OSError):  # The file system has no locks, or the descriptor is not for reading.
        if sys.platform == "linux":
            answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
            return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
        return os.pread(descriptor, len(SQLITE_HEADER), 0) == SQLITE_HEADER
    return False


def _close_inherited() -> None:
    """A fork has none of its parent's locks, and would share the descriptors' positions with it."""
    for descriptor, _, _ in _take_all_kept():
        os.close(descriptor)


os.register_at_fork(after_in_child=_close_inherited)
