"""The interfaces that a back end implements, `Backend` and `Scheduler`, and `backend_for`, which makes a job's.

A back end finds hosts and starts an agent on each. It knows no framework. `start/hosts.py` and the `Cluster` call
it, in the launcher's process.
"""

from __future__ import annotations

import importlib
import math
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from hostler._core.backends.options import BackendOptions, GpuNodeOptions, HostOptions, ImageOptions, read_options
from hostler._core.backends.registry import chosen_backend
from hostler._core.errors import UsageError
from hostler._core.job.hosts import Host
from hostler._core.job.job import Job
from hostler._core.job.strategies import STRATEGIES
from hostler._core.store.folder import Folder


class Channel(Protocol):
    """The byte stream between the launcher and one agent.

    An `AgentConnection` calls `receive` on its reader thread, and the rest on any other.
    """

    def send(self, data: bytes) -> None:
        """Send bytes. If the agent has gone, do nothing: `receive` reports that."""

    def flush(self, seconds: float) -> None:
        """Wait at most this long until all that `send` was given has been written."""

    def receive(self) -> bytes:
        """Wait for data. Empty means that the agent has gone."""

    def close(self) -> None:
        """Disconnect from the agent, which then ends its workers, and wait for it. It may be called twice."""

    def explain_end(self) -> str:
        """Say how the agent ended, once the channel is closed."""


@dataclass(frozen=True)
class ResourceRequest:
    """What a run or a sweep asks of a back end."""

    job: Job
    root: Path  # Holds the run's folder.
    slots: int | None  # How many workers are to run at a time; None for as many as there is room for.
    stdin: bool = False  # A lone worker may read the launcher's.
    trial_slots: int | None = None  # Of a sweep: how many of a trial's are on one host.
    gpus_per_host: int = 0  # Of a sweep: what `--gpus-per-trial` comes to.
    split: Split | None = None  # Of a sweep with `-j`.

    @classmethod
    def of_run(cls, job: Job, root: Path, stdin: bool = False) -> ResourceRequest:
        workers = job.settings.workers
        return cls(job, Path(os.path.abspath(root)), workers if isinstance(workers, int) else None, stdin)

    @property
    def most_hosts(self) -> int | None:
        """How many hosts the job can give work to; None for any number."""
        if self.trial_slots:
            return self.slots and max(self.slots // self.trial_slots, 1)
        return 1 if STRATEGIES[self.job.settings.strategy].is_single_process else self.slots

    def refuse_idle_nodes(self, nodes: int | None) -> None:
        if nodes and self.most_hosts and self.most_hosts < nodes:
            more = "-j" if self.trial_slots else "-n, with a strategy for several processes"
            raise UsageError(
                f"the job has work for only {self.most_hosts} of --nodes {nodes}: lower that, or raise {more}"
            )


@dataclass(frozen=True)
class Split:
    """How a sweep divides into small jobs, for a scheduler that runs it so."""

    one_job: ResourceRequest
    trials_per_job: int
    parallel: int  # In all jobs together.
    # Says how many trials the sweep in a folder could run at once; None for any number.
    trials_at_hand: Callable[[Folder], int | None] = lambda folder: None

    @property
    def jobs(self) -> int:
        return math.ceil(self.parallel / self.trials_per_job)


class Backend:
    """Base class of back ends: finds hosts, and starts an agent on each.

    Each launch makes one, and calls `prepare`. It then submits the job to `scheduler()` if
    `must_submit()`, or else calls `acquire`, `start_agent` for each host, and at the end `release`. All that is on the
    launcher's main thread, but `start_agent` is also called on a background thread, for a host that was lost or added.

    `__init__` must do no I/O, because `--dry-run` constructs the back end too. A subclass annotates `options` with
    the class that its `BackendSpec` names.
    """

    can_detach = True
    can_keep_agent = False  # Its one agent may be cached for this process's next run.
    has_own_queue = False  # Its hosts are a scheduler's to give out, so `--queue` has nothing to do.
    signals_workers = False  # The scheduler ends a job with SIGTERM to all of its processes.
    image_platform: str | None = None  # What `--build` builds for, if not this machine's kind.

    def __init__(self, request: ResourceRequest, options: BackendOptions | None = None) -> None:
        self.request, self.settings = request, request.job.settings
        self.options = options or BackendOptions()

    @property
    def takes_hosts(self) -> bool:
        """Whether the user names its hosts, so that more can be added while it runs."""
        return isinstance(self.options, HostOptions)

    def scheduler(self) -> Scheduler | None:
        """Return the scheduler that takes this back end's jobs, if it has one."""
        return None

    def must_submit(self) -> bool:
        """Tell whether this process is outside the scheduler's job, so that the launcher must be submitted as one."""
        return False

    def job_group(self, folder: Folder, handle: JobHandle, variables: Mapping[str, str]) -> JobGroup:
        """Return all jobs of the sweep that this process is one job of. Only a scheduler that splits sweeps has it."""
        raise NotImplementedError

    def expected_hosts(self) -> Sequence[Host]:
        """Return the hosts as far as they are known without contacting anything. None at all means this machine."""
        return []

    def expected_gpus(self, host: Host) -> int:
        """Return how many GPUs have been asked for on a host, and so must be visible there."""
        return read_options(GpuNodeOptions, self.settings).gpus_per_node or 0

    def check(self) -> None:
        """Refuse options that this back end could not honour. It contacts nothing, and `--dry-run` calls it too."""

    def describe(self) -> Any:
        """Return, as JSON for `--dry-run`, what would be run or sent to start the agents."""
        return None

    def prepare(self, top: Callable[[], Path], say: Callable[[str], None]) -> Job:
        """Do what must come before submitting or acquiring, and return the job to continue with.

        `top` gives the folder that the code's snapshot is taken of.
        """
        self.check()
        job, image = self.request.job, read_options(ImageOptions, self.settings)
        if not (image.build or image.push):
            return job
        if isinstance(self.options, ImageOptions):
            from hostler._core.backends.images import prepare_image

            digest = prepare_image(job, top(), self.image_platform, say)
            if digest and self.must_submit():  # A node does not pull a tag that it has seen before.
                job = job.with_backend_options(image=f"{str(image.image).partition('@')[0]}@{digest}")
        return job.with_backend_options(build=False, push=False)  # They are for this launch, and not for a resume.

    def acquire(self) -> Sequence[Host]:
        """Reserve the hosts, and return them. It may block."""
        return self.expected_hosts()

    def start_agent(self, host: Host, variables: Mapping[str, str]) -> Channel:
        """Start an agent with these variables added to its environment, without waiting for its answer."""
        raise NotImplementedError

    def release(self) -> None:
        """Give back what `acquire` took, or began to."""


def backend_for(request: ResourceRequest) -> Backend:
    """Import and construct the back end of a job."""
    settings = request.job.settings
    name, spec = chosen_backend(settings)
    # Unlike another back end's other options, these are refused: the job would run on the wrong machines.
    if settings.backend_options.get("hosts") and not spec.takes_hosts:
        raise UsageError(f"--on {name} takes no --hosts or --hostfile: leave them out, or use --on ssh")
    module, _, class_name = spec.implementation.partition(":")
    backend_class: type[Backend] = getattr(importlib.import_module(module), class_name)
    return backend_class(request, read_options(spec.options, settings))


JobHandle = dict[str, Any]  # JSON by which the scheduler's job is found again. It is kept in the folder: no secrets.


@dataclass(frozen=True)
class JobStatus:
    """What a scheduler says of a submitted job."""

    phase: Literal["pending", "running", "ended"]
    reason: str = ""  # In plain words: why it waits, or how the scheduler ended it.
    was_cancelled: bool = False
    is_cause: bool = False  # The scheduler knows better than the launcher why the run failed.
    is_recorded: bool = False  # The folder says all that is known. If it has no ending, the run is lost.
    successor: JobHandle | None = None  # Of a job that was submitted in the place of this one.


class Submitter(Protocol):
    """Starts a launcher somewhere else, and follows and stops it: a `Scheduler`, or the `Relay` of `--via`.

    That launcher runs `start/launcher_main.py` on the folder, and its output is appended to `Folder.launcher_log`.
    `submissions.py` calls these methods, which block: `submit` on the main thread, and `poll` and `stop` in any later
    command too, often on its polling thread. They raise `UnavailableError` in an outage, and `UsageError` at a refusal.
    """

    def describe(self, folder: Folder, variables: Mapping[str, str]) -> Any:
        """Return, as JSON, what `submit` would send. The folder need not exist, and nothing is contacted."""

    def submit(self, folder: Folder, variables: Mapping[str, str]) -> JobHandle:
        """Submit the job, and return its handle, whose `id` is shown to the user.

        A scheduler that copies the folder must first record the `submitted` event itself, so that the copy has it.
        """

    def poll(self, handle: JobHandle, folder: Folder) -> JobStatus:
        """Bring the folder up to date, and clear up after a job that has ended. One process calls it at a time."""

    def stop(self, handle: JobHandle, folder: Folder) -> None:
        """Ask the job to end gracefully. `Folder.stop_request` is written already. It may be called again."""

    def cancel(self, handle: JobHandle, folder: Folder) -> None:
        """End the job now."""


class Scheduler(Submitter, Protocol):
    """A cluster's scheduler, which runs the launcher as a job."""

    def requeue(self, handle: JobHandle) -> None:
        """Have the job started again. Its own launcher calls this, after the scheduler's warning has stopped it.

        If the scheduler refuses, a new job is submitted.
        """


# A spare waits until all other jobs of its sweep are over. A job that is ending may still have processes.
JobPhase = Literal["spare", "pending", "running", "ending"]


class JobGroup(Protocol):
    """The jobs of a sweep that runs as several, as one of them sees them. The methods block, and raise `UsageError`."""

    own_id: str
    is_current: bool  # This job is of the folder's present submission, and not left over from an earlier one.

    def phases(self) -> dict[str, JobPhase]:
        """Return the jobs that are not over by their ids, the oldest first."""

    def submit(self, count: int, spares: int) -> None:
        """Submit this many more jobs, as far as the site allows, and the spares that are missing beside `spares`."""

    def withdraw(self, ids: Sequence[str] | None = None) -> None:
        """Cancel these jobs, or else all, unless they have started."""

    def requeue(self) -> None:
        """Have this job started again."""


@contextmanager
def interrupts(*, allowed: bool) -> Iterator[None]:
    """Block or unblock SIGINT and SIGTERM, so that Ctrl-C cannot orphan a job that was just submitted.

    They are blocked during a submission, and unblocked for its slow steps that come before any job exists.
    """
    how = signal.SIG_UNBLOCK if allowed else signal.SIG_BLOCK
    before = signal.pthread_sigmask(how, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
