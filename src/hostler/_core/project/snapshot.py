"""A snapshot: the copy of a project in a run's folder. Its files are hard links into a store that the root shares."""

from __future__ import annotations

import errno
import json
import os
import shutil
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hostler._core.project.paths import files_below, is_same, name_in_copy, name_of, path_of_copy, suffix_of
from hostler._core.store.files import ignore_in_git, link_or_copy, replace_file, replacing
from hostler._core.store.layout import FILE_STORE, OUTSIDE_CODE

_INDEX = "index.json"
_MOST_INDEXED = 100_000
# A file may be written twice within one tick of the file system's clock, so a stamp that young proves nothing.
_YOUNG_NANOSECONDS = 2_000_000_000


@dataclass(frozen=True)
class Manifest:
    """What is known of a snapshot besides its files. Names count from the project's folder, or are absolute."""

    taken: float = 0.0  # 0 for a snapshot of format 1 that has no manifest.
    top: str = ""  # The project's folder at that time.
    writes_before: int = 0  # The size of the root's list of written files at that time.
    private: list[str] = field(default_factory=list)  # Files that no view may show.
    # Files that lay beside others of their suffix, and were not taken. A name that ends in `/` stands for a folder's.
    left_out: list[str] = field(default_factory=list)
    over_limit: dict[str, list[int]] = field(default_factory=dict)  # Each with its size and time.
    named: list[str] = field(default_factory=list)  # The paths outside the project that arguments name.
    # Paths that arguments name, and of which another host lacks some or all: for their size, or as runs' outputs.
    too_large: list[str] = field(default_factory=list)
    earlier_outputs: list[str] = field(default_factory=list)
    # Files and folders that git does not ignore, and that were left out for their size. Each lies in a folder of the
    # snapshot. Below the top, only the first of each folder is listed.
    unsent: list[str] = field(default_factory=list)

    @staticmethod
    def path_for(snapshot: Path) -> Path:
        return snapshot.with_name(f".{snapshot.name}.json")

    @classmethod
    def read(cls, snapshot: Path) -> Manifest:
        try:
            values = json.loads(cls.path_for(snapshot).read_bytes())
            return cls(**{name: values[name] for name in vars(cls()) if name in values})
        except (OSError, ValueError, TypeError):
            return cls()

    def write(self, snapshot: Path) -> None:
        replace_file(self.path_for(snapshot), json.dumps(vars(self)).encode())


class FileStore:
    """The root's store of snapshot files, each named by its content and mode, and an index that saves reading them.

    A file is in use for as long as a snapshot has a hard link to it. Without hard links, snapshots get copies.
    """

    def __init__(self, root: Path) -> None:
        self._path = root / FILE_STORE
        # By a source's path: its stamp, the stored file's name, and that file's time.
        self._index: dict[str, list[Any]] = {}
        self._has_changed, self._now = False, time.time_ns()
        self._folders: set[str] = set()

    def fill(self, snapshot: Path, files: Mapping[str, os.stat_result], private: set[str], top: str) -> None:
        """Make a snapshot of these files."""
        if not self._path.is_dir():
            self._path.mkdir(mode=0o700, exist_ok=True)
            ignore_in_git(self._path)
        with suppress(OSError, ValueError):
            self._index = json.loads((self._path / _INDEX).read_bytes())
        snapshot.mkdir(exist_ok=True)
        for path, status in files.items():
            copy = f"{snapshot}/{name_in_copy(path, top)}"
            if (folder := copy.rpartition("/")[0]) not in self._folders:
                self._make_folder(folder, path.rpartition("/")[0])
            if stat.S_ISLNK(status.st_mode):
                with suppress(FileNotFoundError):
                    os.symlink(os.readlink(path), copy)
            else:
                self._add(path, status, status.st_mode & (0o700 if path in private else 0o777) | stat.S_IRUSR, copy)
        if self._has_changed:
            index = self._index if len(self._index) < _MOST_INDEXED else {}
            with suppress(PermissionError):
                replace_file(self._path / _INDEX, json.dumps(index).encode())

    def remove_unused(self) -> None:
        with suppress(OSError), os.scandir(self._path) as entries:
            for entry in entries:
                with suppress(OSError):
                    if "-" in entry.name and entry.stat().st_nlink == 1:
                        os.unlink(entry)

    def _make_folder(self, folder: str, source: str) -> None:
        """Make a folder that no more users may enter than may enter its source."""
        if not os.path.isdir(parent := folder.rpartition("/")[0]):
            self._make_folder(parent, source.rpartition("/")[0] or "/")
        with suppress(FileExistsError):
            os.mkdir(folder, (os.stat(source).st_mode if os.path.isdir(source) else 0) & 0o777 | 0o700)
        self._folders.add(folder)

    def _add(self, path: str, status: os.stat_result, mode: int, copy: str) -> None:
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, mode]
        if (known := self._index.get(path)) and known[0] == stamp:
            stored = f"{self._path}/{known[1]}"
            try:
                if os.stat(stored).st_mtime_ns == known[2]:  # Else somebody has edited it in a snapshot.
                    return os.link(stored, copy)
            except OSError:
                pass
        import hashlib

        try:
            data = content_to_keep(path)
        except (FileNotFoundError, PermissionError):
            return None
        name = f"{hashlib.sha256(data).hexdigest()[:32]}-{mode:o}"
        stored = f"{self._path}/{name}"
        with suppress(OSError), open(stored, "rb") as file:
            if file.read() == data:
                os.link(stored, copy)
        if not os.path.exists(copy):
            _write(copy, data, mode, status.st_mtime_ns)
            try:
                with suppress(FileNotFoundError):
                    os.unlink(stored)
                os.link(copy, stored)
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    raise
        if self._now - status.st_ctime_ns > _YOUNG_NANOSECONDS:
            self._index[path], self._has_changed = [stamp, name, os.stat(copy).st_mtime_ns], True
        return None


def content_to_keep(path: str) -> bytes:
    """Return a file's content as a snapshot has it: a defaults file lacks its secrets."""
    if path.endswith(".toml"):
        from hostler._core.options.defaults import DEFAULTS_FILES, copy_without_secrets

        if os.path.basename(path) in DEFAULTS_FILES and (text := copy_without_secrets(Path(path))) is not None:
            return text.encode()
    with open(path, "rb") as file:
        return file.read()


def add_file(path: str, top: str, snapshot: Path, is_private: bool) -> None:
    """Put one more file in a snapshot, in place of the one that it may have."""
    status = os.stat(path)
    with replacing(snapshot / name_in_copy(path, top)) as draft:
        mode = status.st_mode & (0o700 if is_private else 0o777) | stat.S_IRUSR
        _write(str(draft), content_to_keep(path), mode, status.st_mtime_ns)


def _write(path: str, data: bytes, mode: int, time: int) -> None:
    # Private from its first byte on, since its source may be.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
    os.chmod(path, mode)
    os.utime(path, ns=(time, time))


def left_out_beside(files: Mapping[str, object], top: str, most: int) -> list[str]:
    """Return the `left_out` of a manifest. It lets a run tell a file that was added later from one that was there."""
    suffixes: dict[str, set[str]] = {}
    for path in files:
        folder, _, name = path.rpartition("/")
        suffixes.setdefault(folder, set()).add(suffix_of(name))
    names = []
    for folder, own in suffixes.items():
        beside: list[str] = []
        with suppress(OSError), os.scandir(folder or "/") as entries:
            for entry in entries:
                if entry.path not in files and suffix_of(entry.name) in own:
                    beside.append(entry.path)
                    if len(beside) > most:
                        break
        names += [f"{name_of(folder, top)}/"] if len(beside) > most else [name_of(path, top) for path in beside]
    return names


def files_of(snapshot: Path, top: Path) -> dict[Path, Path]:
    """Return a snapshot's files and links, each by the path that it was copied from."""
    return {Path(path): Path(copy) for path, copy in _copies_in(str(snapshot), str(top)).items()}


def changed_between(earlier: Path, later: Path, top: Path) -> list[Path]:
    """Return the files that differ between two snapshots."""
    first, second = _copies_in(str(earlier), str(top)), _copies_in(str(later), str(top))
    return sorted(Path(path) for path in first.keys() | second.keys() if not is_same(first.get(path), second.get(path)))


def _copies_in(snapshot: str, top: str) -> dict[str, str]:
    """Paths are plain text here, since making a `Path` takes longer than comparing two files that are linked."""
    copies = files_below(snapshot) if os.path.isdir(snapshot) else ()
    return {path_of_copy(copy[len(snapshot) + 1 :], top): copy for copy in copies}


def link_snapshot(source: Path, copy: Path) -> None:
    """Give another run the same snapshot."""
    shutil.copytree(source, copy, True, shutil.ignore_patterns("__pycache__"), link_or_copy, dirs_exist_ok=True)


def has_outside_files(snapshot: Path | str) -> bool:
    return os.path.isdir(f"{snapshot}/{OUTSIDE_CODE}")
