"""What a run's workers are started from, and the specs for templates and workers that follow from it."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from hostler._core.cluster.agent_connection import AgentConnection
from hostler._core.cluster.cluster import Node
from hostler._core.job.environment import LOOPBACK, NodeResources, WorkerEnvironment, ports_needed, worker_environments
from hostler._core.job.hardware import APPLE_GPU, NVIDIA_VARIABLE, TPU, Hardware, in_own_places
from hostler._core.job.plan import Plan, Worker, gpus_needed
from hostler._core.job.strategies import STRATEGIES
from hostler._core.job.variables import HASH_SEED, HOLDS_DEVICES, PER_WORKER, PROXY_VARIABLES
from hostler._core.project.relocate import relative_to_snapshot, relocated
from hostler._core.protocol import messages
from hostler._core.protocol.specs import DeviceUse, FilesSpec, TemplateSpec, WorkerSpec
from hostler._core.store.checkpoints import Checkpoint
from hostler._core.store.folder import Folder
from hostler._core.sync.scratch import RUNS, WORK
from hostler._core.warm.packages import Step
from hostler._core.warm.preload import Preload, without_rank_readers
from hostler._core.worker.runtime import RankInfo

Ports = Sequence[Sequence[int]]  # By node.


class HeldDevices(Protocol):
    """What an attempt needs to know of a `Lease` of the queue."""

    number: int | None

    @property
    def agents(self) -> list[AgentConnection]: ...

    @property
    def is_intact(self) -> bool: ...


@dataclass(frozen=True)
class Allocation:
    """The part of a node that one run may use."""

    node: Node
    hardware: Hardware


@dataclass(frozen=True)
class LaunchSpec:
    """A plan on real nodes: all that an attempt needs to start, other than its ports. A sweep has one for each slot."""

    plan: Plan
    allocations: tuple[Allocation, ...]  # In the order of the plan's nodes.
    preload: Preload
    top: Path  # The folder that the snapshot is a copy of.
    pickles: bool = False  # A Python caller wants the results and the exception as objects.
    keeps_agent: bool = False  # The agent, with its templates, is cached for later runs.
    is_trial: bool = False
    shares_host: bool = False  # With other trials, or with the other jobs of a queue.
    awaits_devices: bool = False  # It only shows what a run under `--queue` is likely to get.
    lease: HeldDevices | None = None  # Under `--queue`.
    reports_gpu_use: bool = False
    # The rest is for trials.
    argv: Sequence[str] | None = None  # A script's arguments, in place of those that its params would give.
    variables: Mapping[str, str] = field(default_factory=dict)  # Its own, which no template has.
    awaits_pruner: bool = False
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # What is recorded for texts of `argv` with secrets.

    @property
    def nodes(self) -> list[Node]:
        return [allocation.node for allocation in self.allocations]

    def prepare_templates(self) -> None:
        """Have the nodes' templates begin to import, ahead of the first attempt."""
        for node, template in zip(self.nodes, self.template_specs(), strict=True):
            node.agent.send(messages.PrepareTemplate(template=template))

    def steps(self, node: int = 0) -> Sequence[Step]:
        """Return what a node's template imports. A worker that would be its only fork imports for itself."""
        settings = self.plan.job.settings
        forks_again = settings.restarts or self.is_trial or self.keeps_agent
        is_worth_it = len(self._workers_by_node[node]) > 1 or settings.preload or forks_again
        if not is_worth_it or self._cold_reason(node):
            return ()
        return self.preload.steps if len(self.plan.workers) == 1 else without_rank_readers(self.preload.steps)

    def devices(self) -> list[Hardware]:
        """Return each node's hardware with only the devices that its workers compute on."""
        environments, used = self._environments_without_ports(), []
        for node, allocation in enumerate(self.allocations):
            own, hardware = [each for each in environments if each.worker.node == node], allocation.hardware
            gpus = hardware.gpus if len(self.plan.workers) == 1 else tuple(each.gpu for each in own if each.gpu)
            is_used = hardware.other_device != APPLE_GPU or own[0].device != "cpu"
            other = TPU if STRATEGIES[self.plan.job.settings.strategy].uses_tpu else hardware.other_device
            used.append(dataclasses.replace(hardware, gpus=gpus, other_device=other if is_used else None))
        return used

    def device_uses(self, run: str) -> list[DeviceUse]:
        """Return one for each node."""
        lease = self.lease.number if self.lease else None
        return [
            {"lease": lease, "gpus": self._unleased_gpus(node), "run": run} for node in range(len(self.allocations))
        ]

    def template_specs(self) -> list[TemplateSpec]:
        """Return one for each node."""
        environments = self._environments_without_ports()
        # A node's template takes the variables of a worker that computes, if it has one.
        environments.sort(key=lambda each: each.worker.computes)
        variables = {each.worker.node: each.variables for each in environments}
        return [
            {
                "steps": self.steps(node),
                "variables": self.preload.variables | {k: v for k, v in own.items() if k not in PER_WORKER},
                "canary_variables": {k: v for k, v in own.items() if k == NVIDIA_VARIABLE},
            }
            for node, own in sorted(variables.items())
        ]

    def worker_specs(
        self,
        folder: Folder,
        ports: Ports,
        restarts: int,
        integration_states: dict[str, Any],
        files: Sequence[FilesSpec],
        saved_files: Sequence[str] = (),
    ) -> list[WorkerSpec]:
        """Return one for each rank."""
        state = folder.checkpoints.latest("state")
        common = [self._common_spec(node, folder, state, own) for node, own in enumerate(files)]
        size, seed = len(self.plan.workers), self.plan.job.settings.seed
        resume_args = shlex.split(self.plan.job.settings.resume_args or "") if restarts else []
        specs: list[WorkerSpec] = []
        for own in self._environments(ports, folder.name, restarts):
            worker = own.worker
            rank_info = RankInfo(worker.rank, worker.local_rank, size, worker.role, own.device, restarts, seed)
            specs.append(
                {
                    **common[worker.node],
                    "rank": worker.rank,
                    "serves": worker.serves,
                    "variables": common[worker.node]["variables"] | own.variables,
                    "cpus": own.cpus,
                    "gpu": own.gpu.name if own.gpu else None,
                    "held_gpus": self._held_gpus(own),
                    "gpu_memory": own.gpu.memory if own.gpu else None,
                    "runtime": {
                        **common[worker.node]["runtime"],
                        "rank_info": vars(rank_info),
                        "integration_states": integration_states,
                        "saved_files": list(saved_files),
                        "resume_args": resume_args,
                    },
                }
            )
        return specs

    @cached_property
    def _workers_by_node(self) -> list[list[Worker]]:
        return self.plan.by_node()

    @cached_property
    def _spans_hosts(self) -> bool:
        return len({node.host.name for node in self.nodes}) > 1

    @cached_property
    def _addresses(self) -> list[str]:
        """All at which the workers reach each other."""
        own = [node.address.ip for node in self.nodes if node.address and self._spans_hosts]
        return list(dict.fromkeys([LOOPBACK, "localhost", *own]))

    def _unleased_gpus(self, node: int) -> list[int]:
        """Return the positions of those that the run computes on without a lease."""
        workers = sum(each.computes for each in self._workers_by_node[node])
        count = None if self.is_trial else gpus_needed(self.plan.job, workers)
        gpus = self.allocations[node].hardware.gpus[:count] if self.reports_gpu_use else ()
        return [gpu.position for gpu in gpus if gpu.position is not None]

    def _held_gpus(self, own: WorkerEnvironment) -> list[str]:
        """A lone worker sees all of a machine's GPUs, and holds them only if it has asked for them."""
        settings, node = self.plan.job.settings, own.worker.node
        is_asked_for = self.lease or self.is_trial or settings.devices or settings.num_gpus or not self.reports_gpu_use
        if is_asked_for and len(self._workers_by_node[node]) == 1:
            return [gpu.name for gpu in self.allocations[node].hardware.gpus]
        return [own.gpu.name] if own.gpu else []

    def _cold_reason(self, node: int) -> str | None:
        return self.preload.cold_reason or self.allocations[node].node.report["cold_reason"]

    def _environments_without_ports(self) -> list[WorkerEnvironment]:
        return self._environments([[0] * ports_needed(workers) for workers in self._workers_by_node], "", 0)

    def _environments(self, ports: Ports, name: str, restarts: int) -> list[WorkerEnvironment]:
        resources = []
        for allocation, own in zip(self.allocations, ports, strict=True):
            node = allocation.node
            given = NodeResources(allocation.hardware, tuple(own), node.report["inherited"], self.shares_host)
            if self.lease or self.is_trial:
                gpus = allocation.hardware.gpus
                gpus = gpus if self.plan.job.settings.devices else in_own_places(gpus)
                hardware = dataclasses.replace(allocation.hardware, gpus=gpus)
                given = dataclasses.replace(given, hardware=hardware, is_confined=True)
            if self._spans_hosts and node.address:
                given = dataclasses.replace(given, address=node.address.ip, interface=node.address.interface)
            resources.append(given)
        plan = self.plan
        if HASH_SEED in self.variables:  # It is all that a seed sets in the environment.
            plan = dataclasses.replace(plan, job=plan.job.with_settings(seed=int(self.variables[HASH_SEED])))
        return worker_environments(plan, resources, self.preload.frameworks, name, restarts, self.preload.uses_ddp)

    def _common_spec(self, index: int, folder: Folder, state: Checkpoint | None, files: FilesSpec) -> WorkerSpec:
        """Return the spec of a node's workers, with the fields that differ between them left empty."""
        job, node, outermost = self.plan.job, self.allocations[index].node, folder.outermost
        call = outermost.call if self.is_trial else folder.call
        top, to_fetch = outermost.path, []
        if node.scratch:
            top = node.scratch / RUNS / outermost.name
            job = relocated(relative_to_snapshot(job, self.top), node.scratch / WORK, top)
            # A trial's arguments may name its config files.
            to_fetch = [call, folder.path / "config.yaml", folder.path / "args.json"] if self.argv else [call]
            to_fetch.append(folder.wandb_config)

        def on_node(path: Path) -> str:
            return str(top / path.relative_to(outermost.path))

        def text_on_node(text: str) -> str:
            return text.replace(str(outermost.path), str(top))

        has_proxy = any(name in node.report["inherited"] for name in PROXY_VARIABLES)
        gpus, unleased = self.allocations[index].hardware.gpus, self._unleased_gpus(index)
        holds = {HOLDS_DEVICES: "1"} if self.lease or (gpus and len(unleased) == len(gpus)) else {}
        return {
            "rank": -1,
            "serves": False,
            "variables": {name: text_on_node(value) for name, value in self.variables.items()} | holds,
            "is_command": job.target.kind == "command",
            "gpu_count": len(self.allocations[index].hardware.gpus),
            "proxy_exceptions": self._addresses if has_proxy and len(self.plan.workers) > 1 else (),
            "debugger_input": None,
            "cpus": (),
            "gpu": None,
            "held_gpus": (),
            "gpu_memory": None,
            "job": job.to_json(),
            "argv": self.argv and [text_on_node(each) for each in self.argv],
            "address": node.address.ip if self._spans_hosts and node.address else LOOPBACK,
            "frameworks": sorted(self.preload.frameworks),
            "cold_reason": self._cold_reason(index),
            "call_file": on_node(call),
            "files_to_fetch": [on_node(path) for path in to_fetch if path.exists()],
            "pickles": self.pickles,
            "reports_late_imports": (self.is_trial or self.keeps_agent) and self.preload.may_learn,
            "files": files,
            "runtime": {
                "rank_info": {},
                "run_dir": on_node(folder.path),
                "scratch_folder": str(top) if node.scratch else None,
                "starting_state": on_node(state.path) if state else None,
                "initial_run_dir": str(top) if job.init_from else None,
                "keep_checkpoints": job.settings.keep_checkpoint_max,
                "save_steps": job.settings.save_checkpoints_steps,
                "save_seconds": job.settings.save_checkpoints_secs,
                "awaits_pruner": self.awaits_pruner,
                "is_program": job.target.is_program,
                "is_trial": self.is_trial,
                "ignores_sigterm": node.signals_workers,
                "integrations": job.settings.integrations,
                "resumable": job.settings.resumable,
                "integration_states": {},
                "saved_files": [],
                "resume_args": [],
                "passed": list(job.passed or job.params) if not job.target.binds_arguments else (),
                "seed_to_pass": job.seed_to_pass,
                "given_variables": [*(entry.partition("=")[0] for entry in job.settings.env), *job.macros],
                "pid": 0,
                "agent_address": None,
            },
        }
