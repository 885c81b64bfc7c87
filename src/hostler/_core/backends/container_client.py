"""The `docker` or `podman` program, as the Docker back end and `--build` run it in the launcher."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

from hostler._core.backends.programs import cannot_run, output_of
from hostler._core.errors import UsageError
from hostler._core.protocol.endings import describe_status

_OUTAGE_SIGNS = ("cannot connect to", "failed to connect to", "unable to connect to", "error during connect")


class ContainerClient:
    """Runs the client program, and tells what kind of container engine is behind it."""

    def __init__(self, program: str | None) -> None:
        self.program = program or ("podman" if shutil.which("podman") and not shutil.which("docker") else "docker")

    @cached_property
    def is_podman(self) -> bool:
        """Whether the program is Podman, which several distributions install as `docker`, by a script that calls it."""
        if path := shutil.which(self.program):
            with open(path, "rb") as file:
                start = file.read(4096)
            if "podman" in os.path.basename(os.path.realpath(path)) or (start[:2] == b"#!" and b"podman" in start):
                return True
        return "podman" in os.path.basename(self.program)

    @cached_property
    def is_remote(self) -> bool:
        """Tell whether the engine is on another machine, without contacting it."""
        address = os.environ.get("CONTAINER_HOST" if self.is_podman else "DOCKER_HOST")
        if not address and not self.is_podman and shutil.which(self.program):
            address = self.ask("context", "inspect", "--format={{.Endpoints.docker.Host}}")
        return bool(address) and not str(address).startswith("unix:")

    def ask(self, *arguments: str) -> str:
        """Run a quick command, and return its output."""
        return output_of([self.program, *arguments], outage_signs=_OUTAGE_SIGNS).strip()

    def push(self, image: str) -> str | None:
        """Push an image, and return its digest in the registry if the client tells it."""
        advice = "begin --image with a registry that you are logged in to"
        if self.is_podman:  # It compresses as it pushes, so the digests that it lists need not be the registry's.
            with tempfile.NamedTemporaryFile(prefix="hostler-") as file:
                self.perform("push", f"--digestfile={file.name}", image, advice=advice)
                return Path(file.name).read_text().strip() or None
        self.perform("push", image, advice=advice)
        listed = self.ask("image", "inspect", "--format={{range .RepoDigests}}{{println .}}{{end}}", image).split()
        return next((each.partition("@")[2] for each in listed if _repository(each) == _repository(image)), None)

    def perform(self, *arguments: str, advice: str) -> None:
        """Run a slow command without a time limit. Its progress goes to standard error, since standard output is the
        job's.
        """
        try:
            status = subprocess.run([self.program, *arguments], stdin=subprocess.DEVNULL, stdout=2).returncode
        except OSError as error:
            raise cannot_run(self.program, error) from None
        if status:
            raise UsageError(f"`{self.program} {arguments[0]}` {describe_status(status)}: {advice}")


def _repository(image: str) -> str:
    """Return an image's name as Docker lists it: without its tag, its digest and the default registry."""
    return re.sub(r"^((index\.)?docker\.io/)?(library/)?|(:[\w.-]+)?(@.*)?$", "", image)
