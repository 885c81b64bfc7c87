"""The agent's handlers for the launcher's requests about its host."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from hostler._core.gpu_queue.host.occupancy import describe_queue
from hostler._core.machine import networks
from hostler._core.machine.devices import find_hardware, host_cold_reason
from hostler._core.protocol import messages
from hostler._core.sync import trees
from hostler._core.sync.scratch import Scratch, sees_run_folder
from hostler._core.sync.trees import within

if TYPE_CHECKING:
    from hostler._core.protocol.specs import HostReport

# The only variables whose values leave the host. Of the others, which may be secrets, the launcher gets the names.
_REPORTED_VARIABLES = ("KERAS_BACKEND",)


class HostRequests:
    """Answers requests, and owns the scratch folder if there is one. The agent calls it on its only thread."""

    def __init__(self) -> None:
        self._scratch: Scratch | None = None

    def answer(self, request: messages.HostRequest) -> messages.Reply:
        try:
            return self._answer(request)
        except OSError as error:
            return request.refuse(str(error))

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()

    def _answer(self, request: messages.HostRequest) -> messages.Reply:
        match request:
            case messages.DescribeHost():
                return request.reply(_describe_host(request))
            case messages.DescribeQueue():
                return request.reply(describe_queue(request.gpus, request.cpus))
            case messages.ProbeAddress():
                return request.reply(networks.reaches(request.ip))
            case messages.SeesRunFolder():
                return request.reply(sees_run_folder(request))
            case messages.InstallCode():
                self._scratch = Scratch.unpack(trees.read_entries(request.entries), request.data, request.commit)
                return request.reply(str(self._scratch.path))
            case messages.ListScratchEntries():
                return request.reply(self._installed.written(request.folder))
            case messages.ReadScratchFile():
                return request.reply(
                    self._installed.read(request.folder, request.name, request.offset, trees.Entry(*request.entry))
                )
            case messages.PutScratchEntry():
                top = within(self._installed.path, request.folder)
                trees.put(top, request.name, trees.Entry(*request.entry), request.offset, request.data)
                return request.reply(None)
            case messages.RemoveScratchEntries():
                for name in request.names:
                    trees.remove(within(self._installed.path, request.folder), name)
                return request.reply(None)
            case messages.SettleScratchFolder():
                self._installed.settle(request.folder, trees.read_entries(request.arrived), request.is_needed)
                return request.reply(None)
            case messages.PrepareFiles() | messages.SettleFiles() | messages.DiscardOutputs():
                return _work_on_files(request)
            case _:
                return messages.unhandled(request)

    @property
    def _installed(self) -> Scratch:
        assert self._scratch
        return self._scratch


def _work_on_files(request: messages.PrepareFiles | messages.SettleFiles | messages.DiscardOutputs) -> messages.Reply:
    from hostler._core.files import attempts

    if isinstance(request, messages.DiscardOutputs):
        attempts.discard_outputs(request.spec, request.is_second_time)
    elif isinstance(request, messages.SettleFiles):
        attempts.after_attempt(request.spec, request.expected, request.arguments, request.running, request.is_alone)
    else:
        os.makedirs(request.spec["run_dir"], exist_ok=True)
        _, refusal = attempts.before_attempt(request.spec, request.expected, request.goes_on, request.command)
        return request.reply(refusal)
    return request.reply(None)


def _describe_host(request: messages.DescribeHost) -> HostReport:
    hardware = find_hardware(os.environ)
    return {
        "hardware": dataclasses.asdict(hardware),
        "python": list(sys.version_info[:2]),
        "executable": sys.executable,
        "platform": sys.platform,
        "machine": _machine(),
        "inherited": dict.fromkeys(_set_in_nccl_files(), "")
        | {name: value if name in _REPORTED_VARIABLES else "" for name, value in os.environ.items()},
        "cold_reason": host_cold_reason(hardware),
        "packages": {name: _version(name) for name in request.packages},
        "addresses": [vars(each) for each in networks.find_addresses()] if request.addresses else [],
    }


def _machine() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()} {os.readlink('/proc/self/ns/net')}"
    return os.uname().nodename


def _set_in_nccl_files() -> Iterator[str]:
    """Yield the variables that NCCL takes from the user's and the site's files, unless the environment has them."""
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with suppress(OSError), open(path, errors="replace") as file:
            yield from (line.partition("=")[0] for line in file if line.startswith("NCCL_"))


def _version(module: str) -> str | None:
    """Return a module's version: None if it is not installed, and empty text if we cannot tell."""
    if not (module.isidentifier() and find_spec(module)):
        return None
    from hostler._core.project.provenance import installed_version

    return installed_version(module)
