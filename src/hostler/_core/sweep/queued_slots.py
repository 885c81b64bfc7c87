"""A sweep's slots under `--queue`. Each comes with devices that were waited for, and goes when its trial ends."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from hostler._core.cluster.cluster import Node
from hostler._core.cluster.launch_spec import LaunchSpec
from hostler._core.errors import UsageError
from hostler._core.gpu_queue.client.leases import DeviceQueue, Lease
from hostler._core.gpu_queue.client.placements import Placement, placements_of
from hostler._core.job.hardware import Hardware
from hostler._core.job.job import Job
from hostler._core.job.strategies import STRATEGIES
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.slot_pool import SlotPool
from hostler._core.sweep.slots import Slot, spread


def placements_of_trial(job: Job, limits: SweepLimits, nodes: Sequence[Node]) -> list[Placement]:
    """`--devices` and `--num-gpus` are of the whole sweep, and a part of a GPU is waited for as the whole of it."""
    gpus = job.settings.least_workers if limits.gpus_per_trial is None else math.ceil(limits.gpus_per_trial)
    if gpus > (job.settings.num_gpus or gpus):
        raise UsageError(f"a trial needs {gpus} GPUs, and --num-gpus gives the sweep {job.settings.num_gpus}: raise it")
    return placements_of(job, gpus, nodes)


def slots_on(job: Job, limits: SweepLimits, placement: Placement, parts: Mapping[Node, Hardware]) -> list[Slot]:
    """Return the slots that one lease's devices make: one, or several on a GPU that trials share."""
    hardware = list(parts.values())
    if len(placement) > 1:
        hosts = [(each, request.count) for each, request in zip(hardware, placement, strict=True)]
        slots = spread(job, replace(limits, parallel=1), hosts)
    else:
        slots = spread(job, replace(limits, parallel=None), [(hardware[0], None)])
    return [replace(slot, shares_host=True) for slot in slots]


def most_trials(job: Job, limits: SweepLimits, placements: Sequence[Placement], slots_of_a_lease: int) -> int:
    """Return how many trials may run at a time: as many as idle hosts have room for, unless an option says fewer."""
    if STRATEGIES[job.settings.strategy].why_not_parallel_trials:
        return 1
    leases = 0
    for request, *others in placements:
        room = min(len(request.positions), request.node.host.slots or len(request.positions))
        leases += 1 if others else max(room // request.count, 1)
    if job.settings.num_gpus:
        leases = min(leases, max(job.settings.num_gpus // sum(request.count for request in placements[0]), 1))
    return min(leases * slots_of_a_lease, limits.parallel or leases * slots_of_a_lease)


class QueuedSlotPool(SlotPool):
    """Keeps one ticket in the queue for as long as the sweep could start another trial.

    So the sweep grows into devices that come free, and each of its trials stands behind the jobs that came before it.
    """

    def __init__(self, queue: DeviceQueue, most: int, specs_on: Callable[[Lease], list[LaunchSpec]]) -> None:
        super().__init__(queue.cluster, ())
        self._queue, self._most, self._specs_on = queue, most, specs_on
        self._leases: dict[int, Lease] = {}  # By slot. Trials that share a GPU share its lease.
        self._next: Lease | None = None
        self._is_wanted = False

    @property
    def count(self) -> int:
        return self._most

    @property
    def waiting_for(self) -> str | None:
        return self._queue.reason if self._next else None

    def describe(self) -> str:
        return f"up to {self._most} at a time, each when it gets {self._queue.reason}"

    def want(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        if not is_wanted:
            while self.free:
                self._drop(self.free.pop())
            if self._next:
                self._next.release()
                self._next = None
        elif not (self.free or self._next) and len(self._leases) < self._most:
            self._next = self._queue.lease(self._on_leased)

    def give_back(self, slot: int) -> None:
        lease = self._leases[slot]
        if lease.is_intact and any(each is lease for other, each in self._leases.items() if other != slot):
            own = [self._next.id] if self._next else []
            lease.is_wanted_by_others(own, partial(self._after_asking, slot))
        else:
            self._drop(slot)

    def set_aside_disconnected(self) -> None:
        for slot in [slot for slot in self.free if not self._leases[slot].is_intact]:
            self.free.remove(slot)
            self._drop(slot)

    def _on_leased(self, lease: Lease | None) -> None:
        self._next, self.is_hopeless = None, lease is None
        if lease:
            for spec in self._specs_on(lease)[: self._most - len(self._leases)]:
                slot = next(index for index in itertools.count() if index not in self._leases)
                self.specs[slot : slot + 1] = [spec]
                self._leases[slot] = lease
                self.free.append(slot)
            if lease not in self._leases.values():
                lease.release()
        self.on_change()

    def _after_asking(self, slot: int, others_wait: bool) -> None:
        """A part of a GPU is used again, unless the GPU is to be emptied for somebody else."""
        if others_wait or not self._is_wanted:
            self._drop(slot)
        else:
            self.free.append(slot)
        self.on_change()

    def _drop(self, slot: int) -> None:
        lease = self._leases.pop(slot)
        if lease not in self._leases.values():
            lease.release()
