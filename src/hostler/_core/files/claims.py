"""Which trial of a sweep has written which path. The state is a folder, since trials on many hosts share it."""

from __future__ import annotations

import fcntl
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from hostler._core.project.paths import name_of, with_parents

SOME_TRIAL = "?"  # The owner of a file that any of several trials may have written.
EVERY_TRIAL = "*"  # The owner of a file that trials append to.

# `contested`: a second trial has written it. `input`: it is one, whatever its time. `named`: a folder that
# a shell script makes, which may have been there before. `joined`: a trial has appended to it without beginning it.
Mark = Literal["contested", "input", "named", "joined"]


class Claims:
    """The first trial to write a new path claims it, and writes in place. Any other gets a copy of its own.

    A claimed file is an input, such as a download, if its owner had read it or a later file of its own before it
    began to train. Anything else is a result, which no other trial may use.
    """

    def __init__(self, folder: str, top: str, trial: str, is_continued: bool = False) -> None:
        self._folder, self._top, self.trial = folder, top, trial
        self._has_trained = is_continued  # What it reads back in a later attempt may be its own checkpoint.

    def owner(self, path: str) -> str | None:
        try:
            return os.readlink(self._entry(path))
        except OSError:
            return None

    def is_anothers(self, path: str) -> bool:
        return self.owner(path) not in (None, self.trial, EVERY_TRIAL)

    def claim(self, path: str, owner: str | None = None) -> bool:
        """Return whether the path is this trial's now. A link is made whole or not at all, also on NFS."""
        entry = self._entry(path)
        os.makedirs(os.path.dirname(entry), exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(owner or self.trial, entry)
        return self.owner(path) == self.trial

    def release(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._entry(path))

    def share(self, path: str) -> None:
        """Give a file, and the folders that trials have made for it, to all."""
        for each in with_parents(path):
            if (owner := self.owner(each)) is None and each != path:
                return
            if owner != EVERY_TRIAL:
                self.release(each)
                self.claim(each, EVERY_TRIAL)

    def names_in(self, folder: str) -> list[str]:
        try:
            return os.listdir(f"{self._folder}/{_key(name_of(folder, self._top))}")
        except OSError:
            return []

    def folder_of_locks(self, path: str, kind: str) -> str:
        """Return where trials list their locked copies of a path. `flock` and `lockf` are kinds that do not meet."""
        return f"{self._folder}/{kind}-{_key(name_of(path, self._top))}"

    def note_replacing(self, path: str) -> float:
        """This trial replaces a shared file. Return when another last did, or 0."""
        prefix = f"replaced-{_key(name_of(path, self._top))}"
        os.makedirs(f"{self._folder}/{prefix}", exist_ok=True)
        self._set(f"{prefix}/{self.trial}")
        with os.scandir(f"{self._folder}/{prefix}") as entries:
            return max((each.stat().st_mtime for each in entries if each.name != self.trial), default=0)

    def mark(self, path: str, mark: Mark) -> None:
        self._set(f"{mark}-{_key(name_of(path, self._top))}")

    def is_marked(self, path: str, mark: Mark) -> bool:
        return self._is_set(f"{mark}-{_key(name_of(path, self._top))}")

    def mark_as_result(self, path: str) -> None:
        """From now on no path is an input that differs from this one only in its numbers, as checkpoints do."""
        for each in with_parents(path):
            if each == path or (self.is_anothers(each) and re.search(r"\d", os.path.basename(each))):
                self._set(f"result-{_key(self.pattern_of(each))}")

    def is_result(self, path: str) -> bool:
        return self._is_set(f"result-{_key(self.pattern_of(path))}")

    def pattern_of(self, path: str) -> str:
        return re.sub(r"\d+", "0", name_of(path, self._top))

    def separate(self) -> None:
        """A trial has met another's results, so from now on trials see only each other's inputs."""
        self._set("separate")

    def share_nothing(self) -> None:
        """A trial has had to run again twice, so from now on no file counts as an input."""
        self._set("no-inputs")

    def shares_inputs(self) -> bool:
        return not self._is_set("no-inputs")

    def are_separate(self) -> bool:
        return self._is_set("separate")

    def note_unseen(self, path: str) -> None:
        """Native code of this trial has written the file, and so may that of another."""
        self._set(f"unseen-{_key(name_of(path, self._top))}")

    def has_changed_unseen(self, path: str) -> bool:
        try:
            return os.stat(f"{self._folder}/unseen-{_key(name_of(path, self._top))}").st_mtime <= os.stat(path).st_mtime
        except OSError:
            return False

    def note_training(self) -> None:
        """This trial has logged a metric or saved a model, so what it writes from now on is no input."""
        self._has_trained = True
        if os.path.isdir(self._folder):  # Else no trial has written anything.
            self._set(f"trains-{self.trial}")

    def note_reading_back(self, time: float) -> None:
        """This trial reads a file that it wrote at this time."""
        self._has_trained = self._has_trained or self._is_set(f"trains-{self.trial}")
        if not self._has_trained and time > self._prepared_at(self.trial):
            self._set(f"prepared-{self.trial}")

    def is_input(self, path: str) -> bool:
        if self.is_result(path) or not self.shares_inputs():
            return False
        try:
            time = os.lstat(self._entry(path) if os.path.isdir(path) else path).st_mtime
        except OSError:
            return False
        return time <= self._prepared_at(self.owner(path) or "") or self.is_marked(path, "input")

    def _prepared_at(self, trial: str) -> float:
        try:
            return os.stat(f"{self._folder}/prepared-{trial}").st_mtime
        except OSError:
            return -1.0

    def _entry(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        return f"{self._folder}/{_key(name_of(folder, self._top))}/{name}"

    def _set(self, name: str) -> None:
        os.makedirs(self._folder, exist_ok=True)
        with open(f"{self._folder}/{name}", "wb"):
            os.utime(f"{self._folder}/{name}")

    def _is_set(self, name: str) -> bool:
        return os.access(f"{self._folder}/{name}", os.F_OK)


@contextmanager
def one_at_a_time(name: str) -> Iterator[None]:
    """Exclude the other trials from a short block. `name` is one of `Claims.folder_of_locks`."""
    os.makedirs(os.path.dirname(name), exist_ok=True)
    with opened_to_lock(f"{name}.lock", os.O_RDWR | os.O_CREAT) as descriptor:
        with suppress(OSError):  # The file system of the runs has no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def opened_to_lock(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        with suppress(OSError):  # Closing is not enough if another thread has forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@functools.lru_cache(maxsize=4096)
def _key(name: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(name)).hexdigest()[:20]
