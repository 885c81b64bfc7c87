"""A job, with all that the launcher can work out about it on this machine alone."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.job.variables import resolve_variables
from hostler._core.project.relocate import relative_to_snapshot, relocated
from hostler._core.project.selection import project_of, repository_of
from hostler._core.project.snapshot import Manifest
from hostler._core.project.sources import Sources, is_users_module
from hostler._core.store.folder import Folder
from hostler._core.store.layout import ENVIRONMENT_SPEC
from hostler._core.store.old_reruns import copy_around, original_of
from hostler._core.warm.preload import Preload, choose_preload

if TYPE_CHECKING:
    from hostler._core.project.environment_spec import Environment


class PreparedJob:
    """A job's variables, its source files, and what its templates may import. Each launch makes one.

    The source is read at first use, so that it can overlap with the start of the agents.
    """

    def __init__(self, job: Job, submitted: Folder | None = None) -> None:
        """With the folder that it was `submitted` as, the source and the environment are those of that time."""
        self.job, self._submitted = job, submitted
        self.variables = resolve_variables(job.settings.env, os.environ)  # Those of `--env`.
        self.environment = {**os.environ, **self.variables}

    @cached_property
    def sources(self) -> Sources:
        job = self.job
        if self._submitted and job.target.kind != "console":
            # Today's source might have a template set other variables than the frozen code would.
            outside = tuple(path for path in job.target.sys_path if not Path(path).resolve().is_relative_to(self.top))
            job = relocated(relative_to_snapshot(job, self.top), self._submitted.snapshots()[-1], Path())
            job = dataclasses.replace(
                job, target=dataclasses.replace(job.target, sys_path=job.target.sys_path + outside)
            )
        if not job.settings.install:
            return Sources(job.target, job.cwd)
        from hostler._core.project.environment_spec import package_folders

        return Sources(
            dataclasses.replace(job.target, sys_path=(*job.target.sys_path, *package_folders(job.cwd))), job.cwd
        )

    @cached_property
    def base(self) -> Path:
        """The working folder, or the target's if that lies elsewhere."""
        job = self.job
        if self._submitted:
            return Path(job.cwd) if Path(job.cwd).resolve().is_relative_to(self.top) else self.top
        return Path(project_of(job.cwd, self.sources.files, job.target.kind == "console"))

    @cached_property
    def top(self) -> Path:
        """The folder that the snapshot is a copy of: the base's repository, or else the base."""
        if self._submitted:
            top = Path(self._submitted.record()["top"])
            return top if copy_around(self.job.cwd) else original_of(top)
        return Path(repository_of(str(self.base)) or self.base)

    @cached_property
    def preload(self) -> Preload:
        job = self.job
        if self._submitted:  # A template would import today's.
            others = (name for name in job.settings.preload if not is_users_module(name, job.target, job.cwd))
            job = job.with_settings(preload=tuple(others))
        return choose_preload(job, self.sources, self.environment)

    @cached_property
    def to_install(self) -> Environment | None:
        """The environment of `--install`."""
        if not self.job.settings.install:
            return None
        from hostler._core.project.environment_spec import Environment, find_environment

        if self._submitted and (kept := self._submitted.path / ENVIRONMENT_SPEC).exists():
            return Environment.of_texts(json.loads(kept.read_bytes())["files"])
        return find_environment(self.job, self.top, self._submitted.snapshots()[-1] if self._submitted else None)

    def take_snapshot(
        self, folder: Folder, destination: Path, values: Iterable[Any], travels: bool, say: Callable[[str], None]
    ) -> Manifest:
        from hostler._core.files.freezing import take_snapshot

        if missing := next((path for path in self.job.settings.include if not os.path.lexists(path)), None):
            raise UsageError(f"--include: there is no {missing}; check the path")
        root, top = folder.outermost.path.parent, str(self.top)
        wanted = list(self.sources.files)
        if self.to_install:  # Git may ignore a lock file.
            wanted += [os.path.join(top, name) for name in self.to_install.spec["deciding"]]
        return take_snapshot(self.job, top, wanted, values, root, destination, travels=travels, say=say)
