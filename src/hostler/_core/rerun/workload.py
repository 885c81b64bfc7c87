"""A rerun: an ordinary new run, of an earlier run's job, in a working copy of that run's snapshot."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.experiment.model_folder import model_of
from hostler._core.job import placeholders
from hostler._core.job.arguments import is_output_folder, values_in
from hostler._core.job.job import Job
from hostler._core.job.target import Target, is_users_code
from hostler._core.job.values import script_argv
from hostler._core.project import snapshot
from hostler._core.project.sources import editable_folders, is_users_module
from hostler._core.project.working_copy import WorkingCopy, with_original_paths
from hostler._core.rerun.linking import Linker, has_changed
from hostler._core.rerun.original_run import OriginalRun
from hostler._core.store.files import link_tree, shown_path
from hostler._core.store.folder import Folder, create_folder
from hostler._core.supervisor.workload import RunWorkload
from hostler._core.workload.base import LaunchContext

_MOST_NAMED = 8


class RerunWorkload(RunWorkload):
    """A run whose snapshot, commit and initial checkpoint are those of the run that it repeats."""

    def __init__(
        self,
        original: OriginalRun,
        copy: WorkingCopy,
        changes: Mapping[str, Any],
        args: Sequence[str],
        links: Sequence[Path],
    ) -> None:
        """Fill the working copy. `changes` are options, and `links` are paths of which the run is to see today's."""
        self._original, self._copy = original, copy
        self.folder: Folder | None = None
        self.notes: list[str] = []
        job = original.job_alone(args)
        if args and job.target.kind == "command" and "-c" in job.args[:2]:
            raise UsageError(f"ARGS would not reach the command within `{job.target.location} -c`: leave them out")
        named = (original.cwd / value.text for value in values_in(args) if not is_output_folder(value))
        wanted = [Path(os.path.normpath(path)) for path in (*named, *links) if os.path.exists(path)]
        wanted = [path for path in wanted if not original.top.is_relative_to(path)]
        self._linked = list(dict.fromkeys([*original.linked, *wanted]))
        self._new_sources = [path for path in wanted if _is_source(path)]
        self._fill([*job.args, *script_argv(job.params), *args])
        call = original.owner.call.read_bytes() if job.target.kind == "call" else None
        super().__init__(self._moved_job(job, args).resumed_with(changes), call, original.about.get("pickles", False))

    def initial_checkpoints(self, root: Path) -> Callable[[Folder], object] | None:
        kept = self._original.owner.checkpoints.initial.path
        if not (self.job.init_from and self.job.init_from == self._original.job.init_from and kept.is_dir()):
            return super().initial_checkpoints(root)
        return lambda folder: shutil.copytree(kept, folder.checkpoints.initial.path, symlinks=True)

    def create_folder(self, root: Path, name: str | None) -> Folder:
        if model_of(self.job):
            self.folder = super().create_folder(root, name)
        else:
            self.folder = create_folder(root, name, self._original.stem)
        return self.folder

    def take_snapshot(self, context: LaunchContext, folder: Folder) -> None:
        link_tree(self._original.snapshot, folder.code)
        for path in self._new_sources:
            snapshot.add_file(path, self._original.top, folder.code)

    def record(self) -> dict[str, Any]:
        original = self._original
        rerun = {"of": original.folder.name, "began": original.began, "linked": list(map(str, self._linked))}
        about = {"top": str(self._copy.copy_of(original.top)), "git": original.about.get("git"), "rerun": rerun}
        return super().record() | about

    def _fill(self, arguments: Sequence[str]) -> None:
        original = self._original
        texts = [stored.read_text(errors="replace") for stored in original.files.values()]
        text = " ".join([*texts, *arguments, *map(str, self._linked)])
        # With spaces in it, a name is a whole part of a path.
        mentioned = {*re.findall(r"[\w.-]+", text), *re.findall(r"\w+", text), *re.findall(r"(?<=/)[^/\n'\"]+", text)}
        mentioned |= set(re.findall(r"\.\./\w[\w.-]*", text))
        linker = Linker(original.began, mentioned, self._linked, original.folder.outermost.path.parent)
        project = original.top if original.top.is_dir() else Path.cwd()
        files = original.files | {path: path for path in self._new_sources}
        self._copy.fill(files, original.top, original.cwd, project, linker)
        if project != original.top:
            self.notes.append(f"note: {original.top} is gone, so data is looked for in {project}")
        if left_out := sorted(linker.left_out, key=lambda path: not linker.is_mentioned(path.name)):
            more = f" and {len(left_out) - _MOST_NAMED:,} more" if len(left_out) > _MOST_NAMED else ""
            names = ", ".join(map(shown_path, left_out[:_MOST_NAMED]))
            self.notes.append(f"note: it does not see {names}{more}, being newer than the run; --link PATH shows one")

    def _moved_job(self, job: Job, args: Sequence[str]) -> Job:
        """Return the job with the working copy's paths, and the new arguments."""
        cwd = str(self._copy.copy_of(self._original.cwd))
        target = self._moved_target(job.target)
        arguments = self._original.overridden(list(map(self._moved, job.args)), args)
        for value in values_in(arguments):
            if is_output_folder(value) and arguments[value.position] not in args and self._is_shared(cwd, value.text):
                own = f"{placeholders.RUN_DIR}/{Path(value.text).name}"
                arguments[value.position] = value.prefix + own
                self.notes.append(f"note: {value.text} holds newer files than the run, so {value.name} is {own}")
        # A template would import today's.
        preload = tuple(name for name in job.settings.preload if not is_users_module(name, target, cwd))
        job = dataclasses.replace(job, target=target, cwd=cwd, args=tuple(arguments), params=self._moved(job.params))
        return job.with_settings(preload=preload)

    def _moved_target(self, target: Target) -> Target:
        holding_code = {folder for path in self._original.files for folder in path.parents}
        python_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        folders = []
        for folder in [*target.sys_path, *python_path, *editable_folders()]:
            path = Path(os.path.realpath(with_original_paths(folder, self._original.job.cwd)))
            if path in holding_code and is_users_code(folder):
                folders.append(str(self._copy.copy_of(path)))
            elif target.kind == "call" and folder in target.sys_path:
                folders.append(folder)
        return dataclasses.replace(
            target, location=self._moved(target.location), sys_path=tuple(dict.fromkeys(folders))
        )

    def _moved(self, value: Any) -> Any:
        """Return a value in which absolute paths into the project or the snapshot lead into the working copy."""
        if isinstance(value, Mapping):
            return {name: self._moved(item) for name, item in value.items()}
        if not isinstance(value, str):
            return list(map(self._moved, value)) if isinstance(value, list) else value
        original = self._original
        text = with_original_paths(value, original.job.cwd)
        start, equals, last = text.rpartition("=")
        if os.path.isabs(last) and (real := Path(os.path.realpath(last))) in original.files:
            return f"{start}{equals}{self._copy.copy_of(real)}"
        top = rf"(?<![\w./-]){re.escape(str(original.top))}(?![\w.-])"
        return re.sub(top, lambda _: str(self._copy.copy_of(original.top)), text)

    def _is_shared(self, cwd: str, folder: str) -> bool:
        """Tell whether an output folder lies outside the working copy, and has been written since the run began."""
        path = Path(cwd, os.path.expanduser(folder)).resolve()
        if (
            not path.is_dir()
            or path.is_relative_to(self._copy.path.resolve())
            or any(map(path.is_relative_to, self._linked))
        ):
            return False
        return has_changed(path, self._original.began)


def _is_source(path: Path) -> bool:
    is_named_so = snapshot.is_source_name(path.name, any_json=True)
    return is_named_so and path.is_file() and path.stat().st_size <= snapshot.MAX_FILE_BYTES
