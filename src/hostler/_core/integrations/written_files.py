"""Gives a resumed training the files that it had written, after later code has replaced or removed them.

The folds of a cross-validation often save their best weights under one name, and load them after `fit`. A resume passes
over a fold that has ended, and that fold would load the next one's weights. So a training's file is copied into the run
folder before anything but that training changes it. Only the chief does this.
"""

from __future__ import annotations

import fnmatch
import json
import os
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.files import hooks
from hostler._core.files.paths import original_of
from hostler._core.integrations.digests import digest
from hostler._core.integrations.hooking import guarded
from hostler._core.project.paths import is_within
from hostler._core.store.layout import LIBRARY_CHECKPOINTS

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

_MOST_BYTES = 1 << 30  # Of one training's copies. The code may remove its files to make room.

_files: _Files | None = None


def begin_training(runtime: ManagedRuntime, key: str, patterns: Sequence[str], is_resumed: bool) -> None:
    """Count the files that are written from now on as this training's."""
    files = _files_of(runtime)
    if is_resumed:
        files.put_back(key)
    files.writer, files.patterns = key, patterns


def end_training() -> None:
    if _files:
        _files.writer = None


def forget(runtime: ManagedRuntime, paths: Sequence[str]) -> None:
    """Never put these back, since they may be half written."""
    files = _files_of(runtime)
    for path in paths:
        files.note(path, None, None)


def lost(runtime: ManagedRuntime, key: str) -> str | None:
    """Return a file of this training's that has been changed, and of which there is no copy."""
    files = _files_of(runtime)
    changed = (path for path, stamp in files.taken[key].items() if _stamp(path) != stamp)
    return next((path for path in changed if not files.copy_of(key, path).exists()), None)


def _files_of(runtime: ManagedRuntime) -> _Files:
    global _files
    if _files is None:
        _files = _Files(runtime.run_dir() / LIBRARY_CHECKPOINTS)
        hooks.on_change = _files.before_change
    return _files


class _Files:
    """Knows which training has written each file, from a log of JSON lines that all attempts add to."""

    def __init__(self, checkpoints: Path) -> None:
        self.writer: str | None = None
        self.patterns: Sequence[str] = ()
        self.taken = defaultdict[str, dict[str, str]](dict)  # By training: its files that others have changed.
        self._checkpoints, self._folder = os.path.realpath(checkpoints), checkpoints / "written-files"
        self._writers: dict[str, str] = {}
        self._copied = Counter[str]()  # Bytes, by training.
        self._pid, self._lock = os.getpid(), threading.Lock()
        log = self._folder / "log.jsonl"
        for line in log.read_text().split("\n")[:-1] if log.exists() else ():
            self._apply(*json.loads(line))

    def copy_of(self, key: str, path: str) -> Path:
        return self._folder / key / digest(path)

    def put_back(self, key: str) -> None:
        for path, stamp in list(self.taken[key].items()):
            if _stamp(path) != stamp:  # Else it has been moved away and back.
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.copyfile(self.copy_of(key, path), path)
            self.note(path, key, None)
            self.copy_of(key, path).unlink(missing_ok=True)

    def before_change(self, spelled: str, how: str) -> None:
        """The file hooks call this, on any thread. What is appended to or updated is meant to be shared."""
        if how in ("append", "update") or os.getpid() != self._pid or not (self.writer or self._writers):
            return
        with self._lock, guarded("keeping the files that a training has written"):
            path = original_of(os.path.abspath(spelled))
            # A library's checkpoint folder has a fingerprint, and `save_places` moves it.
            is_in_checkpoint = any(fnmatch.fnmatchcase(os.path.dirname(path), each) for each in self.patterns)
            is_other = path.startswith(("/dev/", "/proc/")) or "/.cache/" in path or "/__pycache__/" in path
            is_ours = is_within(os.path.realpath(path), self._checkpoints)
            writer = self.writer if how == "replace" and not (is_in_checkpoint or is_other or is_ours) else None
            if os.path.isdir(_actual(path)):
                for each in [each for each in self._writers if is_within(each, path)]:
                    self._hand_over(each, None)
            elif self._writers.get(path) != writer:
                self._hand_over(path, writer)

    def _hand_over(self, path: str, writer: str | None) -> None:
        earlier, actual = self._writers.get(path), _actual(path)
        stamp = _stamp(actual) if earlier not in (None, self.writer) else None
        if earlier and stamp:
            (copy := self.copy_of(earlier, path)).unlink(missing_ok=True)
            self._copied[earlier] += os.path.getsize(actual)
            if self._copied[earlier] <= _MOST_BYTES:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(actual, copy)
        self.note(path, writer, stamp)

    def note(self, path: str, writer: str | None, stamp: str | None) -> None:
        """Record a file's new writer. With a `stamp`, the one before is to get the file back."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "log.jsonl").open("a") as log:
            log.write(json.dumps([path, writer, stamp]) + "\n")
        self._apply(path, writer, stamp)

    def _apply(self, path: str, writer: str | None, stamp: str | None) -> None:
        if (earlier := self._writers.pop(path, None)) and stamp:
            self.taken[earlier][path] = stamp
        if writer:
            self._writers[path] = writer
            self.taken[writer].pop(path, None)


def _stamp(path: str) -> str | None:
    return f"{os.path.getsize(path)} {os.stat(path).st_mtime_ns}" if os.path.isfile(path) else None


def _actual(path: str) -> str:
    """Return where a file is for this run, which in a trial may be its own copy."""
    if hooks.files is None:
        return path
    place, view = hooks.files.place(path), hooks.files.view
    return place.in_copy or view.without_sightings(view.find, place.path) or ""
