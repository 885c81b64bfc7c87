"""The Slurm back end: the launcher as a batch job, and an agent on each node of its allocation, as a job step."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hostler._core.backends.base import Backend, JobHandle
from hostler._core.backends.slurm import SlurmOptions
from hostler._core.backends.slurm.commands import ask_slurm, is_in_job
from hostler._core.backends.slurm.scheduler import SlurmScheduler
from hostler._core.backends.slurm.sweep_jobs import SlurmJobGroup, SweepScheduler
from hostler._core.backends.transport import ProcessStreams, RemoteChannel, python_command
from hostler._core.errors import UsageError
from hostler._core.job.hosts import Host, share_out, slurm_hosts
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


class Slurm(Backend):
    """Outside an allocation, has the launcher submitted. Inside one, starts an agent on each node with `srun`."""

    options: SlurmOptions
    has_own_queue = signals_workers = True
    _gres: Mapping[str, str] = {}  # What the job has on each node that has GPUs, as `--gres` takes it.

    def scheduler(self) -> SlurmScheduler:
        return (
            SweepScheduler(self.request, self.options) if self._splits else SlurmScheduler(self.request, self.options)
        )

    def job_group(self, folder: Folder, handle: JobHandle, variables: Mapping[str, str]) -> SlurmJobGroup:
        return SlurmJobGroup(SweepScheduler(self.request, self.options), folder, handle, variables)

    @property
    def _splits(self) -> bool:
        """Whether this is a sweep that is to be submitted as several jobs."""
        return bool(self.request.split) and not self.options.nodes and self.must_submit()

    def must_submit(self) -> bool:
        return not is_in_job()

    def expected_hosts(self) -> list[Host]:
        if self._splits and (split := self.request.split):
            own = Slurm(split.one_job, self.options).expected_hosts()
            return [replace(host, name=f"node-{index}") for index, host in enumerate(own * split.jobs)]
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
