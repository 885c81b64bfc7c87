"""Notice that a project's files differ from their snapshot, where a job must read them as they are."""

from __future__ import annotations

import filecmp
import os
import threading
from collections.abc import Callable
from pathlib import Path


class ChangeWatch:
    """Compares files with their copies. Several threads may call it; each call costs a `stat` for each file."""

    def __init__(self, top: Path, snapshot: Path, is_watched: Callable[[Path], bool]) -> None:
        self._top, self._snapshot, self._is_watched = top, snapshot, is_watched
        self._lock = threading.Lock()
        self._known: dict[Path, tuple[object, bool]] | None = None  # Each file's stamp, and whether it differed then.

    def changed(self) -> list[str]:
        """Return the names of the watched files that have been edited or deleted."""
        with self._lock:
            if self._known is None:
                names = (Path(folder, name) for folder, _, names in os.walk(self._snapshot) for name in names)
                names = (name.relative_to(self._snapshot) for name in names if "__pycache__" not in name.parts)
                self._known = {name: ((), False) for name in names if self._is_watched(name)}
            for name, (stamp, _) in self._known.items():
                if (new_stamp := _stamp(self._top / name)) != stamp:
                    self._known[name] = new_stamp, not _is_same(self._top / name, self._snapshot / name)
            return sorted(str(name) for name, (_, differs) in self._known.items() if differs)


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _is_same(first: Path, second: Path) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False
