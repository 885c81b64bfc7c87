"""What a gang needs of its host besides devices: free ports, and enough open files."""

from __future__ import annotations

import resource
import socket
import sys
from contextlib import suppress


class PortReservation:
    """Free ports that stay ours until a gang ends.

    Each is bound and not listened on. So no other program is given it, yet a worker's server can still take it.
    """

    def __init__(self, count: int) -> None:
        self._sockets = [socket.socket() for _ in range(count)]
        for each in self._sockets:
            each.bind(("", 0))
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.ports: list[int] = [each.getsockname()[1] for each in self._sockets]
        if sys.platform != "linux":  # Elsewhere a bound socket would be in the server's way.
            self.release()

    def release(self) -> None:
        for each in self._sockets:
            each.close()


def descriptors_needed(workers: int) -> int:
    """Return how many open files an agent needs for this many workers."""
    # For each: both ends of its connection and of two streams, its stdin, its control file, its port, and the
    # socket for its subprocesses.
    return 10 * workers + 64


def allow_workers(count: int) -> None:
    """Raise this process's limit on open files as far as that many workers need, or as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = descriptors_needed(count)
    if 0 <= soft < needed:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
