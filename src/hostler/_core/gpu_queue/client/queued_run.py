"""A run under `--queue`: its spec follows from the devices that it is given."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from hostler._core.cluster.cluster import Node
from hostler._core.cluster.launch_spec import Allocation, LaunchSpec
from hostler._core.errors import UsageError
from hostler._core.gpu_queue.client.leases import DeviceQueue, Lease
from hostler._core.gpu_queue.client.placements import DeviceRequest, Placement, placements_of
from hostler._core.gpu_queue.host.board import GPU
from hostler._core.job.commands import nodes_of_launcher
from hostler._core.job.hardware import Hardware, usable_fraction
from hostler._core.job.hosts import LOCAL_HOST
from hostler._core.job.job import Job
from hostler._core.job.plan import Plan, gpus_needed, plan


def placements_of_run(job: Job, nodes: Sequence[Node]) -> list[Placement]:
    workers, has_hosts = job.settings.workers, any(node.host is not LOCAL_HOST for node in nodes)
    if not (job.target.is_launcher and has_hosts):
        placements = placements_of(job, gpus_needed(job, workers), nodes)
        return [tuple(_with_share(job, request, len(each) > 1) for request in each) for each in placements]
    # Each worker is another launcher, with a host of its own.
    count = workers if isinstance(workers, int) else nodes_of_launcher(job.args) or 1
    alone = placements_of(job.with_settings(workers=None), gpus_needed(job, 1), nodes)
    if len(alone) < count:
        raise UsageError(f"--queue would wait for ever: the job needs {count} hosts, and has {len(alone)}; give more")
    return alone if count == 1 else [tuple(request for (request,) in alone[:count])]


def _with_share(job: Job, request: DeviceRequest, spans_hosts: bool) -> DeviceRequest:
    """Ask for only the `--memory-fraction` of each GPU, for each worker on it.

    Not for a command, since the limit is not set in the processes that it starts.
    """
    if not job.settings.memory_fraction or request.pool != GPU or job.target.is_program:
        return request
    workers = 1 if spans_hosts else math.ceil(job.settings.least_workers / request.count)
    percent = math.ceil(round(100 * job.settings.memory_fraction * workers, 6))
    return dataclasses.replace(request, percent=min(percent, 100))


def plan_on(job: Job, placement: Placement, parts: Mapping[Node, Hardware]) -> Plan:
    """Plan a job on one host as if that had no other devices, or on several with a worker for each device."""
    if job.settings.memory_fraction and placement[0].percent < 100:
        gpus = [gpu for hardware in parts.values() for gpu in hardware.gpus]
        job = job.with_settings(memory_fraction=usable_fraction(job.settings.memory_fraction, gpus))
    slots = [1 if job.target.is_launcher else request.count for request in placement]
    hosts = [dataclasses.replace(request.node.host, slots=each) for request, each in zip(placement, slots, strict=True)]
    return plan(job, [len(hardware.gpus) for hardware in parts.values()], hosts if len(placement) > 1 else ())


def likely_parts(placement: Placement) -> dict[Node, Hardware]:
    """Return what an idle machine would grant, so that a mistake can be refused before the wait."""
    return {request.node: request.hardware(request.positions[: request.count]) for request in placement}


class QueuedRun:
    """Holds a run's devices through all of its restarts, and waits for others if their host is lost."""

    def __init__(self, queue: DeviceQueue) -> None:
        self.on_waiting: Callable[[str], None] = lambda reason: None
        self._queue = queue
        self._lease: Lease | None = None

    def replan(self, spec: LaunchSpec, then: Callable[[LaunchSpec | None], None]) -> None:
        """Call back with a spec whose devices are held."""
        if spec.lease and spec.lease.is_intact:
            then(spec)
            return
        self.release()
        self.on_waiting(self._queue.reason)

        def on_leased(lease: Lease | None) -> None:
            then(self._spec_on(lease, spec) if lease else None)

        self._lease = self._queue.lease(on_leased, keeps_place=True)

    def release(self) -> None:
        if self._lease:
            self._lease.release()

    def _spec_on(self, lease: Lease, before: LaunchSpec) -> LaunchSpec:
        cluster = self._queue.cluster
        cluster.dismiss([node for node in cluster.usable_nodes if node not in lease.parts])
        allocations = tuple(Allocation(node, hardware) for node, hardware in lease.parts.items())
        planned = plan_on(cluster.prepared.job, lease.placement, lease.parts)
        return dataclasses.replace(before, plan=planned, allocations=allocations, lease=lease, awaits_devices=False)
