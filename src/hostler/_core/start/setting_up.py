"""The driver's first step: check a job, and find its scheduler or acquire its hosts."""

from __future__ import annotations

import dataclasses
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hostler._core.backends.base import Backend, ResourceRequest, backend_for
from hostler._core.cluster.agent_cache import AgentCache, drop_doubtful_bytecode, process_fingerprint
from hostler._core.cluster.agent_connection import Agents
from hostler._core.cluster.cluster import Cluster
from hostler._core.cluster.event_loop import EventLoop
from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.errors import UsageError
from hostler._core.job.hardware import NVIDIA_VARIABLE
from hostler._core.job.plan import check, plan
from hostler._core.job.settings import Settings
from hostler._core.machine.resources import allow_workers, descriptors_needed
from hostler._core.project.sources import EnvWrite, is_users_module
from hostler._core.protocol import messages
from hostler._core.tracking.tracker import check_tracker
from hostler._core.workload.base import Launch


@contextmanager
def setting_up(request: ResourceRequest, launch: Launch, cache: AgentCache | None = None) -> Iterator[Launch]:
    """Give the launch its scheduler, or its hosts for the length of the block."""
    job, prepared = request.job, launch.prepared
    check(job.settings)
    if job.settings.via:
        from hostler._core.via.relay import ViaScheduler

        prepared.sources.check_function(job.target)
        for path in {*prepared.job.target.sys_path} - {*job.target.sys_path}:
            if not Path(path).resolve().is_relative_to(prepared.top):
                raise UsageError(
                    f"--via sends only {prepared.top}, and so not {path}: give the command in the project's folder"
                )
        yield dataclasses.replace(launch, scheduler=ViaScheduler(job.settings, launch.console.say))
        return
    backend = backend_for(request)
    scheduler = backend.scheduler() if backend.must_submit() else None
    if scheduler is None:
        check_tracker(job.settings)
    if not backend.can_detach and (launch.detaches or launch.handover.delays_start):
        raise UsageError("a job under mpirun or srun ends with them: leave out --detach and --after")
    expected_hosts = backend.expected_hosts()
    _allow_open_files(job.settings, len(expected_hosts))
    built = backend.prepare(lambda: prepared.top, launch.console.say)
    prepared.job = dataclasses.replace(built, target=prepared.job.target)
    # A mistake is refused now, rather than after hours in a queue.
    if (scheduler or job.settings.queue or launch.handover.after) and not launch.has_waited:
        prepared.sources.check_function(job.target)
    if scheduler:
        plan(job, 0, expected_hosts)
        scheduler = backend_for(dataclasses.replace(request, job=prepared.job)).scheduler()  # With the pinned image.
        yield dataclasses.replace(launch, scheduler=scheduler)
    else:
        with _acquiring(backend, launch, cache) as acquired:
            yield acquired


@contextmanager
def _acquiring(backend: Backend, launch: Launch, cache: AgentCache | None) -> Iterator[Launch]:
    """Give the launch a cluster whose hosts have all been checked."""
    prepared, job = launch.prepared, launch.prepared.job
    reruns_quickly = cache is not None
    # A template that holds the user's own code would not see an edit.
    preloads_users_code = any(is_users_module(name, job.target, job.cwd) for name in job.settings.preload)
    waits = job.settings.queue or launch.handover.delays_start
    if launch.detaches or waits or job.settings.install or preloads_users_code or not backend.can_keep_agent:
        cache = None
    fingerprint = process_fingerprint(prepared.environment) if cache else None
    cached = cache.take(fingerprint) if cache else None
    agents = cached or Agents(EventLoop())

    def end_agents() -> None:
        if cache and agents.is_idle:
            agents.connections[-1].send(messages.DropMarks())
            cache.keep(fingerprint, agents)
        else:
            agents.close()

    with ExitStack() as acquired:
        acquired.callback(backend.release)
        acquired.callback(end_agents)
        try:
            cluster = Cluster(backend, prepared, agents, launch.console.say)
            cluster.start_agents(cached.connections[-1] if cached else None)
            prepared.preload  # noqa: B018  Reads the source while the agents start.
            if reruns_quickly:
                drop_doubtful_bytecode(prepared.sources.files)
            for note in cluster.check():
                launch.console.say(f"note: {note}")
            if cluster.queues and not launch.has_waited and _chooses_gpus(prepared):
                launch.console.say(
                    f"warning: the code sets {NVIDIA_VARIABLE}, and would then use GPUs that the queue has given to "
                    "others; take that out, or ask for the same ones with --devices"
                )
            yield dataclasses.replace(launch, cluster=cluster, keeps_agent=cache is not None, release=acquired.close)
        except BaseException as error:
            if not (isinstance(error, UsageError) and agents.connections):
                cache = None  # The loop may have been left in the middle of something.
            raise


def _chooses_gpus(prepared: PreparedJob) -> bool:
    job, writes = prepared.job, (step for step in prepared.sources.steps if isinstance(step, EnvWrite))
    in_code = any(each.name == NVIDIA_VARIABLE and each.overwrites for each in writes)
    return not job.settings.devices and (in_code or any(f"{NVIDIA_VARIABLE}=" in each for each in job.args))


def _allow_open_files(settings: Settings, hosts: int) -> None:
    processes = (settings.workers if isinstance(settings.workers, int) else 1) + (settings.ps or 0)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hosts:
        allow_workers(max(hosts, processes))
    elif 0 <= most_files < descriptors_needed(processes):
        raise UsageError(f"{processes} workers need more open files than `ulimit -Hn` allows: lower -n, or raise that")
