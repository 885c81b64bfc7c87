"""A plan: the roles, ranks and hosts of a job's workers, and how many devices they need. It does no I/O."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hostler._core.errors import UsageError
from hostler._core.job.commands import check_launcher, processes_of_launcher
from hostler._core.job.hosts import LOCAL_HOST, Host
from hostler._core.job.job import Job
from hostler._core.job.settings import Settings
from hostler._core.job.strategies import NO_STRATEGY, STRATEGIES, Strategy


@dataclass(frozen=True)
class Worker:
    """One process of a plan."""

    rank: int
    local_rank: int
    role: str
    index: int  # Among the workers of its role.
    host: str
    node: int  # Its agent. A host has one, or under a user's own mpirun one for each rank.
    slot: int | None  # Among its host's workers that compute, which get the GPUs; None for the others.
    serves: bool  # It never ends by itself: the job is done without it.

    @property
    def label(self) -> str:
        return f"{self.role}-{self.index}"

    @property
    def computes(self) -> bool:
        return self.slot is not None


@dataclass(frozen=True)
class Plan:
    """A job's workers in the order of their ranks, with notes for the user."""

    job: Job
    workers: tuple[Worker, ...]
    notes: tuple[str, ...]

    def by_node(self) -> list[list[Worker]]:
        """Return the workers of each agent that has any. Those are the first ones."""
        nodes: list[list[Worker]] = [[] for _ in range(max(worker.node for worker in self.workers) + 1)]
        for worker in self.workers:
            nodes[worker.node].append(worker)
        return nodes


def check(settings: Settings) -> None:
    """Refuse options that contradict each other."""
    strategy = STRATEGIES[settings.strategy]
    if settings.ps is not None and not strategy.has_servers:
        raise UsageError("--ps counts parameter servers: add -s parameter-server, or leave it out")
    if settings.devices and settings.num_gpus is not None:
        raise UsageError("give --devices or --num-gpus, not both")
    if settings.strategy_scope and not strategy.has_scope:
        raise UsageError(f"a process group has no scope: leave out --strategy-scope with -s {strategy.name}")
    if strategy.is_single_process and settings.workers not in (None, "auto", 1):
        other = f", or use -s {strategy.for_several_processes}" if strategy.for_several_processes else ""
        raise UsageError(f"-s {strategy.name} runs in one process: leave out -n{other}")


def plan(job: Job, gpus: int | Sequence[int] = 0, hosts: Sequence[Host] = ()) -> Plan:
    """Assign a job's workers to hosts.

    `gpus` counts those of each host. Without hosts, the one machine has as many slots as are asked for.
    """
    settings, notes = job.settings, []
    strategy = STRATEGIES[settings.strategy]
    check(settings)
    counts = [gpus] * max(len(hosts), 1) if isinstance(gpus, int) else gpus
    if job.target.is_launcher and not isinstance(settings.workers, int):
        taken = [0 if host.role else 1 for host in hosts] or [1]
    else:
        taken = _take_slots(settings, counts, hosts)
    if job.target.is_launcher:
        check_launcher([job.target.location, *job.args], sum(taken))
    if job.target.kind == "command" and strategy is not NO_STRATEGY:
        notes.append(f"a command builds no strategy: -s {strategy.name} only sets the workers' number and variables")
    count, names = sum(taken), [host.name for host in hosts or [LOCAL_HOST]]
    if strategy.why_not_alone and count == 1:
        job = job.with_settings(strategy=NO_STRATEGY.name)
        notes.append(f"{strategy.why_not_alone}, so the strategy is off")
    for name, workers, has in zip(names, taken, counts, strict=False):
        if 0 < has < workers:
            where = f" on {name}" if hosts else ""
            if strategy.needs_own_gpu:
                raise UsageError(
                    f"-s {settings.strategy} needs a GPU for each of its {workers} workers{where}, and has {has}: "
                    f"use {'fewer slots' if hosts else f'-n {has}'}, or --num-gpus 0 to run on CPUs"
                )
            notes.append(f"{workers} workers share {has} GPU{'s' if has > 1 else ''}{where}")

    planned: list[Worker] = []
    local_ranks: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    for role, places in _places_by_role(strategy, settings.ps or 1, hosts, taken).items():
        serves = strategy.has_servers and role != "chief"
        for index, (node, slot) in enumerate(places):
            host = names[node]
            planned.append(Worker(len(planned), next(local_ranks[host]), role, index, host, node, slot, serves))
    if settings.stdin_rank is not None and settings.stdin_rank >= len(planned):
        raise UsageError(f"--stdin-rank {settings.stdin_rank}: the ranks go from 0 to {len(planned) - 1}")
    return Plan(job, tuple(planned), tuple(notes))


def _places_by_role(
    strategy: Strategy, servers: int, hosts: Sequence[Host], taken: Sequence[int]
) -> dict[str, list[tuple[int, int | None]]]:
    """Return the node and slot of each process, with the roles in the order of their ranks."""
    names = [host.name for host in hosts or [LOCAL_HOST]]
    slots: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    roles: dict[str, list[tuple[int, int | None]]] = {}
    if strategy.has_chief:
        roles["chief"] = [(0, None)]
    roles[strategy.worker_role] = [
        (node, next(slots[names[node]])) for node, workers in enumerate(taken) for _ in range(workers)
    ]
    if strategy.has_servers:
        reserved = [node for node, host in enumerate(hosts) if host.role == "ps"]
        nodes = itertools.cycle(reserved or range(len(taken)))
        roles["ps"] = [(next(nodes), None) for _ in range(servers)]
    return roles


def _take_slots(settings: Settings, gpus: Sequence[int], hosts: Sequence[Host]) -> list[int]:
    """Return how many computing workers each of the first hosts gets."""
    strategy = STRATEGIES[settings.strategy]
    if strategy.is_single_process:
        return [1]
    if not hosts:
        if isinstance(settings.workers, int):
            return [settings.workers]
        return [max(gpus[0], 1) if strategy.spans_processes or settings.workers == "auto" else 1]
    slots = [0 if host.role else host.slots or max(count, 1) for host, count in zip(hosts, gpus, strict=True)]
    wanted = settings.workers if isinstance(settings.workers, int) else sum(slots)
    if wanted > sum(slots):
        raise UsageError(f"-n {wanted} is more than the hosts' {sum(slots)} slots: lower it, or give more, as in a:4")
    before = itertools.accumulate(slots, initial=0)
    return [min(own, wanted - start) for own, start in zip(slots, before, strict=False) if start < wanted]


def gpus_needed(job: Job, workers: int | str | None) -> int | None:
    """Return how many of one host's GPUs this many workers use, or None for all that it has."""
    settings, strategy = job.settings, STRATEGIES[job.settings.strategy]
    if settings.devices or settings.num_gpus is not None:
        return len(settings.devices) or settings.num_gpus
    if per_node := settings.backend_options.get("gpus_per_node"):
        return int(per_node)
    if _starts_processes(job):
        return _started_by_launchers(job, workers)
    if strategy.uses_all_gpus or workers == "auto" or (workers is None and strategy.spans_processes):
        return None
    return workers if isinstance(workers, int) else 1


def cpus_needed(job: Job) -> int:
    """Return one for each process that computes."""
    started = _started_by_launchers(job, job.settings.workers) if _starts_processes(job) else None
    return started or job.settings.least_workers


def _starts_processes(job: Job) -> bool:
    """Another launcher may also stand behind `env` or `uv run`."""
    return job.target.is_launcher or (job.target.kind == "command" and processes_of_launcher(job.args) is not None)


def _started_by_launchers(job: Job, workers: int | str | None) -> int | None:
    each = processes_of_launcher(job.args)
    return each and each * (workers if isinstance(workers, int) else 1)
