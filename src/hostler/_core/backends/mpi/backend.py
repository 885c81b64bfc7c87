"""The MPI back end, which the launcher uses."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property

from hostler._core.backends.base import Backend
from hostler._core.backends.mpi import MpiOptions
from hostler._core.backends.mpi.hydra import RELAY_LOADER, HydraStreams, is_hydra
from hostler._core.backends.mpi.open_mpi import OpenMpiStreams
from hostler._core.backends.programs import output_of
from hostler._core.backends.transport import LOADER, RemoteChannel, python_command
from hostler._core.errors import UsageError
from hostler._core.job.hosts import Host, parse_hosts, share_out
from hostler._core.job.variables import forwarded_variables

# They describe the agent, a world of one, and would mislead the libraries in its workers.
_OF_THE_AGENT = ("OMPI_COMM_", "OMPI_MCA_ess", "OMPI_MCA_orte", "OMPI_MCA_pmix", "PMIX_", "PMI_", "MPI_LOCAL")


class Mpi(Backend):
    """Starts each agent with an `mpirun` of its own, so that the loss of one host does not end the others."""

    options: MpiOptions

    def expected_hosts(self) -> list[Host]:
        if self.options.hosts:
            return parse_hosts(",".join(self.options.hosts))
        return share_out([Host("localhost")], self.request.slots)

    def describe(self) -> dict[str, list[str]]:
        return {host.name: [*self._mpirun(host), *self._program()] for host in self.expected_hosts()}

    def acquire(self) -> list[Host]:
        if self.options.hosts:
            return self.expected_hosts()
        # It knows the hosts of the allocation that it runs in, or of its site's own hostfile.
        names = sorted(set(output_of(["mpirun", "uname", "-n"]).split()))
        if (self.options.nodes or 0) > len(names):
            raise UsageError(
                f"the job asks for --nodes {self.options.nodes}, but mpirun knows only {', '.join(names)[:200]}: "
                "run it in a larger allocation, or name the --hosts"
            )
        return share_out([Host(name) for name in names[: self.options.nodes]], self.request.slots)

    def start_agent(self, host: Host, variables: Mapping[str, str]) -> RemoteChannel:
        given = {**forwarded_variables(os.environ), **variables}
        mpirun, program = self._mpirun(host), self._program()
        streams = HydraStreams([*mpirun, *program]) if self._is_hydra else OpenMpiStreams(mpirun, program)
        return RemoteChannel(streams, given, _OF_THE_AGENT)

    @cached_property
    def _is_hydra(self) -> bool:
        return is_hydra()

    def _mpirun(self, host: Host) -> list[str]:
        name = f"{host.user}@{host.name}" if host.user else host.name
        flags = ["-n", "1", "--host", name, "--bind-to", "none", "--wdir", "/"]
        # Hydra would else copy all of this machine's variables to the host, with its secrets and its GPUs' numbers.
        return ["mpirun", "-genvnone", *flags] if self._is_hydra else ["mpirun", *flags]

    def _program(self) -> list[str]:
        return python_command(self.options.python, RELAY_LOADER if self._is_hydra else LOADER)
