"""Submit and follow the one batch job of a run, or of a sweep that stays in one allocation."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hostler._core import boot
from hostler._core.backends.base import JobHandle, JobStatus, ResourceRequest
from hostler._core.backends.slurm import SlurmOptions
from hostler._core.backends.slurm.commands import ask_slurm, cluster_of, is_in_job, status_of
from hostler._core.errors import UsageError
from hostler._core.protocol.endings import WARNING_SIGNAL
from hostler._core.store.folder import Folder

_LATENESS = 60  # Slurm looks at its timers about this often.
_CPUS_PER_GPU = 4  # For a worker and its data loaders.
_ASKS_FOR_CPUS = re.compile(r"--cpus-per-(task|gpu)\b|-c")
_ASKS_FOR_GPUS = re.compile(r"--gpus\b|-G|--(gres|tres-per-task)\b.*\bgpu\b")
_DELAYS_THE_START = re.compile(r"--(hold|begin|dependency)\b|-[Hbd]")


class SlurmScheduler:
    """Submits and follows a batch job with `sbatch`, `squeue`, `scancel` and `scontrol`.

    Nothing is copied: the run's folder is on a file system that the nodes share, as a batch job's output must be.
    """

    def __init__(self, request: ResourceRequest, options: SlurmOptions) -> None:
        self._request, self._options = request, options
        gpus = options.gpus_per_node
        self.nodes = options.nodes or (math.ceil((request.slots or 1) / gpus) if gpus else 1)  # To ask for.
        self._gpus = (0 if self._has_own_gpu_request else request.gpus_per_host) if gpus is None else gpus

    def describe(self, folder: Folder, variables: Mapping[str, str]) -> dict[str, Any]:
        return self._batch_job(folder, _CPUS_PER_GPU)

    def submit(self, folder: Folder, variables: Mapping[str, str]) -> JobHandle:
        return sbatch(self._batch_job(folder, self._cpus_per_gpu), variables)

    def poll(self, handle: JobHandle, folder: Folder) -> JobStatus:
        return status_of(*_state(handle))

    def stop(self, handle: JobHandle, folder: Folder) -> None:
        """Cancel the job if it is still pending. One that runs sees the stop request in its folder."""
        ask_slurm(["scancel", *cluster_of(handle), "--quiet", "--state=PENDING", handle["id"]])

    def cancel(self, handle: JobHandle, folder: Folder) -> None:
        ask_slurm(["scancel", *cluster_of(handle), "--quiet", handle["id"]])

    def requeue(self, handle: JobHandle) -> None:
        requeue(handle)

    def _batch_job(self, folder: Folder, cpus_per_gpu: int | None) -> dict[str, Any]:
        logs = [f"--output={as_pattern(folder.launcher_log(1))}", f"--error={as_pattern(folder.launcher_log(2))}"]
        return self._request_for(folder, "scheduler", cpus_per_gpu, logs)

    def _request_for(
        self, folder: Folder, origin: str, cpus_per_gpu: int | None, fixed: Sequence[str]
    ) -> dict[str, Any]:
        """Return the command and the script. The user's options come after our defaults, and before the `fixed`."""
        options, nodes = self._options, self.nodes
        wall_time = options.wall_time
        lead = min(self._request.job.settings.grace + _LATENESS, (wall_time or math.inf) / 2, 65535)
        values = {
            "job-name": folder.name,
            "nodes": nodes,
            "ntasks-per-node": 1,
            **self._cpus(math.ceil((self._request.slots or 1) / nodes), cpus_per_gpu),
            "gpus-per-node": self._gpus or None,
            "partition": options.partition,
            "account": options.account,
            "time": wall_time and math.ceil(wall_time / 60),
            "signal": f"B:{WARNING_SIGNAL.name.removeprefix('SIG')}@{math.ceil(lead)}",
        }
        chosen = [f"--{name}={value}" for name, value in values.items() if value is not None]
        # A job that takes another's place has waited already.
        own = [each for each in options.sbatch if not (is_in_job() and _DELAYS_THE_START.match(each))]
        command = ["sbatch", "--requeue", "--export=ALL", *chosen, *own, "--parsable", *fixed, "--open-mode=append"]
        launcher = boot.command(boot.LAUNCHER, origin, folder.path, folder.name)
        return {"command": command, "script": f"#!/bin/sh\nexec {shlex.join(launcher)}\n"}

    @property
    def _has_own_gpu_request(self) -> bool:
        """Whether the user asks for GPUs in `sbatch`'s own terms."""
        by_default = "gpu" in os.environ.get("SBATCH_GRES", "") or any(n.startswith("SBATCH_GPUS") for n in os.environ)
        return by_default or any(map(_ASKS_FOR_GPUS.match, self._options.sbatch))

    @property
    def _asks_for_gpus(self) -> bool:
        return bool(self._gpus) or self._has_own_gpu_request

    @cached_property
    def _cpus_per_gpu(self) -> int | None:
        return self._sites_cpus_per_gpu() if self._asks_for_gpus else None

    def _cpus(self, workers_per_node: int, cpus_per_gpu: int | None) -> dict[str, int | None]:
        """Return the option that asks for CPUs, unless the user has given one. `sbatch` refuses to take both."""
        if "SBATCH_CPUS_PER_GPU" in os.environ or any(map(_ASKS_FOR_CPUS.match, self._options.sbatch)):
            return {}
        if not self._asks_for_gpus:
            return {"cpus-per-task": workers_per_node}
        workers_per_gpu = math.ceil(workers_per_node / (self._gpus or workers_per_node))
        return {"cpus-per-gpu": cpus_per_gpu and max(cpus_per_gpu, workers_per_gpu)}

    def _sites_cpus_per_gpu(self) -> int | None:
        """Return as many as we ask for if all GPU nodes have them, or None if the site has a default of its own."""
        with suppress(UsageError):
            partition = self._options.partition
            mark = f"PartitionName={partition} " if partition else " Default=YES "
            lines = ask_slurm(["scontrol", "--oneliner", "show", "partition"]).splitlines()
            if any(mark in line and "DefCpuPerGPU" in line for line in lines):
                return None
            ratios = [_CPUS_PER_GPU]
            for node in ask_slurm(["sinfo", "--noheader", "--exact", "--format=%c %G"]).splitlines():
                if gpus := sum(map(int, re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)(?=[(,]|$)", node))):
                    ratios.append(int(node.split()[0].rstrip("+")) // gpus)
            return max(min(ratios), 1)
        return 1


def as_pattern(path: Path) -> str:
    """Return a path for `--output`, where a percent sign would begin a pattern, as in %j."""
    return str(path).replace("%", "%%")


def sbatch(request: Mapping[str, Any], variables: Mapping[str, str]) -> JobHandle:
    answer = ask_slurm(request["command"], request["script"], variables)
    if not (found := re.search(r"^(\d+)(?:;(\S+))?$", answer, re.MULTILINE)):
        raise UsageError(f"sbatch gave no job's number: {answer.strip()[:200]}; check the --sbatch options")
    return {"id": found[1], "cluster": found[2]}


def requeue(handle: JobHandle) -> None:
    # In any other state Slurm has decided already, and a cancelled job must stay so.
    if _state(handle)[0] == "RUNNING":
        ask_slurm(["scontrol", *cluster_of(handle), "requeue", handle["id"]])


def _state(handle: JobHandle) -> tuple[str, str]:
    """Return a job's state and reason from `squeue`. `sacct` would remember longer, but not every site has it."""
    which = [*cluster_of(handle), f"--jobs={handle['id']}", "--all", "--states=all"]
    command = ["squeue", *which, "-h", "--format=%T|%r"]
    try:
        rows = [line for line in ask_slurm(command).splitlines() if "|" in line]
    except UsageError as error:
        if "Invalid job id" not in str(error):
            raise
        rows = []
    state, _, reason = (rows[0] if rows else "").strip().partition("|")
    return state, reason
