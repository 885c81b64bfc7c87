"""The entry point of the process that copies a folder's events to MLflow. `tracker.py` starts it."""

from __future__ import annotations

import logging
import os
import re
import select
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from hostler._core.store.events import EventReader
from hostler._core.store.folder import Folder
from hostler._core.sweep.points import trial_folder
from hostler._core.tracking.mlflow_copies import MlflowRun, MlflowServer
from hostler._core.tracking.tracker import LONGEST_CATCH_UP

_ROUND_SECONDS, _RETRY_SECONDS = 2, 15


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
