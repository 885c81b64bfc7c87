"""`--build` and `--push`, which `Backend.prepare` does in the launcher before anything starts.

An image holds only a project's dependencies. Its code is sent with each run.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from hostler._core.backends.container_client import ContainerClient
from hostler._core.backends.options import MOUNTED_DRIVER, CloudOptions, read_options
from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.project.requirements import Requirements, find_requirements
from hostler._core.sync.artifacts import FILE_SYSTEMS

_PIP = "PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir"


def prepare_image(job: Job, top: Path, platform: str | None, say: Callable[[str], None]) -> str | None:
    """Build and push the job's image, as its options ask, and return the digest of what was pushed.

    `top` is the folder that the snapshot is taken of.
    """
    options = read_options(CloudOptions, job.settings)  # With `--artifacts`, whose file system goes in the image.
    client = ContainerClient(options.docker)
    if not (image := (options.image or "").partition("@")[0]):  # A resumed job has the digest of its earlier push.
        raise UsageError("--build and --push need the image's name: add --image NAME")
    if options.build:
        requirements = find_requirements(top, Path(job.cwd))
        say(f"building {image} from {requirements.source}")
        flags = [f"--platform={platform}"] if platform else []
        with tempfile.TemporaryDirectory(prefix="hostler-") as context:
            for name, text in _context(requirements, options).items():
                Path(context, name).write_text(text, "utf-8")
            advice = f"its output is above; check {requirements.source} and --base-image"
            client.perform("build", f"--tag={image}", *flags, context, advice=advice)
    if not options.push:
        return None
    say(f"pushing {image}")
    if not (digest := client.push(image)):
        say(f"note: {client.program} has not told the digest of {image}, so a node may use an older image of that name")
    return digest


def _context(requirements: Requirements, options: CloudOptions) -> dict[str, str]:
    """Return the build's files. They are the same until the requirements change, so every layer stays cached."""
    # The launcher's own version, since a pickled function runs in no other.
    steps = [f"FROM {options.base_image or 'docker.io/library/python:{}.{}-slim'.format(*sys.version_info)}"]
    if not options.base_image and any("git+" in line for line in requirements.lines):
        steps.append("RUN apt-get update && apt-get install -y --no-install-recommends git && rm -r /var/lib/apt/lists")
    steps.append("COPY requirements.txt constraints.txt /opt/hostler/")
    steps.append(f"RUN {_PIP} -r /opt/hostler/requirements.txt -c /opt/hostler/constraints.txt")
    # What Hostler needs and cannot ship. Apart and without versions, so that no pin or hash is at odds with them.
    file_system = FILE_SYSTEMS.get((options.artifacts or "").partition(":")[0])
    steps.append(" ".join(filter(None, [f"RUN {_PIP} numpy pillow", file_system])))
    # After the base image's own libraries. An empty entry in the list would stand for the working folder.
    steps.append(f"ENV LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{MOUNTED_DRIVER}/lib64")
    steps.append(f"ENV PATH=$PATH:{MOUNTED_DRIVER}/bin")
    files = {"Dockerfile": steps, "requirements.txt": requirements.lines, "constraints.txt": requirements.constraints}
    return {name: "".join(f"{line}\n" for line in lines) for name, lines in files.items()}
