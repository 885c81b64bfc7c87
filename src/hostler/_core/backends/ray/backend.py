"""The Ray back end. The launcher joins the cluster as a driver, and each agent is the child of an actor."""

from __future__ import annotations

import logging
import math
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hostler._core.backends.base import Backend, ResourceRequest
from hostler._core.backends.options import GpuNodeOptions
from hostler._core.backends.transport import LOADER, RemoteChannel, python_command
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.job.hosts import Host, share_out
from hostler._core.job.variables import forwarded_variables
from hostler._core.options.durations import format_duration

_NO_GPUS = "Ray must add nodes and shows no GPU, so none is asked for; if its new nodes have some, add --gpus-per-node"


class Ray(Backend):
    """Reserves a placement group, and starts each node's agent through an actor in it."""

    options: GpuNodeOptions
    has_own_queue = True

    def __init__(self, request: ResourceRequest, options: GpuNodeOptions) -> None:
        super().__init__(request, options)
        self._group: Any = None
        self._has_connected = False
        self._actors: dict[str, list[Any]] = {}  # By host. The first carries its agent.
        self._gpus: dict[str, list[str]] = {}

    def expected_hosts(self) -> list[Host]:
        return share_out([Host(f"node-{index}") for index in range(self._nodes or 1)], self.request.slots)

    def check(self) -> None:
        self.request.refuse_idle_nodes(self.options.nodes)

    def describe(self) -> dict[str, Any]:
        return self._placement(has_gpus=False)

    def acquire(self) -> list[Host]:
        ray = self._connect()
        present = ray.cluster_resources()
        placement = self._placement(present.get("GPU", 0) > 0 or _can_add_gpus())
        bundles, is_declined = placement["bundles"], 0 in (self.settings.num_gpus, self.options.gpus_per_node)
        if "GPU" not in bundles[0] and not is_declined and sum(each["CPU"] for each in bundles) > present.get("CPU", 0):
            print(f"hostler: note: {_NO_GPUS}", file=sys.stderr)
        self._group = ray.util.placement_group(**placement)
        if not self._group.wait(self.settings.start_timeout):
            free = {name: amount for name, amount in ray.available_resources().items() if name in ("CPU", "GPU")}
            raise UnavailableError(
                f"Ray found no room for {len(placement['bundles'])} x {placement['bundles'][0]} in "
                f"{format_duration(self.settings.start_timeout)}, with {free} free: "
                "ask for less, or raise --start-timeout"
            )
        actor_type = ray.remote(actor_class())
        actors = [self._start_actor(actor_type, index, bundle) for index, bundle in enumerate(placement["bundles"])]
        slots: dict[str, int] = {}
        places = ray.get([actor.place.remote() for actor in actors])
        for actor, bundle, (node, hostname, gpus) in zip(actors, placement["bundles"], places, strict=True):
            shares_name = any(other == hostname and its_node != node for its_node, other, _ in places)
            name = f"{hostname}-{node[:6]}" if shares_name else hostname
            self._actors.setdefault(name, []).append(actor)
            self._gpus.setdefault(name, []).extend(gpus)
            slots[name] = slots.get(name, 0) + int(bundle["CPU"])
        return [Host(name, count) for name, count in slots.items()]

    def start_agent(self, host: Host, variables: Mapping[str, str]) -> RemoteChannel:
        # Without a choice it is the interpreter of Ray's own workers there.
        command = python_command(self.options.python) if self.options.python else [None, "-c", LOADER]
        own = {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus[host.name])}
        streams = ActorStreams(self._actors[host.name][0], command)
        return RemoteChannel(streams, {**forwarded_variables(os.environ), **variables, **own})

    def release(self) -> None:
        if self._group is None and not self._has_connected:
            return
        import ray

        with suppress(Exception):  # The cluster has gone.
            if self._group is not None:
                ray.util.remove_placement_group(self._group)
        if self._has_connected:
            ray.shutdown()
        self._group, self._has_connected = None, False

    @property
    def _nodes(self) -> int | None:
        """How many nodes the options call for. None leaves it to Ray."""
        gpus = self.options.gpus_per_node
        return self.options.nodes or (math.ceil((self.request.slots or 1) / gpus) if gpus else None)

    def _placement(self, has_gpus: bool) -> dict[str, Any]:
        """Return the placement group's arguments. A bundle is a node's share with `_nodes`, and else a worker's."""
        per_node, slots = self.options.gpus_per_node, self.request.slots
        asked = per_node or self.settings.num_gpus
        uses_gpus = (has_gpus or asked) and 0 not in (self.settings.num_gpus, per_node)
        if self._nodes or (slots or 1) == 1:
            workers = [host.slots or per_node or 1 for host in self.expected_hosts()]
            sizes = [(each, asked or each) for each in workers]
        else:
            sizes = [(1, 1)] * (slots or 1)
        bundles = [{"CPU": cpus, **({"GPU": gpus} if uses_gpus else {})} for cpus, gpus in sizes]
        return {"bundles": bundles, "strategy": "STRICT_SPREAD" if self._nodes else "PACK"}

    def _connect(self) -> Any:
        try:
            import ray
        except ImportError:
            raise UsageError("--on ray needs ray, which is not installed: pip install ray") from None
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS") or "auto"
            if address == "local":
                raise UsageError("--on ray uses an existing cluster: set RAY_ADDRESS to its head's HOST:PORT")
            try:
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, ValueError, RuntimeError) as error:
                said = str(error).partition("\n")[0]
                kind = UnavailableError if isinstance(error, OSError) else UsageError
                raise kind(f"cannot join a Ray cluster at {address}: {said}; check RAY_ADDRESS") from None
            self._has_connected = True
        return ray

    def _start_actor(self, actor_type: Any, index: int, bundle: Mapping[str, int]) -> Any:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        within = PlacementGroupSchedulingStrategy(self._group, index)
        resources = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
        return actor_type.options(scheduling_strategy=within, max_concurrency=4, **resources).remote()


def _can_add_gpus() -> bool:
    """Tell whether the autoscaler has reported a pool with GPUs, which may be scaled to zero. Not every one reports."""
    try:
        from ray._private.state import state  # As Ray Train does. There is no public way.

        return bool((state.get_max_resources_from_cluster_config() or {}).get("GPU"))
    except (ImportError, AttributeError):
        return False


def actor_class() -> type:
    """Return the actor's class. It is defined in a function so that Ray sends it by value: nodes need no Hostler."""
    import os
    import select
    import subprocess
    import sys
    import tempfile

    class AgentActor:
        def place(self) -> tuple[str, str, list[str]]:
            import ray

            return ray.get_runtime_context().get_node_id(), os.uname().nodename, list(map(str, ray.get_gpu_ids()))

        def start(self, command: list[str | None]) -> None:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115
            arguments = [each or sys.executable for each in command]
            # Ray gives an actor the threads of one bundle, and the agent has those of all on its node.
            environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
            self._agent: Any = subprocess.Popen(arguments, env=environment, start_new_session=True, **pipes)

        def write(self, data: bytes) -> None:
            self._agent.stdin.write(data)
            self._agent.stdin.flush()

        def read(self) -> bytes | None:
            output = self._agent.stdout.fileno()
            return os.read(output, 1024 * 1024) if select.select([output], [], [], 1)[0] else None

        def close(self, patience: float) -> str:
            with suppress(OSError):
                self._agent.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._agent.wait(patience)
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            ending = f"its agent ended with status {self._agent.returncode}"
            return f"{ending}: {said}" if said else ending

    return AgentActor


class ActorStreams:
    """The `Streams` of an agent behind an actor. Each read and write is a call of the actor."""

    def __init__(self, actor: Any, command: Sequence[str | None]) -> None:
        self._actor = actor
        self._starting = actor.start.remote(list(command))
        self._reading: Any = None
        self._ending = "its Ray node has died, or Ray has ended its actor"

    def write(self, data: bytes) -> None:
        import ray

        try:
            if self._starting is not None:
                ray.get(self._starting)
                self._starting = None
            ray.get(self._actor.write.remote(data))
        except Exception as error:
            if isinstance(error, FileNotFoundError | PermissionError):
                self._ending = f"cannot start its Python: {str(error).strip().splitlines()[-1]}"
            raise OSError from error

    def read(self, seconds: float) -> bytes | None:
        import ray

        try:
            self._reading = self._reading or self._actor.read.remote()
            data: bytes | None = ray.get(self._reading, timeout=seconds)
        except TimeoutError:
            return None
        except Exception:
            return b""
        self._reading = None
        return data

    def close(self, patience: float) -> None:
        import ray

        with suppress(Exception):
            self._ending = ray.get(self._actor.close.remote(patience), timeout=patience + 1)

    def explain_end(self) -> str:
        return self._ending
