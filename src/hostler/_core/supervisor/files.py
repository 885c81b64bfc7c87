"""The launcher's part in a run's files: each attempt's view, the work before and after it, and the verdict."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.cluster.failures import Failure
from hostler._core.cluster.launch_spec import LaunchSpec
from hostler._core.files import attempts
from hostler._core.files.libraries import UNOBSERVED
from hostler._core.files.paths import working_copy_path
from hostler._core.files.programs import runs_hooked_python
from hostler._core.files.record import FileRecord
from hostler._core.files.view import VoidAttempt
from hostler._core.job.job import Job
from hostler._core.job.placeholders import NAME, RUN_DIR, SEED, filled
from hostler._core.project.paths import is_within, name_of, path_of
from hostler._core.project.relocate import relative_to_snapshot, relocated
from hostler._core.project.snapshot import Manifest, has_outside_files
from hostler._core.protocol import messages
from hostler._core.protocol.specs import ConstantsSpec
from hostler._core.store.folder import Folder
from hostler._core.store.layout import CLAIMS, FILE_RECORDS, RERUN_INPUTS, SENT_MARK, WORKING_COPY
from hostler._core.sync.scratch import RUNS, WORK

if TYPE_CHECKING:
    from hostler._core.files.working_copy import WorkingCopy
    from hostler._core.protocol.specs import ExpectedData, FilesSpec

MET_ANOTHER_TRIAL = "MetAnotherTrial"  # The type of a failure after which the trial runs again from the start.
WRONG_FILE = "WrongFile"

_PAUSE_PER_CHECK = 20  # So that a sweep spends a twentieth of its time at most on checking large folders of data.


@dataclass
class SharedFiles:
    """What the attempts of one launch share, and in a sweep all trials. `folder` has the snapshot."""

    folder: Folder
    top: str
    running: set[str] = field(default_factory=set)  # Trials, by the names of their folders.
    has_neighbours: set[str] = field(default_factory=set)  # Those that another has run beside.
    next_folder_check: float = 0.0
    # In a sweep of several jobs: this job's file of the record, and trials that others have begun since `running`.
    member: int = 0
    just_started: Callable[[], list[str]] = list

    @cached_property
    def snapshot(self) -> Path:
        return Path(os.path.realpath(self.folder.snapshots()[-1]))

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read(self.snapshot)

    @cached_property
    def first_taken(self) -> float:
        return (self.manifest if self.snapshot.name == "code" else Manifest.read(self.folder.code)).taken

    @cached_property
    def record(self) -> FileRecord:
        """Of a sweep: the data that its trials have read, and whether they write where no hook sees it."""
        return FileRecord(str(self.folder.path), self.top, self.member)

    @cached_property
    def rerun_inputs(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            return dict(json.loads((self.folder.path / FILE_RECORDS / RERUN_INPUTS).read_bytes()))
        return None

    @cached_property
    def is_at_home(self) -> bool:
        return not os.path.exists(f"{self.top}/{SENT_MARK}")

    @cached_property
    def outermost(self) -> str:
        return os.path.realpath(self.folder.outermost.path)

    @cached_property
    def identity(self) -> str:
        """Tells the folder from others of its name, in other roots."""
        return f"{self.folder.outermost.name}-{int(self.folder.record()['created'] * 1000) % 16**6:06x}"

    def spec_for(self, folder: Folder, job: Job, is_trial: bool, scratch: Path | None, node: int) -> FilesSpec:
        """Return a view in place. With a `scratch` folder, the job must have that host's paths."""
        manifest, part = self.manifest, folder.name.removeprefix(folder.outermost.name)
        own = f"{scratch}/{RUNS}/{folder.outermost.name}" if scratch else self.outermost
        top, origin = f"{scratch}/{WORK}" if scratch else self.top, manifest.top or self.top
        is_at_home = self.is_at_home and not scratch
        links = (os.path.realpath(path) if is_at_home else path for path in job.settings.link)
        return {
            "mode": "trial" if is_trial else "rerun" if self.rerun_inputs else "run",
            "top": top,
            "origin": origin,
            "cwd": job.cwd if scratch else os.path.realpath(job.cwd),
            "snapshot": top if scratch else str(self.snapshot),
            "taken": 0 if scratch else manifest.taken,
            "first_taken": self.first_taken,
            "writes_before": manifest.writes_before if is_at_home else 0,
            "has_limits": bool(manifest.over_limit) and not scratch,
            "is_at_home": is_at_home,
            "named": [] if is_at_home else manifest.named,
            "too_large": [] if is_at_home else manifest.too_large,
            "earlier_outputs": [] if is_at_home else manifest.earlier_outputs,
            "unsent": [] if is_at_home else manifest.unsent,
            "links": [path if is_at_home else path_of(name_of(path, origin), top) for path in links],
            "root": str(scratch) if scratch else os.path.dirname(own),
            "own_folder": own,
            "run_dir": own + part,
            "id": self.identity + part,
            "claims": f"{scratch or own}/{CLAIMS}",
            "is_in_run_folder": not scratch,
            "running": sorted(self.running),
            "constants": _constants_of(job, own + part, folder.name, is_real=not scratch),
            "is_first": True,
            "node": node,
            "began": time.time(),
            "copy": None,
        }

    def expected_by(self, folder: Folder, is_trial: bool) -> ExpectedData:
        """Return the data that must be as it was."""
        if is_trial:
            folders = self.record.data_folders if time.monotonic() >= self.next_folder_check else {}
            return attempts.as_expected(dict(self.record.data), dict(folders), self.top)
        record = FileRecord(str(folder.path), self.top)
        own = attempts.as_expected(record.data, record.data_folders, self.top)
        first: ExpectedData = self.rerun_inputs["data"] if self.rerun_inputs else own
        return {"files": {**own["files"], **first["files"]}, "folders": {**own["folders"], **first["folders"]}}


def _constants_of(job: Job, run_dir: str, name: str, is_real: bool) -> ConstantsSpec | None:
    if not (job.constants_in and job.constants):
        return None
    path = os.path.join(job.cwd, job.constants_in)
    replacements = {RUN_DIR: run_dir, NAME: name, SEED: str(job.settings.seed or 0)}
    values, texts = filled((dict(job.constants), dict(job.spellings)), replacements)
    return {"path": os.path.realpath(path) if is_real else os.path.normpath(path), "values": values, "texts": texts}


def check_data(folder: Folder, job: Job, top: str) -> str | None:
    """Before a resume or a rerun on this machine: say which data has changed, if any."""
    from hostler._core.files.isolated import view_of

    shared = SharedFiles(folder, top)
    is_sweep = folder.record()["kind"] == "sweep"
    spec = shared.spec_for(folder, job, is_sweep, None, 0)
    changes = attempts.changes_in(shared.expected_by(folder, is_sweep), view_of(spec))
    changed = next((path for path, change in changes if change == "changed"), None)
    return changed and attempts.changed_text(name_of(changed, top), spec["mode"])


class RunFiles:
    """One run's or trial's files. Its `Supervisor` calls `plan` on the loop, and the other methods off it."""

    def __init__(self, folder: Folder, shared: SharedFiles) -> None:
        self._folder, self._shared = folder, shared
        self.specs: list[FilesSpec] = []  # Of the latest attempt, by node.
        self.changed: list[str] = []  # The names of the data that has been added or changed since the command.
        self.has_seen_another_trial = False
        self.databases_apart: list[str] = []  # Those that it has made while another run made them too.
        self.inputs_from_trials: list[str] = []  # What it has read that another trial had made, such as a download.
        self._copy: WorkingCopy | None = None
        self._expected: ExpectedData = {"files": {}, "folders": {}}  # Before the latest attempt.
        self._problem: str | None = None

    def plan(self, spec: LaunchSpec, is_first: bool) -> bool:
        """Make the next attempt's `specs`, and return whether `before` has anything to do."""
        self._launch, job, shared = spec, spec.plan.job, self._shared
        self._arguments = [job.target.location, *(job.args if spec.argv is None else spec.argv)]
        self._arguments += [value for value in job.params.values() if isinstance(value, str)]
        self.specs, self._problem, began = [], None, time.time()
        for index, node in enumerate(spec.nodes):
            own = job
            if node.scratch:
                own = relocated(relative_to_snapshot(job, spec.top), node.scratch / WORK, Path())
            files = shared.spec_for(self._folder, own, spec.is_trial, node.scratch, index)
            files["began"], files["is_first"] = began, is_first
            if self._needs_a_copy(files, bool(node.scratch)):
                files["copy"] = f"{files['run_dir']}/{WORKING_COPY}-" if node.scratch else working_copy_path(files)
            self.specs.append(files)
        has_record = (self._folder.path / FILE_RECORDS).exists() or bool(spec.is_trial and shared.record.data)
        return has_record or any(each["copy"] for each in self.specs)

    def _needs_a_copy(self, files: FilesSpec, is_scratch: bool) -> bool:
        job, shared = self._launch.plan.job, self._shared
        is_unhooked = job.target.kind == "command" and not runs_hooked_python([job.target.location, *job.args])
        if files["mode"] == "trial":
            return is_unhooked or bool(shared.record.unseen or UNOBSERVED & self._launch.preload.packages)
        if is_scratch:  # It has only the snapshot, with the files from outside the project in a folder of their own.
            return is_unhooked and has_outside_files(shared.snapshot)
        return is_unhooked or files["mode"] == "rerun"

    def before(self, is_restart: bool) -> Failure | None:
        """Check the data, and make the working copies."""
        began, is_trial = time.monotonic(), self._launch.is_trial
        expected = self._expected = self._shared.expected_by(self._folder, is_trial)
        goes_on = is_restart and not is_trial
        command = " ".join(self._arguments) if self._launch.plan.job.target.kind == "command" else ""
        try:
            for spec, ask in self._sites():
                if ask:
                    refusal = ask(messages.PrepareFiles(spec=spec, expected=expected, goes_on=goes_on, command=command))
                else:
                    self._copy, refusal = attempts.before_attempt(spec, expected, goes_on, command)
                if refusal:
                    return Failure(None, WRONG_FILE, refusal, usage=True, explained=True)
        except ConnectionError:
            return None  # The attempt fails for its lost host.
        except OSError as error:
            return Failure(None, "OSError", f"cannot make a working copy of the project: {error}", explained=True)
        if expected["folders"]:
            self._shared.next_folder_check = time.monotonic() + _PAUSE_PER_CHECK * (time.monotonic() - began)
        return None

    def keep_updated(self, on_void: Callable[[], object]) -> None:
        """While the attempt runs, pass on what is written in its working copy."""

        def call(update: Callable[[], None]) -> None:
            try:
                update()
            except VoidAttempt:
                on_void()

        if self._copy:
            self._copy.keep_updated(lambda: True, call)

    def after(self) -> None:
        """Find and keep the outputs, on each host that has its own."""
        shared, is_trial = self._shared, self._launch.is_trial
        if self._copy:
            self._copy.stop_updating()
            self._copy = None
        expected = shared.expected_by(self._folder, is_trial) if is_trial else self._expected
        newest = shared.just_started()
        running = [*shared.running, *newest]
        is_alone = self._folder.path.name not in shared.has_neighbours and not newest
        ending: Any = {"arguments": self._arguments[1:], "running": running, "is_alone": is_alone, "expected": expected}
        for spec, ask in self._sites():
            try:
                if not ask:
                    attempts.after_attempt(spec, **ending)
                else:
                    ask(messages.SettleFiles(spec=spec, **ending))
            except ConnectionError:
                pass  # The copying of its files reports that.
            except OSError as error:
                self._problem = f"some of its files are still in a working copy in {spec['run_dir']}: {error}"

    def judge(self, has_failed: bool) -> Failure | None:
        """Once the hosts' records have arrived: return why the attempt does not count, if it does not."""
        shared, began = self._shared, self.specs[0]["began"]
        record = FileRecord(str(self._folder.path), shared.top)
        self.changed = sorted(name_of(path, shared.top) for path in record.changed)
        self.has_seen_another_trial = began in record.sightings
        self.databases_apart = sorted(name_of(path, shared.top) for path in record.apart)
        self.inputs_from_trials = sorted(name_of(path, shared.top) for path in record.borrowed)
        if self._launch.is_trial and record.unseen and not shared.record.unseen:
            shared.record.add("unseen", min(record.unseen))
        if refusal := record.refusals.get(began):
            return Failure(None, WRONG_FILE, refusal, usage=True, explained=True)
        if met := record.repeats.get(began) or (has_failed and record.sightings.get(began)):
            message = f"it has met {name_of(met, shared.top)}, which is another trial's"
            return Failure(None, MET_ANOTHER_TRIAL, message, explained=True)
        for path, message in record.lacked.items():
            if not any(is_within(each, path) for each in (*record.written, *record.folders, *record.own_copies)):
                return Failure(None, WRONG_FILE, message, explained=True)
        if self._launch.is_trial:
            for path, read in {**record.inputs_written, **record.data}.items():
                if shared.record.data.get(path) != read:
                    shared.record.add("read", path, *read)
            for path, known in record.data_folders.items():
                if known.files and path not in shared.record.data_folders:
                    shared.record.add("read-folder", path, *known)
        return Failure(None, "OSError", self._problem, explained=True) if self._problem else None

    def discard(self, is_second_time: bool) -> None:
        """Delete a trial's outputs before it runs again, and keep the trials' results apart from now on."""
        for spec, ask in self._sites():
            with suppress(OSError):
                if ask:
                    ask(messages.DiscardOutputs(spec=spec, is_second_time=is_second_time))
                    run_dir = str(self._folder.path)  # Its files have been copied back.
                    attempts.empty_run_folder(run_dir, FileRecord(run_dir, self._shared.top, spec["node"]))
                else:
                    attempts.discard_outputs(spec, is_second_time)

    def appended(self) -> list[str]:
        """Return the names of the files that it has opened to append to, and that other trials share."""
        top = self._shared.top
        return sorted(name_of(path, top) for path in FileRecord(str(self._folder.path), top).appended)

    def _sites(self) -> Sequence[tuple[FilesSpec, Callable[[Any], Any] | None]]:
        """Return a spec for each set of files: those that the launcher sees, and each scratch folder with its agent."""
        pairs = list(zip(self.specs, self._launch.nodes, strict=True))
        here: list[tuple[FilesSpec, Any]] = [(spec, None) for spec, node in pairs if not node.scratch][:1]
        return here + [(spec, node.agent.ask) for spec, node in pairs if node.scratch]
