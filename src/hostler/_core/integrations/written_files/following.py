"""Sees which files the current training writes, and which of any training's this run replaces."""

from __future__ import annotations

import fnmatch
import os
import re
import shutil
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.files import hooks
from hostler._core.files.paths import is_device, original_of
from hostler._core.integrations.hooking import guarded, say
from hostler._core.integrations.save_places import full_path
from hostler._core.integrations.written_files.appended import Appended
from hostler._core.integrations.written_files.copies import Copies, Found, actual_path, find_all
from hostler._core.integrations.written_files.open_files import OpenFiles, is_log
from hostler._core.job.target import is_users_code
from hostler._core.project.paths import is_within, with_parents
from hostler._core.store.files import shown_path
from hostler._core.store.layout import LIBRARY_CHECKPOINTS, WRITTEN_FILES

# Nobody adds to these, though code may load one before it saves it again.
_WEIGHTS = (".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".safetensors", ".h5", ".hdf5", ".keras", ".msgpack")
_MOST_FILES, _MOST_NAMES = 1000, 100_000  # To copy, and to remember.
_NUMBERED = re.compile(r"\d[^/]*$")

_follower: Follower | None = None


def follower(run_dir: str | Path) -> Follower:
    """Return the process's follower, which sees the changes to files from the first call on."""
    global _follower
    if _follower is None:
        _follower = hooks.unhooked(Follower, Path(run_dir) / LIBRARY_CHECKPOINTS)
        hooks.on_change, hooks.on_open = _follower.before_change, _follower.after_opening
    return _follower


class Follower:
    """A file is *shared* if the code appends to it, or has read or looked for it before it first wrote it."""

    def __init__(self, checkpoints: Path) -> None:
        self._checkpoints, self._folder = os.path.realpath(checkpoints), checkpoints / WRITTEN_FILES
        self._copies = {each.name: Copies(each) for each in self._folder.glob("*")}
        self._appended = Appended()
        self._asked: set[str] = set()
        self._own = {path for each in self._copies.values() for path, file in each.files.items() if not file.is_shared}
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._current: Copies | None = None  # The rest is about that training.
        self._patterns: Sequence[str] = ()
        self._written: dict[str, bool] = {}  # With whether each is shared.
        self._fresh: set[str] = set()  # Written since the latest checkpoint. Some file systems keep coarse times.
        self._unopened: set[str] = set()  # The logs that it has yet to open again.
        self._is_resuming = False  # What it writes until its first step, it has written before the checkpoint.

    def lost(self, key: str) -> str | None:
        """Return a file that a resume of this training needs, and of which there is no copy."""
        return hooks.unhooked(self._copies[key].lost) if key in self._copies else None

    def copied(self) -> list[str]:
        """Return the files of which some training has a copy."""
        return [path for each in self._copies.values() for path, file in each.files.items() if file.has_copy]

    def leave_to_chief(self) -> None:
        """In another rank: note no more changes."""
        self._copies.clear()

    def begin(self, key: str, patterns: Sequence[str], is_resumed: bool) -> None:
        """Count the files that are written from now on as this training's."""
        for file, path in OpenFiles().log_files.items():  # That flushes what belongs to the training before.
            self.after_opening(file, path)
        hooks.unhooked(self._appended.begin, self._folder / key)
        if key not in self._copies:
            self._copies[key] = hooks.unhooked(Copies, self._folder / key)
        self._current = self._copies[key]
        self._patterns, self._is_resuming = patterns, is_resumed
        self._written, self._fresh, self._unopened = {}, set(), set()
        with self._lock:
            self._take_requests()
        if is_resumed:
            self._put_back(self._current)

    def after_start_hooks(self) -> str | None:
        """Put back what a resumed training's hooks have written again. Return a file for which that is impossible."""
        if not (self._current and self._is_resuming):
            return None
        if not (lost := hooks.unhooked(self._current.lost)):
            self._put_back(self._current)
        logs = {path for path, file in self._current.files.items() if file.is_log and file.has_copy}
        self._unopened, self._is_resuming = logs.difference(OpenFiles().logs), False
        return lost

    def carry_over(self, old: str, new: str) -> None:
        """Give a logger's file, which may have another name in this attempt, its content at the checkpoint."""
        if self._current and old in self._current.files and self._current.files[old].has_copy:
            shutil.copyfile(self._current.copy_of(old), new)

    def forget(self, path: str) -> None:
        """Leave a file that is about to be removed out of the next checkpoint."""
        self._written.pop(path, None)

    def keep(self) -> None:
        """Copy the current training's files, as they are at a new checkpoint."""
        now = OpenFiles()
        with self._lock:
            if self._current:
                self._complete_logs(self._current, now)
                self._written |= {path: True for path in now.logs if self._is_followed(path)}
                hooks.unhooked(self._keep, self._current, now)
                hooks.unhooked(self._appended.note_checkpoint)

    def end(self) -> None:
        with self._lock, guarded("keeping the files that a training has written"):
            if self._current and self._unopened:
                self._complete_logs(self._current, OpenFiles())
        self._current = None

    def before_change(self, spelled: str, how: str) -> None:
        """The file hooks call this, on any thread."""
        if os.getpid() != self._pid:
            return
        with self._lock, guarded("keeping the files that a training has written"):
            path, is_gone = full_path(spelled), how in ("remove", "move")
            self._take_requests()
            if how != "append":
                self._appended.note_replaced(path)
            is_unshared = path in self._own or path not in self._asked or path.lower().endswith(_WEIGHTS)
            if is_own := is_gone or (how == "replace" and is_unshared):
                self._note_replaced(path)
            if (
                self._current
                and not is_gone
                and _has_room(self._written, path, _MOST_FILES)
                and self._is_followed(path)
            ):
                self._written[path] = not is_own
                self._fresh.add(path)

    def after_opening(self, file: Any, path: str) -> None:
        """The file hooks call this for a file that is open for writing."""
        with guarded("keeping track of appended lines"):
            if os.getpid() == self._pid and is_log(file, path) and self._is_followed(path := original_of(path)):
                self._appended.follow(file, path)

    def _take_requests(self) -> None:
        while hooks.requests:
            spelled, source = hooks.requests.popleft()
            if (source is None or is_users_code(source)) and _has_room(self._asked, spelled, _MOST_NAMES):
                self._asked.add(full_path(spelled))

    def _note_replaced(self, path: str) -> None:
        if _has_room(self._own, path, _MOST_NAMES):
            self._own.add(path)
        is_folder = any(each.files for each in self._copies.values()) and os.path.isdir(actual_path(path))
        for copies in self._copies.values():
            for each in [each for each in copies.files if is_within(each, path)] if is_folder else [path]:
                copies.note_replaced(each, copies is self._current and not self._is_resuming)

    def _is_followed(self, path: str) -> bool:
        # A library's checkpoint folder has a fingerprint, and `save_places` moves it.
        is_in_checkpoint = any(fnmatch.fnmatchcase(os.path.dirname(path), each) for each in self._patterns)
        if is_in_checkpoint or is_device(path) or is_within(path, self._checkpoints) or not hooks.files:
            return False
        view = hooks.files.view
        is_live = hooks.unhooked(view.live.__contains__, path) and not view.live.is_given(path)
        return not is_live and "tfevents" not in path and view.record.temporary.isdisjoint(with_parents(path))

    def _keep(self, copies: Copies, now: OpenFiles) -> None:
        found, shared = dict[str, Found](), set[str]()
        for top, is_shared in list(self._written.items()):
            if not (files := dict(find_all(top))):
                del self._written[top]
            found |= {path: each for path, each in files.items() if path == top or self._is_followed(path)}
            shared |= {top} if is_shared else set()
        found = {path: each for path, each in found.items() if not now.is_other(each.status)}
        copies.update(found, shared, self._unopened.union(now.logs), self._fresh)
        self._fresh.clear()

    def _put_back(self, copies: Copies) -> None:
        now = OpenFiles()
        for path, found in hooks.unhooked(copies.to_put_back).items():
            if found and now.is_other(found.status):
                continue
            file = copies.files[path]
            if found and not file.is_shared and path not in copies.replaced:
                say(f"something else has replaced {shown_path(path)}; it is put back as this run had written it")
            hooks.unhooked(self._note_replaced, path)
            if found and path not in now.logs:  # It may be a link to another file, which must stay as it is.
                os.unlink(path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if file.link:
                with suppress(FileExistsError):  # A folder has taken its place.
                    os.symlink(file.link, path)
            else:
                shutil.copy2(copies.copy_of(path), path)
                now.go_to_end(path)
        with self._lock:
            self._written |= {path: file.is_shared for path, file in copies.files.items()}
            self._own -= {path for path, file in copies.files.items() if file.is_shared}
            hooks.unhooked(copies.note_put_back)

    def _complete_logs(self, copies: Copies, now: OpenFiles) -> None:
        """Give its earlier lines to each log that the code has begun anew at its first line after the resume."""
        for path in self._unopened.intersection(copies.replaced):
            self._unopened.remove(path)
            if os.path.isfile(path):
                now.prepend(path, copies.copy_of(path))
                copies.replaced.pop(path)


def _has_room(paths: Collection[str], path: str, most: int) -> bool:
    """Beyond `most`, a file with a number in its name is taken for one of many samples."""
    return len(paths) < most or path in paths or not _NUMBERED.search(path)
