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

_FLAGS = {"rb": os.O_RDONLY, "ab": os.O_WRONLY | os.O_APPEND | os.O_CREAT}
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`, which begins with the lock's type.
_COPIED_AT_ONCE = 1 << 20

_kept: dict[int, tuple[str, os.stat_result]] = {}  # By descriptor: its mode and its file.


@contextmanager
def opened(path: str | os.PathLike[str], mode: Literal["rb", "ab"] = "rb") -> Iterator[BinaryIO]:
    """Open a file as `open` does, for a `with` block."""
    descriptor = _take_kept(path, mode) if _kept else None
    if descriptor is None:
        # Only a file's owner may read it without setting its access time.
        is_owner = mode == "rb" and os.stat(path).st_uid == os.geteuid()
        descriptor = os.open(path, _FLAGS[mode] | getattr(os, "O_NOATIME", 0) * is_owner, 0o666)
    try:
        with open(descriptor, mode, closefd=False) as file:
            yield file
    finally:
        _close_unless_locked(descriptor, mode)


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
    for descriptor in list(_kept):
        with suppress(KeyError, OSError):  # Another thread has taken it, or the code has closed it.
            its_mode, status = _kept.pop(descriptor)
            if not os.path.samestat(os.fstat(descriptor), status):
                continue
            if found is None and its_mode == mode and wanted and os.path.samestat(wanted, status):
                os.lseek(descriptor, 0, os.SEEK_SET)
                found = descriptor
            else:
                _close_unless_locked(descriptor, its_mode)
    return found


def _close_unless_locked(descriptor: int, mode: str) -> None:
    if _is_locked(descriptor):
        _kept[descriptor] = mode, os.fstat(descriptor)
    else:
        os.close(descriptor)


def _is_locked(descriptor: int) -> bool:
    """Tell whether any process has a lock on the file. Unlike F_GETLK, this request sees our own too."""
    if sys.platform == "linux":
        with suppress(OSError):  # The file system has no locks.
            answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
            return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
    return False


def _close_inherited() -> None:
    """A fork has none of its parent's locks, and would share the descriptors' positions with it."""
    while _kept:
        descriptor, (_, status) = _kept.popitem()
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), status):
                os.close(descriptor)


os.register_at_fork(after_in_child=_close_inherited)
