"""A job, with all that the launcher can work out about it on this machine alone."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.job.variables import resolve_variables
from hostler._core.project.relocate import relative_to_snapshot, relocated
from hostler._core.project.selection import project_of, repository_of
from hostler._core.project.snapshot import Manifest
from hostler._core.project.sources import Sources, is_users_module
from hostler._core.protocol.specs import EnvironmentSpec
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder
from hostler._core.store.layout import ENVIRONMENT_SPEC
from hostler._core.store.old_reruns import copy_around, original_of
from hostler._core.warm.preload import Preload, choose_preload


class PreparedJob:
    """A job's variables, its source files, and what its templates may import. Each launch makes one.

    The source is read at first use, so that it can overlap with the start of the agents.
    """

    def __init__(self, job: Job, submitted: Folder | None = None) -> None:
        """With the folder that it was `submitted` as, the source and the environment spec are those of that time."""
        self.job, self._submitted = job, submitted
        self.environment_spec: EnvironmentSpec | None = None
        if job.settings.install and submitted and (submitted.path / ENVIRONMENT_SPEC).exists():
            self.environment_spec = json.loads((submitted.path / ENVIRONMENT_SPEC).read_bytes())
        elif job.settings.install:
            from hostler._core.project.environment_spec import find_environment_spec

            self.environment_spec, package = find_environment_spec(job)
            if package and str(package) not in job.target.sys_path:
                target = dataclasses.replace(job.target, sys_path=(*job.target.sys_path, str(package)))
                self.job = dataclasses.replace(job, target=target)
        self.variables = resolve_variables(job.settings.env, os.environ)  # Those of `--env`.
        self.environment = {**os.environ, **self.variables}

    @cached_property
    def sources(self) -> Sources:
        job = self.job
        if self._submitted and job.target.kind != "console":
            # Today's source might have a template set other variables than the frozen code would.
            outside = tuple(path for path in job.target.sys_path if not Path(path).resolve().is_relative_to(self.top))
            job = relocated(relative_to_snapshot(job, self.top), self._submitted.snapshots()[-1], Path())
            return Sources(dataclasses.replace(job.target, sys_path=job.target.sys_path + outside), job.cwd)
        return Sources(job.target, job.cwd)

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

    def store_environment_spec(self, folder: Folder) -> None:
        if self.environment_spec:
            replace_file(folder.path / ENVIRONMENT_SPEC, json.dumps(self.environment_spec).encode())

    def take_snapshot(
        self, folder: Folder, destination: Path, values: Iterable[Any], travels: bool, say: Callable[[str], None]
    ) -> Manifest:
        from hostler._core.files.freezing import take_snapshot

        if missing := next((path for path in self.job.settings.include if not os.path.lexists(path)), None):
            raise UsageError(f"--include: there is no {missing}; check the path")
        root, top = folder.outermost.path.parent, str(self.top)
        return take_snapshot(self.job, top, self.sources.files, values, root, destination, travels=travels, say=say)
