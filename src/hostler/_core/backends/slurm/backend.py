"""The Slurm back end: the launcher as a batch job, and an agent on each node of its allocation, as a job step."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hostler._core import boot
from hostler._core.backends.base import Backend, JobHandle, JobStatus, ResourceRequest
from hostler._core.backends.programs import output_of
from hostler._core.backends.slurm import SlurmOptions
from hostler._core.backends.transport import ProcessStreams, RemoteChannel, python_command
from hostler._core.errors import UsageError
from hostler._core.job.hosts import Host, share_out, slurm_hosts
from hostler._core.protocol.endings import WARNING_SIGNAL
from hostler._core.store.folder import Folder

# `srun` reads the job's requests as its own, but an agent takes all that the job has on its node. Workers keep them.
_REQUESTS = re.compile(r"SLURM_(\w+_PER_TASK|GPUS|GPUS_PER_\w+|GRES|CPUS_PER_GPU|MEM_PER_GPU)")
_DEFAULTS_OF_SRUN = re.compile(
    r"SRUN_(\w+_PER_TASK|INPUT|OUTPUT|ERROR)|SLURM_(NTASKS_PER_\w+|CPU_BIND\w*|GPU_BIND|TRES_BIND|LABELIO|STD\w+MODE)"
)
# Prefixes of the variables that describe the agent's step. Libraries would take a worker for that step's only task.
_OF_THE_STEP = tuple(
    f"SLURM_{name}"
    for name in """
        STEP NTASKS NPROCS TASKS_PER_NODE TASK_PID PROCID LOCALID NODEID GTIDS NNODES DISTRIBUTION CPU_BIND
        SRUN_COMM_ LAUNCH_NODE_IPADDR MPI_TYPE OVERLAP WHOLE UNBUFFEREDIO
    """.split()  # noqa: SIM905
)

_LATENESS = 60  # Slurm looks at its timers about this often.
_CPUS_PER_GPU = 4  # For a worker and its data loaders.
_ASKS_FOR_CPUS = re.compile(r"--cpus-per-(task|gpu)\b|-c")
_ASKS_FOR_GPUS = re.compile(r"--gpus\b|-G|--(gres|tres-per-task)\b.*\bgpu\b")
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_ENDINGS = {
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


class Slurm(Backend):
    """Outside an allocation, has the launcher submitted. Inside one, starts an agent on each node with `srun`."""

    options: SlurmOptions
    has_own_queue = signals_workers = True
    _gres: Mapping[str, str] = {}  # What the job has on each node that has GPUs, as `--gres` takes it.

    def scheduler(self) -> SlurmScheduler:
        return SlurmScheduler(self.request, self.options)

    def must_submit(self) -> bool:
        return "SLURM_JOB_NODELIST" not in os.environ

    def expected_hosts(self) -> list[Host]:
        if self.must_submit():
            count = self.scheduler().nodes
            hosts = [Host(f"node-{index}", self.options.gpus_per_node) for index in range(count)]
        else:
            hosts = slurm_hosts(os.environ["SLURM_JOB_NODELIST"], None)
            # A user who asked for several tasks a node means workers; else each GPU gets one.
            if int(os.environ.get("SLURM_NTASKS", 0)) > len(hosts) and "SLURM_STEP_NUM_TASKS" not in os.environ:
                hosts = slurm_hosts(os.environ["SLURM_JOB_NODELIST"], os.environ.get("SLURM_TASKS_PER_NODE"))
        if (self.options.nodes or 0) > len(hosts):
            raise UsageError(
                f"--nodes asks for {self.options.nodes}, but this allocation has {len(hosts)}: lower it, or give the "
                "command outside the allocation, so that it is submitted as a job of its own"
            )
        return share_out(hosts[: self.options.nodes], self.request.slots)

    def check(self) -> None:
        self.request.refuse_idle_nodes(self.options.nodes)

    def describe(self) -> dict[str, list[str]]:
        return {host.name: self._command(host) for host in self.expected_hosts()}

    def acquire(self) -> Sequence[Host]:
        self._gres = gres_by_node(ask_slurm(["scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"]]))
        return self.expected_hosts()

    def start_agent(self, host: Host, variables: Mapping[str, str]) -> RemoteChannel:
        requests = {name: value for name, value in os.environ.items() if _REQUESTS.fullmatch(name)}
        environment = {n: v for n, v in os.environ.items() if n not in requests and not _DEFAULTS_OF_SRUN.fullmatch(n)}
        return RemoteChannel(ProcessStreams(self._command(host), environment), requests | dict(variables), _OF_THE_STEP)

    def _command(self, host: Host) -> list[str]:
        where = [f"--nodelist={host.name}", "--nodes=1", "--ntasks=1", "--whole", "--overlap", "--cpu-bind=none"]
        where += _step_gres(self._gres.get(host.name)) if self._gres else []
        how = ["--job-name=hostler-agent", "--unbuffered", "--mpi=none", "--export=ALL", "--quiet"]
        return ["srun", *where, *how, *python_command(self.options.python)]


def _step_gres(on_node: str | None) -> list[str]:
    """Return the options by which a step takes all that the job has on its node.

    A step that names no GPUs copies the job's request, which may be for each task or for all nodes together. It must
    name them by `--gpus`, since Slurm holds `--gres` to the count of the job's smallest node.
    """
    if on_node is None:
        return ["--gres=none"]
    gpus = [each.removeprefix("gpu:") for each in on_node.split(",") if each.startswith("gpu:")]
    others = [each for each in on_node.split(",") if not each.startswith("gpu:")]
    return [f"--gpus={','.join(gpus)}", *([f"--gres={','.join(others)}"] if others else [])]


def gres_by_node(details: str) -> dict[str, str]:
    """Read `scontrol --details show job`, with lines such as `Nodes=n[1-2] CPU_IDs=0-3 GRES=gpu:a100:2(IDX:0-1)`."""
    found: dict[str, str] = {}
    for nodes, listed in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S+)$", details, re.MULTILINE):
        counted = re.findall(r"([\w.:-]+:[1-9]\d*)\(IDX:", listed)
        if any(each.startswith("gpu:") for each in counted):
            found |= {host.name: ",".join(counted) for host in slurm_hosts(nodes, None)}
    return found


class SlurmScheduler:
    """Submits and follows a batch job with `sbatch`, `squeue`, `scancel` and `scontrol`.

    Nothing is copied: the run's folder is on a file system that the nodes share, as a batch job's output must be.
    """

    def __init__(self, request: ResourceRequest, options: SlurmOptions) -> None:
        self._request, self._options = request, options
        gpus = options.gpus_per_node
        self.nodes = options.nodes or (math.ceil((request.slots or 1) / gpus) if gpus else 1)  # To ask for.

    def describe(self, folder: Folder, variables: Mapping[str, str]) -> dict[str, Any]:
        return self._batch_job(folder, _CPUS_PER_GPU)

    def _batch_job(self, folder: Folder, cpus_per_gpu: int | None) -> dict[str, Any]:
        options, nodes = self._options, self.nodes
        wall_time = options.wall_time
        lead = min(self._request.job.settings.grace + _LATENESS, (wall_time or math.inf) / 2, 65535)
        # A percent sign would begin a pattern, as in %j.
        output, errors = (str(folder.launcher_log(stream)).replace("%", "%%") for stream in (1, 2))
        values = {
            "job-name": folder.name,
            "nodes": nodes,
            "ntasks-per-node": 1,
            **self._cpus(math.ceil((self._request.slots or 1) / nodes), cpus_per_gpu),
            "gpus-per-node": options.gpus_per_node or None,
            "partition": options.partition,
            "account": options.account,
            "time": wall_time and math.ceil(wall_time / 60),
            "signal": f"B:{WARNING_SIGNAL.name.removeprefix('SIG')}@{math.ceil(lead)}",
        }
        chosen = [f"--{name}={value}" for name, value in values.items() if value is not None]
        # The user's own come after our defaults, and before what following the job depends on.
        fixed = ["--parsable", f"--output={output}", f"--error={errors}", "--open-mode=append"]
        launcher = boot.command(boot.LAUNCHER, "scheduler", folder.path, folder.name)
        script = f"#!/bin/sh\nexec {shlex.join(launcher)}\n"
        return {"command": ["sbatch", "--requeue", "--export=ALL", *chosen, *options.sbatch, *fixed], "script": script}

    def submit(self, folder: Folder, variables: Mapping[str, str]) -> JobHandle:
        request = self._batch_job(folder, self._sites_cpus_per_gpu() if self._asks_for_gpus() else None)
        answer = ask_slurm(request["command"], request["script"], variables)
        if not (found := re.search(r"^(\d+)(?:;(\S+))?$", answer, re.MULTILINE)):
            raise UsageError(f"sbatch gave no job's number: {answer.strip()[:200]}; check the --sbatch options")
        return {"id": found[1], "cluster": found[2]}

    def poll(self, handle: JobHandle, folder: Folder) -> JobStatus:
        state, reason = _state(handle)
        if state in _WAITING:
            return JobStatus("pending", f"{_REASONS[reason]} ({reason})" if reason in _REASONS else reason)
        if state in _ENDINGS or not state:
            return JobStatus("ended", _ENDINGS.get(state, "Slurm no longer knows it"), state == "CANCELLED")
        return JobStatus("running")

    def stop(self, handle: JobHandle, folder: Folder) -> None:
        """Cancel the job if it is still pending. One that runs sees the stop request in its folder."""
        ask_slurm(["scancel", *_cluster(handle), "--quiet", "--state=PENDING", handle["id"]])

    def cancel(self, handle: JobHandle, folder: Folder) -> None:
        ask_slurm(["scancel", *_cluster(handle), "--quiet", handle["id"]])

    def requeue(self, handle: JobHandle) -> None:
        # In any other state Slurm has decided already, and a cancelled job must stay so.
        if _state(handle)[0] == "RUNNING":
            ask_slurm(["scontrol", *_cluster(handle), "requeue", handle["id"]])

    def _asks_for_gpus(self) -> bool:
        by_default = "gpu" in os.environ.get("SBATCH_GRES", "") or any(n.startswith("SBATCH_GPUS") for n in os.environ)
        return bool(self._options.gpus_per_node or by_default or any(map(_ASKS_FOR_GPUS.match, self._options.sbatch)))

    def _cpus(self, workers_per_node: int, cpus_per_gpu: int | None) -> dict[str, int | None]:
        """Return the option that asks for CPUs, unless the user has given one. `sbatch` refuses to take both."""
        if "SBATCH_CPUS_PER_GPU" in os.environ or any(map(_ASKS_FOR_CPUS.match, self._options.sbatch)):
            return {}
        if not self._asks_for_gpus():
            return {"cpus-per-task": workers_per_node}
        workers_per_gpu = math.ceil(workers_per_node / (self._options.gpus_per_node or workers_per_node))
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


def _cluster(handle: JobHandle) -> list[str]:
    return [f"--clusters={handle['cluster']}"] if handle["cluster"] else []


def _state(handle: JobHandle) -> tuple[str, str]:
    """Return a job's state and reason from `squeue`. `sacct` would remember longer, but not every site has it."""
    command = ["squeue", *_cluster(handle), f"--jobs={handle['id']}", "--all", "--states=all", "-h", "--format=%T|%r"]
    try:
        rows = [line for line in ask_slurm(command).splitlines() if "|" in line]
    except UsageError as error:
        if "Invalid job id" not in str(error):
            raise
        rows = []
    state, _, reason = (rows[0] if rows else "").strip().partition("|")
    return state, "" if reason == "None" else reason


def ask_slurm(command: Sequence[str], given: str = "", variables: Mapping[str, str] | None = None) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_MISLEADING)}
    return output_of(command, given, environment | dict(variables or {}), _OUTAGE_SIGNS)
