"""`Workload`: what the loop in `start/states.py` asks of a run or a sweep."""

from __future__ import annotations

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hostler._core.backends.base import JobGroup, ResourceRequest
from hostler._core.cluster.cluster import Cluster, Node
from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.errors import UsageError
from hostler._core.files.outputs import actual_path
from hostler._core.gpu_queue.client.leases import DeviceQueue, Place
from hostler._core.gpu_queue.client.placements import Placement
from hostler._core.job.job import Job
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder
from hostler._core.store.initial import find_initial
from hostler._core.workload.console import Console
from hostler._core.workload.controller import Controller, Outcome


@dataclass(frozen=True)
class LaunchContext:
    """What has been set up for a workload."""

    prepared: PreparedJob
    console: Console
    place: Place
    is_deferred: bool  # It starts later than its command, or in another process.
    cluster: Cluster | None = None  # None if the job is to be submitted.
    keeps_agent: bool = False
    job_group: JobGroup | None = None  # In one of a sweep's several jobs.

    @property
    def travels(self) -> bool:
        """Whether the job may run on a machine that lacks the project."""
        return not (self.cluster and self.cluster.is_local)


class Workload(ABC):
    """A run or a sweep, as the states see it. The methods are listed in the order in which they are called."""

    job: Job
    keeps_first_code = False  # A resume runs the code that it began with, and not today's.
    source_folder: Folder | None = None  # The run whose snapshot a new one takes over.

    @abstractmethod
    def resources(self, root: Path, stdin: bool) -> ResourceRequest:
        """Say what to ask of the back end. `stdin` tells whether the launcher has a standard input to pass on."""

    @abstractmethod
    def plan(self, context: LaunchContext) -> None:
        """Refuse a job that does not fit the cluster, if there is one. Nothing has been written yet."""

    def warm_up(self, context: LaunchContext) -> None:  # noqa: B027  A sweep's templates need its folder.
        """Have the templates begin to import, for a job that starts at once."""

    @abstractmethod
    def placements(self, context: LaunchContext, nodes: Sequence[Node]) -> list[Placement]:
        """Say what to wait for under `--queue`, or refuse a job that these nodes could never run."""

    def device_queue(self, context: LaunchContext, cluster: Cluster, folder: Folder) -> DeviceQueue:
        return DeviceQueue(cluster, folder.name, context.place, partial(self.placements, context))

    def initial_checkpoints(self, root: Path) -> Callable[[Folder], object] | None:
        """Find what `--init-from` names, and return the function that copies it into the new folder."""
        return find_initial(root, self.job.init_from, actual_path).copy_into if self.job.init_from else None

    @abstractmethod
    def create_folder(self, root: Path, name: str | None) -> Folder: ...

    @abstractmethod
    def first_files(self) -> Mapping[str, bytes]:
        """Return a new folder's pickles by name."""

    def write_first_files(self, folder: Folder) -> None:
        """Write a new folder's files, other than the code and `run.json`."""
        for name, data in self.first_files().items():
            replace_file(folder.path / name, data, is_private=True)  # A closure may hold any secret of its caller's.

    def take_snapshot(self, context: LaunchContext, folder: Folder) -> None:
        say, values = context.console.say, self.values_that_name_paths()
        context.prepared.take_snapshot(folder, folder.code, values, context.travels, say).write(folder.code)

    def values_that_name_paths(self) -> list[Any]:
        """Return those that are not among the job's own arguments."""
        return []

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Return this workload's own part of a new `run.json`."""

    @abstractmethod
    def on_folder_created(self, folder: Folder, starts_here: bool) -> None: ...

    @abstractmethod
    def on_resume(self, context: LaunchContext, folder: Folder) -> None: ...

    def update_inputs(self, folder: Folder) -> None:  # noqa: B027  Only a sweep has any.
        """Take anew what was taken from other runs at the submission, now that those of `--after` have ended."""

    @abstractmethod
    def limits(self) -> dict[str, Any] | None:
        """Return what a detached or submitted launcher needs besides the job and the folder."""

    @abstractmethod
    def controller(
        self, context: LaunchContext, cluster: Cluster, folder: Folder
    ) -> AbstractContextManager[Controller]:
        """Get ready to run here, and give the controller, which has not been started."""

    @abstractmethod
    def has_results(self, folder: Folder, outcome: Outcome) -> bool:
        """Tell whether a folder that ended in bad usage holds anything worth keeping."""


def kept_initial_checkpoints(source: Folder) -> Callable[[Folder], object] | None:
    """Return the function that gives a new folder the checkpoints of `--init-from` that another has kept."""
    kept = source.checkpoints.initial.path
    return (lambda new: shutil.copytree(kept, new.checkpoints.initial.path, symlinks=True)) if kept.is_dir() else None


def stored_job(folder: Folder, changes: Mapping[str, Any]) -> Job:
    """Return a folder's job, with the settings that were given for this resume."""
    record = folder.record(with_secrets=True)
    if "job" not in record:
        raise UsageError(f"Hostler did not start {folder.name}, and so cannot resume it; use `hostler run`")
    job = Job.from_json(record["job"])
    if not os.path.isdir(job.cwd):
        raise UsageError(f"{folder.name} ran in {job.cwd}, which is gone; put it back to resume")
    return job.with_model_dir(folder.path.parent).resumed_with(changes)  # The model's folder may have been moved.
