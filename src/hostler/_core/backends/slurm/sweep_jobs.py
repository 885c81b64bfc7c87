"""A sweep as several small jobs. They all have one name, by which they are polled, cancelled and replaced.

Ids would not do: a job that is killed just after its `sbatch` has told nobody what it submitted.

Beside the jobs that run trials there are spares, which `--dependency=singleton` holds back until every other job of
that name is over. So there is a job to replace the last one, and no process on the login node.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from hostler._core.backends.base import JobHandle, JobPhase, JobStatus, ResourceRequest
from hostler._core.backends.slurm import SlurmOptions
from hostler._core.backends.slurm.commands import ENDINGS, WAITING, ask_slurm, cluster_of, status_of
from hostler._core.backends.slurm.scheduler import SlurmScheduler, as_pattern, requeue, sbatch
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.store.folder import Folder
from hostler._core.store.layout import JOBS
from hostler._core.store.lock import require_locks_across_hosts

_SPARES = 2  # The first may be killed before it has submitted anything.
_AS_SPARE = "--dependency=singleton"


class _Row(NamedTuple):
    id: str
    state: str
    dependency: str
    reason: str

    @property
    def phase(self) -> JobPhase:
        if self.state in WAITING:
            return "spare" if "singleton" in self.dependency else "pending"
        return "running" if self.state in ("RUNNING", "SUSPENDED", "STOPPED") else "ending"


class SweepScheduler(SlurmScheduler):
    """Submits the first jobs of a sweep, and follows all as one. The handle's `id` is their name."""

    def __init__(self, request: ResourceRequest, options: SlurmOptions) -> None:
        assert request.split
        super().__init__(request.split.one_job, options)
        self._split = request.split

    def describe(self, folder: Folder, variables: Mapping[str, str]) -> dict[str, Any]:
        return {"jobs": self._split.jobs, **super().describe(folder, variables)}

    def submit(self, folder: Folder, variables: Mapping[str, str]) -> JobHandle:
        require_locks_across_hosts(folder.path)
        (folder.path / JOBS).mkdir(0o700 if folder.secrets.values else 0o777, exist_ok=True)
        name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', folder.name)[:100]}.{os.urandom(4).hex()}"
        count = self._first_count(folder)
        first = self.submit_one(folder, name, variables)
        with suppress(UsageError):  # The first job asks for the rest again, and says why they are refused.
            self.submit_more(folder, name, variables, count - 1, spares=0)
        return {"id": name, "cluster": first["cluster"], "user": os.getuid(), "is_group": True}

    def submit_one(self, folder: Folder, name: str, variables: Mapping[str, str], *more: str) -> JobHandle:
        request = self._batch_job(folder, self._cpus_per_gpu)
        return sbatch({**request, "command": [*request["command"], f"--job-name={name}", *more]}, variables)

    def submit_more(self, folder: Folder, name: str, variables: Mapping[str, str], count: int, spares: int) -> None:
        """Submit jobs in the order of their worth, until all are there or the site refuses a single one.

        Limits on submitted jobs and on arrays come in many kinds, which few users may read. So a refused array is
        halved.
        """
        if not spares:
            self.submit_one(folder, name, variables, _AS_SPARE)
        size = count
        while size := min(size, count):
            try:
                self.submit_one(folder, name, variables, *([f"--array=0-{size - 1}"] if size > 1 else []))
                count -= size
            except UsageError as error:
                if size == 1 or isinstance(error, UnavailableError):
                    raise
                size //= 2
        for _ in range(max(spares, 1), _SPARES):
            self.submit_one(folder, name, variables, _AS_SPARE)

    def poll(self, handle: JobHandle, folder: Folder) -> JobStatus:
        rows = _rows(handle, "--states=all", "--sort=e,i")
        if left := [row for row in rows if row.state not in ENDINGS]:
            foremost = min(left, key=lambda row: ("running", "pending", "ending", "spare").index(row.phase))
            return status_of(foremost.state, foremost.reason)
        status = status_of(rows[-1].state if rows else "", "")
        return replace(status, reason=f"{status.reason}; see what its jobs printed in {folder.path / JOBS}")

    def stop(self, handle: JobHandle, folder: Folder) -> None:
        _cancel_all(handle, "--state=PENDING")

    def cancel(self, handle: JobHandle, folder: Folder) -> None:
        _cancel_all(handle)

    def _batch_job(self, folder: Folder, cpus_per_gpu: int | None) -> dict[str, Any]:
        log = f"{as_pattern(folder.path / JOBS)}/%j.log"  # Appends from several hosts would overwrite each other.
        return self._request_for(folder, "sweep-job", cpus_per_gpu, [f"--output={log}", f"--error={log}"])

    def _first_count(self, folder: Folder) -> int:
        if self._has_own_gpu_request and self._options.gpus_per_node is None:
            return 1  # Only a job that has started knows how many trials such a job has room for.
        trials = self._split.trials_at_hand(folder)
        if trials is None:
            return self._split.jobs
        return min(max(math.ceil(trials / self._split.trials_per_job), 1), self._split.jobs)


class SlurmJobGroup:
    """The `JobGroup` of a job that `SweepScheduler` has submitted."""

    def __init__(
        self, scheduler: SweepScheduler, folder: Folder, handle: JobHandle, variables: Mapping[str, str]
    ) -> None:
        self._scheduler, self._folder, self._handle, self._variables = scheduler, folder, handle, variables
        array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        self.own_id = f"{array}_{index}" if array else os.environ["SLURM_JOB_ID"]
        self.is_current = handle.get("id") == os.environ["SLURM_JOB_NAME"]

    def phases(self) -> dict[str, JobPhase]:
        rows = _rows(self._handle, "--array", "--states=all", "--sort=i")
        return {row.id: row.phase for row in rows if row.state not in ENDINGS}

    def submit(self, count: int, spares: int) -> None:
        self._scheduler.submit_more(self._folder, self._handle["id"], self._variables, count, spares)

    def withdraw(self, ids: Sequence[str] | None = None) -> None:
        if ids is None:
            _cancel_all(self._handle, "--state=PENDING")
        else:
            ask_slurm(["scancel", *cluster_of(self._handle), "--quiet", "--state=PENDING", *ids])

    def requeue(self) -> None:
        requeue({**self._handle, "id": self.own_id})


def _named(handle: JobHandle) -> list[str]:
    return [*cluster_of(handle), f"--name={handle['id']}"]


def _rows(handle: JobHandle, *options: str) -> list[_Row]:
    owner = [f"--user={handle['user']}"]  # Else the controller sends every job that it has.
    lines = ask_slurm(["squeue", *_named(handle), *owner, "--all", *options, "-h", "--format=%i|%T|%E|%r"]).splitlines()
    return [_Row(*line.strip().split("|", 3)) for line in lines if line.count("|") >= 3]


def _cancel_all(handle: JobHandle, *options: str) -> None:
    ask_slurm(["scancel", *_named(handle), "--quiet", *options])
