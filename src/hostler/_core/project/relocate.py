"""A job's paths, for a machine that has the snapshot of its code somewhere else."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from hostler._core.job.job import Job


def relative_to_snapshot(job: Job, top: Path) -> Job:
    """Make the paths count from the folder that the snapshot is a copy of, and drop those outside it."""

    def inside(path: str) -> str | None:
        real = Path(os.path.realpath(os.path.join(job.cwd, path)))
        return str(real.relative_to(top)) if real.is_relative_to(top) else None

    cwd = inside(".") or "."
    target = replace(job.target, sys_path=tuple(filter(None, map(inside, job.target.sys_path))))
    if target.kind in ("file", "notebook"):
        target = replace(target, location=os.path.relpath(inside(target.location) or cwd, cwd))
    return replace(job, target=target, cwd=cwd)


def relocated(job: Job, work: Path, model_dir: Path) -> Job:
    """Return a portable job as it stands where the snapshot is in `work`."""
    target = replace(job.target, sys_path=tuple(str(work / path) for path in job.target.sys_path))
    return replace(job, target=target, cwd=str(work / job.cwd)).with_model_dir(model_dir)


def stand_in_for_git(work: Path, commit: str | None) -> None:
    """Make just enough of a repository for `git rev-parse HEAD`. History and config stay on the user's machine."""
    if commit:
        for name in ("objects", "refs"):
            (work / ".git" / name).mkdir(parents=True, exist_ok=True)
        (work / ".git/HEAD").write_text(f"{commit}\n")
