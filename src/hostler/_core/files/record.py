"""What runs have read and written, in files of JSON lines that their processes append to."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hostler._core.files.fingerprints import Fingerprint, FolderPrint
from hostler._core.project.paths import is_within, name_of, path_of, with_parents
from hostler._core.store.layout import FILE_RECORDS, WRITTEN_FILES


class FileRecord:
    """One run's record, over all of its attempts. Each node appends to a file of its own, as NFS requires.

    A line is a list: its kind, a path as `_stored` gives it, and more values.
    """

    def __init__(self, run_dir: str, top: str, node: int = 0) -> None:
        self._folder, self._top, self._node = f"{run_dir}/{FILE_RECORDS}", top, node
        self._run_dir, self._offsets = run_dir, dict[str, int]()
        self.data: dict[str, Fingerprint] = {}  # All keys are absolute paths.
        self.data_folders: dict[str, FolderPrint] = {}
        self.inputs_written: dict[str, Fingerprint] = {}  # Data that the run has then written over.
        self.written: dict[str, float] = {}  # Written, renamed or removed in place, with when the attempt began.
        self.appended: dict[str, bool] = {}  # With whether the run began the file.
        self.folders: dict[str, bool] = {}  # Those that it has asked for, with whether they were new.
        self.named: set[str] = set()  # What it has given to a program that cannot be observed.
        self.seen: set[str] = set()  # What Python has written in a working copy.
        self.borrowed: set[str] = set()  # The first input that a trial has read of another's.
        self.temporary: set[str] = set()
        self.used: set[str] = set()  # The files of the snapshot that a trial has read.
        self.unseen: set[str] = set()  # What a trial has written where no hook saw it.
        self.own_copies: dict[str, str] = {}  # Where a trial or a rerun has a path of its own.
        self.apart: set[str] = set()  # Its new databases, whose places another run has taken meanwhile.
        self.kept: dict[str, Fingerprint] = {}  # Its outputs as they were when an attempt ended.
        self.changed: set[str] = set()  # Data that was added, appended to or changed after the command.
        self.lacked: dict[str, str] = {}  # Folders that it has read on a host which lacks their files, and why.
        self.best: str | None = None
        # By when the attempt began: why it is void, and what it has seen of other trials.
        self.refusals: dict[float, str] = {}
        self.repeats: dict[float, str] = {}
        self.sightings: dict[float, str] = {}
        self.refresh()

    def add(self, kind: str, path: str, *values: Any) -> None:
        line: list[Any] = [kind, _stored(path, self._top), *values]
        self._take(*line)
        with suppress(OSError):  # A full disk does not end the run.
            if not self._offsets:
                with suppress(FileExistsError):
                    os.mkdir(self._folder)
            _append(f"{self._folder}/{self._node}.jsonl", line)

    def add_own_copy(self, path: str, copy: str) -> None:
        self.add("own", path, name_of(copy, self._run_dir))

    def refresh(self) -> None:
        """Take what other processes have added."""
        try:
            names = sorted(name for name in os.listdir(self._folder) if name.endswith(".jsonl"))
        except OSError:
            return
        for name in names:
            lines, self._offsets[name] = _read(f"{self._folder}/{name}", self._offsets.get(name, 0))
            for line in lines:
                with suppress(TypeError, ValueError):
                    self._take(*line)

    def own_copy_of(self, path: str) -> str | None:
        found = None
        for each in with_parents(path) if self.own_copies else ():
            if each in self.own_copies:
                found = self.own_copies[each] + path[len(each) :]
        return found

    def has_written(self, path: str) -> bool:
        return path in self.appended or any(each in self.written for each in with_parents(path))

    def _take(self, kind: str, name: Any, *values: Any) -> None:
        path = _located(name, self._top)
        if kind in ("wrote", "own") and path in self.data:
            self.inputs_written.setdefault(path, self.data.pop(path))
        match kind:
            case "read" if path not in self.inputs_written:
                self.data[path] = Fingerprint(*values)
            case "read-folder":
                self.data_folders[path] = FolderPrint(*values)
            case "wrote":
                self.written[path] = values[0] if values else 0.0
            case "appended":
                self.appended.setdefault(path, values[0])
            case "folder":
                self.folders[path] = self.folders.get(path, False) or values[0]
            case "named" | "seen" | "temporary" | "unseen" | "changed" | "borrowed" | "used" | "apart":
                getattr(self, kind).add(path)
            case "own":
                self.own_copies[path] = path_of(values[0], self._run_dir)
            case "kept":
                self.kept[path] = Fingerprint(*values)
            case "lacked":
                self.lacked[path] = values[0]
            case "discarded":
                for each in (self.written, self.folders, self.own_copies, self.kept, self.seen, self.inputs_written):
                    each.clear()
                self.data.clear()
                self.apart.clear()
            case "best":
                self.best = path
            case "refused":
                self.refusals.setdefault(*values)
            case "repeat":
                self.repeats.setdefault(values[0], path)
            case "saw":
                self.sightings.setdefault(values[0], path)


class RootWrites:
    """The paths that any run of a root has written in place. A change that none of them has made is the user's."""

    def __init__(self, root: str, offset: int = 0) -> None:
        self._file, self._base, self._offset = f"{root}/{WRITTEN_FILES}", os.path.dirname(root), offset
        self._times: dict[str, float] = {}

    def size(self) -> int:
        return os.path.getsize(self._file) if os.path.exists(self._file) else 0

    def add(self, path: str, kind: str) -> None:
        """`kind` is `wrote`, `appended` or `made`, for a folder."""
        if kind != "made":
            self._times[path] = time.time()
        with suppress(OSError):
            _append(self._file, [round(time.time(), 3), kind, _stored(path, self._base)])

    def __contains__(self, path: str) -> bool:
        return self.last_write(path) is not None

    def has_added(self, path: str) -> bool:
        """Tell whether the path is among those known so far, without reading on."""
        return path in self._times

    def last_write(self, path: str) -> float | None:
        self._times.update((written, when) for when, kind, written in self.read_on() if kind != "made")
        return max((self._times[each] for each in with_parents(path) if each in self._times), default=None)

    def read_on(self) -> Iterator[tuple[float, str, str]]:
        """Yield the time, the kind and the path of each entry that has not been read yet."""
        with suppress(OSError):
            if self._offset > os.path.getsize(self._file):  # It has been deleted, and begun again.
                self._offset = 0
        lines, self._offset = _read(self._file, self._offset)
        return ((line[0], line[1], _located(line[2], self._base)) for line in lines if len(line) == 3)


def _stored(path: str, top: str) -> str | list[str]:
    """Return a path from the project's folder, or else whole. One nearby may move with it or not: return both."""
    if is_within(path, top) or not is_within(path, os.path.dirname(os.path.dirname(top))):
        return name_of(path, top)
    return [os.path.relpath(path, top), path]


def _located(name: str | list[str], top: str) -> str:
    if isinstance(name, str):
        return path_of(name, top)
    relative, whole = name
    if (near := os.path.normpath(f"{top}/{relative}")) == whole:
        return whole
    first = "/".join(relative.split("/")[: relative.count("../") + 1])
    return near if os.path.lexists(f"{top}/{first}") else whole


def _append(path: str, line: list[Any]) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, json.dumps(line).encode() + b"\n")
    finally:
        os.close(descriptor)


def _read(path: str, offset: int) -> tuple[list[list[Any]], int]:
    """Return the complete lines from an offset on, and the offset after them. A torn line is passed over."""
    lines = []
    with suppress(OSError):
        if os.path.getsize(path) > offset:
            with open(path, "rb") as file:
                file.seek(offset)
                complete, newline, _ = file.read().rpartition(b"\n")
            offset += len(complete + newline)
            for line in complete.splitlines():
                with suppress(ValueError):
                    if isinstance(value := json.loads(line), list):
                        lines.append(value)
    return lines, offset
