"""Divide hosts among the trials that run at one time. The sweep's launcher and `--dry-run` call it, without I/O."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hostler._core.backends.base import ResourceRequest, Split
from hostler._core.backends.options import GpuNodeOptions, read_options
from hostler._core.errors import UsageError
from hostler._core.job.hardware import Gpu, Hardware, share_cpus, usable_fraction
from hostler._core.job.hosts import Host
from hostler._core.job.job import Job
from hostler._core.job.plan import Plan, plan
from hostler._core.job.strategies import STRATEGIES
from hostler._core.sweep.settings import SweepLimits


@dataclass(frozen=True)
class Slots:
    """One host, divided evenly among trials."""

    job: Job  # A trial's, with its share of memory and its time limit.
    hardware: tuple[Hardware, ...]


@dataclass(frozen=True)
class Slot:
    """What runs one trial at a time: a part of one node, or several whole nodes."""

    job: Job
    parts: Mapping[int, Hardware]  # By the node's index.
    shares_host: bool = False
    hosts: tuple[Host, ...] = ()  # If there are several: each with its share of the workers.

    def plan(self) -> Plan:
        return plan(self.job, [len(hardware.gpus) for hardware in self.parts.values()], self.hosts)


def sweep_request(job: Job, limits: SweepLimits, root: Path) -> ResourceRequest:
    """Return what a sweep asks of its back end."""
    whole = _request(job, limits, root)
    if limits.parallel is None:
        return whole
    gpus, workers = read_options(GpuNodeOptions, job.settings).gpus_per_node, job.settings.least_workers
    share = _gpus_per_trial(limits, workers, gpus or 0)
    room = _room(job, limits, gpus or math.ceil(share), None, 1)
    per_job = min(max(room, 1), limits.parallel)
    return replace(whole, split=Split(_request(job, replace(limits, parallel=per_job), root), per_job, limits.parallel))


def _request(job: Job, limits: SweepLimits, root: Path) -> ResourceRequest:
    problem = STRATEGIES[job.settings.strategy].why_not_parallel_trials
    if problem and (limits.parallel or 1) > 1:
        raise UsageError(f"{problem}: leave out -j")
    one, asked = ResourceRequest.of_run(job, root), read_options(GpuNodeOptions, job.settings)
    each = limits.gpus_per_trial or one.slots or 1
    on_one_host = math.ceil(each)
    if each == one.slots:  # Only a trial with a GPU or a slot for each worker can span hosts.
        evenly = math.ceil(limits.parallel * each / asked.nodes) if limits.parallel and asked.nodes else on_one_host
        on_one_host = min(on_one_host, asked.gpus_per_node or on_one_host, evenly)
    slots: int | None
    if limits.parallel is not None:
        slots = math.ceil(limits.parallel * each)
    else:
        slots = None if asked.nodes or (asked.gpus_per_node or 0) >= each else one.slots
        slots = slots and max(slots, on_one_host)
    gpus = 0
    if limits.gpus_per_trial:
        on_fullest_host = math.ceil((limits.parallel or 1) / (asked.nodes or 1))
        gpus = on_one_host if on_one_host < each else math.ceil(on_fullest_host * each)
    return replace(one, slots=slots, trial_slots=on_one_host, gpus_per_host=gpus)


def spread(job: Job, limits: SweepLimits, hosts: Sequence[tuple[Hardware, int | None]]) -> list[Slot]:
    """Return a slot for each trial that can run at a time, taking from the hosts in rotation.

    Each host comes with its count of worker slots, if it has one. Hosts that are too small for a trial are joined.
    """
    if len(hosts) == 1 and hosts[0][1] is None:
        only = divide(job, limits, hosts[0][0])
        return [Slot(only.job, {0: each}, len(only.hardware) > 1) for each in only.hardware]
    hosts = [(replace(hardware, gpus=hardware.gpus[:slots]), slots) for hardware, slots in hosts]
    even_share = math.ceil((limits.parallel or 1) / len(hosts))
    rooms = [_room(job, limits, len(hardware.gpus), slots, even_share) for hardware, slots in hosts]
    nodes = [node for index in range(max(rooms)) for node, room in enumerate(rooms) if index < room]
    joined = list(_join(job, limits, {node: hosts[node] for node, room in enumerate(rooms) if not room}))
    if not (room := len(nodes) + len(joined)):
        raise UsageError(
            "the hosts have too few slots or GPUs for one trial, which spans hosts only with one for each worker: "
            "lower -n or --gpus-per-trial"
        )
    if (limits.parallel or 0) > room:
        raise UsageError(f"-j {limits.parallel} is more than the {room} trials that the hosts have room for: lower it")
    nodes = nodes[: limits.parallel]
    divided = {node: divide(job, replace(limits, parallel=n), hosts[node][0]) for node, n in Counter(nodes).items()}
    parts = {node: iter(own.hardware) for node, own in divided.items()}
    alone = [Slot(divided[node].job, {node: next(parts[node])}, len(divided[node].hardware) > 1) for node in nodes]
    return [*alone, *joined][: limits.parallel]


def _join(job: Job, limits: SweepLimits, hosts: Mapping[int, tuple[Hardware, int | None]]) -> Iterator[Slot]:
    """Yield slots of consecutive hosts, each with just enough of them for a trial's workers."""
    workers = job.settings.workers
    if not isinstance(workers, int) or limits.gpus_per_trial not in (None, 0, workers):
        return
    job = job.with_settings(time_limit=limits.trial_time_limit)
    has_gpus = any(hardware.gpus for hardware, _ in hosts.values())
    uses_gpus = has_gpus if limits.gpus_per_trial is None else limits.gpus_per_trial > 0
    if has_gpus and not uses_gpus:
        job = job.with_settings(num_gpus=0, devices=())
    parts: dict[int, Hardware] = {}
    shares: list[Host] = []
    for node, (hardware, slots) in hosts.items():
        missing = workers - sum(each.slots or 0 for each in shares)
        if share := min(len(hardware.gpus) if uses_gpus else slots or 0, missing):
            parts[node] = replace(hardware, gpus=hardware.gpus[:share] if uses_gpus else ())
            shares.append(Host(hardware.host, share))
        if share == missing:
            yield Slot(job, parts, hosts=tuple(shares))
            parts, shares = {}, []


def _gpus_per_trial(limits: SweepLimits, workers: int, gpus: int) -> float:
    """Return what was asked for, or else a GPU for each worker on a host that has any."""
    if limits.gpus_per_trial is not None:
        return limits.gpus_per_trial
    return workers if gpus else 0


def _room(job: Job, limits: SweepLimits, gpus: int, slots: int | None, if_unbounded: int) -> int:
    """Return how many trials a host can run at a time."""
    workers = job.settings.least_workers
    share = _gpus_per_trial(limits, workers, gpus)
    if share == 0:
        return slots // workers if slots else if_unbounded
    return math.floor(1 / share + 1e-9) * gpus if share < 1 else gpus // int(share)


def divide(job: Job, limits: SweepLimits, host: Hardware) -> Slots:
    """Divide one host's GPUs and threads among its trials."""
    workers = job.settings.least_workers
    share = _gpus_per_trial(limits, workers, len(host.gpus))
    job = job.with_settings(time_limit=limits.trial_time_limit)
    groups: list[tuple[Gpu, ...]]
    if share == 0:
        groups = [()] * (limits.parallel or 1)
        if host.gpus or job.settings.num_gpus == 0:
            job = job.with_settings(num_gpus=0, devices=())
    elif share < 1:
        # Every GPU gets its first trial before any gets its second.
        groups = [(gpu,) for _ in range(math.floor(1 / share + 1e-9)) for gpu in host.gpus]
        usable = usable_fraction(share / workers, host.gpus)
        job = job.with_settings(memory_fraction=min(usable, job.settings.memory_fraction or 1))
    else:
        size = int(share)
        groups = [host.gpus[start : start + size] for start in range(0, len(host.gpus) - size + 1, size)]
    if not groups:
        raise UsageError(
            f"a trial needs {share:g} of {len(host.gpus)} visible GPUs: lower --gpus-per-trial or -n; "
            "--gpus-per-trial 0 runs on CPUs"
        )
    if (limits.parallel or 0) > len(groups):
        raise UsageError(
            f"-j {limits.parallel} would put trials on the same GPU, since there is room for {len(groups)}: "
            "lower -j, or share on purpose with a smaller --gpus-per-trial"
        )
    groups = groups[: limits.parallel]
    shares = share_cpus([gpus[0] if len(gpus) == 1 else None for gpus in groups], host.threads)
    threads = min(count for _, count in shares)  # One count for all, since they share a template.
    parts = [
        replace(host, gpus=(replace(gpus[0], cpus=cpus),) if len(gpus) == 1 else gpus, threads=threads)
        for gpus, (cpus, _) in zip(groups, shares, strict=True)
    ]
    return Slots(job, tuple(parts))
