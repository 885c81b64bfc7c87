"""One training's files at its latest checkpoint: a folder with their copies and a list.

The list's first line has the files, and each later line names one that this run has since replaced or removed. All
here is to be called without the file hooks.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hostler._core.files import hooks
from hostler._core.integrations.digests import digest
from hostler._core.project.opening import copy_file, opened
from hostler._core.store.files import replace_file, replacing

_MOST_BYTES = 1 << 30  # Of one training's copies, which bounds the time that they add to a checkpoint.
_LIST = "list.jsonl"


class Found(NamedTuple):
    """A file or a symbolic link, as it is now."""

    actual: str  # Where it is for this run, which in a trial may be its own copy.
    status: os.stat_result
    link: str | None

    @property
    def stamp(self) -> str:
        return self.link or f"{self.status.st_size} {self.status.st_mtime_ns}"


class File(NamedTuple):
    """A file or a symbolic link, as it was at the checkpoint."""

    stamp: str
    link: str | None
    has_copy: bool
    is_shared: bool  # Others may add to it.
    is_log: bool  # The code has kept it open.


class Copies:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files: dict[str, File] = {}
        self.replaced: dict[str, bool] = {}  # Since then. True if by the training itself, which will do so again.
        with suppress(FileNotFoundError):
            files, *replaced = map(json.loads, (folder / _LIST).read_text().split("\n")[:-1])
            self.files, self.replaced = {path: File(*each) for path, each in files.items()}, dict(replaced)

    def copy_of(self, path: str) -> Path:
        return self._folder / digest((path, self.files[path].stamp))

    def update(
        self, found: Mapping[str, Found], shared: Collection[str], logs: Collection[str], fresh: Collection[str]
    ) -> None:
        """Have these files at a new checkpoint. `fresh` ones are copied even if their stamps are as before."""
        if not (found or self.files):
            return
        before, room = self.files, _MOST_BYTES
        # One that the code opens anew for each epoch's content is no log, even if it is left open.
        logs, self.files, self.replaced = set(logs) - self.replaced.keys(), {}, {}
        for path, each in sorted(found.items(), key=lambda item: item[1].status.st_size):
            room -= each.status.st_size
            file = self.files[path] = File(each.stamp, each.link, room >= 0, path in shared, path in logs)
            if file.has_copy and not file.link and (path in fresh or file != before.get(path)):
                with replacing(self.copy_of(path)) as draft:
                    copy_file(each.actual, str(draft))
        self._write()
        for path, file in before.items():
            if path not in self.files or self.files[path][:3] != file[:3]:
                (self._folder / digest((path, file.stamp))).unlink(missing_ok=True)

    def note_replaced(self, path: str, is_by_itself: bool) -> None:
        if path in self.files and self.replaced.get(path) not in (False, is_by_itself):
            self.replaced[path] = is_by_itself
            with (self._folder / _LIST).open("a") as lines:
                lines.write(json.dumps([path, is_by_itself]) + "\n")

    def note_put_back(self) -> None:
        self.replaced = {path: True for path, own in self.replaced.items() if own and not self.files[path].has_copy}
        if self.files:
            self._write()

    def _write(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        lines = (self.files, *self.replaced.items())
        replace_file(self._folder / _LIST, "".join(f"{json.dumps(each)}\n" for each in lines).encode())

    def to_put_back(self) -> dict[str, Found | None]:
        """Return the files that a resume needs again, with what is in their places."""
        now = {path: find(path) for path in self.files}
        return {path: found for path, found in now.items() if self._is_needed(path, found)}

    def lost(self) -> str | None:
        """Return one of those of which there is no copy."""
        return next((path for path in self.to_put_back() if not self._can_put_back(path)), None)

    def _can_put_back(self, path: str) -> bool:
        return bool(self.files[path].link) or (self.files[path].has_copy and self.copy_of(path).exists())

    def _is_needed(self, path: str, found: Found | None) -> bool:
        file = self.files[path]
        is_same = found is not None and found.stamp == file.stamp
        if not self._can_put_back(path):  # One that something else has removed, as to make room, is not missed.
            is_changed = path in self.replaced or (found is not None and not file.is_shared)
            return is_changed and not is_same and not self.replaced.get(path)
        if path in self.replaced or found is None:
            return True
        return not is_same and (not file.is_shared or _is_start_of(found, self.copy_of(path)))


def find(path: str) -> Found | None:
    with suppress(OSError):
        status = os.lstat(actual := actual_path(path))
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            return Found(actual, status, os.readlink(actual) if stat.S_ISLNK(status.st_mode) else None)
    return None


def find_all(path: str) -> Iterator[tuple[str, Found]]:
    """Yield the file at a path, or the files in a folder that has been renamed to it."""
    if found := find(path):
        yield path, found
    else:
        with suppress(OSError):
            for name in os.listdir(actual_path(path)):
                yield from find_all(f"{path}/{name}")


def actual_path(path: str) -> str:
    if hooks.files is None:
        return path
    place, view = hooks.files.place(path, follow=False), hooks.files.view
    return place.in_copy or view.without_sightings(view.find, place.path) or ""


def _is_start_of(found: Found, whole: Path) -> bool:
    if found.link or not whole.exists() or found.status.st_size > whole.stat().st_size:
        return False
    with opened(found.actual) as file, whole.open("rb") as copy:
        return copy.read(len(content := file.read())) == content
