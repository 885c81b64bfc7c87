"""The work on a run folder that is left when its workers have ended."""

from __future__ import annotations

import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hostler._core.cluster.event_loop import EventLoop, TaskQueue
from hostler._core.cluster.failures import Failure
from hostler._core.protocol.endings import Stop
from hostler._core.workload.controller import Outcome

if TYPE_CHECKING:
    from hostler._core.sync.mirror import Mirror

# Most clean-ups are over within this, and so need no message and are not cut short.
_BRIEF_SECONDS = 0.5


class Cleanup:
    """Waits for a folder's queued writes, then copies files back from the hosts, while the loop goes on.

    A stop does not cut it short, since results would be lost: it only tells the user what is waited for.
    A kill, which is a second Ctrl-C, gives it up. All methods but `_copy` run on the loop.
    """

    def __init__(
        self,
        loop: EventLoop,
        disk: TaskQueue,
        copies: Sequence[Mirror],
        say: Callable[[str], None],
        on_end: Callable[[], None] = lambda: None,
        keeps_files_on_hosts: bool = False,
    ) -> None:
        self.failure: Failure | None = None  # Of the first copy that failed. Read it after the end.
        self._stop: Stop | None = None
        self._keeps_files = keeps_files_on_hosts
        self.has_ended = False
        self.is_stopping = False
        self._loop, self._disk, self._say, self._on_end = loop, disk, say, on_end
        self._copies = deque(copies)  # Those that are not done yet.
        self._cancelled = threading.Event()

    @property
    def was_given_up(self) -> bool:
        return self._cancelled.is_set()

    def start(self, first: Callable[[], None] | None = None, last: Callable[[], None] | None = None) -> None:
        """`first` and `last` are other work for the same thread, before and after the copies."""
        if first or self._copies or not self._disk.is_idle:
            self._disk.submit(partial(self._copy, first, last), lambda _: self._end())
        else:
            self._loop.post(self._end)  # Behind whatever the last task has posted.

    def stop(self, request: Stop) -> None:
        if not self.is_stopping:
            self.is_stopping, self._stop = True, request
            self._loop.call_later(_BRIEF_SECONDS, self._explain_wait)

    def kill(self) -> None:
        self._loop.call_later(_BRIEF_SECONDS, self._give_up)

    def send_signal(self, name: str) -> None:
        """There is no worker left to pass it to."""

    def judge(self, outcome: Outcome) -> Outcome:
        """Return what becomes of a success, now that its files have been copied back, or have not."""
        if self.failure:
            return replace(outcome, status="failed", failure=self.failure)
        if self.was_given_up:
            return replace(outcome, status="stopped", stop=self._stop or Stop.by_signal(signal.SIGINT))
        return outcome

    def _copy(self, first: Callable[[], None] | None, last: Callable[[], None] | None) -> None:
        if first and not self.was_given_up:
            first()
        while self._copies and not self.was_given_up:
            copy = self._copies[0]
            try:
                copy.finish(self._cancelled, self._keeps_files)
            except OSError as error:
                if not self.was_given_up:
                    kind = "HostLost" if isinstance(error, ConnectionError) else "OSError"
                    failure = Failure(None, kind, copy.left_behind(error), explained=True, details={"host": copy.host})
                    self.failure = self.failure or failure
                    self._loop.post(partial(self._say, f"note: {copy.left_behind(error)}"))
            self._copies.popleft()
        if last and not self.was_given_up:
            last()

    def _explain_wait(self) -> None:
        if not self.has_ended:
            self._say("the workers have ended, and their files are still being saved; Ctrl-C gives that up")

    def _give_up(self) -> None:
        if not self.has_ended:
            unfinished = self._copies.copy()
            self._cancelled.set()
            for copy in unfinished:
                self._say(f"note: {copy.left_behind('the copy was given up')}")
            self._end()

    def _end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._on_end()
