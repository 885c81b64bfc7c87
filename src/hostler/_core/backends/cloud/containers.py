"""The base class of the clouds' back ends."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

from hostler._core.backends.base import Backend, Channel, ResourceRequest
from hostler._core.backends.local.backend import LocalChannel
from hostler._core.backends.options import MOUNTED_DRIVER, CloudOptions
from hostler._core.backends.rendezvous import RendezvousServer
from hostler._core.backends.transport import RemoteChannel
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.job.hosts import Host, share_out
from hostler._core.job.plan import plan
from hostler._core.options.durations import format_duration

# From the container's main process to the launcher: the secret, and the paths of the stop request and of `check_files`.
RENDEZVOUS_VARIABLE = "HOSTLER_RENDEZVOUS"

_REMINDER_SECONDS = 60


@dataclass(frozen=True)
class ReplicaInfo:
    """One container's place in its job."""

    index: int
    address: str  # Of the first container.
    port: int


def add_driver_libraries(environment: MutableMapping[str, str], driver: str = MOUNTED_DRIVER) -> None:
    """Put a mounted GPU driver on the library path of this container's processes. Only CUDA's own images have it."""
    libraries, known = f"{driver}/lib64", list(filter(None, environment.get("LD_LIBRARY_PATH", "").split(":")))
    if os.path.isdir(libraries) and libraries not in known:
        environment["LD_LIBRARY_PATH"] = ":".join([*known, libraries])


class Containers(Backend):
    """A back end whose scheduler starts a set of containers, with the launcher in the first.

    On the user's machine it only gives the scheduler. In the first container it waits for the others to connect, and
    uses each as an agent. `container_main.py` also makes one in every container, to learn its index.
    """

    options: CloudOptions
    has_own_queue = True
    bucket_mount: str | None = None  # The folder in which the scheduler shows `gs://` to a container.

    def __init__(self, request: ResourceRequest, options: CloudOptions) -> None:
        super().__init__(request, options)
        self._server: RendezvousServer | None = None

    def replica(self) -> ReplicaInfo:
        """Return this container's place in the job, from the scheduler's variables."""
        raise NotImplementedError

    def must_submit(self) -> bool:
        return not os.environ.get(RENDEZVOUS_VARIABLE)

    def check(self) -> None:
        """Refuse now what the launcher would refuse only once the machines have been waited and paid for."""
        self.request.refuse_idle_nodes(self.options.nodes)
        hosts, wanted = self.expected_hosts(), self.settings.num_gpus
        gpus = [self.expected_gpus(host) for host in hosts]
        if wanted and wanted > max(gpus) and not self.may_have_other_gpus():
            raise UsageError(
                f"--num-gpus {wanted} chooses among a machine's GPUs, and the job asks for {max(gpus)} on each: "
                f"give --gpus-per-node {wanted}"
            )
        if not self.request.trial_slots:
            plan(self.request.job, gpus if wanted is None else [min(each, wanted) for each in gpus], hosts)

    def may_have_other_gpus(self) -> bool:
        """Tell whether the containers may get GPUs that `expected_gpus` does not count."""
        return False

    def computing_hosts(self, stem: str, gpus: int | None, nodes: int | None) -> list[Host]:
        """Return the machines for workers. Without `nodes`, each takes a worker a GPU, or one worker or trial."""
        request, gpus = self.request, gpus or None
        nodes = nodes or math.ceil((request.slots or 1) / (gpus or request.trial_slots or 1))
        return share_out([Host(f"{stem}-{index}", gpus) for index in range(nodes)], request.slots)

    def acquire(self) -> list[Host]:
        """Wait for all containers, without a time limit: finding a machine and pulling the image may take long."""
        hosts, rendezvous = list(self.expected_hosts()), json.loads(os.environ[RENDEZVOUS_VARIABLE])
        if len(hosts) == 1:
            return hosts
        self._server = RendezvousServer(rendezvous["secret"], self.replica().port)
        reminder = time.monotonic() + _REMINDER_SECONDS
        while missing := sorted(set(range(1, len(hosts))) - self._server.waiting()):
            if os.path.exists(rendezvous["stop"]):
                sys.exit(0)
            if time.monotonic() > reminder:
                reminder += 5 * _REMINDER_SECONDS
                names = ", ".join(hosts[index].name for index in missing[:8])
                print(f"hostler: waiting for {names} to reach port {self._server.port} here", file=sys.stderr)
            time.sleep(0.05)
        return hosts

    def start_agent(self, host: Host, variables: Mapping[str, str]) -> Channel:
        index = [each.name for each in self.expected_hosts()].index(host.name)
        if index == 0:
            return LocalChannel({**variables, RENDEZVOUS_VARIABLE: ""}, stdin=False)
        assert self._server
        patience = self.settings.start_timeout
        if not (peer := self._server.take(index, time.monotonic() + patience)):
            raise UnavailableError(f"{host.name} has not come back in {format_duration(patience)}")
        return RemoteChannel(peer[1], None)

    def release(self) -> None:
        if self._server:
            self._server.close()


def check_files() -> None:
    """In a container's launcher: wait until the main process has failed the run if its files cannot be copied back."""
    if rendezvous := os.environ.get(RENDEZVOUS_VARIABLE):
        request = json.loads(rendezvous)["check"]
        os.close(os.open(request, os.O_WRONLY | os.O_CREAT))
        while os.path.exists(request):
            time.sleep(0.05)
