"""What driving a run and driving a sweep have in common, and the `Outcome` that either ends with."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hostler._core.cluster.event_loop import EventLoop, Timer
from hostler._core.cluster.failures import Failure
from hostler._core.protocol.endings import MOVED_FOLDER, STOP_COMMAND, TIME_LIMIT, Stop
from hostler._core.protocol.events import EndedEvent, EndStatus, Event, Status
from hostler._core.protocol.findings import Finding
from hostler._core.store.events import EventWriter, ended_event
from hostler._core.store.files import RequestFile, size_of
from hostler._core.store.folder import Folder
from hostler._core.store.renaming import RenameWatch

_POLL_SECONDS = 0.25
_NOTICEABLE_SECONDS = 0.5


class Controller(ABC):
    """Drives one folder from its `launched` event to its `ended` event, on the loop.

    `Supervisor` is the controller of a run or a trial, and `SweepLoop` that of a sweep. This base writes
    the events, keeps the time limit, and looks for a stop request. Its caller holds the folder's lock.
    """

    def __init__(self, loop: EventLoop, folder: Folder) -> None:
        self.loop, self.folder = loop, folder
        self.outcome = Outcome()  # Replaced when it ends.
        self.stop_request: Stop | None = None  # The one that it is stopping for.
        self.is_launched = False  # It has its first devices.
        # Tells whether files are still to be copied back at the end. The caller then calls `record_ending`, after that.
        self.has_files_elsewhere: Callable[[], bool] = lambda: False
        self.on_finding: Callable[[Finding], None] = lambda finding: None  # While it runs.
        self._watches_its_place = True  # A trial leaves that to its sweep.
        self._events: EventWriter | None = None
        self._renames: RenameWatch | None = None
        self._timers: dict[str, Timer] = {}
        self._stop_file = RequestFile(folder.stop_request)

    @property
    def has_ended(self) -> bool:
        return self.outcome.status != "running"

    @property
    def is_stopping(self) -> bool:
        return self.stop_request is not None

    def start(self) -> None:
        self._events = EventWriter(self.folder.events)
        if self._watches_its_place:
            self._renames = RenameWatch(self.folder.outermost.path)
        self._set_timer("poll", 0, self._poll)
        self._wait_to_begin()

    def once_in_charge(self, callback: Callable[[], object]) -> None:
        """Call back when this launcher is to do what only one may do for the folder. Most are its only one."""
        callback()

    def note_waiting(self, reason: str) -> None:
        """Make the folder pending until the next event. The user is told if that takes a while."""
        self._record({"event": "waiting", "reason": reason})
        self._set_timer("waiting", _NOTICEABLE_SECONDS, partial(self._say, f"{self.folder.name} waits for {reason}"))

    def record_ending(self, outcome: Outcome) -> Outcome:
        """Write the `ended` event, unless that has been done, and return the outcome as it then stands."""
        try:
            if self._events:
                self._events.write(outcome.event())
        except OSError:
            outcome = replace(outcome, is_recorded=False)
        self._close()
        return outcome

    @abstractmethod
    def stop(self, request: Stop) -> None:
        """End gracefully."""

    @abstractmethod
    def kill(self) -> None:
        """End now."""

    @abstractmethod
    def send_signal(self, name: str) -> None:
        """Pass a signal on to the workers."""

    def _wait_to_begin(self) -> None:
        """Call `_launch`, now or when there are devices."""
        self._launch()

    def _launch(self) -> None:
        self.is_launched = True
        self._record({"event": "launched", "host": os.uname().nodename, "pid": os.getpid()})
        self._begin()

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _say(self, text: str) -> None: ...

    @abstractmethod
    def _on_write_error(self, error: OSError) -> None:
        """An event could not be written."""

    def _poll(self) -> None:
        self._set_timer("poll", _POLL_SECONDS, self._poll)
        # A file, since `hostler stop` may be given on another host, and a process id may have been reused.
        if self._stop_file.exists():
            self.stop(STOP_COMMAND)
            if size_of(self.folder.stop_request):
                self.kill()
        if self._events and self._renames and not self._events.is_at(self.folder.events):
            self._renames.link_old_path()
            self.stop(MOVED_FOLDER)

    def _start_time_limit(self, seconds: float | None) -> None:
        """Start the timer, unless it has been started before."""
        if seconds is not None and "limit" not in self._timers:
            self._set_timer("limit", seconds, partial(self.stop, TIME_LIMIT))

    def _set_timer(self, name: str, seconds: float, callback: Callable[[], object]) -> None:
        """Call back later, unless this has ended by then."""
        self._timers[name] = self.loop.call_later(seconds, callback)

    def _record(self, event: Event) -> None:
        if self._events is None:  # Background work that was given up on has finished after all.
            return
        if timer := self._timers.pop("waiting", None):
            timer.cancel()
        is_metrics = event["event"] == "metrics"
        if is_metrics and not self._events.unwritten:
            self.loop.post(self._flush)  # One write serves all the metrics that have arrived with these.
        try:
            self._on_recorded(self._events.write(event, may_wait=is_metrics))
        except OSError as error:
            self._on_write_error(error)

    def _flush(self) -> None:
        try:
            if self._events:
                self._events.flush()
        except OSError as error:
            self._on_write_error(error)

    def _on_recorded(self, event: Event) -> None:  # noqa: B027  Only a run has a use for it.
        """An event has been recorded. Metrics reach the file only at the next `_flush`."""

    def _finish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        if self.has_files_elsewhere():
            self._cancel_timers()
        else:
            self._record(outcome.event())
            self._close()
        with suppress(OSError):
            self.folder.stop_request.unlink()

    def _cancel_timers(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def _close(self) -> None:
        self._cancel_timers()
        self._flush()
        if self._events:
            self._events.close()
            self._events = None
        if self._renames:
            self._renames.close()
            self._renames = None


@dataclass(frozen=True)
class Outcome:
    """What a launch returns. Its status is `running` if another process has the run, and `pending` if requeued."""

    status: Status = "running"
    stop: Stop | None = None
    failure: Failure | None = None
    has_begun: bool = False  # The target got its arguments, and was called.
    result: Any = None  # The chief's, as JSON.
    scores: Sequence[float | None] = ()  # The numbers in the chief's result.
    seconds: float = 0.0
    signals: Sequence[int] = ()  # Those that asked the launcher to end, including any that came after the run's end.
    pickled_result: bytes = b""
    is_recorded: bool = True  # False if the folder lacks something, as when its disk was full.

    @property
    def exit_status(self) -> int:
        if self.failure:
            return 2 if self.failure.usage else 1
        if self.status == "lost":
            return 1
        if not self.stop:
            return 0 if self.is_recorded else 1  # A script must not go on to read results that are not there.
        return self.stop.exit_status or (128 + self.signals[0] if self.signals else 0)

    def event(self) -> EndedEvent:
        """Return the event that records this ending."""
        assert self.status not in ("pending", "running", "lost")
        event = ended_event(self.status, self.stop.reason if self.stop else None)
        if self.failure:
            event["error"], event["usage"] = self.failure.to_json(), self.failure.usage
        return event


def end_status(stop: Stop | None, failure: Failure | None) -> EndStatus:
    if failure:
        return "failed"
    return stop.status if stop else "succeeded"
