"""A folder's lock. The kernel frees it when its holder dies, so it also tells who is alive."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import time
from pathlib import Path

from hostler._core.errors import UsageError

# Try several times, since a reader may hold the lock for an instant.
_TRIES, _PAUSE = 25, 0.01
# Lustre without its `flock` option gives the first, and NFS without its lock service the second.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_LOCAL_LOCKS = ("localflock", "nolock", "local_lock=all", "local_lock=flock", "nobrl")  # Of Lustre, NFS and SMB.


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


def acquire(path: Path, tries: int = _TRIES) -> Lock | None:
    """Take the lock, or return None if another holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    for left in reversed(range(tries)):
        try:
            flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, path)
            return Lock(descriptor)
        except BlockingIOError:
            time.sleep(_PAUSE if left else 0)
        except BaseException:
            os.close(descriptor)
            raise
    os.close(descriptor)
    return None


def wait_for(path: Path, *, is_shared: bool = False) -> Lock:
    """Take the lock, however long another holds it."""
    held = Lock(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
    try:
        flock(held.descriptor, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX, path)
    except BaseException:
        held.release()
        raise
    return held


def require_locks_across_hosts(path: Path, mounts: Path = Path("/proc/self/mounts")) -> None:
    """Refuse a folder on a network file system whose locks other hosts would not see."""
    real, options, longest = Path(os.path.realpath(path)), "", -1
    for line in mounts.read_text(errors="surrogateescape").splitlines() if mounts.exists() else ():
        _, spelled, _, own, *_ = line.split(" ")
        place = re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), spelled)
        if real.is_relative_to(place) and len(place) >= longest:
            options, longest = own, len(place)
    if local := [option for option in options.split(",") if option in _LOCAL_LOCKS]:
        raise UsageError(
            f"{path} is mounted with {local[0]} on {os.uname().nodename}, so jobs on other hosts would not see each "
            "other's locks: use a --root on another file system, or give --nodes to stay in one allocation"
        )


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB, path)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
