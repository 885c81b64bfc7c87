"""What a run was made with: versions, and the git commit."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from hostler import __version__


def provenance(cwd: str) -> dict[str, Any]:
    return {
        "created": time.time(),
        "hostler": __version__,
        "python": sys.version.split()[0],
        "git": _git(cwd),
        "packages": installed_packages(),
    }


def installed_packages() -> dict[str, str]:
    """Return versions by package, from folder names: `importlib.metadata` would read every package's files."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for entry in os.listdir(folder):
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    versions.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(versions.items()))


def installed_version(module: str) -> str:
    """Return empty text for a module whose package has some other name."""
    versions, name = installed_packages(), module.replace("_", "-")
    return next((versions[build] for build in (name, f"{name}-cpu", f"{name}-macos") if build in versions), "")


def _git(cwd: str) -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "(initial)")
    if commit == "(initial)":
        return None
    return {"commit": commit, "dirty": any(not line.startswith("#") for line in lines)}
