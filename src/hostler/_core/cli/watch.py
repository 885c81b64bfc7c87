"""`hostler run --watch`: run a job again after each save, with a cached agent."""

from __future__ import annotations

import dataclasses
import itertools
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from hostler._core.backends.base import ResourceRequest, backend_for
from hostler._core.cli.command import say
from hostler._core.cluster.agent_cache import AgentCache
from hostler._core.errors import UsageError
from hostler._core.job.invocation import Invocation
from hostler._core.job.job import Job
from hostler._core.protocol.endings import CLOSED_OUTPUT
from hostler._core.start import states
from hostler._core.start.request import LaunchRequest
from hostler._core.store.files import shown_path
from hostler._core.store.folder import Folder
from hostler._core.supervisor.file_watcher import FileWatcher
from hostler._core.supervisor.workload import RunWorkload
from hostler._core.workload.controller import Outcome

Report = Callable[[Folder, Outcome, Invocation], int]


def watch(job: Job, invocation: Invocation, remake: Callable[[], Job], report: Report) -> int:
    """Run the job until Ctrl-C. `remake` gives it anew for each later run, having read `--config` again."""
    backend = backend_for(ResourceRequest.of_run(job, Path(invocation.root)))
    if invocation.detach or job.settings.via or backend.must_submit() or not backend.can_detach:
        raise UsageError("--watch stays in the foreground: leave it out with --detach, --via, a queue, mpirun or srun")
    # A script's `&` leaves SIGINT ignored. A run heeds it all the same, and so must the wait between runs.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher, this_run = FileWatcher(), invocation
    watcher.watch([os.path.abspath(invocation.config)] if invocation.config else [])
    with closing(AgentCache()) as cache:
        while True:
            outcome = Outcome()
            try:
                workload = RunWorkload(job if this_run is invocation else remake(), watcher=watcher)
                folder, outcome = states.perform(LaunchRequest(workload, this_run, agent_cache=cache))
                report(folder, outcome, this_run)
            except UsageError as error:
                if this_run is invocation:
                    raise
                print(f"error: {error}", file=sys.stderr)
            if outcome.signals:
                return 128 + outcome.signals[0]
            if outcome.stop is CLOSED_OUTPUT:
                return outcome.exit_status
            if not watcher.saved():
                say("watching for a save; Ctrl-C ends")
            say(f"{shown_path(watcher.wait())} was saved")
            this_run = dataclasses.replace(invocation, name=_free_name(invocation))


def _free_name(invocation: Invocation) -> str | None:
    numbered = (f"{invocation.name}-{number}" for number in itertools.count(2))
    return invocation.name and next(name for name in numbered if not Path(invocation.root, name).exists())
