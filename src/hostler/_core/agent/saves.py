"""Wait until none of a worker's processes is saving a file. `integrations/saves.py` is their side."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hostler._core.integrations.saves import NUMBER, SAVING, STATUS_NAME, STOP_EXPECTED
from hostler._core.machine import processes
from hostler._core.machine.loop import Loop

_POLL_SECONDS = 0.05
# How long a process waits for the signal after its save. A launcher such as torchrun has to pass that on first.
_EXPECTED_SECONDS = 0.5
# A process that has saved before may be about to again, and opening a large file to overwrite it takes a while.
_SETTLING_SECONDS = 0.2
# For this long, a file that has been opened for writing and is still empty counts as the start of a save.
_EMPTY_SECONDS = 1.0


class SaveWait:
    """Calls back once no process of a worker is saving: at once, or later on the loop, unless it is cancelled.

    A process that ends a save meanwhile waits for the callback's signal. It has no time limit, since the launcher
    kills the worker when its grace is over.
    """

    def __init__(self, loop: Loop, worker: int, then: Callable[[], None]) -> None:
        self._loop, self._worker, self._then = loop, worker, then
        self._began = time.monotonic()
        self._check()

    def cancel(self) -> None:
        self._loop.cancel(self._check)

    def _check(self) -> None:
        # A list, since every process must learn of the stop.
        if any([self._is_saving(pid) for pid in processes.family_of(self._worker)]):  # noqa: C419
            self._loop.every(_POLL_SECONDS, self._check)
        else:
            self.cancel()
            self._then()

    def _is_saving(self, pid: int) -> bool:
        is_saving, waited = False, time.monotonic() - self._began
        with suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if os.readlink(link).endswith(f":{STATUS_NAME}{pid} (deleted)"):
                        is_saving |= _announce_stop(link) or waited < _SETTLING_SECONDS
                    elif waited < _EMPTY_SECONDS:
                        is_saving |= _was_just_emptied(link)
        return is_saving


def _announce_stop(status: Path) -> bool:
    """Tell a process that a stop is coming, and return whether it is saving."""
    with status.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), NUMBER.pack(time.monotonic() + _EXPECTED_SECONDS), STOP_EXPECTED)
        return bool(NUMBER.unpack(os.pread(file.fileno(), NUMBER.size, SAVING))[0])


def _was_just_emptied(link: Path) -> bool:
    mode = link.lstat().st_mode  # A link in /proc has the permissions that its file was opened with.
    if mode & stat.S_IRUSR or not mode & stat.S_IWUSR:
        return False
    file = link.stat()
    return stat.S_ISREG(file.st_mode) and not file.st_size and time.time() - file.st_mtime < _EMPTY_SECONDS
