"""Run Slurm's commands, and read what they say of a job."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from hostler._core.backends.base import JobHandle, JobStatus
from hostler._core.backends.programs import output_of

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
ENDINGS = {
    "COMPLETED": "it ended",
    "FAILED": "its launcher failed",
    "CANCELLED": "it was cancelled",
    "TIMEOUT": "it reached its wall time",
    "PREEMPTED": "it was preempted",
    "NODE_FAIL": "a node failed",
    "BOOT_FAIL": "a node failed to boot",
    "OUT_OF_MEMORY": "it ran out of memory: ask for more, as in --sbatch mem=64G",
    "DEADLINE": "it missed its deadline",
}
_REASONS = {
    "Resources": "the nodes that it needs are busy",
    "Priority": "other jobs come first",
    "BeginTime": "its time to begin has not come",
    "Dependency": "it waits for another job",
    "JobHeldUser": "it is held: `scontrol release` frees it",
    "JobHeldAdmin": "an administrator holds it",
    "PartitionDown": "its partition is down",
    "PartitionTimeLimit": "its --wall-time is over the partition's limit",
    "PartitionNodeLimit": "the partition does not allow that many --nodes",
    "PartitionConfig": "the partition cannot give what it asks for",
}

# These filter what is shown or cancelled, or make `sbatch` wait or submit many jobs.
_MISLEADING = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SINFO_", "SBATCH_WAIT", "SBATCH_ARRAY_INX")
_OUTAGE_SIGNS = (
    "unable to contact slurm controller",
    "socket timed out",
    "zero bytes were transmitted",
    "temporarily unable to accept",
    "temporarily unavailable",
    "in standby mode",
)
# What Slurm has set for the job that submits another. The new job would keep those that it gets no value for.
_OF_THE_JOB = ("SLURM_", "SLURMD_")
_OF_THE_USER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_OF_ITS_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


def ask_slurm(command: Sequence[str], given: str = "", variables: Mapping[str, str] | None = None) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_MISLEADING)}
    if command[0] == "sbatch" and is_in_job():
        environment = {name: value for name, value in environment.items() if not _is_of_the_job(name)}
    return output_of(command, given, environment | dict(variables or {}), _OUTAGE_SIGNS)


def is_in_job() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def cluster_of(handle: JobHandle) -> list[str]:
    """Return the option that names a job's cluster, if `sbatch` has named one."""
    return [f"--clusters={handle['cluster']}"] if handle["cluster"] else []


def status_of(state: str, reason: str) -> JobStatus:
    """Translate `squeue`'s state and reason. An empty state is that of a job which it does not list."""
    if state in WAITING:
        reason = "" if reason == "None" else reason
        return JobStatus("pending", f"{_REASONS[reason]} ({reason})" if reason in _REASONS else reason)
    if state in ENDINGS or not state:
        return JobStatus("ended", ENDINGS.get(state, "Slurm no longer knows it"), state == "CANCELLED")
    return JobStatus("running")


def _is_of_the_job(name: str) -> bool:
    if name in _OF_ITS_GPUS:
        return "SLURM_JOB_GPUS" in os.environ
    return name.startswith(_OF_THE_JOB) and name not in _OF_THE_USER
