"""A run under `--queue`: its spec follows from the devices that it is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from hostler._core.cluster.cluster import Node
from hostler._core.cluster.launch_spec import Allocation, LaunchSpec
from hostler._core.errors import UsageError
from hostler._core.gpu_queue.client.leases import Claim, DeviceQueue
from hostler._core.gpu_queue.client.placements import Way, ways_to_fit
from hostler._core.job.commands import nodes_of_launcher
from hostler._core.job.hardware import Hardware
from hostler._core.job.hosts import LOCAL_HOST
from hostler._core.job.job import Job
from hostler._core.job.plan import Plan, gpus_needed, plan


def ways_of_run(job: Job, nodes: Sequence[Node]) -> list[Way]:
    workers, has_hosts = job.settings.workers, any(node.host is not LOCAL_HOST for node in nodes)
    if not (job.target.is_launcher and has_hosts):
        return ways_to_fit(job, gpus_needed(job, workers), nodes)
    # Each worker is another launcher, with a host of its own.
    count = workers if isinstance(workers, int) else nodes_of_launcher(job.args) or 1
    alone = ways_to_fit(job.with_settings(workers=None), gpus_needed(job, 1), nodes)
    if len(alone) < count:
        raise UsageError(f"--queue would wait for ever: the job needs {count} hosts, and has {len(alone)}; give more")
    return alone if count == 1 else [tuple(need for (need,) in alone[:count])]


def plan_on(job: Job, way: Way, parts: Mapping[Node, Hardware]) -> Plan:
    """Plan a job on one host as if that had no other devices, or on several with a worker for each device."""
    slots = [1 if job.target.is_launcher else need.count for need in way]
    hosts = [dataclasses.replace(need.node.host, slots=each) for need, each in zip(way, slots, strict=True)]
    return plan(job, [len(hardware.gpus) for hardware in parts.values()], hosts if len(way) > 1 else ())


def likely_parts(way: Way) -> dict[Node, Hardware]:
    """Return what an idle machine would grant, so that a mistake can be refused before the wait."""
    return {need.node: need.hardware(need.positions[: need.count]) for need in way}


class QueuedRun:
    """Holds a run's devices through all of its restarts, and waits for others if their host is lost."""

    def __init__(self, queue: DeviceQueue) -> None:
        self.on_waiting: Callable[[str], None] = lambda reason: None
        self._queue = queue
        self._claim: Claim | None = None

    def replan(self, spec: LaunchSpec, then: Callable[[LaunchSpec | None], None]) -> None:
        """Call back with a spec whose devices are held."""
        if spec.claim and spec.claim.is_intact:
            then(spec)
            return
        self.release()
        self.on_waiting(self._queue.reason)

        def on_claimed(claim: Claim | None) -> None:
            then(self._spec_on(claim, spec) if claim else None)

        self._claim = self._queue.claim(on_claimed, keeps_place=True)

    def release(self) -> None:
        if self._claim:
            self._claim.release()

    def _spec_on(self, claim: Claim, before: LaunchSpec) -> LaunchSpec:
        cluster = self._queue.cluster
        cluster.dismiss([node for node in cluster.usable_nodes if node not in claim.parts])
        allocations = tuple(Allocation(node, hardware) for node, hardware in claim.parts.items())
        planned = plan_on(cluster.prepared.job, claim.way, claim.parts)
        return dataclasses.replace(before, plan=planned, allocations=allocations, claim=claim, awaits_devices=False)
