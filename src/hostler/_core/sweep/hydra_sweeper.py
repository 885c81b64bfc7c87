"""Read the sweep that a Hydra application declares in its own YAML files."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.job.target import scripts_folder
from hostler._core.options.documents import read_document
from hostler._core.project import snapshot
from hostler._core.sweep.spaces import Space, parse_space

_PATIENCE_SECONDS = 300  # The application imports its libraries first.


@dataclass(frozen=True)
class HydraSweeper:
    """The part of a composed config's `hydra` node that is about sweeping."""

    is_multirun: bool
    spaces: dict[str, Space]
    directions: tuple[str, ...]
    trials: int | None


def may_declare_a_sweep(top: Path) -> bool:
    """Tell whether any YAML file of the project mentions one. If none does, the application need not be started."""
    files = (path for path in snapshot.source_files(top) if path and path.suffix in (".yaml", ".yml"))
    return any(re.search(rb"sweeper|MULTIRUN", path.read_bytes()) for path in files if os.access(path, os.R_OK))


def read_sweeper(job: Job, overrides: Sequence[str], environment: Mapping[str, str]) -> HydraSweeper:
    """Have the application print its config, since only Hydra can compose that. Its `main` is not called."""
    node = _hydra_node(job, overrides, environment)
    sweeper = node.get("sweeper") or {}
    params, direction = sweeper.get("params") or {}, sweeper.get("direction") or ()
    return HydraSweeper(
        is_multirun=str(node.get("mode")).upper().endswith("MULTIRUN"),
        spaces={name: parse_space(name, _as_override(value)) for name, value in params.items()},
        directions=tuple(str(each).lower() for each in ([direction] if isinstance(direction, str) else direction)),
        trials=sweeper.get("n_trials"),
    )


def _hydra_node(job: Job, overrides: Sequence[str], environment: Mapping[str, str]) -> dict[str, Any]:
    target = job.target
    if target.kind == "module":
        start = ["-m", target.location]
    else:
        start = [os.path.join(scripts_folder(), target.location) if target.kind == "console" else target.location]
    command = [sys.executable, *start, *overrides, "--cfg=hydra"]
    try:
        done = subprocess.run(
            command,
            cwd=job.cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"`{target} --cfg=hydra` has not ended in {_PATIENCE_SECONDS} s; try it by hand") from None
    # The script may print lines of its own before and after.
    found = re.search(rb"^hydra:\n(?:[ -].*\n|\n)*", done.stdout, re.MULTILINE)
    if done.returncode or not found:
        lines = [line for line in done.stderr.decode(errors="replace").splitlines() if line.strip()]
        said = " ".join(lines[-1:] if "Traceback" in "".join(lines) else lines[:2])[:400]
        raise UsageError(f"cannot read Hydra's sweep, since `{target} --cfg=hydra` failed: {said}; try it by hand")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "hydra.yaml")
        path.write_bytes(found[0])
        return dict(read_document(path)["hydra"])


def _as_override(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)
