"""The process that copies a folder's events to MLflow. `tracker.py` starts it."""

from __future__ import annotations

import itertools
import json
import logging
import math
import os
import re
import select
import signal
import sys
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hostler._core.job.job import Job
from hostler._core.job.values import as_text, flatten
from hostler._core.protocol.events import Event
from hostler._core.store.events import EventReader, unpack_metrics
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder
from hostler._core.store.layout import MLFLOW_RUN
from hostler._core.sweep.points import trial_folder
from hostler._core.tracking.tracker import LONGEST_CATCH_UP
from hostler._core.views.history import RESOURCES

_ROUND_SECONDS, _RETRY_SECONDS = 2, 15

_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED"}  # MLflow's only other ending is KILLED.
_BATCH, _LONGEST_NAME, _LONGEST_VALUE = 500, 250, 6000


class _Copies:
    """A run's copy; and for a sweep, those of the trials that may have more to send."""

    def __init__(self, folder: Folder, warn: Callable[[str], None]) -> None:
        self._folder, self._server = folder, MlflowServer(warn)
        self._own = MlflowRun(self._server, folder)
        self._journal = EventReader(folder.events) if folder.record()["kind"] == "sweep" else None
        self._trials: dict[int, MlflowRun] = {}

    def send(self, is_last: bool) -> Iterator[None]:
        """Yield after each batch."""
        for event in self._journal.new_events() if self._journal else ():
            if event["event"] == "trial-started" and event["number"] not in self._trials:
                self._trials[event["number"]] = MlflowRun(
                    self._server, trial_folder(self._folder, event["number"]), self._own
                )
        for number, trial in list(self._trials.items()):
            is_over = is_last or not trial.folder.is_alive()
            yield from trial.send(is_over)
            if is_over:
                del self._trials[number]
        yield from self._own.send(is_last)


def main(path: str, name: str) -> None:
    heartbeats = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The client prints links there.
    logging.disable()
    warnings.simplefilter("ignore")
    said: set[str] = set()

    def warn(text: str) -> None:
        if text not in said:
            said.add(text)
            with suppress(OSError):
                print(f"hostler: warning: {text}", file=sys.stderr, flush=True)

    def run_is_over(wait: float = 0) -> bool:
        is_over = bool(select.select([0], [], [], wait)[0])
        if is_over and not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.alarm(LONGEST_CATCH_UP)  # A launcher that was killed cannot end this process.
        return is_over

    copies, has_failed = _Copies(Folder(Path(path), name), warn), False
    while True:
        is_last, pause = run_is_over(), _ROUND_SECONDS
        try:
            for _ in copies.send(is_last):
                if run_is_over():
                    with suppress(OSError):
                        os.write(heartbeats, b".")
        except Exception as error:  # Each store and transport has exceptions of its own.
            if run_is_over():
                warn(f"MLflow lacks some or all of {name}, which its folder has: {_cause(error)}")
                break
            if not has_failed:
                warn(f"MLflow failed: {_cause(error)}; the run goes on, and what is missed will be sent again")
            has_failed, pause = True, _RETRY_SECONDS
        if is_last:
            break
        run_is_over(pause)


def _cause(error: BaseException) -> str:
    """Describe the innermost error, which is the shortest, such as "Connection refused". Passwords are left out."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return re.sub(r"//[^/\s]*@", "//", f"{type(error).__name__}: {error}".splitlines()[0])[:200]


class MlflowServer:
    """The MLflow client and experiment. Both are created on first use, because that can fail like any request."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.warn = warn

    @cached_property
    def client(self) -> Any:
        from mlflow import MlflowClient

        return MlflowClient()

    @cached_property
    def experiment(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or Path.cwd().name or "hostler"
        if found := self.client.get_experiment_by_name(name):
            return str(found.experiment_id)
        # Another launcher may make it first.
        made = _ignoring("RESOURCE_ALREADY_EXISTS", lambda: self.client.create_experiment(name))
        return str(made or self.client.get_experiment_by_name(name).experiment_id)


class MlflowRun:
    """The MLflow run that copies one of our runs. `mlflow.json` records how much was sent, so a resume continues it."""

    _run: str | None
    _offset: int  # Of the first event that has not been sent.
    _counts: Counter[str]  # The next step of each metric that is logged without one.
    _is_open: bool

    def __init__(self, server: MlflowServer, folder: Folder, parent: MlflowRun | None = None) -> None:
        self.folder, self._server, self._parent = folder, server, parent
        self._path = folder.path / MLFLOW_RUN
        self._is_checked = False
        try:
            saved = json.loads(self._path.read_bytes())
            self._begin(saved["run_id"], saved["offset"], saved["counts"])
        except (OSError, ValueError, KeyError, TypeError):
            self._begin(None)

    def send(self, is_last: bool) -> Iterator[None]:
        """Send the unsent events, and yield after each batch. After a failure, the next call retries that batch."""
        while self._has_unsent_events():
            run, reader, counts = self.run_id(), EventReader(self.folder.events, self._offset), Counter(self._counts)
            events = list(itertools.islice(reader.new_events(), _BATCH))
            self._send(run, events, counts)
            self._offset, self._counts = reader.offset, counts
            self._save()
            yield
        if is_last and self._is_open:  # Its launcher was killed.
            self._server.client.set_terminated(self.run_id(), "KILLED")
            self._is_open = False

    def run_id(self) -> str:
        client = self._server.client
        if self._run and not self._is_checked:
            found = _ignoring("RESOURCE_DOES_NOT_EXIST", lambda: client.get_run(self._run))
            if found is None or found.info.lifecycle_stage != "active":  # It was deleted, or this is another server.
                self._begin(None)
        if self._run is None:
            began = round(1000 * self.folder.record()["created"])
            self._run = client.create_run(self._server.experiment, began, self._tags(), self.folder.name).info.run_id
            self._save()
        self._is_checked = True
        return str(self._run)

    def _begin(self, run: str | None, offset: int = 0, counts: dict[str, int] | None = None) -> None:
        self._run, self._offset, self._counts, self._is_open = run, offset, Counter(counts), False

    def _has_unsent_events(self) -> bool:
        return next(EventReader(self.folder.events, self._offset).new_events(), None) is not None

    def _save(self) -> None:
        replace_file(
            self._path, json.dumps({"run_id": self._run, "offset": self._offset, "counts": self._counts}).encode()
        )

    def _tags(self) -> dict[str, str]:
        record = self.folder.record()
        tags = {
            "hostler.path": str(self.folder.path),
            "mlflow.source.name": str(Job.from_json(record["job"]).target),
            "mlflow.source.git.commit": (record.get("git") or {}).get("commit"),
            "mlflow.parentRunId": self._parent and self._parent.run_id(),
        }
        return {name: value for name, value in tags.items() if value}

    def _send(self, run: str, events: Sequence[Event], counts: Counter[str]) -> None:
        from mlflow.entities import Metric, Param

        client, metrics, params = self._server.client, [], {}
        for event in events:
            for name, value, step in _numbers(event):
                key = _name(name)
                if step is None:
                    step, counts[key] = counts[key], counts[key] + 1
                metrics.append(Metric(key, value, round(1000 * event["time"]), max(min(step, 2**63 - 1), -(2**63))))
            if event["event"] == "params":
                params = {_name(name): _text(as_text(value)) for name, value in flatten(event["params"])}
        # Two requests, so that a refused parameter does not lose the metrics too.
        self._log_params(run, [Param(name, value) for name, value in params.items()])
        if not self._log_batch(run, "metrics", metrics):
            self._server.warn("MLflow refused some metrics as invalid; the run's folder has them")
        for event in reversed(events):
            if event["event"] == "launched":
                client.update_run(run, "RUNNING")
                self._is_open = True
                break
            if event["event"] == "ended":
                client.set_tag(run, "hostler.status", event["status"])
                client.set_terminated(run, _STATUSES.get(event["status"], "KILLED"), round(1000 * event["time"]))
                self._is_open = False
                break

    def _log_params(self, run: str, params: list[Any]) -> None:
        """Send parameters, and halve a batch that is refused: one changed value makes MLflow refuse all of it."""
        if self._log_batch(run, "params", params):
            return
        if len(params) == 1:
            self._server.warn(
                f"MLflow refused the parameter {params[0].key}, as it does if one changes; the run's folder has it"
            )
            return
        self._log_params(run, params[: len(params) // 2])
        self._log_params(run, params[len(params) // 2 :])

    def _log_batch(self, run: str, kind: str, items: list[Any]) -> bool:
        """Return whether the items were accepted. The client cuts them into requests that MLflow allows."""

        def log() -> bool:
            self._server.client.log_batch(run, **{kind: items}, synchronous=True)
            return True

        return not items or bool(_ignoring("INVALID_PARAMETER_VALUE", log))


def _numbers(event: Event) -> Iterator[tuple[str, float, int | None]]:
    """Yield names, values and steps."""
    values: dict[str, Any] = {}
    step: int | None = None
    if event["event"] == "metrics":
        step = event["step"]
        prefix = f"rank-{event['rank']}/" if event["rank"] else ""
        values = {prefix + name: value for name, value in unpack_metrics(event["values"]).items()}
    elif event["event"] == "usage":
        values = {f"system/rank-{event['rank']}/{name}": event.get(name) for name in RESOURCES}
    elif event["event"] == "result" and event["rank"] == 0:
        values = dict(flatten({"result": event["value"]}))
    elif event["event"] == "trial-ended":
        scores, step = event["values"] or [], event["number"]
        if len(scores) == 1:
            values = {"objective": scores[0]}
        else:
            values = {f"objective_{index}": score for index, score in enumerate(scores)}
    for name, value in values.items():
        if isinstance(value, int | float):
            yield name, _as_float(value), step


def _as_float(value: float) -> float:
    if abs(value) > 1e308:  # `float` raises on an integer that is too large.
        return math.inf if value > 0 else -math.inf
    return float(value)


def _name(name: str) -> str:
    """Return a name that MLflow accepts: few punctuation marks, and nothing that reads as a relative path."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    accepted = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    if len(accepted) <= _LONGEST_NAME:
        return accepted
    suffix = f"-{zlib.crc32(accepted.encode()):08x}"  # Keeps apart the names that differ only after the cut.
    return accepted[: _LONGEST_NAME - len(suffix)] + suffix


def _text(value: str) -> str:
    return value.encode(errors="replace").decode()[:_LONGEST_VALUE]


def _ignoring(code: str, call: Callable[[], Any]) -> Any:
    """Return the call's result, or None if the server answers with this error code."""
    from mlflow.exceptions import MlflowException

    try:
        return call()
    except MlflowException as error:
        if error.error_code != code:
            raise
        return None
