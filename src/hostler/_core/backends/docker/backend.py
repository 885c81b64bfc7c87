"""The Docker back end, which the launcher uses from outside the container."""

from __future__ import annotations

import csv
import getpass
import io
import os
import site
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hostler._core.backends.base import Backend, ResourceRequest
from hostler._core.backends.container_client import ContainerClient
from hostler._core.backends.docker import DockerOptions
from hostler._core.backends.transport import ProcessStreams, RemoteChannel, python_command
from hostler._core.errors import UsageError
from hostler._core.job.hosts import Host
from hostler._core.job.strategies import STRATEGIES
from hostler._core.job.variables import forwarded_variables
from hostler._core.machine.devices import find_hardware
from hostler._core.project.selection import repository_of
from hostler._core.store.files import make_root
from hostler._core.store.old_reruns import copy_around, original_of

_OF_THE_IMAGE = frozenset(map(Path, ("/", "/bin", "/etc", "/lib", "/usr", "/usr/local")))


class Docker(Backend):
    """Runs one agent at the far end of `docker run --interactive`. The container ends when its input does."""

    options: DockerOptions

    def __init__(self, request: ResourceRequest, options: DockerOptions) -> None:
        super().__init__(request, options)
        self._client = ContainerClient(self.options.docker)
        self._is_rootless = self._client.is_podman  # A guess, until the engine has been asked.
        self._remaps_users = False

    def expected_hosts(self) -> list[Host]:
        """Return the one container, with as many slots as this machine would give the job."""
        if not self.options.image:
            raise UsageError("--on docker needs an --image: one with Python and your packages, or a name for --build")
        if (self.options.nodes or 1) > 1:
            raise UsageError("--on docker runs in one container: leave out --nodes")
        if self.request.trial_slots or self.settings.workers == "auto":
            return [Host("container")]
        usual = None if STRATEGIES[self.settings.strategy].spans_processes else 1
        return [Host("container", self.request.slots or usual)]

    def check(self) -> None:
        if self.settings.queue:
            raise UsageError("a container does not see its machine's queue: leave out --queue, or --on docker")

    def describe(self) -> dict[str, list[str]]:
        return {"container": self._command("hostler-ID")}

    def acquire(self) -> list[Host]:
        hosts, client, image = self.expected_hosts(), self._client, str(self.options.image)
        # This is also where an engine that is down, or closed to this user, says so.
        if client.is_podman:
            self._is_rootless = client.ask("info", "--format={{.Host.Security.Rootless}}") == "true"
        else:
            client.ask("version", "--format={{.Server.Version}}")
            security = client.ask("info", "--format={{.SecurityOptions}}")
            self._is_rootless, self._remaps_users = "name=rootless" in security, "name=userns" in security
        try:
            client.ask("image", "inspect", "--format={{.Id}}", image)
        except UsageError:
            client.perform("pull", image, advice=f"check the name {image}, log in to its registry, or add --build")
        try:
            make_root(self.request.root)  # Only what exists can be mounted.
        except OSError as error:
            raise UsageError(f"cannot write in {self.request.root}: {error.strerror}; use another --root") from None
        return hosts

    def start_agent(self, host: Host, variables: Mapping[str, str]) -> RemoteChannel:
        given = forwarded_variables(os.environ)
        if "CUDA_VISIBLE_DEVICES" in os.environ and not self._client.is_remote:
            chosen = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            given["CUDA_VISIBLE_DEVICES"] = ",".join(
                chosen[: None if self.settings.devices else self.options.gpus_per_node]
            )
        if "CUDA_DEVICE_ORDER" in os.environ:  # It says which GPUs those numbers stand for.
            given["CUDA_DEVICE_ORDER"] = os.environ["CUDA_DEVICE_ORDER"]
        name = f"hostler-{uuid.uuid4().hex[:12]}"
        streams = _ContainerStreams(self._command(name), self._client, name, self.settings.start_timeout)
        return RemoteChannel(streams, {**given, **variables})

    def _command(self, name: str) -> list[str]:
        # Not the launcher's own interpreter, which may lie in the mounted project.
        entrypoint, *arguments = python_command(self.options.python or "python3")
        return [
            *(self._client.program, "run", "--rm", "--interactive", "--init", f"--name={name}"),
            "--log-driver=none",  # Else the engine would keep all that the agent sends.
            *self._shared_memory(),
            # Else SELinux closes the mounts, and all workers together get 2,048 threads.
            *(["--security-opt=label=disable", "--pids-limit=-1"] if self._client.is_podman else []),
            *(() if self._client.is_remote else (*self._user(), *self._mounts())),
            *self._gpus(),
            *self.options.docker_option,
            *(f"--entrypoint={entrypoint}", str(self.options.image), *arguments),
        ]

    def _given_option(self, name: str) -> str | None:
        """Return the value that `--docker-option` gives to an option of `docker run`."""
        given = dict(each.partition("=")[::2] for each in self.options.docker_option)
        return given.get(f"--{name}")

    def _shared_memory(self) -> list[str]:
        """Return the flag for half of the memory, as outside a container. Data loaders outgrow the engine's 64 MB."""
        if self._given_option("ipc") not in (None, "private", "shareable"):
            return []  # Podman refuses a size for shared memory that is not the container's own.
        return [f"--shm-size={os.sysconf('SC_PAGE_SIZE') * os.sysconf('SC_PHYS_PAGES') >> 21}m"]

    def _user(self) -> list[str]:
        """Return the flags that make new files the user's. In a rootless engine, the container's root is that user."""
        is_podman, is_root = self._client.is_podman, self._is_rootless or os.geteuid() == 0
        if is_podman and (self._given_option("userns") or os.environ.get("PODMAN_USERNS", "")).startswith("keep-id"):
            is_root = os.geteuid() == 0
        flags = ["--userns=host"] if self._remaps_users else []  # Else no number in the container is the user's.
        if not self._is_rootless:
            flags += [f"--group-add={group}" for group in sorted(set(os.getgroups()) - {os.getegid()}) if not is_root]
        elif is_podman:
            # What `--group-add=keep-groups` sets. That flag is refused by a remote client, as on macOS.
            flags.append("--annotation=run.oci.keep_original_groups=1")
        if is_root:
            return ["--user=0:0", *flags]
        # The image has no account of that number, and libraries want a name and a home for their caches.
        return [f"--user={os.geteuid()}:{os.getegid()}", *flags, f"--env=USER={_user_name()}", "--env=HOME=/tmp"]

    def _mounts(self) -> list[str]:
        """Return the flags that mount folders at their own paths, so that arguments and records hold on both sides."""
        job = self.request.job
        pythons = _outermost([Path(path) for path in (sys.prefix, sys.base_prefix, site.getusersitepackages())])
        wanted = [Path(job.cwd), self.request.root]
        if copy := copy_around(job.cwd):  # Its links lead to the project's data.
            wanted += [copy, *filter(Path.is_dir, [original_of(job.cwd)])]
        if repository := repository_of(os.path.realpath(job.cwd)):
            wanted.append(Path(repository))
        for code in map(Path, job.target.first_paths(job.cwd)[:1]):
            # A function's caller may be a tool such as /usr/bin/ipython.
            if code.is_dir() and not (job.target.kind == "call" and any(map(code.is_relative_to, pythons))):
                wanted.append(code)
        if taken := _OF_THE_IMAGE.intersection(wanted):
            raise UsageError(f"mounting {min(taken)} would hide the image's own: work in another folder")
        folders = _outermost([*wanted, *(path.resolve() for path in wanted)])
        mounts = [_mount("type=bind", f"source={folder.resolve()}", f"target={folder}") for folder in folders]
        if job.target.kind == "call" and not self.options.python:
            # A function brings its caller's search path, on which this machine's packages would beat the image's.
            hidden = [path for path in pythons if path.is_dir() and any(folder in path.parents for folder in folders)]
            empty = ["notmpcopyup"] if self._client.is_podman else []
            mounts += [_mount("type=tmpfs", f"target={path}", *empty) for path in hidden]
        return [*mounts, f"--workdir={job.cwd}"]

    def _gpus(self) -> list[str]:
        """Return the flags that expose GPUs: all if some are chosen by number, so that they keep their numbers."""
        settings, options = self.settings, self.options
        is_asked = settings.devices or settings.num_gpus or options.gpus_per_node
        if 0 in (settings.num_gpus, options.gpus_per_node):
            return []
        is_chosen = settings.devices or ("CUDA_VISIBLE_DEVICES" in os.environ and not self._client.is_remote)
        if (count := options.gpus_per_node) and not is_chosen:
            each = [f"--device=nvidia.com/gpu={index}" for index in range(count)]
            return each if self._client.is_podman else [f"--gpus={count}"]
        if is_asked or (not self._client.is_remote and find_hardware(os.environ).gpus):
            return ["--device=nvidia.com/gpu=all" if self._client.is_podman else "--gpus=all"]
        return []


class _ContainerStreams(ProcessStreams):
    """The streams of `docker run`, which also see to it that the container is removed."""

    def __init__(self, command: Sequence[str], client: ContainerClient, name: str, start_seconds: float) -> None:
        super().__init__(command)
        self._client, self._name, self._start_seconds = client, name, start_seconds

    def read(self, seconds: float) -> bytes | None:
        """Allow the first read `--start-timeout` more, since a large image's first container may take minutes."""
        extra, self._start_seconds = min(self._start_seconds, 86_400), 0
        return super().read(seconds + extra)

    def close(self, patience: float) -> None:
        super().close(patience)
        if self._process.returncode:  # The container may have outlived its client, or never have been started.
            with suppress(UsageError):
                self._client.ask("rm", "--force", self._name)


def _outermost(folders: Sequence[Path]) -> list[Path]:
    return [folder for folder in dict.fromkeys(folders) if not any(other in folder.parents for other in folders)]


def _mount(*fields: str) -> str:
    """Return a `--mount` flag. Unlike `--volume`, its value is a line of CSV, which can hold any path."""
    csv.writer(line := io.StringIO()).writerow(fields)
    return "--mount=" + line.getvalue().removesuffix("\r\n")


def _user_name() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return "user"
