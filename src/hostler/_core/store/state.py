"""What a run's events add up to."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from hostler._core.job.job import Job
from hostler._core.job.values import to_json
from hostler._core.protocol.endings import error_line
from hostler._core.protocol.events import ErrorRecord, Event, PlannedWorker, Status
from hostler._core.protocol.messages import WANDB_KEY_PREFIX
from hostler._core.store.events import last_event, moved_events, read_events, unpack_metrics
from hostler._core.store.files import replace_file, size_of
from hostler._core.store.folder import Folder
from hostler._core.store.layout import NOTICE_PROBLEMS, PROGRESS
from hostler._core.store.secrets import scrubber
from hostler._core.store.submission import read_submission, with_own_log

_ERROR_FIELDS = ("rank", "host", "type", "message")
_WAITING = ("detached", "submitted", "waiting")
_SUMMARY_FILE = ".summary.json"
_LAST_BYTES = 256
_MOST_SAVED_FILES = 100  # They travel in an environment variable.


@dataclass
class TimeSpent:
    """Divides a run's seconds into starting, training, saving, and work that a later attempt had to do again."""

    starting: float = 0.0
    saving: float = 0.0
    saved: float = 0.0  # Time in the code that a checkpoint covers, with the saving.
    unsaved: float = 0.0
    lost: float = 0.0
    for_data: float = 0.0
    for_ranks: float = 0.0
    is_in_code: bool = False
    has_checkpoints: bool = False

    def take(self, event: Event, seconds: float) -> None:
        """Add the seconds since the event before."""
        if self.is_in_code:
            self.unsaved += seconds
        else:
            self.starting += seconds
        if event["event"] == "metrics":
            return
        if event["event"] == "loop" and "waits" in event:
            self.for_data, self.for_ranks = self.for_data + event["waits"][0], self.for_ranks + event["waits"][1]
        if event["event"] == "params":
            self.is_in_code = True
        elif event["event"] == "saving":
            self.saving += event["seconds"]
        elif event["event"] == "checkpoint":
            self.saved, self.unsaved, self.has_checkpoints = self.saved + self.unsaved, 0.0, True
        elif event["event"] in ("failure", "attempt", "launched"):
            self.lost, self.unsaved, self.is_in_code = self.lost + self.unsaved, 0.0, False

    def parts(self) -> dict[str, float]:
        """Return the seconds by name. Without checkpoints none count as lost, since the code may resume by itself."""
        lost = self.lost if self.has_checkpoints else 0.0
        training = max(self.saved + self.unsaved + self.lost - lost - self.saving, 0.0)
        for_data = min(self.for_data, training)
        for_ranks = min(max(self.for_ranks, 0.0), training - for_data)
        waits = {"waiting for data": for_data, "waiting for other ranks": for_ranks}
        return {
            "starting": self.starting,
            "training": training - for_data - for_ranks,
            **{name: seconds for name, seconds in waits.items() if seconds},
            "saving": self.saving,
            "lost": lost,
        }


@dataclass
class RunState:
    """A run's status, results and last metrics, built by giving `take` its events in order."""

    folder: Folder
    status: Status
    params: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # Of a function's other parameters, by dotted name.
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # By source, in the order of their reports.
    flags: dict[str, list[str]] = field(default_factory=dict)  # Of each program's parsers. A positional has "".
    resume_args: str | None = None  # Of the latest attempt.
    devices: str | None = None
    workers: list[PlannedWorker] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    has_own_metrics: bool = False  # Until then, `metrics` are those of its loop.
    loop_step: int | None = None
    findings: list[dict[str, Any]] = field(default_factory=list)
    attempts: int = 0
    attempt_began: float = 0.0
    resumes: int = 0  # The attempts, other than the first, that a launcher began with. The rest are restarts.
    integration_states: dict[str, Any] = field(default_factory=dict)
    saved_files: list[str] = field(default_factory=list)  # Of the latest `saved` events, which a worker is told of.
    changed_files: list[str] = field(default_factory=list)  # After the command, and read as they then were.
    error: ErrorRecord | None = None
    reason: str | None = None  # Why it was stopped.
    seconds: float = 0.0
    spent: TimeSpent = field(default_factory=TimeSpent)
    last_time: float | None = None  # Of the latest event; None while it waits for a launcher.
    _from_chief: set[str] = field(default_factory=set, init=False)
    is_new_launch: bool = False  # The next attempt is the first of its launcher.

    def take(self, event: Event) -> None:
        is_waiting = event["event"] in _WAITING
        seconds = 0.0
        if self.last_time is not None and event["event"] != "launched" and not is_waiting:
            seconds = event["time"] - self.last_time
        self.seconds += seconds
        self.spent.take(event, seconds)
        self.last_time = None if is_waiting else event["time"]
        if event["event"] == "metrics":
            values = unpack_metrics(event["values"])
            if not self.has_own_metrics:
                self.has_own_metrics, self.metrics, self.step = True, {}, None
            if event["rank"] == 0:
                self._from_chief.update(values)
                if "source" not in event or event["step"] is not None:
                    self.step = event["step"]
                self.metrics |= values
            else:
                self.metrics |= {name: value for name, value in values.items() if name not in self._from_chief}
        elif event["event"] == "loop":
            self.loop_step = event["step"]
            if not self.has_own_metrics:
                self.metrics, self.step = self.metrics | unpack_metrics(event["values"]), event["step"]
        elif event["event"] == "finding":
            self.findings.append({key: value for key, value in event.items() if key not in ("event", "time")})
        elif event["event"] == "waiting":
            self.error = self.reason = None
        elif event["event"] == "launched" or is_waiting:
            self.error = self.reason = None
            self.is_new_launch = True
        elif event["event"] == "attempt":
            self.resumes += self.is_new_launch and self.attempts > 0
            self.attempts, self.is_new_launch = self.attempts + 1, False
            self.attempt_began = event["time"]
            self.workers, self.devices = event["workers"], event.get("devices")
            self.results, self.resume_args = [None] * len(self.workers), event.get("resume_args")
        elif event["event"] == "parser":
            flags = {flag for option in event["options"] for flag in option["flags"] or [""]}
            self.flags[event["program"]] = sorted(flags.union(self.flags.get(event["program"], ())))
        elif event["event"] == "config":
            self.configs[event["source"]] = event["config"]
        elif event["event"] == "integration":
            self.integration_states[event["key"]] = event["state"]
        elif event["event"] == "saved":
            others = [name for name in self.saved_files if name != event["file"]]
            self.saved_files[:] = [*others[1 - _MOST_SAVED_FILES :], event["file"]]
        elif event["event"] == "discarded":
            self.saved_files.clear()
            self.attempts, self.step, self.metrics, self.integration_states = 0, None, {}, {}
            self._from_chief, self.has_own_metrics, self.loop_step, self.findings = set(), False, None, []
        elif event["event"] == "files-changed":
            self.changed_files = sorted({*self.changed_files, *event["files"]})
        elif event["event"] == "params":
            self.params, self.defaults = event["params"], event.get("defaults", {})
        elif event["event"] == "result" and event["rank"] < len(self.results):
            self.results[event["rank"]] = event["value"]
        elif event["event"] == "ended":
            self.error, self.reason = shown_error(self.folder, event.get("error")), event.get("reason")

    @property
    def config(self) -> dict[str, Any]:
        """The parameters of all sources. The first keeps a name, and a later, other value gets its source's too."""
        merged: dict[str, Any] = {}
        for source, values in self.configs.items():
            for name, value in values.items():
                is_free = merged.get(name) is None or merged[name] == value
                if is_free or not (value is None or str(value) == str(merged[name])):
                    merged[name if is_free else f"{source}.{name}"] = value
        return merged

    def progress(self) -> tuple[int | None, float | None]:
        """Return its latest step and, while it runs, for how many seconds it has printed and reported nothing."""
        step = self.step if self.loop_step is None else self.loop_step
        if self.status != "running":
            return step, None
        latest: dict[str, Any] = {"time": self.attempt_began or time.time(), "step": None}
        with suppress(OSError, ValueError):
            latest = json.loads((self.folder.path / PROGRESS).read_bytes())
        idle = max(time.time() - max(latest["time"], self.attempt_began), 0)
        return step if latest["step"] is None else latest["step"], round(idle, 1)

    def cause(self) -> str | None:
        """Say in a line why it has stopped or failed, or what it waits for."""
        if self.status == "lost":
            return "its launcher is gone"
        if self.status == "pending":
            return waiting_reason(self.folder)
        return error_line(self.error) if self.error else self.reason

    def summary(self) -> dict[str, Any]:
        step, idle_seconds = self.progress()
        return {
            "name": self.folder.name,
            "path": str(self.folder.path),
            "status": self.status,
            "params": self.params,
            "result": self.results[0] if self.results else None,
            "results": self.results,
            "restarts": max(self.attempts - 1, 0),
            "resumes": self.resumes,
            "metrics": to_json(self.metrics),
            "step": step,
            "idle_seconds": idle_seconds,
            "reason": self.cause(),
            "findings": self.findings,
            **({"waiting_for": waiting_reason(self.folder)} if self.status == "pending" else {}),
            "error": self.error and {name: self.error.get(name) for name in _ERROR_FIELDS},
        }


def shown_error(folder: Folder, error: ErrorRecord | None) -> ErrorRecord | None:
    """Return an error without secrets, and with its log's path on this machine."""
    if not (error := with_own_log(folder, error)):
        return None
    shown: ErrorRecord = scrubber(folder.path)(error)
    return {**shown, "log": error["log"]} if "log" in error else shown


def read_status(folder: Folder) -> Status:
    # Check the lock first: a launcher writes its last event before it releases that.
    alive = folder.is_alive() or folder.outermost.submission_file.exists()  # A cloud's trial holds no lock here.
    last = last_event(folder.events)
    if last and last["event"] == "ended":
        return last["status"]
    if not alive:
        return "lost"
    if (submission := read_submission(folder)) and submission.phase == "pending":
        return "pending"
    return "running" if last and last["event"] not in _WAITING else "pending"


def final_status(folder: Folder) -> Status | None:
    """Return the status once the launcher has gone too. After its last event it may still copy files back."""
    status = None if folder.is_alive() else read_status(folder)
    return None if status in ("pending", "running") else status


def has_ended(folder: Folder) -> bool:
    last = last_event(folder.events)
    return last is not None and last["event"] == "ended"


def has_been_launched(folder: Folder) -> bool:
    """Tell whether a folder has ever got past waiting."""
    return any(event["event"] == "launched" for event in read_events(folder.events))


def waiting_reason(folder: Folder) -> str | None:
    """Say what a pending run or sweep waits for."""
    last = last_event(folder.events)
    return last["reason"] if last and last["event"] == "waiting" and folder.is_alive() else None


def notice_problems(folder: Folder) -> list[str]:
    """Return what went wrong with `--notify` and `--on-end` at the folder's last ending."""
    with suppress(OSError):
        return (folder.path / NOTICE_PROBLEMS).read_text(errors="replace").splitlines()
    return []


def read_state(folder: Folder) -> RunState:
    state = RunState(folder, read_status(folder))
    events = read_events(folder.events, _take_summary(state))
    if first := next(events, None):  # Often the summary has all, and the moves need not be read.
        for event in moved_events(chain([first], events), folder.moves()):
            state.take(event)
    return state


def write_summary(state: RunState) -> None:
    """Keep what the events so far add up to, so that readers can skip them. Only the events' writer may call it."""
    fields = {name: value for name, value in vars(state).items() if name not in ("folder", "status")}
    fields |= {"spent": vars(state.spent), "_from_chief": sorted(state._from_chief)}
    with suppress(OSError):
        size = size_of(state.folder.events)
        summary = {"size": size, "mark": _mark(state.folder, size), "state": fields}
        replace_file(state.folder.path / _SUMMARY_FILE, json.dumps(summary).encode())


def _take_summary(state: RunState) -> int:
    """Fill a new state from the summary if that fits these events and this release, and return the bytes it covers."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((state.folder.path / _SUMMARY_FILE).read_bytes())
        size, fields = int(summary["size"]), dict(summary["state"])
        if summary["mark"] == _mark(state.folder, size) and {*fields, "folder", "status"} == vars(state).keys():
            fields |= {"spent": TimeSpent(**fields["spent"]), "_from_chief": set(fields["_from_chief"])}
            vars(state).update(fields)
            return size
    return 0


def _mark(folder: Folder, size: int) -> str:
    """Return the folder's path, and the events' last bytes before an offset, whose time tells one file from another."""
    with folder.events.open("rb") as file:
        file.seek(max(size - _LAST_BYTES, 0))
        return f"{folder.path} {file.read(min(size, _LAST_BYTES)).hex()}"


def starts_over(job: Job, folder: Folder, integration_states: Mapping[str, Any]) -> bool:
    """Tell whether the job is a script whose next attempt gets nothing to resume from."""
    if job.target.binds_arguments or job.settings.resume_args or job.init_from:
        return False
    return not (any(not key.startswith(WANDB_KEY_PREFIX) for key in integration_states) or folder.checkpoints.latest())
