"""The variables, GPU and CPUs of each worker, from a plan and its nodes' addresses, ports and devices.

The launcher calls `worker_environments` for each attempt. It does no I/O.
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hostler._core.job.commands import launcher_variables
from hostler._core.job.hardware import APPLE_GPU, NVIDIA_VARIABLE, Gpu, Hardware, share_cpus
from hostler._core.job.plan import Plan, Worker
from hostler._core.job.strategies import STRATEGIES
from hostler._core.job.variables import GIVEN_GPUS, setting_variables, thread_variables

LOOPBACK = "127.0.0.1"

_STORE, _COORDINATOR, _FIRST_SERVER = range(3)


@dataclass(frozen=True)
class NodeResources:
    """What one node gives a run."""

    hardware: Hardware
    ports: tuple[int, ...]
    inherited: Mapping[str, str]
    shares_host: bool = False  # Other runs, such as trials, have the rest of the host.
    address: str = LOOPBACK  # As the plan's other hosts reach it.
    interface: str | None = "lo0" if sys.platform == "darwin" else "lo"
    is_confined: bool = False  # The host's other GPUs are for other runs, whatever the code asks for.

    def endpoint(self, index: int) -> str:
        return (f"[{self.address}]" if ":" in self.address else self.address) + f":{self.ports[index]}"


@dataclass(frozen=True)
class WorkerEnvironment:
    """What one worker is started with."""

    worker: Worker
    variables: dict[str, str]
    cpus: tuple[int, ...]
    device: str
    gpu: Gpu | None


def ports_needed(workers: Sequence[Worker]) -> int:
    """Return how many ports a node's workers need: a store, JAX's coordinator, and a TensorFlow server each."""
    return _FIRST_SERVER + len(workers)


def worker_environments(
    plan: Plan,
    resources: Sequence[NodeResources],
    frameworks: Collection[str],
    name: str,
    restarts: int,
    uses_ddp: bool = False,
) -> list[WorkerEnvironment]:
    """Return each rank's environment. `frameworks` are those that the target imports, unless the strategy has one."""
    settings = plan.job.settings
    strategy = STRATEGIES[settings.strategy]
    if strategy.package:
        frameworks = [strategy.package]
    cluster = ClusterLayout(plan, resources, frameworks, name, restarts)
    # Only PyTorch leaves alone the GPUs that it is not told to use, and its scripts index them by local rank.
    takes_every_gpu = bool(set(frameworks) - {"torch"}) and not (uses_ddp and "torch" in frameworks)
    hides_others = len(plan.workers) > 1 and takes_every_gpu and not strategy.sees_all_gpus
    environments = []
    for node, workers in zip(resources, cluster.nodes, strict=True):
        hardware = node.hardware
        computing = [each for each in cluster.on_host[workers[0].host] if each.computes] or workers[:1]
        gpus = [_gpu_of(each, hardware) for each in computing]
        if len(computing) == 1 and len(hardware.gpus) > 1 and not hides_others:
            gpus = [None]  # It may use them all, so no CPUs are nearer than others.
        shares = dict(zip(computing, share_cpus(gpus, hardware.threads), strict=True))
        common = setting_variables(settings, node.inherited) | {"HOSTLER_RUN_NAME": name}
        if len(computing) > 1 or node.shares_host or hardware.has_quota:
            # One count for all, since they share a template.
            common |= thread_variables(min(threads for _, threads in shares.values()), node.inherited)
        if hardware.gpus and hardware.gpu_variable == NVIDIA_VARIABLE:
            # NVML's numbering, by which GPUs are locked and measured. CUDA's own puts the fastest first.
            common["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        for worker in workers:
            gpu, variables = _gpu_of(worker, hardware), common | cluster.variables(worker)
            # CUDA shows a process only one MIG instance.
            has_own_mig = gpu is not None and gpu.is_mig and len(hardware.gpus) > 1
            visible = ((gpu,) if gpu else ()) if hides_others or has_own_mig else hardware.gpus
            if gpu and len(hardware.gpus) > 1 and any(each.is_mig for each in hardware.gpus):
                visible = tuple(each for each in visible if each is gpu or not each.is_mig)
                if "LOCAL_RANK" in variables:
                    variables["LOCAL_RANK"] = str(visible.index(gpu))  # Scripts choose their device by it.
            if hardware.gpus or settings.num_gpus == 0:
                # HIP reads NVIDIA's variable too, and PyTorch wants the two to agree.
                names = ",".join(each.name for each in visible)
                variables |= dict.fromkeys((NVIDIA_VARIABLE, hardware.gpu_variable), names)
                if node.is_confined:
                    variables[GIVEN_GPUS] = ",".join(each.name for each in hardware.gpus)
            device = _device(gpu, visible, frameworks)
            is_alone = len(plan.workers) == 1 and not (node.shares_host or strategy.package)
            if hardware.other_device == APPLE_GPU and is_alone and list(frameworks) == ["torch"]:
                device = "mps"
            pinned = shares[worker][0] if worker in shares else ()
            environments.append(WorkerEnvironment(worker, variables, pinned, device, gpu))
    return sorted(environments, key=lambda each: each.worker.rank)


def _gpu_of(worker: Worker, hardware: Hardware) -> Gpu | None:
    return hardware.gpus[worker.slot % len(hardware.gpus)] if hardware.gpus and worker.slot is not None else None


def _device(gpu: Gpu | None, visible: tuple[Gpu, ...], frameworks: Collection[str]) -> str:
    if gpu is None:
        return "cpu"
    return f"{'cuda' if 'torch' in frameworks or not frameworks else 'gpu'}:{visible.index(gpu)}"


class ClusterLayout:
    """Where a plan's workers are, and the variables by which each finds the others."""

    def __init__(
        self, plan: Plan, resources: Sequence[NodeResources], frameworks: Collection[str], name: str, restarts: int
    ) -> None:
        self.nodes = plan.by_node()
        self.plan, self.resources, self._frameworks = plan, resources, frameworks
        self._name, self._restarts = name, restarts
        self._strategy = STRATEGIES[plan.job.settings.strategy]
        self.on_host: dict[str, list[Worker]] = {}
        servers: dict[str, list[str]] = {}
        ports = [itertools.count(_FIRST_SERVER) for _ in resources]
        for worker in plan.workers:
            self.on_host.setdefault(worker.host, []).append(worker)
            servers.setdefault(worker.role, []).append(resources[worker.node].endpoint(next(ports[worker.node])))
        self._host_ranks = {host: index for index, host in enumerate(self.on_host)}
        self._tf_cluster = json.dumps(servers)

    @property
    def store_port(self) -> int:
        """The first node's port for the strategy's rendezvous: PyTorch's or Horovod's store, or KerasTuner's oracle."""
        return self.resources[0].ports[_STORE]

    def variables(self, worker: Worker) -> dict[str, str]:
        first, inherited = self.resources[0], self.resources[worker.node].inherited
        distributed = len(self.plan.workers) > 1 or self._strategy.spans_processes
        variables: dict[str, str] = {}
        # A cloud's own RANK describes the launcher's machine, and must not be taken for the worker's.
        if distributed or "RANK" in inherited or "WORLD_SIZE" in inherited:
            variables |= self._torchrun(worker)
        if self.plan.job.target.is_program:
            # Each worker is a node to a torchrun that it starts. With its own port, trials do not meet each other.
            nested = launcher_variables(len(self.plan.workers), worker.rank, first.address, self.store_port)
            variables |= {name: value for name, value in nested.items() if name not in inherited}
        if distributed and "tensorflow" in self._frameworks:
            task = json.dumps({"type": worker.role, "index": worker.index})
            variables["TF_CONFIG"] = f'{{"cluster": {self._tf_cluster}, "task": {task}}}'
        variables |= self._strategy.fixed_variables
        if distributed and "jax" in self._frameworks:
            address = first.endpoint(_COORDINATOR)
            variables |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
            variables["JAX_ENABLE_PREEMPTION_SERVICE"] = "false"  # It would swallow SIGTERM.
        if self._strategy.rendezvous == "oracle":
            variables |= _tuner_variables(self, worker)
        elif self._strategy.rendezvous == "gloo":
            variables |= _horovod_variables(self, worker)
        return variables

    def _torchrun(self, worker: Worker) -> dict[str, str]:
        size, first, own = len(self.plan.workers), self.resources[0], self.resources[worker.node]
        values = {
            "RANK": worker.rank,
            "LOCAL_RANK": worker.local_rank,
            "ROLE_RANK": worker.rank,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": len(self.on_host[worker.host]),
            "ROLE_WORLD_SIZE": size,
            "GROUP_RANK": self._host_ranks[worker.host],
            "NODE_RANK": self._host_ranks[worker.host],
            "GROUP_WORLD_SIZE": len(self.on_host),
            "ROLE_NAME": "default",
            "MASTER_ADDR": first.address,
            "MASTER_PORT": self.store_port,
            "TORCHELASTIC_RUN_ID": self._name,
            "TORCHELASTIC_RESTART_COUNT": self._restarts,
            "TORCHELASTIC_MAX_RESTARTS": self.plan.job.settings.restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        if "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in own.inherited:
            values["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = 1
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if own.interface and (variable not in own.inherited or self.plan.job.settings.interface):
                values[variable] = own.interface
        return {variable: str(value) for variable, value in values.items()}


def _tuner_variables(cluster: ClusterLayout, worker: Worker) -> dict[str, str]:
    host, _, port = cluster.resources[0].endpoint(_STORE).rpartition(":")
    return {
        "KERASTUNER_TUNER_ID": "chief" if worker.role == "chief" else f"tuner{worker.index}",
        "KERASTUNER_ORACLE_IP": host,
        "KERASTUNER_ORACLE_PORT": port,
    }


def _horovod_variables(cluster: ClusterLayout, worker: Worker) -> dict[str, str]:
    # Horovod's cross ranks count the hosts that have a worker of the same local rank.
    across = [host for host, workers in cluster.on_host.items() if worker.local_rank < len(workers)]
    values = {
        "RANK": worker.rank,
        "SIZE": len(cluster.plan.workers),
        "LOCAL_RANK": worker.local_rank,
        "LOCAL_SIZE": len(cluster.on_host[worker.host]),
        "CROSS_RANK": across.index(worker.host),
        "CROSS_SIZE": len(across),
        "HOSTNAME": worker.host,
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_RENDEZVOUS_ADDR": cluster.resources[0].address,
        "GLOO_RENDEZVOUS_PORT": cluster.store_port,
        "GLOO_IFACE": cluster.resources[worker.node].interface,
        # Later than the launcher's own limit, whose error names the missing rank.
        "GLOO_TIMEOUT_SECONDS": int(cluster.plan.job.settings.start_timeout) + 60,
    }
    return {f"HOROVOD_{name}": str(value) for name, value in values.items() if value is not None}
