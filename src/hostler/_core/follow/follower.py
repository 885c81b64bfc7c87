"""Follow a submitted job from the command that submitted it."""

from __future__ import annotations

import signal
from functools import partial

from hostler._core.cluster.agent_connection import Agents
from hostler._core.cluster.event_loop import EventLoop
from hostler._core.cluster.failures import Failure
from hostler._core.errors import UsageError
from hostler._core.follow import polling
from hostler._core.protocol.endings import CLOSED_OUTPUT, STOP_COMMAND, TIME_LIMIT, Stop
from hostler._core.store.events import last_event
from hostler._core.store.folder import Folder
from hostler._core.store.submission import LauncherLogTail, read_submission, with_own_log
from hostler._core.workload.console import Console
from hostler._core.workload.controller import Outcome
from hostler._core.workload.signals import Signals

_LOOK_SECONDS = 0.1


class Follower:
    """Stands in for a submitted launcher: it shows what that prints, passes on Ctrl-C, and ends as that does.

    It reads only the run folder, on a loop of its own, while a thread polls the scheduler. Make it before
    the job is submitted, since it skips the output that is there already.
    """

    def __init__(self, folder: Folder, console: Console) -> None:
        self._folder, self._console = folder, console
        self._tail = LauncherLogTail(folder)
        self._loop = EventLoop()
        self._stop: Stop | None = None
        self._shown_reason = ""

    def follow(self, announcement: str) -> Outcome:
        self._console.on_closed = partial(self._loop.post, partial(self.stop, CLOSED_OUTPUT))
        signals = Signals(Agents(self._loop), self)
        with signals.catching(), polling.polling_scheduler(self._folder, self._warn):
            self._console.say(announcement)
            self._look()
            self._loop.run_until(lambda: not self._folder.submission_file.exists())
        self._show_output()
        self._console.end_line()
        return self._outcome(tuple(signals.received))

    @property
    def is_stopping(self) -> bool:
        return self._stop is not None

    def stop(self, request: Stop) -> None:
        # The job outlives a closed terminal, and under `--via` all that a laptop does as it shuts down.
        submission = read_submission(self._folder)
        if request.signal == signal.SIGHUP or (submission and submission.via and request.signal != signal.SIGINT):
            raise SystemExit(request.exit_status)
        if not self.is_stopping:
            self._stop = request
            self._folder.request_stop()
            self._console.say(f"stopping, by {request.reason}; Ctrl-C cancels the job")

    def kill(self) -> None:
        try:
            polling.cancel(self._folder)
        except UsageError as error:
            self._console.say(f"the job may still be queued: {error}")
            raise KeyboardInterrupt from None

    def send_signal(self, name: str) -> None:
        """Do nothing: the scheduler's own tools signal its jobs."""

    def _warn(self, problem: str) -> None:
        self._loop.post(partial(self._console.say, f"warning: {self._folder.name} is out of reach: {problem}"))

    def _look(self) -> None:
        self._loop.call_later(_LOOK_SECONDS, self._look)
        self._show_output()
        submission = read_submission(self._folder)
        if submission and submission.reason and submission.reason != self._shown_reason:
            self._shown_reason = submission.reason
            self._console.say(f"{self._folder.name} is {submission.phase}: {submission.reason}")

    def _show_output(self) -> None:
        for stream, data in self._tail.new_output():
            self._console.write(stream, data)

    def _outcome(self, signals: tuple[int, ...]) -> Outcome:
        ending = last_event(self._folder.events)
        if ending is None or ending["event"] != "ended":
            return Outcome("lost", has_begun=True, signals=signals)
        failure = stop = None
        if error := with_own_log(self._folder, ending.get("error")):
            failure = Failure.from_json(error, usage=ending.get("usage", False))
        elif ending["status"] == "stopped":
            stop = self._stop or (TIME_LIMIT if ending.get("reason") == TIME_LIMIT.reason else STOP_COMMAND)
        return Outcome(ending["status"], stop, failure, has_begun=True, signals=signals)
