"""The ssh back end, which the launcher uses."""

from __future__ import annotations

import os
from collections.abc import Mapping

from hostler._core.backends.base import Backend
from hostler._core.backends.ssh import SshOptions
from hostler._core.backends.ssh.client import SshStreams, ssh_command
from hostler._core.backends.transport import RemoteChannel, python_command
from hostler._core.errors import UsageError
from hostler._core.job.hosts import Host, parse_hosts
from hostler._core.job.variables import forwarded_variables


class Ssh(Backend):
    """Starts an agent on each named host, over one `ssh` connection each."""

    options: SshOptions

    def expected_hosts(self) -> list[Host]:
        if not self.options.hosts:
            raise UsageError("--on ssh needs hosts: give --hosts a:2,b:2 or --hostfile FILE")
        return parse_hosts(",".join(self.options.hosts))

    def describe(self) -> dict[str, list[str]]:
        return {host.name: self._command(host) for host in self.expected_hosts()}

    def start_agent(self, host: Host, variables: Mapping[str, str]) -> RemoteChannel:
        return RemoteChannel(SshStreams(self._command(host)), {**forwarded_variables(os.environ), **variables})

    def _command(self, host: Host) -> list[str]:
        return ssh_command(host, self.options.ssh_port, python_command(self.options.python))
