"""Who uses this machine's devices, by the queue's board and by NVML."""

from __future__ import annotations

import pwd
import sys
from collections.abc import Collection, Iterator, Set
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.gpu_queue.host.board import CPU, GPU, Board
from hostler._core.machine import processes
from hostler._core.machine.devices import gpu_uuids

if TYPE_CHECKING:
    from hostler._core.protocol.specs import QueueReport, QueueUser, QueueWaiter


def device_name(pool: str, position: int) -> str:
    """Return the name that a device is locked by. A GPU's is its UUID, since a container numbers its own from 0."""
    uuids = gpu_uuids() if pool == GPU else []
    return uuids[position] if position < len(uuids) else f"{pool}{position}"


class Occupancy:
    """Which devices of a pool are free, and which are in use outside the queue, by position."""

    def __init__(self, board: Board, pool: str, positions: Set[int]) -> None:
        """All GPUs that NVML knows are looked at besides these, since other tickets may want them."""
        known = {*positions, *range(len(gpu_uuids()) if pool == GPU else 0)}
        unlocked = {each for each in known if device_name(pool, each) not in board.locked}
        shared = {each for each in unlocked if device_name(pool, each) in board.parts}
        whole = unlocked - shared
        self.outside = {each for each in whole if device_name(pool, each) in board.holds or _pids_on(pool, each)}
        self.free = whole - self.outside
        # The percent that is left of each GPU that runs share.
        self.room = {each: room_on(board, device_name(pool, each)) for each in shared}


def room_on(board: Board, device: str) -> int:
    """Return the percent of a device that no lease of a part has taken. A run without a lease leaves none."""
    is_leased = all(hold.is_leased for hold in board.holds.get(device, ()))
    return 100 - board.parts.get(device, 0) if is_leased else 0


def users_of(board: Board, pool: str, position: int, own_id: str, own_pid: int) -> str:
    """Name those on a device other than one agent and its descendants, as in "ada's run big"."""
    from hostler._core.job.text import some_of

    users = _users(board, pool, position, own_id, processes.family_of(own_pid))
    return some_of([describe_user(user) for user in users], most=3)


def describe_user(user: QueueUser) -> str:
    whose = f"{user['user']}'s " if user["user"] else ""
    if user["pid"] is not None:
        return f"{whose}process {user['pid']}"
    return f"{whose}run {user['run']}" if user["run"] else "what is left of a run that has ended"


def describe_queue(gpus: Collection[int], cpus: int) -> QueueReport:
    if sys.platform != "linux":
        raise OSError("the queue needs Linux")
    board = Board()
    positions = [*((GPU, each) for each in gpus), *((CPU, each) for each in range(cpus))]
    return {
        "devices": [
            {"kind": pool, "index": position, "holders": list(_users(board, pool, position))}
            for pool, position in positions
        ],
        "waiting": waiters(board),
    }


def waiters(board: Board) -> list[QueueWaiter]:
    found: list[QueueWaiter] = []
    for ticket in board.tickets():
        owner = board.owners.get(ticket.id)
        found.append(
            {
                "id": ticket.id,
                "user": _user_name(owner.uid) if owner else None,
                "run": owner.run if owner else None,
                "pool": ticket.pool,
                "count": ticket.count,
                "priority": ticket.priority,
                "since": ticket.arrival / 1e6,
                "reserves": ticket.reserves,
            }
        )
    return found


def _users(
    board: Board, pool: str, position: int, own_id: str = "", own_pids: Collection[int] = ()
) -> Iterator[QueueUser]:
    device = device_name(pool, position)
    holds = [hold for hold in board.holds.get(device, ()) if hold.id != own_id]
    for hold in holds:
        owner = board.owners.get(hold.id)
        user, run = (_user_name(owner.uid), owner.run) if owner else (None, None)
        yield {"user": user, "run": run, "pid": None, "since": hold.since, "queued": hold.is_leased}
    if (device in board.locked or device in board.parts) and not any(hold.is_leased for hold in holds):
        yield {"user": None, "run": None, "pid": None, "since": None, "queued": True}
    elif not holds:  # Else the processes are likely those of the holders.
        for pid in (pid for pid in _pids_on(pool, position) if pid not in own_pids):
            yield {"user": _user_of(pid), "run": None, "pid": pid, "since": None, "queued": False}


def _pids_on(pool: str, position: int) -> list[int]:
    if pool != GPU or not gpu_uuids():
        return []
    from hostler._core.machine.gpu_processes import occupying_processes

    return occupying_processes(position)


def _user_of(pid: int) -> str | None:
    with suppress(OSError):
        return _user_name(Path(f"/proc/{pid}").stat().st_uid)
    return None


def _user_name(uid: int) -> str:
    with suppress(KeyError, OverflowError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)
