"""The back end under a user's own `mpirun` or `srun`. Every rank's process constructs it."""

from __future__ import annotations

import json
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from hostler._core.backends.base import Backend, Channel, ResourceRequest
from hostler._core.backends.local.backend import LocalChannel
from hostler._core.backends.options import BackendOptions
from hostler._core.backends.rendezvous import RendezvousServer, SocketStreams, become_agent, dial
from hostler._core.backends.transport import RemoteChannel
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.job.hosts import Host
from hostler._core.job.outside_cluster import given_rank
from hostler._core.job.variables import resolve_variables
from hostler._core.machine.networks import find_addresses
from hostler._core.options.durations import format_duration


class ExternalLauncher(Backend):
    """Makes rank 0 the launcher, and each rank the agent of one worker.

    A worker thus keeps the rank, the CPUs, the GPUs and the MPI variables that it was given. Rank 0 writes its address
    in the root. On the other ranks `acquire` never returns: it connects there, and the process becomes an agent.
    """

    signals_workers = True
    can_detach = False
    has_own_queue = True

    def __init__(self, request: ResourceRequest, options: BackendOptions) -> None:
        super().__init__(request, options)
        given = given_rank(os.environ)
        assert given
        self._given = given
        self._address_file = request.root / f".launcher{given.launch}"
        self._waiting: list[SocketStreams | None] = []  # By rank. None stands for this process.

    def expected_hosts(self) -> list[Host]:
        return [Host(f"host-of-rank-{rank}", 1) for rank in range(self._given.size)]

    def acquire(self) -> list[Host]:
        deadline = time.monotonic() + self.settings.start_timeout
        if self._given.rank:
            self._join(deadline)
        secret = secrets.token_hex()
        server = RendezvousServer(secret)
        hosts, self._waiting = [Host(_own_name(), 1)], [None]
        try:
            self._write_address_file({"port": server.port, "secret": secret})
            for rank in range(1, self._given.size):
                if not (peer := server.take(rank, deadline)):
                    raise self._timed_out(f"rank {rank} has not reached rank 0")
                hosts.append(Host(peer[0], 1))
                self._waiting.append(peer[1])
        finally:
            self._address_file.unlink(missing_ok=True)
            server.close()
        return hosts

    def start_agent(self, host: Host, variables: Mapping[str, str]) -> Channel:
        if not self._waiting:
            raise UsageError("only mpirun or srun can start a rank again")
        streams = self._waiting.pop(0)
        return RemoteChannel(streams, None) if streams else LocalChannel(variables, stdin=False)

    def _write_address_file(self, address_info: dict[str, object]) -> None:
        addresses = [each.ip for each in sorted(find_addresses(), key=lambda each: not each.is_entrance)]
        try:
            self._address_file.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(self._address_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                json.dump({**address_info, "host": _own_name(), "addresses": addresses}, file)
        except OSError as error:
            raise UsageError(
                f"cannot write in {self._address_file.parent}: {error.strerror}; use another --root"
            ) from None

    def _join(self, deadline: float) -> NoReturn:
        os.environ.update(resolve_variables(self.settings.env, os.environ))
        while time.monotonic() < deadline:
            with suppress(OSError, ValueError):
                os.listdir(self._address_file.parent)  # NFS would else remember that the file was not there.
                address_info = json.loads(self._address_file.read_bytes())
                for address in ["127.0.0.1"] if address_info["host"] == _own_name() else address_info["addresses"]:
                    if connection := dial(
                        address, address_info["port"], address_info["secret"], self._given.rank, _own_name()
                    ):
                        become_agent(connection)
            time.sleep(0.05)
        raise self._timed_out(f"rank {self._given.rank} has not reached rank 0")

    def _timed_out(self, what: str) -> UnavailableError:
        return UnavailableError(
            f"{what} in {format_duration(self.settings.start_timeout)}: all ranks must see the --root "
            f"{self.request.root}; --on local makes each a job of its own"
        )


def _own_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename
