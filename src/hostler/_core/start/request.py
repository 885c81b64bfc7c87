"""`LaunchRequest`: everything that one launch is asked to do, and how it passes to a launcher in the background."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hostler._core import boot
from hostler._core.backends.base import JobGroup, backend_for
from hostler._core.cluster.agent_cache import AgentCache
from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.gpu_queue.client.leases import Place
from hostler._core.job.invocation import ChainOptions, Invocation
from hostler._core.options.fields import pick
from hostler._core.protocol.specs import LauncherSpec
from hostler._core.store.events import append_event
from hostler._core.store.folder import Folder
from hostler._core.store.lock import Lock
from hostler._core.store.submission import read_submission
from hostler._core.worker.control_file import write_payload
from hostler._core.workload.base import Workload

# Who has started the launcher: the user's command or Python call, `--detach`, a scheduler, or the host of `--via`.
Origin = Literal["command", "background", "scheduler", "via"]

# Notices go to the next launcher in a variable and never in a file, since their URLs hold secrets.
_VARIABLE = "HOSTLER_LAUNCH_OPTIONS"


@dataclass(frozen=True)
class LaunchRequest:
    """A run or a sweep to start, to resume, or to take over from another launcher."""

    workload: Workload
    invocation: Invocation
    folder: Folder | None = None  # None for a new one.
    origin: Origin = "command"
    locks: Sequence[Lock] = ()  # Those that the process has already: the folder's, and its model's.
    inputs_come_later: bool = False  # `--init-from` and `--from` are looked up only after the wait for other runs.
    place: Place = field(default_factory=Place)  # Its arrival time and its ticket, for `--queue`.
    agent_cache: AgentCache | None = None
    job_group: JobGroup | None = None  # In one of a sweep's several jobs: all of them.

    @classmethod
    def received(cls, workload: Workload, folder: Folder, origin: Origin, locks: Sequence[Lock]) -> LaunchRequest:
        """Return the request that another launcher has passed on. Its variable is removed, so no worker inherits it."""
        values: dict[str, Any] = json.loads(os.environ.pop(_VARIABLE, "{}"))
        # The connection of `--via` may break at any time, so its launcher never stays attached to it.
        invocation = pick(Invocation, {**values, "detach": origin == "via"})
        place = Place(**values.get("place", {}))
        for descriptor in place.descriptors:
            os.set_inheritable(descriptor, False)
        return cls(workload, invocation, folder, origin, locks, values.get("finds_inputs", False), place)

    @property
    def root(self) -> Path:
        return self.folder.outermost.path.parent if self.folder else Path(self.invocation.root)

    @property
    def is_the_only_job(self) -> bool:
        """Whether a scheduler has started the launcher, and no other job shares its workload."""
        return self.origin == "scheduler" and self.job_group is None

    @property
    def must_wait(self) -> bool:
        """Whether it has a reason to wait before it gets its hosts."""
        return bool(self.invocation.after) or self.inputs_come_later

    def with_job_group(self) -> LaunchRequest:
        """Return the request of one of a sweep's several jobs."""
        assert self.folder
        submission = read_submission(self.folder)
        backend = backend_for(self.workload.resources(self.root, stdin=False))
        handle, variables = submission.handle if submission else {}, self.variables(with_place=False)
        return dataclasses.replace(self, job_group=backend.job_group(self.folder, handle, variables))

    def with_runs_to_wait_for(self, after: tuple[str, ...], inputs_come_later: bool) -> LaunchRequest:
        invocation = dataclasses.replace(self.invocation, after=after)
        return dataclasses.replace(self, invocation=invocation, inputs_come_later=inputs_come_later)

    def variables(self, with_place: bool) -> dict[str, str]:
        """Return the variables from which the next launcher reads it. A place is of use only on this machine."""
        chain = vars(pick(ChainOptions, vars(self.invocation))) | {"finds_inputs": self.inputs_come_later}
        values = {name: value for name, value in chain.items() if value}
        if with_place:
            values["place"] = vars(self.place)
        return {_VARIABLE: json.dumps(values)} if values else {}


def detach(
    request: LaunchRequest, folder: Folder, locks: Sequence[Lock], prepared: PreparedJob, waits_for: str | None
) -> None:
    """Start a launcher that takes the request over. It inherits the locks, so the run never looks dead."""
    append_event(folder.events, {"event": "detached"})  # A resumed run must not show its earlier ending meanwhile.
    if waits_for:
        append_event(folder.events, {"event": "waiting", "reason": waits_for})
    spec: LauncherSpec = {"job": prepared.job.to_json(), "limits": request.workload.limits(), "variables": {}}
    payload, place = write_payload(json.dumps(spec).encode()), request.place
    descriptors = [payload, *(lock.descriptor for lock in locks)]
    arguments = ["background", folder.path, folder.name, *descriptors]
    command = boot.command(boot.LAUNCHER, *arguments)
    if place.descriptors:
        ticket = place.descriptors[0], place.id, place.pool
        python, *rest = boot.command(boot.QUEUE_WAITER, *ticket, folder.stop_request, *arguments)
        command = [python, "-S", *rest]  # Without the site's packages, whose start-up code takes memory.
    with ExitStack() as files:
        # The user's machine follows a run of `--via` by the output in its folder.
        paths = [folder.launcher_log(stream) if request.origin == "via" else os.devnull for stream in (1, 2)]
        output, errors = (files.enter_context(open(path, "ab")) for path in paths)
        process = subprocess.Popen(
            command,
            env={**prepared.environment, **request.variables(with_place=True)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            pass_fds=[*descriptors, *place.descriptors],
            start_new_session=True,
        )
    os.close(payload)
    place.close()
    threading.Thread(target=process.wait, daemon=True).start()  # A Python caller lives on, and must reap it.
