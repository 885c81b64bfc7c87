"""A job, with all that the launcher can work out about it on this machine alone."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from hostler._core.job.arguments import config_files
from hostler._core.job.job import Job
from hostler._core.job.variables import resolve_variables
from hostler._core.options.defaults import is_copy_without_secrets
from hostler._core.project import snapshot
from hostler._core.project.relocate import relative_to_snapshot, relocated
from hostler._core.project.snapshot import ChangeWatch
from hostler._core.project.sources import Sources
from hostler._core.protocol.specs import EnvironmentSpec
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder
from hostler._core.store.layout import ENVIRONMENT_SPEC, OUTSIDE_CODE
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
    def top(self) -> Path:
        """The folder that the snapshot is a copy of."""
        if self._submitted:
            return Path(self._submitted.record()["top"])
        find = snapshot.package_top if self.job.target.kind == "console" else snapshot.project_top
        return find(self.job.cwd, self.sources.files)

    @cached_property
    def preload(self) -> Preload:
        return choose_preload(self.job, self.sources, self.environment)

    @cached_property
    def named_files(self) -> list[str]:
        """The config files among the arguments, and a command's own script. The snapshot takes them in any case."""
        target, cwd = self.job.target, self.job.cwd
        files = config_files(self.job.args, cwd)
        if target.kind == "command" and not os.path.isabs(target.location):
            files.append(os.path.abspath(os.path.join(cwd, target.location)))
        return [path for path in files if os.path.isfile(path)]

    def store_environment_spec(self, folder: Folder) -> None:
        if self.environment_spec:
            replace_file(folder.path / ENVIRONMENT_SPEC, json.dumps(self.environment_spec).encode())

    def take_snapshot(self, destination: Path, say: Callable[[str], None]) -> None:
        named = [path for path in self.named_files if os.path.getsize(path) <= snapshot.MAX_FILE_BYTES]
        if not snapshot.take_snapshot(self.top, [*self.sources.files, *named], destination):
            say(f"note: {self.top} is too large to copy completely; the snapshot has at least the imported files")


def watch_for_changes(prepared: PreparedJob, top: Path, copy: Path) -> ChangeWatch:
    """Return a watch on those of a snapshot's files that workers cannot be made to read from the snapshot."""
    # The hooks carry the freezing into a command's own Python processes.
    has_no_hooks = prepared.job.target.kind == "command" and not prepared.job.settings.integrations
    uses_hydra, command = prepared.preload.uses_hydra, Path(prepared.job.cwd, prepared.job.target.location).resolve()
    frozen_configs = {Path(path).resolve() for path in prepared.named_files} - {command}

    def is_watched(name: Path) -> bool:
        if is_copy_without_secrets(copy / name) or name.parts[0] == OUTSIDE_CODE:  # These never match.
            return False
        is_frozen = name.suffix in (".py", ".ipynb") or top / name in frozen_configs
        return has_no_hooks or not (is_frozen or (uses_hydra and name.suffix == ".yaml"))

    return ChangeWatch(top, copy, is_watched)
