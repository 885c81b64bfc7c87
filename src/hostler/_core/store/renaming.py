"""Keep what a run saves in its folder, if that is renamed while it runs.

Workers and libraries hold the old path, and so the launcher makes that a link until the run has ended.
"""

from __future__ import annotations

import errno
import fcntl
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hostler._core.store.layout import NEW_FOLDER_MARK

_PATIENCE_SECONDS = 5.0  # The launcher looks at its folder several times a second.
_TRIES = 5


class RenameWatch:
    """The launcher's hold on a folder, by which it finds that again under any name."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._has_linked = False
        self._lost_parents: list[Path] = []  # Those that were renamed with it, and that we have made again.

    def link_old_path(self) -> None:
        """If the folder has been renamed, move into it what has appeared at the old path, and make that a link."""
        for _ in range(_TRIES):  # A worker may make the folder again between our two steps.
            with suppress(OSError):
                if (new := self._new_path()) is None:
                    return
                if self._path.is_symlink() and self._has_linked:
                    self._path.unlink()
                elif any(os.path.lexists(self._path / name) for name in ("run.json", NEW_FOLDER_MARK)):
                    return  # Another run has the name now.
                elif self._path.is_dir():
                    _merge(self._path, new)
                self._lost_parents += [each for each in self._path.parents if not each.exists()]
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.symlink_to(new)
                self._has_linked = True
                return

    def close(self) -> None:
        """Leave nothing at the old path."""
        self.link_old_path()
        os.close(self._descriptor)
        with suppress(OSError):
            if self._has_linked and self._path.is_symlink():
                self._path.unlink()
            for parent in self._lost_parents:
                parent.rmdir()

    def _new_path(self) -> Path | None:
        """Return where the folder is, or None if the old path leads there or it has been removed."""
        if self._is_at(self._path):
            return None
        if sys.platform == "darwin":
            name = os.fsdecode(fcntl.fcntl(self._descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
        else:
            name = os.readlink(f"/proc/self/fd/{self._descriptor}")
        return Path(name) if self._is_at(Path(name)) else None

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), path.stat())
        except FileNotFoundError:
            return False


def _merge(stray: Path, folder: Path) -> None:
    """Move a folder's entries into another, as if they had been written there, and remove it."""
    for entry in stray.iterdir():
        if entry.is_dir() and not entry.is_symlink() and (folder / entry.name).is_dir():
            _merge(entry, folder / entry.name)
        else:
            entry.replace(folder / entry.name)
    stray.rmdir()


def wait_for_folder(run_dir: Path) -> None:
    """In a worker: wait until this path leads to the run's folder, which after a rename takes a moment."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (run_dir / "run.json").exists():
        if time.monotonic() > deadline:
            raise FileNotFoundError(errno.ENOENT, "the run's folder has been removed", str(run_dir))
        time.sleep(0.02)


@contextmanager
def pinned(run_dir: Path) -> Iterator[Path]:
    """In a worker: yield a path for this process alone, which leads to the run's folder even if that is renamed."""
    wait_for_folder(run_dir)
    descriptor = os.open(run_dir, os.O_RDONLY | os.O_DIRECTORY)
    own = f"/proc/self/fd/{descriptor}"
    try:
        yield Path(own) if os.path.isdir(own) else run_dir
    except OSError as error:
        if error.filename:
            error.filename = str(error.filename).replace(own, str(run_dir))
        raise
    finally:
        os.close(descriptor)
