"""Saves that go on after their call has returned. Each is finished before the next begins, and before the exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

_POLL_SECONDS = 0.001
_THREAD_NAME = "hostler-save"


@dataclass(eq=False)
class _Save:
    """A save that was begun in the background."""

    needs_other_ranks: bool
    pid: int
    thread: threading.Thread | None = None
    is_done: bool = False
    error: BaseException | None = None


# No lock guards it, since a signal's handler or a forked child may come while one is held.
_saves: list[_Save] = []


def start(work: Callable[[], object], needs_other_ranks: bool = False) -> None:
    """Do the rest of a save on a thread."""

    def run() -> None:
        try:
            work()
        except BaseException as error:
            save.error = error
        save.is_done = True

    save = _Save(needs_other_ranks, os.getpid())
    save.thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=False)
    atexit.unregister(_finish_at_exit)
    atexit.register(_finish_at_exit)
    save.thread.start()
    _saves.append(save)


def is_saving_thread() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def finish(*, after_failure: bool = False) -> None:
    """Wait for this process's saves, and raise the error of one that has failed.

    After a failure, a save that needs the other ranks is not waited for, since they may never come.
    """
    for save in list(_saves):
        is_own = save.pid == os.getpid() and save.thread is not threading.current_thread()
        if not is_own or (after_failure and save.needs_other_ranks):
            continue
        while not save.is_done:
            time.sleep(_POLL_SECONDS)
        with suppress(ValueError):  # Another thread has taken it, and raises its error.
            _saves.remove(save)
        if error := save.error:
            save.error = None
            raise error


def _finish_at_exit() -> None:
    """Fail a process whose last save has failed. A worker has done so already, with a better report."""
    try:
        finish(after_failure=True)
        finish()
    except Exception as error:
        traceback.print_exception(error)
        sys.last_value = error
        # An exit handler has no other way to change the status.
        atexit.unregister(_finish_at_exit)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(1)
