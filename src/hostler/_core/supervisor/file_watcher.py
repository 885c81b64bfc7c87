"""Notice that a source file has been saved. Polling works on NFS too, and with editors that save by renaming."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

_SHORTEST_PAUSE = 0.02
_SHARE_OF_A_CORE = 0.02
_SETTLING_SECONDS = 0.01
_REFILLING_SECONDS = 2.0


class _Stamp(NamedTuple):
    modified: int
    size: int
    inode: int


class FileWatcher:
    """Polls files for `--watch`: on the loop while a run goes on, and in `wait` between runs."""

    def __init__(self) -> None:
        self._seen: dict[str, _Stamp | None] = {}
        self.pause = _SHORTEST_PAUSE  # Between two looks; longer for many files.

    def watch(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._seen:
                self._seen[path] = _stamp(path)

    def saved(self) -> str | None:
        """Return a file that has changed since the last `wait`."""
        began = time.thread_time()
        changed = next((path for path, stamp in self._seen.items() if _stamp(path) != stamp), None)
        self.pause = max((time.thread_time() - began) / _SHARE_OF_A_CORE, _SHORTEST_PAUSE)
        return changed

    def wait(self) -> str:
        """Wait for a save, and until the editor has finished it."""
        while not (path := self.saved()):
            time.sleep(self.pause)
        before = self._seen
        while self.saved():
            self._seen = {each: _stamp(each) for each in before}
            # An editor empties a file, or moves it aside, before it writes; on a busy disk the gap is long.
            is_midway = any(new != before[each] and not (new and new.size) for each, new in self._seen.items())
            deadline = time.monotonic() + (_REFILLING_SECONDS if is_midway else 0)
            time.sleep(_SETTLING_SECONDS)
            while time.monotonic() < deadline and not self.saved():
                time.sleep(self.pause)
        return path


def _stamp(path: str) -> _Stamp | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return _Stamp(found.st_mtime_ns, found.st_size, found.st_ino)
