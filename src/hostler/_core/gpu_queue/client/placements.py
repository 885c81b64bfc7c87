"""What a job under `--queue` asks for: device requests, and the placements that would fit it. No I/O."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from hostler._core.cluster.cluster import Node
from hostler._core.errors import UsageError
from hostler._core.gpu_queue.host.board import CPU, GPU, Ticket
from hostler._core.job.hardware import Hardware
from hostler._core.job.hosts import LOCAL_HOST
from hostler._core.job.job import Job
from hostler._core.job.plan import cpus_needed

_MOST_POSITIONS = 64  # A ticket's name has room for no more.


@dataclass(frozen=True)
class DeviceRequest:
    """A request for some devices of one node."""

    node: Node
    pool: str
    count: int
    percent: int = 100  # Of each. Runs that need less can share a GPU.

    @property
    def positions(self) -> list[int]:
        """The positions of the devices that it may be given."""
        if self.pool == CPU:
            return list(range(self.node.hardware.threads))
        return [gpu.position for gpu in self.node.hardware.gpus if gpu.position is not None]

    def ticket(self, id: str, priority: int, arrival: int) -> Ticket:
        among = len(self.positions) if self.pool == CPU else sum(1 << each for each in set(self.positions))
        return Ticket(id, self.pool, priority, arrival, self.count, among)

    def hardware(self, positions: Sequence[int]) -> Hardware:
        """Return the node's hardware with only these devices, and their share of its threads."""
        whole = self.node.hardware
        if self.pool == CPU:
            return dataclasses.replace(whole, threads=self.count)
        gpus = tuple(gpu for gpu in whole.gpus if gpu.position in positions)
        return dataclasses.replace(whole, gpus=gpus, threads=max(whole.threads * len(gpus) // len(whole.gpus), 1))


# The requests that must all be met at once: one, or for a job that spans hosts one on each.
Placement = tuple[DeviceRequest, ...]


def placements_of(job: Job, gpus: int | None, nodes: Sequence[Node]) -> list[Placement]:
    """Return a placement for each node that is large enough, or else one that spans the first nodes.

    `gpus` is how many the job needs if there are any, and None for all of one host's.
    """
    _check(nodes)
    first_names = {node.report["machine"]: node for node in reversed(nodes)}
    nodes = [node for node in nodes if first_names[node.report["machine"]] is node]
    pool = GPU if gpus != 0 and any(node.hardware.gpus for node in nodes) else CPU
    wanted = gpus if pool == GPU else cpus_needed(job)
    workers = job.settings.least_workers
    sizes = {node: len(DeviceRequest(node, pool, 0).positions) for node in nodes}
    rooms = {node: min(size, node.host.slots or size) for node, size in sizes.items()}
    alone: list[Placement] = [
        (DeviceRequest(node, pool, wanted or rooms[node]),)
        for node in nodes
        if (wanted or 1) <= sizes[node] and workers <= (node.host.slots or workers)
    ]
    if alone:
        return alone
    may_span = wanted == workers and not job.target.is_launcher
    if not may_span or sum(rooms.values()) < workers:
        most = sum(rooms.values()) if may_span else max(rooms.values(), default=0)
        where = "this machine has" if nodes and nodes[0].host is LOCAL_HOST else "the hosts have room for"
        shares = ", or let the workers share GPUs with --num-gpus" if pool == GPU and may_span else ""
        raise UsageError(
            f"--queue would wait for ever: the job needs {_devices(pool, wanted or workers)}, and {where} {most}; "
            f"ask for fewer{shares}"
        )
    spanning: list[DeviceRequest] = []
    for node, room in rooms.items():
        if share := min(room, workers - sum(each.count for each in spanning)):
            spanning.append(DeviceRequest(node, pool, share))
    return [tuple(spanning)]


def placements_text(placements: Sequence[Placement]) -> str:
    """Say what a job waits for, as in "2 GPUs on a or b"."""
    first = placements[0][0]
    if first.node.host is LOCAL_HOST:
        return _devices(first.pool, first.count)
    if len(placements[0]) > 1:
        return " and ".join(f"{_devices(each.pool, each.count)} on {each.node.host.name}" for each in placements[0])
    is_alike = len({placement[0].count for placement in placements}) == 1
    hosts = " or ".join(placement[0].node.host.name for placement in placements)
    return f"{_devices(first.pool, first.count) if is_alike else 'all GPUs'} on {hosts}"


def _devices(pool: str, count: int) -> str:
    return f"{count} {pool.upper()}{'' if count == 1 else 's'}"


def _check(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.report["platform"] != "linux":
            raise UsageError(f"--queue needs Linux, and {node.hardware.host} has not: leave it out, or give --hosts")
        for gpu in node.hardware.gpus:
            if gpu.position is None or gpu.position >= _MOST_POSITIONS:
                raise UsageError(
                    f"--queue cannot tell which GPU of {node.hardware.host} is {gpu.name}: "
                    f"name it in {node.hardware.gpu_variable} as `nvidia-smi -L` does"
                )
