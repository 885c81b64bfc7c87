"""Keeps copies of the files that a training has written with its latest checkpoint, and puts them back at a resume.

By then the set-up may have emptied its log, and a later fold or another run may have replaced its best weights. A file
that others may add to, such as a table of results, is put back only if that takes nothing of theirs away. Only the
chief does this.

Each training has a folder with the copies and a list. The list's first line has the files at the checkpoint, and each
later line names one that this run has since replaced or removed.
"""

from __future__ import annotations

import fcntl
import fnmatch
import json
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hostler._core.files import hooks
from hostler._core.files.paths import is_device, original_of
from hostler._core.integrations.digests import digest
from hostler._core.integrations.hooking import guarded
from hostler._core.project.opening import copy_file, opened
from hostler._core.project.paths import is_within, with_parents
from hostler._core.store.files import replace_file, replacing
from hostler._core.store.layout import LIBRARY_CHECKPOINTS, WRITTEN_FILES

_MOST_BYTES = 1 << 30  # Of one training's copies, which bounds the time that they add to a checkpoint.
_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".h5", ".hdf5", ".keras", ".msgpack", ".npy", ".npz")
_LIST = "list.jsonl"

_follower: Follower | None = None


def follower(run_dir: str | Path) -> Follower:
    """Return the process's follower, which sees the changes to files from the first call on."""
    global _follower
    if _follower is None:
        _follower = hooks.unhooked(Follower, Path(run_dir) / LIBRARY_CHECKPOINTS)
        hooks.on_change = _follower.before_change
    return _follower


class _File(NamedTuple):
    """A file as it was at a checkpoint."""

    stamp: str  # Its size and time.
    is_shared: bool  # Others may add to it.
    has_copy: bool


class _Kept:
    """One training's files at its latest checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, _File] = {}
        self.replaced: dict[str, bool] = {}  # Since then. True if by the training itself, which will do so again.
        with suppress(FileNotFoundError):
            files, *replaced = map(json.loads, (folder / _LIST).read_text().split("\n")[:-1])
            self.files, self.replaced = {path: _File(*each) for path, each in files.items()}, dict(replaced)

    def copy_of(self, path: str) -> Path:
        return self.folder / digest((path, self.files[path].stamp))

    def note_replaced(self, path: str, is_by_itself: bool) -> None:
        if path in self.files and self.replaced.get(path) not in (False, is_by_itself):
            self.replaced[path] = is_by_itself
            with (self.folder / _LIST).open("a") as lines:
                lines.write(json.dumps([path, is_by_itself]) + "\n")

    def write(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        lines = (self.files, *self.replaced.items())
        replace_file(self.folder / _LIST, "".join(f"{json.dumps(each)}\n" for each in lines).encode())

    def needs_putting_back(self, path: str) -> bool:
        file, stamp = self.files[path], _stamp(path)
        if not file.has_copy:  # One that something else has removed, as to make room, is not needed to go on.
            is_changed = path in self.replaced or (stamp is not None and not file.is_shared)
            return is_changed and stamp != file.stamp and not self.replaced.get(path)
        if path in self.replaced or stamp is None:
            return True
        return stamp != file.stamp and (not file.is_shared or _is_start_of(_actual(path), self.copy_of(path)))


class Follower:
    """Knows which files the current training writes, and which of any training's this run has replaced."""

    def __init__(self, checkpoints: Path) -> None:
        self._checkpoints, self._folder = os.path.realpath(checkpoints), checkpoints / WRITTEN_FILES
        self._kept = {each.name: _Kept(each) for each in self._folder.glob("*")}
        self._current: _Kept | None = None
        self._patterns: Sequence[str] = ()
        self._written: dict[str, bool] = {}  # By the current training, with whether each is shared.
        self._fresh: set[str] = set()  # Those of them that it has written since its latest checkpoint.
        self._is_resuming = False  # What it writes until its first step, it has written before the checkpoint.
        self._pid, self._lock = os.getpid(), threading.RLock()

    def lost(self, key: str) -> str | None:
        """Return a file that a resume of this training needs, and of which there is no copy."""
        return hooks.unhooked(_lost, self._kept[key]) if key in self._kept else None

    def copied(self) -> list[str]:
        """Return the files of which some training has a copy."""
        return [path for kept in self._kept.values() for path, file in kept.files.items() if file.has_copy]

    def leave_to_chief(self) -> None:
        """In another rank: note no more changes."""
        self._kept.clear()

    def begin(self, key: str, patterns: Sequence[str], is_resumed: bool) -> None:
        """Count the files that are written from now on as this training's."""
        self._current = self._kept.setdefault(key, hooks.unhooked(_Kept, self._folder / key))
        self._patterns, self._written, self._fresh, self._is_resuming = patterns, {}, set(), is_resumed
        hooks.last_read.clear()
        if is_resumed:
            self._put_back(self._current)

    def after_start_hooks(self) -> str | None:
        """Put back what a resumed training's hooks have written again. Return a file for which that is impossible."""
        if not (self._current and self._is_resuming):
            return None
        if not (lost := hooks.unhooked(_lost, self._current)):
            self._put_back(self._current)
        self._is_resuming = False
        return lost

    def end(self) -> None:
        self._current = None
        hooks.last_read.clear()

    def forget(self, path: str) -> None:
        """Leave a file that is about to be removed out of the next checkpoint."""
        self._written.pop(path, None)

    def before_change(self, spelled: str, how: str) -> None:
        """The file hooks call this, on any thread."""
        if os.getpid() != self._pid:
            return
        with self._lock, guarded("keeping the files that a training has written"):
            path = _full(spelled)
            if is_within(path, self._checkpoints):
                return
            is_weights, is_gone = path.lower().endswith(_WEIGHTS), how in ("remove", "move")
            # Code that reads a file and then writes it may be adding its entry to those of other runs.
            if is_gone or (how == "replace" and (is_weights or path not in _paths_last_read())):
                is_folder = os.path.isdir(_actual(path))
                for kept in self._kept.values():
                    for each in [each for each in kept.files if is_within(each, path)] if is_folder else [path]:
                        kept.note_replaced(each, kept is self._current and not self._is_resuming)
                is_shared = not is_weights and _stamp(path) is None
            else:
                is_shared = True
            if self._current and not is_gone and self._is_followed(path):
                self._written[path] = is_shared
                self._fresh.add(path)

    def keep(self) -> None:
        """Copy the current training's files, as they are at a new checkpoint."""
        logs = _flushed_text_files()
        with self._lock:
            if self._current:
                self._written |= {path: True for path in logs.values() if self._is_followed(path)}
                hooks.unhooked(self._keep, self._current, _held_open(logs))

    def _keep(self, kept: _Kept, held_open: set[tuple[int, int]]) -> None:
        found = {each: is_shared for path, is_shared in self._written.items() for each in _files_at(path)}
        found = {path: is_shared for path, is_shared in found.items() if _identity(path) not in held_open}
        if not (found or kept.files):
            return
        stamps = {path: stamp for path in found if (stamp := _stamp(path))}
        kept.files, kept.replaced, room = {}, {}, _MOST_BYTES
        for size, path in sorted((int(stamp.split()[0]), path) for path, stamp in stamps.items()):
            room -= size
            kept.files[path] = _File(stamps[path], found[path], has_copy=room >= 0)
            # Some file systems keep times only to the second.
            if room >= 0 and (path in self._fresh or not kept.copy_of(path).exists()):
                with replacing(kept.copy_of(path)) as draft:
                    copy_file(_actual(path), str(draft))
        kept.write()
        self._fresh.clear()
        for old in set(kept.folder.iterdir()) - {kept.folder / _LIST, *map(kept.copy_of, kept.files)}:
            old.unlink()

    def _put_back(self, kept: _Kept) -> None:
        logs, replaced = _flushed_text_files(), kept.replaced
        held_open = _held_open(logs)
        for path in [path for path, file in kept.files.items() if file.has_copy]:
            if hooks.unhooked(lambda path: kept.needs_putting_back(path) and _identity(path) not in held_open, path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                hooks.unhooked(self.before_change, path, "remove")
                shutil.copyfile(kept.copy_of(path), path)
                os.utime(path, ns=(int(kept.files[path].stamp.split()[1]),) * 2)
                for file in [file for file, its_path in logs.items() if its_path == path]:
                    file.seek(0, os.SEEK_END)
        with self._lock:
            self._written |= {path: file.is_shared for path, file in kept.files.items()}
            kept.replaced = {path: True for path in replaced if replaced[path] and not kept.files[path].has_copy}
            if kept.files:
                hooks.unhooked(kept.write)

    def _is_followed(self, path: str) -> bool:
        # A library's checkpoint folder has a fingerprint, and `save_places` moves it.
        is_in_checkpoint = any(fnmatch.fnmatchcase(os.path.dirname(path), each) for each in self._patterns)
        if is_in_checkpoint or is_device(path) or is_within(path, self._checkpoints) or not hooks.files:
            return False
        view = hooks.files.view
        is_live = hooks.unhooked(view.live.__contains__, path) and not view.live.is_given(path)
        return not is_live and "tfevents" not in path and view.record.temporary.isdisjoint(with_parents(path))


def _lost(kept: _Kept) -> str | None:
    without_copy = (path for path, file in kept.files.items() if not (file.has_copy and kept.copy_of(path).exists()))
    return next(filter(kept.needs_putting_back, without_copy), None)


def _flushed_text_files() -> dict[Any, str]:
    """Return the text files that the code has open for writing, with their paths."""
    found = {}
    for reference, path in list(hooks.text_outputs.values()):
        with suppress(ValueError):  # It is closed, or its buffer has been detached.
            if (file := reference()) is not None and file.seekable():
                file.flush()
                found[file] = original_of(path)
    return found


def _held_open(text_files: dict[Any, str]) -> set[tuple[int, int]]:
    """Return the identities of the other open files. An archive or a database cannot go on from a copy."""
    found = set()
    for descriptor in set(map(int, hooks.unhooked(os.listdir, "/dev/fd"))) - {each.fileno() for each in text_files}:
        with suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                found.add(((status := os.fstat(descriptor)).st_dev, status.st_ino))
    return found


def _paths_last_read() -> list[str]:
    return [_full(os.fsdecode(each)) for each in list(hooks.last_read) if isinstance(each, str | bytes | os.PathLike)]


def _files_at(path: str) -> Iterator[str]:
    """Yield the path, or the files in a folder that has been renamed to it."""
    if not os.path.isdir(actual := _actual(path)):
        yield path
    for folder, _, names in os.walk(actual):
        yield from (f"{path}{folder[len(actual) :]}/{name}" for name in names)


def _is_start_of(path: str, whole: Path) -> bool:
    if not whole.exists() or os.path.getsize(path) > whole.stat().st_size:
        return False
    with opened(path) as file, whole.open("rb") as copy:
        return copy.read(len(content := file.read())) == content


def _stamp(path: str) -> str | None:
    actual = _actual(path)
    return f"{os.path.getsize(actual)} {os.stat(actual).st_mtime_ns}" if os.path.isfile(actual) else None


def _identity(path: str) -> tuple[int, int] | None:
    status = os.stat(actual) if os.path.isfile(actual := _actual(path)) else None
    return status and (status.st_dev, status.st_ino)


def _full(path: str) -> str:
    return original_of(os.path.abspath(path))


def _actual(path: str) -> str:
    """Return where a file is for this run, which in a trial may be its own copy."""
    if hooks.files is None:
        return path
    place, view = hooks.files.place(path), hooks.files.view
    return place.in_copy or view.without_sightings(view.find, place.path) or ""
