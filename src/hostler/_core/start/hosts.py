"""Check a job, and find where to submit it or acquire its hosts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hostler._core.backends.base import Backend, Submitter, backend_for
from hostler._core.cluster.agent_cache import AgentCache, drop_doubtful_bytecode, process_fingerprint
from hostler._core.cluster.agent_connection import Agents
from hostler._core.cluster.cluster import Cluster
from hostler._core.cluster.event_loop import EventLoop
from hostler._core.errors import UsageError
from hostler._core.job.plan import check, plan
from hostler._core.machine.processes import allow_workers, descriptors_needed, require_open_files
from hostler._core.project.sources import is_users_module
from hostler._core.protocol import messages
from hostler._core.start.request import LaunchRequest
from hostler._core.tracking.tracker import check_tracker
from hostler._core.workload.base import LaunchContext


@contextmanager
def set_up(request: LaunchRequest, context: LaunchContext) -> Iterator[tuple[LaunchContext, Submitter | None]]:
    """Give the context with a cluster for the length of the block, or else with what the job is submitted to."""
    resources = request.workload.resources(request.root, stdin=request.origin == "command")
    job, prepared, invocation = resources.job, context.prepared, request.invocation
    check(job.settings)
    prepared.to_install  # noqa: B018  Refuses a project that nothing can be built from.
    if job.settings.via:
        from hostler._core.via.relay import Relay

        prepared.sources.check_function(job.target)
        yield context, Relay(job.settings, context.console.say, notifies=bool(invocation.notify))
        return
    backend = backend_for(resources)
    scheduler = backend.scheduler() if backend.must_submit() else None
    if scheduler is None:
        check_tracker(job.settings)
    starts_later = invocation.detach or request.must_wait
    if starts_later and not backend.can_detach:
        raise UsageError("a job under mpirun or srun ends with them: leave out --detach and --after")
    expected_hosts = backend.expected_hosts()
    processes = (job.settings.workers if isinstance(job.settings.workers, int) else 1) + (job.settings.ps or 0)
    if expected_hosts:
        allow_workers(max(len(expected_hosts), processes))
    else:
        require_open_files(descriptors_needed(processes), f"{processes} workers", "-n")
    built = backend.prepare(lambda: prepared.base, context.console.say)
    prepared.job = dataclasses.replace(built, target=prepared.job.target)
    # A mistake is refused now, rather than in the background or after hours in a queue.
    if (scheduler or job.settings.queue or starts_later) and not context.is_deferred:
        prepared.sources.check_function(job.target)
    if scheduler:
        plan(job, 0, expected_hosts)
        yield (
            context,
            backend_for(dataclasses.replace(resources, job=prepared.job)).scheduler(),
        )  # With the pinned image.
    else:
        with _acquiring(
            backend, context, None if starts_later or context.is_deferred else request.agent_cache
        ) as acquired:
            yield acquired, None


@contextmanager
def _acquiring(backend: Backend, context: LaunchContext, cache: AgentCache | None) -> Iterator[LaunchContext]:
    """Give the context with a cluster whose hosts have all been checked."""
    prepared, job = context.prepared, context.prepared.job
    may_follow_an_edit = cache is not None
    # A template that holds the user's own code would not see an edit.
    preloads_users_code = any(is_users_module(name, job.target, job.cwd) for name in job.settings.preload)
    if job.settings.queue or job.settings.install or preloads_users_code or not backend.can_keep_agent:
        cache = None
    fingerprint = process_fingerprint(prepared.environment) if cache else None
    cached = cache.take(fingerprint) if cache else None
    agents = cached or Agents(EventLoop())

    def end_agents() -> None:
        if cache and agents.is_idle:
            agents.connections[-1].send(messages.StopReportingGpuUse())
            cache.keep(fingerprint, agents)
        else:
            agents.close()

    with ExitStack() as acquired:
        acquired.callback(backend.release)
        acquired.callback(end_agents)
        try:
            cluster = Cluster(backend, prepared, agents, context.console.say)
            cluster.start_agents(cached.connections[-1] if cached else None)
            prepared.preload  # noqa: B018  Reads the source while the agents start.
            if may_follow_an_edit:
                drop_doubtful_bytecode(prepared.sources.files)
            for note in cluster.check():
                context.console.say(f"note: {note}")
            yield dataclasses.replace(context, cluster=cluster, keeps_agent=cache is not None)
        except BaseException as error:
            if not (isinstance(error, UsageError) and agents.connections):
                cache = None  # The loop may have been left in the middle of something.
            raise
