"""Waiting with no host held: for the runs of `--after`, and for hosts that cannot be reached.

Each reason to wait is a function here that gives `_Wait` a text and a check. A state in `states.py` calls it.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from hostler._core.cluster.agent_connection import Agents
from hostler._core.cluster.event_loop import EventLoop
from hostler._core.cluster.failures import Failure
from hostler._core.errors import UsageError
from hostler._core.protocol.endings import MOVED_FOLDER, Stop
from hostler._core.store.folder import Folder, find_in_any_root
from hostler._core.store.state import final_status
from hostler._core.workload.console import Console
from hostler._core.workload.controller import Controller, Outcome
from hostler._core.workload.signals import Signals

_LOOK_SECONDS = 0.2

# Says whether the wait is over, or why the run cannot start at all.
Check = Callable[[], bool | Failure]


def runs_text(names: Sequence[str]) -> str:
    return f"{' and '.join(names)} to succeed"


def wait_for_runs(folder: Folder, names: Sequence[str], console: Console) -> Outcome | None:
    """Return None once all have succeeded, or else the outcome that the folder has ended with."""
    from hostler._core.follow.polling import polling_scheduler

    root = folder.outermost.path.parent
    with ExitStack() as polling:
        others = [_predecessor(root, name) for name in names]
        for other in others:
            polling.enter_context(polling_scheduler(other))

        def check() -> bool | Failure:
            statuses = {other.name: final_status(other) if other.exists() else "removed" for other in others}
            for name, status in statuses.items():
                if status not in (None, "succeeded"):
                    ending = "has failed" if status == "failed" else f"was {status}"
                    return Failure(None, "NotStarted", f"it was to start after {name}, which {ending}", explained=True)
            return None not in statuses.values()

        return _Wait(folder, console, runs_text(names), check).run()


def pause(folder: Folder, reason: str, seconds: float, console: Console) -> Outcome | None:
    """Return None after this long, or the outcome if the folder has been stopped meanwhile."""
    end = time.monotonic() + seconds
    return _Wait(folder, console, reason, lambda: time.monotonic() >= end).run()


def _predecessor(root: Path, name: str) -> Folder:
    try:
        return find_in_any_root(root, name)
    except UsageError:
        return Folder(root / name, name)


class _Wait(Controller):
    """Keeps a folder pending, and ends it at a stop request or a signal."""

    def __init__(self, folder: Folder, console: Console, reason: str, check: Check) -> None:
        super().__init__(EventLoop(), folder)
        self._console, self._reason, self._check = console, reason, check
        self._is_over = False

    def run(self) -> Outcome | None:
        if not self.folder.exists():
            return Outcome("stopped", MOVED_FOLDER)
        if self._check() is True and not self.folder.stop_request.exists():
            return None
        signals = Signals(Agents(self.loop), self)
        with signals.catching():
            self.start()
            self.loop.run_until(lambda: self.has_ended or self._is_over)
        if signals.received:  # It may have come as the wait ended.
            self.stop(Stop.by_signal(signals.received[0]))
        self._close()
        return dataclasses.replace(self.outcome, signals=tuple(signals.received)) if self.has_ended else None

    def stop(self, request: Stop) -> None:
        if not self.has_ended:
            self._finish(Outcome("stopped", request))

    def kill(self) -> None:
        pass

    def send_signal(self, name: str) -> None:
        pass

    def _wait_to_begin(self) -> None:
        if not self.folder.stop_request.exists():
            self.note_waiting(self._reason)
        self._set_timer("look", 0, self._begin)

    def _begin(self) -> None:
        if isinstance(answer := self._check(), Failure):
            self._finish(Outcome("failed", failure=answer))
        self._is_over = answer is True
        self._set_timer("look", _LOOK_SECONDS, self._begin)

    def _say(self, text: str) -> None:
        self._console.say(text)

    def _on_write_error(self, error: OSError) -> None:
        pass  # The launch that follows meets the same error, and reports it.
