"""A machine's queue, kept as the names of Unix sockets in Linux's abstract namespace.

Whoever waits for devices or holds them binds a socket whose name says so. The kernel frees a name when its last holder
dies, lets only one socket have it, and lists all names in `/proc/net/unix` for every user. No file is involved, so
there is nothing to clear up, to get the permissions of right, or to plant a link in.

    lock/DEVICE                    the lease itself: binding this name takes the device
    hold/PID/ID/DEVICE/KIND/SINCE  who uses a device, with a lease or without one
    part/PID/ID/DEVICE/PERCENT     a lease of a part of a GPU. `lock/DEVICE` is then held only while one is taken
    wait/PID/ID/POOL/...           a `Ticket`
    name/PID/ID/UID/RUN            whose an ID is

Other releases of Hostler on the machine read the same names: add kinds, but never change one. Any user can bind any
name, so one that does not parse is passed over. `waiting_main.py` imports this module, which must stay small.
"""

from __future__ import annotations

import errno
import os
import socket
import time
from collections.abc import Iterable, Set
from contextlib import suppress
from typing import NamedTuple

GPU, CPU = "gpu", "cpu"
MOST_DEVICES = 4096
_FIRST_IN_FRONT, _MOST_IN_FRONT = 4, 8
# The hints that are sent to a ticket: it is its turn; it is at the front; a later job of the same priority, or one of a
# lower priority, has got devices that it waits for.
TURN, NEAR, PASSED, PASSED_BY_LOWER = b"t", b"n", b"p", b"l"

# Tests and benchmarks give each imagined machine a queue of its own by this variable.
_PREFIX = f"hostler{os.environ.get('HOSTLER_QUEUE_ID', '')[:8]}/"
_MOST_NAME_BYTES = 107

# Devices stand idle while they are reserved. With fewer passes, mixed jobs lose over 5% of the time to that.
_PASSES_PER_DEVICE = 6
_QUICKEST_LOOK, _SLOWEST_LOOK = 0.2, 60.0


class Ticket(NamedTuple):
    """A job's place in the queue. It waits for `count` devices of a pool, which are known by their positions."""

    id: str
    pool: str
    priority: int
    arrival: int  # Microseconds since 1970.
    count: int  # type: ignore[assignment]
    among: int  # A bit for each position that it may use. For CPUs, which are all alike: how many there are.
    reserves: bool = False  # It has been passed often enough, so free devices are kept for it.

    @property
    def rank(self) -> tuple[int, int, str]:
        return -self.priority, self.arrival, self.id

    @property
    def positions(self) -> set[int]:
        if self.pool == CPU:
            return set(range(min(self.among, MOST_DEVICES)))
        return {position for position in range(self.among.bit_length()) if self.among >> position & 1}


class Hold(NamedTuple):
    id: str
    is_leased: bool  # Else a run without `--queue` uses the device.
    since: int  # Seconds since 1970.


class Owner(NamedTuple):
    uid: int
    run: str


def new_id() -> str:
    return os.urandom(5).hex()


def lock(device: str) -> socket.socket | None:
    """Take a device, or return None if another has it."""
    try:
        return _bind(f"lock/{device}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    return None


def post_hold(id: str, device: str, *, is_leased: bool) -> socket.socket:
    return _bind(f"hold/{os.getpid()}/{id}/{device}/{int(is_leased)}/{int(time.time())}")


def post_part(id: str, device: str, percent: int) -> socket.socket:
    return _bind(f"part/{os.getpid()}/{id}/{device}/{percent}")


def post_ticket(ticket: Ticket) -> socket.socket:
    fields = f"{ticket.pool}/{ticket.priority}/{ticket.arrival:x}/{ticket.count}/{ticket.among:x}/{ticket.reserves:d}"
    return _bind(f"wait/{os.getpid()}/{ticket.id}/{fields}")


def post_owner(id: str, run: str) -> socket.socket:
    """A long name of a run is cut off."""
    return _bind(f"name/{os.getpid()}/{id}/{os.getuid()}/{run}")


def _bind(name: str) -> socket.socket:
    bound = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        bound.setblocking(False)
        bound.bind(b"\0" + os.fsencode(_PREFIX + name)[:_MOST_NAME_BYTES])
    except OSError:
        bound.close()
        raise
    return bound


class Board:
    """The names that are bound at one moment. It may miss one that comes or goes meanwhile, but `lock` never does."""

    def __init__(self) -> None:
        self.locked: set[str] = set()
        self.holds: dict[str, list[Hold]] = {}  # By device.
        self.parts: dict[str, int] = {}  # The percent of each device that is leased in parts.
        self.owners: dict[str, Owner] = {}
        self._tickets: dict[str, Ticket] = {}
        self._addresses: dict[str, list[bytes]] = {}
        with open("/proc/net/unix", "rb") as file:
            parts = file.read().split(b" @" + _PREFIX.encode())
        for part in parts[1:]:
            with suppress(ValueError):
                self._take(part.partition(b"\n")[0])

    def _take(self, name: bytes) -> None:
        kind, _, rest = name.decode(errors="replace").partition("/")
        if kind == "lock":
            self.locked.add(rest)
            return
        _, id, rest = rest.split("/", 2)
        if kind == "hold":
            device, is_leased, since = rest.split("/")
            self.holds.setdefault(device, []).append(Hold(id, is_leased == "1", int(since[:11])))
        elif kind == "part":
            device, percent = rest.split("/")
            self.parts[device] = self.parts.get(device, 0) + max(int(percent), 1)
        elif kind == "name":
            uid, run = rest.split("/", 1)
            self.owners[id] = Owner(int(uid[:10]), run)
        elif kind == "wait":
            pool, priority, arrival, count, among, reserves = rest.split("/")
            ticket = Ticket(id, pool, int(priority), int(arrival[:14], 16), int(count), int(among, 16), reserves == "1")
            # For a moment, or while a waiting job becomes a launcher, a ticket has two sockets.
            if ticket.count > 0 and (ticket.reserves or id not in self._tickets):
                self._tickets[id] = ticket
            self._addresses.setdefault(id, []).append(b"\0" + _PREFIX.encode() + name)

    def tickets(self, pool: str | None = None) -> list[Ticket]:
        """Return those of one pool or of all, the first to be served first."""
        return sorted(
            (each for each in self._tickets.values() if pool in (None, each.pool)), key=lambda each: each.rank
        )

    def tell(self, tickets: Iterable[Ticket], hint: bytes) -> None:
        """Send a hint to each ticket. It may be lost, so those who wait also look by themselves."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            for address in (address for each in tickets for address in self._addresses.get(each.id, ())):
                with suppress(OSError):
                    sender.sendto(hint, address)


def front(tickets: Iterable[Ticket]) -> list[Ticket]:
    """Return the tickets, of those in order, that need a launcher that is ready. The others only wait.

    They are the first few, and those that would pass them: any with under two tickets ahead that are as small.
    """
    found: list[Ticket] = []
    for ticket in tickets:
        if len(found) < _FIRST_IN_FRONT or sum(each.count <= ticket.count for each in found) < 2:
            found.append(ticket)
    return found[:_MOST_IN_FRONT]


def wake_front(pool: str) -> None:
    """Call this when a ticket or a lease has gone."""
    with suppress(OSError):
        seen = Board()
        seen.tell(front(seen.tickets(pool)), NEAR)


def hints_received(ticket: socket.socket) -> list[bytes]:
    """Return what has been sent to a ticket since the last call, up to a limit, since any user can send."""
    hints = []
    with suppress(BlockingIOError):
        for _ in range(64):
            hints.append(ticket.recv(1))
    return hints


class Turn(NamedTuple):
    """A ticket that may take devices now."""

    ticket: Ticket
    positions: list[int]
    passes: Ticket | None  # The first earlier ticket that is still waiting for any of them.


def turns(tickets: Iterable[Ticket], free: Set[int], outside: Set[int] = frozenset()) -> list[Turn]:
    """Share out the free devices among tickets that are in order.

    `outside` are those in use without a lease. Nothing is reserved for a ticket that needs one of them, since they
    may never come back.
    """
    left, given = set(free), []
    blocked: list[Ticket] = []
    for ticket in tickets:
        if not left:
            break
        wanted = ticket.positions
        usable = sorted(left & wanted)
        if len(usable) >= ticket.count:
            taken = usable[: ticket.count]
            passes = next((each for each in blocked if not each.positions.isdisjoint(taken)), None)
            given.append(Turn(ticket, taken, passes))
            left.difference_update(taken)
        elif len(wanted - outside) >= ticket.count:
            blocked.append(ticket)
            if ticket.reserves:
                left -= wanted
    return given


def must_reserve(ticket: Ticket, passes: int, passes_by_lower: int) -> bool:
    """Tell whether a ticket has been passed often enough, by jobs of its own priority and by those of a lower one."""
    return passes / _PASSES_PER_DEVICE + passes_by_lower >= len(ticket.positions)


def seconds_between_looks(place: int) -> float:
    """The first ticket looks often and tells the others, which only guard against its death."""
    return min(_QUICKEST_LOOK * (place + 1) ** 2, _SLOWEST_LOOK)
