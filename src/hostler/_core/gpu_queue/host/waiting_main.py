"""The entry point of a detached job that waits far back in a queue. It becomes the launcher when its turn nears.

A launcher and its agent take several times the memory of this process, which imports next to nothing. It has inherited
the job's ticket and the folder's locks, and passes them on.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import time

from hostler._core import boot
from hostler._core.gpu_queue.host.board import TURN, Board, front, hints_received, seconds_between_looks

_POLL_SECONDS, _YIELDING_SECONDS = 1.0, 0.3


def main(ticket: str, id: str, pool: str, stop_file: str, *launchers_arguments: str) -> None:
    posted = socket.socket(fileno=int(ticket))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under `nohup`.
            signal.signal(number, lambda *_: open(stop_file, "ab").close())
    next_look = 0.0
    while os.path.isdir(os.path.dirname(stop_file)) and not os.path.exists(stop_file):
        if time.monotonic() >= next_look:
            tickets = Board().tickets(pool)
            own = next((each for each in tickets if each.id == id), None)
            if not own or own in front(tickets):
                break
            next_look = time.monotonic() + seconds_between_looks(tickets.index(own))
        if select.select([posted], [], [], _POLL_SECONDS)[0]:  # Only a ticket whose turn is near is told anything.
            _let_others_start(posted)
            break
    posted.detach()
    command = boot.command(boot.LAUNCHER, *launchers_arguments)
    os.execv(command[0], command)


def _let_others_start(posted: socket.socket) -> None:
    """Leave the CPU for a moment to the jobs that have just been given devices, unless it is this one's turn too."""
    end = time.monotonic() + _YIELDING_SECONDS
    while TURN not in hints_received(posted) and select.select([posted], [], [], max(end - time.monotonic(), 0))[0]:
        if time.monotonic() >= end:
            return
