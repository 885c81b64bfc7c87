"""What the driver in `api/driver.py` and a run or a sweep know of each other."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hostler._core.backends.base import ResourceRequest, Scheduler
from hostler._core.cluster.cluster import Cluster, Node
from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.errors import UsageError
from hostler._core.gpu_queue.client.leases import DeviceQueue
from hostler._core.gpu_queue.client.placements import Way
from hostler._core.job.job import Job
from hostler._core.start.request import Handover
from hostler._core.store.folder import Folder
from hostler._core.store.initial import find_initial
from hostler._core.workload.console import Console
from hostler._core.workload.controller import Controller
from hostler._core.workload.outcome import Outcome


@dataclass(frozen=True)
class Launch:
    """What the driver has set up for one launch. It has a cluster or a scheduler, and never both."""

    prepared: PreparedJob
    console: Console
    handover: Handover
    cluster: Cluster | None = None
    scheduler: Scheduler | None = None
    detaches: bool = False
    keeps_agent: bool = False
    is_relayed: bool = False  # `--via` follows it from another machine, by the output that it keeps in its folder.
    under_scheduler: bool = False  # A scheduler has started this launcher.
    has_waited: bool = False  # It starts some time after the snapshot was taken.
    release: Callable[[], None] = lambda: None  # Ends the agents, and gives the hosts back. It may be called twice.

    @property
    def runs_here(self) -> bool:
        return self.cluster is not None and not (self.detaches or self.handover.delays_start)

    @property
    def is_frozen(self) -> bool:
        """Whether workers read the code from the snapshot, since it may have been edited by the time they start."""
        return self.has_waited or bool(self.cluster and self.cluster.queues)


class Workload(ABC):
    """A run or a sweep, as the driver sees it. The methods are listed in the order in which they are called."""

    job: Job
    keeps_first_code = False  # A resume runs the code that it began with, and not today's.

    @abstractmethod
    def request(self, root: Path, stdin: bool) -> ResourceRequest:
        """Say what to ask of the back end. `stdin` tells whether the launcher has a standard input to pass on."""

    @abstractmethod
    def plan(self, launch: Launch) -> None:
        """Refuse a job that does not fit the cluster, if there is one. Nothing has been written yet."""

    @abstractmethod
    def ways_to_fit(self, launch: Launch, nodes: Sequence[Node]) -> list[Way]:
        """Say what to wait for under `--queue`, or refuse a job that these nodes could never run."""

    def device_queue(self, launch: Launch, cluster: Cluster, folder: Folder) -> DeviceQueue:
        return DeviceQueue(cluster, folder.name, launch.handover.place, partial(self.ways_to_fit, launch))

    def initial_checkpoints(self, root: Path) -> Callable[[Folder], object] | None:
        """Find what `--init-from` names, and return the function that copies it into the new folder."""
        return find_initial(root, self.job.init_from).copy_into if self.job.init_from else None

    @abstractmethod
    def create_folder(self, launch: Launch, root: Path, name: str | None) -> Folder: ...

    @abstractmethod
    def first_files(self) -> Mapping[str, bytes]:
        """Return a new folder's files by name, other than the code and `run.json`."""

    def take_snapshot(self, launch: Launch, folder: Folder) -> None:
        launch.prepared.take_snapshot(folder.code, launch.console.say)

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Return this workload's own part of a new `run.json`."""

    @abstractmethod
    def on_folder_created(self, launch: Launch, folder: Folder) -> None: ...

    @abstractmethod
    def on_resume(self, launch: Launch, folder: Folder) -> None: ...

    def update_inputs(self, folder: Folder) -> None:  # noqa: B027  Only a sweep has any.
        """Take anew what was taken from other runs at the submission, now that those of `--after` have ended."""

    @abstractmethod
    def limits_to_pass_on(self, launch: Launch) -> dict[str, Any] | None:
        """Return what a detached or queued launcher needs besides the job and the folder."""

    @abstractmethod
    def controller(self, launch: Launch, cluster: Cluster, folder: Folder) -> AbstractContextManager[Controller]:
        """Get ready to run here, and give the controller, which has not been started."""

    @abstractmethod
    def has_results(self, folder: Folder, outcome: Outcome) -> bool:
        """Tell whether a folder that ended in bad usage holds anything worth keeping."""


def stored_job(folder: Folder, changes: Mapping[str, Any]) -> Job:
    """Return a folder's job, with the settings that were given for this resume."""
    record = folder.record()
    if "job" not in record:
        raise UsageError(f"Hostler did not start {folder.name}, and so cannot resume it; use `hostler run`")
    job = Job.from_json(record["job"])
    if not os.path.isdir(job.cwd):
        raise UsageError(f"{folder.name} ran in {job.cwd}, which is gone; put it back to resume")
    return job.with_model_dir(folder.path.parent).resumed_with(changes)  # The model's folder may have been moved.
