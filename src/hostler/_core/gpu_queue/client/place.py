"""A job's place in the queue, and the ticket that holds it for a detached job from the moment of its submission.

For a job on this machine that is a ticket like any other. For one with hosts it stands in a pool of its own here, with
this user's jobs of the same size for the same hosts, so that only the first few of those hold connections.
"""

from __future__ import annotations

import os
import sys
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from hostler._core.gpu_queue.client.placements import Placement, placements_text
from hostler._core.gpu_queue.host import board
from hostler._core.job.hosts import LOCAL_HOST

FOR_HOSTS = "hosts-"  # The start of such a pool's name.


@dataclass
class Place:
    """A job's place in the queue: when it arrived, and its ticket if it has been detached."""

    id: str = field(default_factory=board.new_id)
    arrival: int = field(default_factory=lambda: time.time_ns() // 1000)
    pool: str = ""
    descriptors: Sequence[int] = ()  # Of the ticket, and of its owner's name.

    def hold(self, placements: Sequence[Placement], priority: int, run: str) -> str:
        """Post the ticket, and say what the job waits for."""
        if sys.platform != "linux":
            return placements_text(placements)
        ticket = placements[0][0].ticket(self.id, priority, self.arrival)
        if placements[0][0].node.host is not LOCAL_HOST:
            requests = [
                (request.node.host, request.pool, request.count, request.positions)
                for placement in placements
                for request in placement
            ]
            pool = f"{FOR_HOSTS}{ticket.pool}-{zlib.crc32(repr((os.getuid(), requests)).encode()):x}"
            ticket = ticket._replace(pool=pool, count=sum(request.count for request in placements[0]), among=1)
        self.pool = ticket.pool
        self.descriptors = [board.post_ticket(ticket).detach(), board.post_owner(self.id, run).detach()]
        return placements_text(placements)

    def close(self) -> None:
        """Close this process's copy of the ticket."""
        for descriptor in self.descriptors:
            os.close(descriptor)
        self.descriptors = ()

    def give_up(self) -> None:
        """Close the ticket, and wake the jobs that are now at the front."""
        if self.descriptors:
            self.close()
            board.wake_front(self.pool)
