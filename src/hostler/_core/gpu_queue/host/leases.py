"""The agent's part in its machine's queue: it waits for devices, holds them, and reports use without a lease."""

from __future__ import annotations

import math
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hostler._core.gpu_queue.host import board
from hostler._core.gpu_queue.host.board import Board, Ticket
from hostler._core.gpu_queue.host.occupancy import Occupancy, device_name, room_on, users_of
from hostler._core.machine.loop import Loop
from hostler._core.protocol import messages

if TYPE_CHECKING:
    from hostler._core.protocol.specs import DeviceUse

MOST_INHERITED = 240  # One message can pass on 253 descriptors.


@dataclass
class _Waiting:
    """A ticket in the queue, with the sockets that show it to others."""

    request: messages.JoinQueue
    ticket: Ticket
    posted: socket.socket
    owner: socket.socket
    hints: Counter[bytes] = field(default_factory=Counter)  # All that it has been sent.


@dataclass
class _Lease:
    """The sockets that hold a gang's devices."""

    pool: str
    locks: list[socket.socket]
    notes: list[socket.socket] = field(default_factory=list)  # They say whose the locks are.


class Leases:
    """The tickets and leases of this agent's launcher. The agent calls it on its only thread."""

    def __init__(
        self, loop: Loop, send: Callable[[messages.DevicesGranted], None], get_ready: Callable[[], None]
    ) -> None:
        """`get_ready` is called while a ticket waits at the front."""
        self._loop, self._send, self._get_ready = loop, send, get_ready
        # By the launcher's number for each.
        self._waiting: dict[int, _Waiting] = {}
        self._leases: dict[int, _Lease] = {}
        self._suspended: list[messages.JoinQueue] = []
        self._reports: dict[str, socket.socket] = {}  # By device.
        self._reports_id, self._reports_owner = board.new_id(), list[socket.socket]()
        self._newly_reported: list[int] = []
        loop.every(math.inf, self._look)

    def join(self, message: messages.JoinQueue) -> None:
        ticket = Ticket(*message.ticket)
        ticket = ticket._replace(arrival=min(ticket.arrival, time.time_ns() // 1000))  # The clocks may differ.
        waiting = _Waiting(message, ticket, board.post_ticket(ticket), board.post_owner(ticket.id, message.run))
        self._waiting[message.gang] = waiting
        self._listen(waiting)
        self._look()

    def leave(self, number: int) -> None:
        """Withdraw a ticket or give back a lease. Workers that are still alive keep the devices until they end."""
        if waiting := self._waiting.pop(number, None):
            self._withdraw(waiting)
            waiting.owner.close()
            board.wake_front(waiting.ticket.pool)
        elif lease := self._leases.pop(number, None):
            _close([*lease.locks, *lease.notes])
            board.wake_front(lease.pool)

    def suspend(self) -> None:
        """Leave the queue while the launcher could not use any devices."""
        self._suspended = [waiting.request for waiting in self._waiting.values()]
        for request in self._suspended:
            self.leave(request.gang)

    def resume(self) -> None:
        while self._suspended:
            self.join(self._suspended.pop(0))

    def stop_reporting_use(self) -> None:
        if self._reports:
            _close([*self._reports.values(), *self._reports_owner])
            self._reports, self._reports_owner = {}, []
            board.wake_front(board.GPU)

    def close(self) -> None:
        for number in [*self._waiting, *self._leases]:
            self.leave(number)
        self.stop_reporting_use()

    def descriptors_for(self, use: DeviceUse) -> list[int]:
        """Return what a gang's processes are to keep open. Without a lease, its use of GPUs is reported from now on."""
        if use["lease"] is not None:
            return [each.fileno() for each in self._leases[use["lease"]].locks[:MOST_INHERITED]]
        if sys.platform != "linux" or not use["gpus"]:
            return []
        devices = {device_name(board.GPU, position): position for position in use["gpus"]}
        with suppress(OSError):  # A sandbox may forbid these names. The run has not asked for the queue.
            self._reports_owner = self._reports_owner or [board.post_owner(self._reports_id, use["run"])]
            for device in devices.keys() - self._reports.keys():
                self._reports[device] = board.post_hold(self._reports_id, device, is_leased=False)
                self._newly_reported.append(devices[device])
        return [self._reports[device].fileno() for device in devices if device in self._reports]

    def other_users(self) -> dict[int, str]:
        """Say who else is on each GPU whose use has been reported since the last call."""
        positions, self._newly_reported = sorted(self._newly_reported), []
        if not positions:
            return {}
        try:
            seen = Board()
            found = {each: users_of(seen, board.GPU, each, self._reports_id, os.getpid()) for each in positions}
        except OSError:
            return {}
        return {position: users for position, users in found.items() if users}

    def _listen(self, waiting: _Waiting) -> None:
        self._loop.read(waiting.posted.fileno(), lambda: self._on_hints(waiting))

    def _withdraw(self, waiting: _Waiting) -> None:
        self._loop.forget(waiting.posted.fileno())
        waiting.posted.close()

    def _on_hints(self, waiting: _Waiting) -> None:
        waiting.hints.update(board.hints_received(waiting.posted))
        passes = waiting.hints[board.PASSED], waiting.hints[board.PASSED_BY_LOWER]
        if board.must_reserve(waiting.ticket, *passes) and not waiting.ticket.reserves:
            waiting.ticket = waiting.ticket._replace(reserves=True)
            successor = board.post_ticket(waiting.ticket)
            self._withdraw(waiting)
            waiting.posted = successor
            self._listen(waiting)
        self._look()

    def _look(self) -> None:
        pauses = [self._try(number, waiting) for number, waiting in list(self._waiting.items())]
        self._loop.every(min(pauses, default=math.inf), self._look)

    def _try(self, number: int, waiting: _Waiting) -> float:
        """Take the devices if it is this ticket's turn, and tell others of theirs. Return the time to the next look."""
        seen, own = Board(), waiting.ticket
        tickets = [each for each in seen.tickets(own.pool) if each.id != own.id]
        tickets = sorted([*tickets, own], key=lambda each: each.rank)
        occupancy = Occupancy(seen, own.pool, own.positions)
        # A part joins others first, to leave whole GPUs free. It passes nobody, or a GPU might never be emptied.
        wanted_earlier = {position for each in tickets[: tickets.index(own)] for position in each.positions}
        shared = [each for each, room in occupancy.room.items() if room >= waiting.request.percent]
        shared = sorted(own.positions.intersection(shared) - wanted_earlier)
        if len(shared) >= own.count and self._take(number, waiting, shared[: own.count]):
            return math.inf
        for turn in board.turns(tickets, occupancy.free, occupancy.outside):
            if turn.ticket is not own:
                # Only downwards, or two that see the machine differently would wake each other for ever.
                seen.tell([turn.ticket] if turn.ticket.rank > own.rank else [], board.TURN)
            elif self._take(number, waiting, turn.positions) and turn.passes:
                seen.tell([turn.passes], board.PASSED_BY_LOWER if own.priority < turn.passes.priority else board.PASSED)
        if number in self._waiting and own in board.front(tickets):
            self._get_ready()
        return board.seconds_between_looks(tickets.index(own))

    def _take(self, number: int, waiting: _Waiting, positions: Sequence[int]) -> bool:
        ticket, devices = waiting.ticket, [device_name(waiting.ticket.pool, each) for each in positions]
        locks = list(filter(None, map(board.lock, devices)))
        # Looked at again under the locks, since a part may have been taken meanwhile.
        percent, seen = waiting.request.percent, Board()
        is_taken = any(room_on(seen, each) < percent for each in devices if each in seen.parts)
        if len(locks) < len(devices) or is_taken:
            _close(locks)
            return False
        holds = [board.post_hold(ticket.id, device, is_leased=True) for device in devices]
        if percent < 100:
            parts = [board.post_part(ticket.id, device, percent) for device in devices]
            _close(locks)
            # The workers inherit the holds too: by those, a release that knows no parts sees the GPU as in use.
            locks, holds = [*parts, *holds], []
        self._leases[number] = _Lease(ticket.pool, locks, [*holds, waiting.owner])
        self._withdraw(self._waiting.pop(number))
        self._send(messages.DevicesGranted(gang=number, positions=list(positions)))
        board.wake_front(ticket.pool)
        return True


def _close(sockets: Iterable[socket.socket]) -> None:
    for each in sockets:
        each.close()
