"""A folder's lock. The kernel frees it when its holder dies, so it also tells who is alive."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from pathlib import Path

from hostler._core.errors import UsageError

# Try several times, since a reader may hold the lock for an instant.
_TRIES, _PAUSE = 25, 0.01
# Lustre without its `flock` option gives the first, and NFS without its lock service the second.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class Lock:
    """A held `flock`. Releasing it twice is harmless."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        _held.add(self)

    def __enter__(self) -> Lock:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self.descriptor)


_held: set[Lock] = set()


def _release_inherited() -> None:
    for lock in list(_held):
        lock.release()


# A forked child of a Python caller must not keep a finished run looking alive.
os.register_at_fork(after_in_child=_release_inherited)


def flock(descriptor: int, operation: int, path: Path) -> None:
    """Call `fcntl.flock`, and raise `UsageError` if the file system of `path` has no locks.

    There is no fallback on a lock file, since nothing would remove that when its holder is killed.
    """
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise UsageError(
            f"the file system of {path.parent} has no flock on {os.uname().nodename} ({error.strerror}): "
            "use a --root on another, or have it mounted with locks, as by Lustre's option flock"
        ) from None


def acquire(path: Path) -> Lock | None:
    """Take the lock, or return None if another holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    for _ in range(_TRIES):
        try:
            flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, path)
            return Lock(descriptor)
        except BlockingIOError:
            time.sleep(_PAUSE)
        except BaseException:
            os.close(descriptor)
            raise
    os.close(descriptor)
    return None


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB, path)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
