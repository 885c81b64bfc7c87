"""How a back end declares itself, and the options that several back ends share.

A back end's options are one frozen dataclass, which inherits the shared classes that it takes. Every command that
launches imports this module, also for `--help`, so it must stay light. That is why our own classes go without `eq`
and `repr`: generating those takes half of the time to define one.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hostler._core.errors import UsageError
from hostler._core.job.settings import Settings
from hostler._core.options.fields import Parser, matching, option, pick, switch, text, whole_number

Check = Callable[[], tuple[bool, str]]  # Whether this machine has what a back end needs, and a detail.


@dataclass(frozen=True, eq=False, repr=False)
class BackendOptions:
    """Base class of a back end's options. A subclass sets `help_group` to the heading of those that it declares."""


@dataclass(frozen=True)
class BackendSpec:
    """What is known of a back end without importing its code. An entry point in `hostler.backends` names one."""

    implementation: str  # The `Backend` subclass, as MODULE:CLASS.
    options: type[BackendOptions] = BackendOptions
    check: Check | None = None  # For `hostler doctor`.

    @property
    def takes_hosts(self) -> bool:
        return issubclass(self.options, HostOptions)


OptionsT = TypeVar("OptionsT", bound=BackendOptions)


def read_options(cls: type[OptionsT], settings: Settings) -> OptionsT:
    """Return a job's values for one class of options."""
    return pick(cls, settings.backend_options)


def check_program(program: str) -> tuple[bool, str]:
    import shutil

    path = shutil.which(program)
    return bool(path), path or f"{program} is not on PATH"


def check_package(package: str) -> tuple[bool, str]:
    from hostler._core.project.provenance import installed_packages

    version = installed_packages().get(package)
    return bool(version), version or f"pip install {package}"


def option_of_program(program: str, example: str) -> Parser:
    """Return a parser of an option that is passed on to another program, with or without its dashes."""

    def parse(value: Any) -> list[str]:
        given = text(value).strip()
        if not given.lstrip("-")[:1].isalpha():
            raise UsageError(f'"{given}" is no option of {program}: write NAME=VALUE, as in {example}')
        return [given if given.startswith("-") else f"--{given}"]

    return parse


def _hosts(value: Any) -> list[str]:
    """Take a list of hosts as text. `settle_hosts` parses it, once all lists are known."""
    return [text(value)]


def _image(value: Any) -> str:
    name = text(value).strip()
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@-]{0,1000}", name, re.ASCII):
        raise UsageError(f'"{name[:60]}" is no image\'s name: write one such as pytorch/pytorch:latest')
    return name


def _artifacts(value: Any) -> str:
    place = text(value).strip().removeprefix("file://").rstrip("/")
    if not re.fullmatch(r"(gs|s3)://[a-z0-9][\w.-]{1,221}(/[^?#*\[\]]*)?|/.+", place):
        raise UsageError("write gs://BUCKET/PATH, s3://BUCKET/PATH, or an absolute path")
    return place


MOUNTED_DRIVER = "/usr/local/nvidia"  # Where GKE, and so Vertex AI, shows the node's GPU driver to a container.
DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"

_account = matching(r"[a-z0-9][\w.@-]{0,252}", "a name, or on Vertex AI an email address")


@dataclass(frozen=True, eq=False, repr=False)
class RemoteOptions(BackendOptions):
    """For a back end whose agents run in another Python than the launcher's."""

    help_group = "hosts"

    python: str | None = option(None, text, "PATH", "the hosts' interpreter", accepts="FilePath")


@dataclass(frozen=True, eq=False, repr=False)
class HostOptions(RemoteOptions):
    """For a back end whose hosts the user names."""

    help_group = "hosts"

    hosts: tuple[str, ...] = option((), _hosts, "LIST", "hosts and their slots, as in a:2,b:4; implies --on ssh")
    hostfile: str | None = option(None, text, "FILE", "--hosts from a file, one host a line", is_path=True)


@dataclass(frozen=True, eq=False, repr=False)
class NodeOptions(RemoteOptions):
    """For a back end that chooses the hosts itself."""

    help_group = "hosts"

    nodes: int | None = option(None, whole_number(1, 10_000), "N", "how many machines to ask a scheduler for")


@dataclass(frozen=True, eq=False, repr=False)
class GpuNodeOptions(NodeOptions):
    """For a back end that can also be asked for GPUs."""

    help_group = "hosts"

    gpus_per_node: int | None = option(None, whole_number(0, 4096), "N", "how many GPUs to ask for on each machine")


@dataclass(frozen=True, eq=False, repr=False)
class ImageOptions(RemoteOptions):
    """For a back end that runs containers."""

    help_group = "images for containers"

    image: str | None = option(None, _image, "IMAGE", "the container image")
    build: bool = switch(False, "first build the image, from the project's requirements")
    push: bool = switch(False, "first push the image to its registry")
    base_image: str | None = option(None, _image, "IMAGE", "what --build starts from; else python:X.Y-slim")
    docker: str | None = option(
        None, text, "PROGRAM", "the container client; else docker, or podman", accepts="FilePath"
    )


@dataclass(frozen=True, eq=False, repr=False)
class CloudOptions(ImageOptions, GpuNodeOptions):
    """For a back end whose launcher runs in a container, away from the user's files."""

    help_group = "clouds"

    artifacts: str | None = option(
        None, _artifacts, "URL", "where a cloud's job keeps its folder: gs:// or s3://", accepts="FilePath"
    )
    service_account: str | None = option(None, _account, "NAME", "whom a cloud's job runs as")
