"""A rerun: an ordinary new run, of an earlier run's job and snapshot, that sees the data which that run saw."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.experiment.model_folder import model_of
from hostler._core.files.attempts import as_expected
from hostler._core.files.record import FileRecord, RootWrites
from hostler._core.job.job import Job
from hostler._core.project import snapshot
from hostler._core.project.paths import (
    files_below,
    is_private_name,
    is_within,
    name_of,
    path_of,
    paths_named_by,
    with_parents,
)
from hostler._core.project.selection import MOST_UNTRACKED_BYTES
from hostler._core.project.snapshot import Manifest
from hostler._core.project.sources import editable_folders
from hostler._core.rerun.original_run import OriginalRun
from hostler._core.store.events import read_events
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder, create_folder
from hostler._core.store.layout import FILE_RECORDS, RERUN_INPUTS
from hostler._core.store.old_reruns import with_original_paths
from hostler._core.supervisor.workload import RunWorkload
from hostler._core.workload.base import LaunchContext, kept_initial_checkpoints


class RerunWorkload(RunWorkload):
    """A run whose snapshot, commit and initial checkpoint are those of the run that it repeats."""

    keeps_first_code = True

    def __init__(self, original: OriginalRun, changes: Mapping[str, Any], args: Sequence[str]) -> None:
        """`changes` are options, and `args` replace the arguments of their names."""
        self._original, self._top = original, str(original.top)
        self.source_folder = original.owner
        job = original.job_alone(args)
        if args and job.target.kind == "command" and "-c" in job.args[:2]:
            raise UsageError(f"ARGS would not reach the command within `{job.target.location} -c`: leave them out")
        self._args, self._includes = args, changes.get("include", ())
        call = original.owner.call.read_bytes() if job.target.kind == "call" else None
        super().__init__(self._job_with(job, args).resumed_with(changes), call, original.about.get("pickles", False))

    def initial_checkpoints(self, root: Path) -> Callable[[Folder], object] | None:
        if self.job.init_from and self.job.init_from == self._original.job.init_from:
            return kept_initial_checkpoints(self._original.owner) or super().initial_checkpoints(root)
        return super().initial_checkpoints(root)

    def create_folder(self, root: Path, name: str | None) -> Folder:
        if model_of(self.job):
            return super().create_folder(root, name)
        return create_folder(root, name, self._original.stem)

    def take_snapshot(self, context: LaunchContext, folder: Folder) -> None:
        """Take the first run's, with today's version of the small files that the new arguments name."""
        original, top = self._original, self._top
        snapshot.link_snapshot(original.snapshot, folder.code)
        manifest = Manifest.read(original.snapshot)
        named = list(map(os.path.realpath, paths_named_by(self._args, self.job.cwd)))
        named = [path for path in named if not is_within(self.job.cwd, path)]
        small = (path for path in named if os.path.isfile(path) and os.path.getsize(path) <= MOST_UNTRACKED_BYTES)
        new = [path for path in small if not is_private_name(os.path.basename(path))]
        new += [file for path in self._includes for file in files_below(os.path.realpath(path))]
        inputs, private = self._inputs(named, new), list(manifest.private)
        for path in [path for path in new if name_of(path, top) not in inputs["hidden"]]:
            is_new = Path(path) not in original.files
            snapshot.add_file(path, top, folder.code, is_private=is_new or name_of(path, top) in private)
            private += [name_of(path, top)] if is_private_name(os.path.basename(path)) else []
        size = RootWrites(os.path.realpath(folder.outermost.path.parent)).size()
        dataclasses.replace(manifest, private=private, writes_before=size).write(folder.code)
        (folder.path / FILE_RECORDS).mkdir()
        replace_file(folder.path / FILE_RECORDS / RERUN_INPUTS, json.dumps(inputs).encode())

    def on_folder_created(self, folder: Folder, starts_here: bool) -> None:
        super().on_folder_created(folder, starts_here)
        if self._is_local:
            self.check_data(folder, self._top)

    def plan(self, context: LaunchContext) -> None:
        super().plan(context)
        self._is_local = bool(context.cluster and context.cluster.is_local)

    def record(self) -> dict[str, Any]:
        original = self._original
        rerun = {"of": original.folder.name, "began": original.began}
        return super().record() | {"top": self._top, "git": original.about.get("git"), "rerun": rerun}

    def _inputs(self, named: Sequence[str], new: Sequence[str]) -> dict[str, Any]:
        """Return what the rerun is not to see, and the data that must be as the first run read it."""
        original, top = self._original, self._top
        record = FileRecord(str(original.folder.path), top)
        earlier: dict[str, Any] = {"hidden": [], "data": {"files": {}, "folders": {}}}
        if (path := original.folder.path / FILE_RECORDS / RERUN_INPUTS).exists():
            earlier = json.loads(path.read_bytes())
        data = {**record.inputs_written, **record.data}
        own = {
            *record.written,
            *(path for path, is_new in (*record.folders.items(), *record.appended.items()) if is_new),
        }
        launches = (event["time"] for event in read_events(original.owner.events) if event["event"] == "launched")
        began = next(launches, original.about["created"])
        writes = RootWrites(os.path.realpath(original.folder.outermost.path.parent)).read_on()
        others = {path for when, kind, path in writes if when >= began and kind != "appended"}
        others |= {path_of(name, top) for name in earlier["hidden"]}
        # What another run made and this one read, such as a download, is there with all that was made beside it.
        seen = {each for path in (*record.data, *record.data_folders) for each in with_parents(path)} - own
        seen &= others
        given_before = set(
            map(os.path.realpath, paths_named_by([original.job.args, original.job.params], self.job.cwd))
        )
        shown = [*seen, *(path for path in named if path not in given_before or path not in own | others)]
        hidden = own | {path for path in others if not any(each in seen for each in with_parents(path))}
        hidden = {path for path in hidden if not any(is_within(path, each) for each in shown if each not in seen)}
        hidden -= {each for path in (*data, *shown) for each in with_parents(path)}
        replaced = [*new, *(path for path in named if os.path.isfile(path)), *(given_before - self._named_now())]
        data = {path: each for path, each in data.items() if not any(is_within(path, other) for other in replaced)}
        folders = {path: each for path, each in record.data_folders.items() if path not in own}
        words = (word for argument in self._args for word in (argument, argument.rpartition("=")[2]))
        outputs = {os.path.realpath(os.path.join(self.job.cwd, word)) for word in words if word and "\0" not in word}
        return {
            "hidden": sorted(name_of(path, top) for path in hidden),
            "named": sorted(name_of(path, top) for path in outputs if not is_within(self.job.cwd, path)),
            "data": as_expected(data, folders, top),
            # Without a record of its outputs, only their times tell them.
            "hidden_after": None if Manifest.read(original.snapshot).taken else original.began,
        }

    def _named_now(self) -> set[str]:
        return set(map(os.path.realpath, paths_named_by([self.job.args, self.job.params], self.job.cwd)))

    def _job_with(self, job: Job, args: Sequence[str]) -> Job:
        """Return the job with the new arguments, and with the project's own paths if it was an old rerun's."""
        original = self._original

        def restored(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: restored(item) for name, item in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(map(restored, value))
            return with_original_paths(value, job.cwd) if isinstance(value, str) else value

        # Python passes over an editable install whose folder has been deleted, which the snapshot still has.
        gone = [folder for folder in editable_folders() if not os.path.isdir(folder)]
        target = dataclasses.replace(
            job.target, location=restored(job.target.location), sys_path=(*restored(job.target.sys_path), *gone)
        )
        arguments = tuple(original.overridden(restored(job.args), args))
        new = dataclasses.replace(
            job, target=target, cwd=str(original.cwd), args=arguments, params=restored(job.params)
        )
        return new.with_settings(link=(*job.settings.link, *map(str, original.linked)))
