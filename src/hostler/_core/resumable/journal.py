"""The journal of a process's changes to files, by which they are put back as they were at a checkpoint.

Each entry is written before its change. Only a file's first change after a checkpoint needs one. On the way back into
the loop the journal also hides the run's files from the set-up, which so finds what it found in the first attempt.
"""

from __future__ import annotations

import fcntl
import functools
import json
import os
import re
import shutil
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hostler._core.files import hooks
from hostler._core.files.fingerprints import Fingerprint, compare, fingerprint
from hostler._core.files.paths import is_device, original_of
from hostler._core.integrations.hooking import calling_frames, is_called_from
from hostler._core.integrations.loop.reporting import users_line
from hostler._core.job.target import is_users_code
from hostler._core.project.paths import name_of, path_of, with_parents
from hostler._core.resumable import output, tensorboard
from hostler._core.resumable.state import streams
from hostler._core.resumable.state.nodes import UnsavableError
from hostler._core.store.files import link_or_copy, replace_file, shown_path
from hostler._core.store.layout import CUT_FROM_LOGS, LIBRARY_CHECKPOINTS
from hostler._core.worker.control_file import identity_of

Entry = list[Any]  # Its kind, a name as `name_of` gives it, and more values.

_NAME = "journal.jsonl"
_HIGH_DESCRIPTOR = 200
_MADE = ("new", "log", "folder")  # The kinds of entry for a path that did not exist.
# Tools that keep their own files in order.
_OF_TOOLS = re.compile(rf".*(/(wandb|mlruns|__pycache__|{LIBRARY_CHECKPOINTS})(/|$)|tfevents).*")
# What the set-up makes is hidden, and so made again, unless a folder of it is this large: then it is data.
_DATA_BYTES, _DATA_FILES = 4 * 1024 * 1024, 200


def read_entries(folder: Path) -> list[Entry]:
    with suppress(FileNotFoundError):
        return list(map(json.loads, (folder / _NAME).read_bytes().split(b"\n")[:-1]))
    return []


class Journal:
    """The file hooks call it, on any thread. It writes nothing until `keep`, since most programs do not train."""

    def __init__(self, folder: Path, run_folder: Path) -> None:
        assert hooks.files
        self._folder, self._run_folder, self._view = folder, run_folder, hooks.files.view
        self._entries: list[Entry] = []
        self._descriptor: int | None = None
        self._lock, self._own = threading.RLock(), threading.local()
        self._touched: set[str] = set()  # Since the latest checkpoint.
        self._grown: set[str] = set()  # Since then too, without an entry.
        self._logs: set[str] = set()  # Those that it appends to, as others may.
        self._raw_logs: set[str] = set()  # The binary ones of them whose descriptor the code has.
        self._descriptors: dict[int, tuple[str, object]] = {}  # From `os.open`, with each one's path and identity.
        self._database = ""
        self._hidden: dict[str, int] = {}  # With the stage that made each.
        self._folders: set[str] = set()  # Those that an earlier attempt has made.
        self.outputs: dict[str, Fingerprint] = {}  # At the latest checkpoint, by name.
        self.stage = 0  # Twice the number of trainings that have ended, and one more within a training.
        self.is_returning = False
        self.before_write: Callable[[], None] | None = None

    def path_of(self, name: str) -> str:
        return path_of(name, self._view.top)

    def name_of(self, path: str) -> str:
        return name_of(path, self._view.top)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            was_working, self._own.is_working = getattr(self._own, "is_working", False), True
            try:
                yield
            finally:
                self._own.is_working = was_working

    def _followed(self, file: Any) -> str | None:
        if getattr(self._own, "is_working", False) or not (text := os.fsdecode(file)) or is_device(text):
            return None
        path = original_of(os.path.abspath(text))
        live = self._view.live
        if (hooks.unhooked(live.__contains__, path) and not live.is_given(path)) or _OF_TOOLS.fullmatch(path):
            return None
        # A library goes on using the temporary files that it makes on the way back.
        return None if self.is_returning and (self._is_temporary(path) or is_called_from("tempfile")) else path

    def _is_temporary(self, path: str) -> bool:
        return not self._view.record.temporary.isdisjoint(with_parents(path))

    def load(self) -> None:
        self._entries = read_entries(self._folder)

    def keep(self) -> None:
        """Write the entries to the disk from now on."""
        with self._working():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._folder.chmod(0o700)  # The program's variables may hold secrets.
            replace_file(self._folder / _NAME, "".join(f"{json.dumps(each)}\n" for each in self._entries).encode())
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor = _with_high_number(os.open(self._folder / _NAME, os.O_WRONLY | os.O_APPEND))

    def discard(self) -> None:
        """Leave the files to the code, in this attempt and in the next."""
        hooks.observer, self._entries = None, []
        (self._folder / _NAME).unlink(missing_ok=True)

    def _add(self, kind: str, path: str, *values: Any) -> None:
        self._entries.append(entry := [kind, self.name_of(path) if path else "", *values])
        if self._descriptor is not None:
            os.write(self._descriptor, json.dumps(entry).encode() + b"\n")

    def mark(self, label: str) -> None:
        """Begin a period whose changes `undo` can take back. The open files must have been flushed."""
        event_files = tensorboard.flushed_paths()  # Not under the lock, since their threads may come to the hooks.
        with self._working():
            still_open = {streams.outputs[each].path: streams.outputs[each].mode for each in streams.open_outputs()}
            for path in self._touched | self._grown | still_open.keys():
                self.outputs.pop(self.name_of(path), None)
                if os.path.isfile(path) and path not in self._logs and not self._is_temporary(path):
                    self.outputs[self.name_of(path)] = fingerprint(path)
            self._touched, self._grown = set(), set(still_open)
            self._add("mark", "", label)
            for path in filter(os.path.exists, event_files):
                self._add("length", original_of(path), os.path.getsize(path))
            for path in filter(os.path.exists, self._raw_logs):
                self._add("log length", path, os.path.getsize(path))
            for path, mode in still_open.items():
                if "+" in mode and "a" not in mode:
                    self._touch(path)
                elif "a" not in mode and os.path.exists(path):
                    self._add("length", path, os.path.getsize(path))

    def note_new(self, path: str) -> None:
        """A library has made a file, and keeps it open. One from the way back stays, since it is used afterwards."""
        if not self.is_returning and hooks.observer is self:
            with self._working():
                self._add("new", original_of(path), self.stage)

    def forget_before(self, label: str) -> None:
        """Drop the entries and copies that only older checkpoints need. What the run has made stays known."""
        with self._working():
            old, kept = self._entries[: (position := self._position_of(label))], {}
            for entry in old:
                short = entry if entry[0] in ("mark", *_MADE) else ["changed", entry[1]]
                kept[tuple(short)] = short
            self._entries[:position] = kept.values()
            self.keep()
            for entry in old:
                if entry[0] == "kept":
                    (self._folder / entry[2]).unlink(missing_ok=True)

    def _position_of(self, label: str | None) -> int:
        return 0 if label is None else self._entries.index(["mark", "", label]) + 1

    def has_mark(self, label: str) -> bool:
        return ["mark", "", label] in self._entries

    def _touch(self, path: str, is_unlinked: bool = False) -> None:
        """Record how to put a file back. One that is about to be unlinked needs no copy."""
        if path in self._touched:
            return
        self._touched.add(path)
        if not os.path.lexists(path):
            self._add("new", path, self.stage)
        elif os.path.islink(path) and is_unlinked:
            self._add("link", path, os.readlink(path))
        elif os.path.isfile(path) and any(each[0] == "mark" for each in reversed(self._entries)):
            copy = self._folder / f"kept-{os.urandom(6).hex()}"
            (link_or_copy if is_unlinked else shutil.copy2)(path, copy)
            self._add("kept", path, copy.name)

    # The hooks call the next five.

    def before_change(self, file: Any, how: str, source: Any = None) -> None:
        """`how` is a way of writing, or `remove`, `move` or `folder`. `source` is what is about to be renamed to it."""
        if (path := self._followed(file)) is None:
            return
        if self.before_write:
            self.before_write()
        with self._working():
            was_hidden = self._hidden.pop(path, None) is not None
            if how == "folder":
                if not os.path.lexists(path) and os.path.isdir(os.path.dirname(path)):
                    self._add("folder", path, self.stage)
            elif how == "append":
                self._logs.add(path)
                self._grown.add(path)
                if not os.path.lexists(path):
                    self._add("log", path, self.stage)
            elif how in ("remove", "move"):
                for each in reversed(_tree(path)):
                    if _is_folder(each):
                        self._add("removed", each)
                    else:
                        self._touch(each, how == "remove" or os.path.islink(each))
            elif source is not None and _is_folder(source):
                for each in _tree(top := os.fsdecode(source).rstrip("/")):
                    if _is_folder(each):
                        self._add("folder", path + each[len(top) :], self.stage)
                    else:
                        self._touch(path + each[len(top) :])
            elif was_hidden and os.path.isfile(path):  # The code is to find no file there.
                self._touch(path, is_unlinked=True)
                os.unlink(path)
            else:
                self._touch(path, is_unlinked=source is not None)

    def after_opening(self, opened: Any, file: Any, mode: str) -> None:
        """`opened` is a file, or a descriptor."""
        if (path := self._followed(file)) is None:
            return
        is_binary_log = "a" in mode and "b" in mode
        if isinstance(opened, int) and is_binary_log:
            self._note_raw_log(path)
        if isinstance(opened, int) and is_users_code(_caller()):
            self._descriptors[opened] = path, identity_of(opened)
        if isinstance(opened, int) or not opened.seekable():
            return
        streams.outputs[opened] = streams.Output(path, users_line(), mode, getattr(opened, "encoding", None))
        if "a" in mode:  # Other runs may add to it too, so we must know which bytes are ours.
            buffer = getattr(opened, "buffer", opened)
            raw, reference = getattr(buffer, "raw", buffer), weakref.ref(opened)
            raw.write = functools.partial(self._append, opened.fileno(), os.getpid(), reference, path)
            if is_binary_log:
                raw.fileno = functools.partial(self._fileno, weakref.ref(raw), reference)

    def _fileno(self, raw: weakref.ref[Any], file: weakref.ref[Any]) -> int:
        descriptor: int = type(raw()).fileno(raw())  # type: ignore[union-attr]
        is_for_the_code = sys._getframe(1).f_globals.get("__name__") != streams.__name__
        if is_for_the_code and hooks.observer is self and (opened := file()) is not None:
            self._note_raw_log(streams.outputs[opened].path)
        return descriptor

    def _note_raw_log(self, path: str) -> None:
        """Put a log back by its length from now on: writes to its descriptor, such as `numpy.save`'s, are not seen."""
        with self._working():
            if path not in self._raw_logs and os.path.exists(path):
                self._raw_logs.add(path)
                self._add("log length", path, os.path.getsize(path))

    def note_database(self, path: Any = "", *_: Any, **__: Any) -> None:
        if self.stage % 2 and is_users_code(_caller()) and path not in ("", ":memory:"):
            self._database = os.fsdecode(path)

    def check(self) -> None:
        """Raise if the code writes in a way that cannot be taken back."""
        if self._database:
            raise UnsavableError(f"the loop opens the database {self._database}, which cannot be put back as it was")
        for descriptor, (path, identity) in self._descriptors.items():
            if identity_of(descriptor) == identity:
                raise UnsavableError(f"{self.name_of(path)} has been opened by `os.open`, and cannot be saved")

    def hides(self, file: Any) -> bool:
        if not self._hidden or getattr(self._own, "is_working", False):
            return False
        return not self._hidden.keys().isdisjoint(with_parents(original_of(os.path.abspath(os.fsdecode(file)))))

    def has_made(self, folder: Any) -> bool:
        """Tell whether the code is making a folder for the second time, so that it is no error that it exists."""
        path = self._followed(folder) if self.is_returning else None
        if path not in self._folders or not path:
            return False
        self._folders.discard(path)
        self._hidden.pop(path, None)
        return os.path.isdir(path)

    def before_program(self) -> None:
        """A program that the set-up starts, such as `rm -r`, cannot be kept from the hidden files. So they go."""
        with self._working():
            for path in sorted(self._hidden if is_users_code(_caller()) else (), reverse=True):
                if os.path.isfile(path):
                    self._touch(path, is_unlinked=True)
                    os.unlink(path)
                elif os.path.isdir(path):
                    self._add("removed", path)
                    with suppress(OSError):
                        os.rmdir(path)

    def _append(self, descriptor: int, pid: int, file: weakref.ref[Any], path: str, data: Any) -> int:
        if (opened := file()) is not None:  # A resume may have pointed it at a file of another name.
            path = streams.outputs[opened].path
        if self.is_returning and pid == os.getpid():
            return len(data)
        if pid == os.getpid() and hooks.observer is self and path not in self._touched:
            with self._working():
                self._add("appended", path, os.fstat(descriptor).st_size, len(data), zlib.crc32(data))
        return os.write(descriptor, data)

    def hide(self, others: Sequence[Entry]) -> None:
        """Hide what this process has made, and what the other ranks have made in a training."""
        made = [each for each in self._entries if each[0] in _MADE]
        made += [each for each in others if each[0] in _MADE and each[2] % 2]
        data = self._data()
        for _, name, stage in made:
            if name not in data:
                self._hidden.setdefault(self.path_of(name), stage)
        self._folders = {self.path_of(name) for kind, name, _ in made if kind == "folder" and name not in data}

    def reveal(self, last_stage: float) -> None:
        self._hidden = {path: stage for path, stage in self._hidden.items() if stage > last_stage}

    def _data(self) -> set[str]:
        """Return the names of what the set-up has prepared as data, such as a download, with the folders around it."""
        made = {each[1]: each for each in reversed(self._entries) if each[0] in _MADE}
        first_mark = next(
            (number for number, each in enumerate(self._entries) if each[0] == "mark"), len(self._entries)
        )
        later = {each[1] for each in self._entries[first_mark:]} | {name for name, each in made.items() if each[2]}
        outputs = {parent for name in later for parent in with_parents(f"/{name}")}
        trees: dict[str, list[str]] = {}
        for name in made.keys() - later:
            tops = [each for each in with_parents(f"/{name}") if each[1:] in made and each not in outputs]
            trees.setdefault(tops[-1] if tops else "", []).append(name)
        found: set[str] = set()
        with self._working():
            for top, names in trees.items():
                files = list(filter(os.path.isfile, map(self.path_of, names)))
                if top and (len(files) >= _DATA_FILES or sum(map(os.path.getsize, files)) >= _DATA_BYTES):
                    found.update(names, (each[1:] for each in with_parents(top)))
        return found

    def undo(self, label: str | None, share: Callable[[list[Entry]], list[Entry]] = list) -> list[str]:
        """Take back the changes since a mark, or all. Return the logs that keep their later lines, behind another's.

        Doing it twice does no harm, in case the process is killed meanwhile. `share` adds the other ranks' entries.
        """
        with self._working():
            position, data = self._position_of(label), self._data() if label is None else set()
            undone = [each for each in self._entries[position:] if each[1] not in data]
            self._keep_unknown_ends(undone)
            for kind, name, *values in reversed(undone):
                self._take_back(kind, self.path_of(name), values)
            appended = share([each for each in undone if each[0] == "appended"])
            names = dict.fromkeys(each[1] for each in appended)
            uncut = [name for name in names if not _cut(self.path_of(name), [e[2:] for e in appended if e[1] == name])]
            for kind, name, *_ in reversed(undone):
                with suppress(OSError):  # It has what is another's.
                    if kind == "log" and not os.path.getsize(self.path_of(name)):
                        os.unlink(self.path_of(name))
                    elif kind == "folder":
                        os.rmdir(self.path_of(name))
            self._entries[position:] = [each for each in self._entries[position:] if each[1] in data]
            self._touched.clear()
            self.keep()
            for entry in undone:
                if entry[0] == "kept":
                    (self._folder / entry[2]).unlink(missing_ok=True)
            return uncut

    def _keep_unknown_ends(self, undone: list[Entry]) -> None:
        """Copy the end of each log that is about to be cut by its length, if another run may have written there."""
        lengths = {each[1]: each[2] for each in reversed(undone) if each[0] == "log length"}
        for name, length in lengths.items():
            if not os.path.isfile(path := self.path_of(name)):
                continue
            ours = sum(each[3] for each in undone if each[:2] == ["appended", name] and each[2] >= length)
            if os.path.getsize(path) <= length + ours:
                continue
            copy = self._run_folder / CUT_FROM_LOGS / f"{os.urandom(4).hex()}-{os.path.basename(path)}"
            copy.parent.mkdir(exist_ok=True)
            with open(path, "rb") as log, copy.open("wb") as end:
                log.seek(length)
                shutil.copyfileobj(log, end)
            output.say(
                f"warning: {name} is cut back to its length at the checkpoint. In case another run has appended to "
                f"it too, the rest is kept in {shown_path(copy)}"
            )

    def _take_back(self, kind: str, path: str, values: list[Any]) -> None:
        if kind in ("new", "link") and (os.path.isfile(path) or os.path.islink(path)):
            os.unlink(path)
        if kind == "link":
            os.symlink(values[0], path)
        elif kind == "removed":
            os.makedirs(path, exist_ok=True)
        elif kind == "kept" and (copy := self._folder / values[0]).exists():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with suppress(shutil.SameFileError):
                shutil.copy2(copy, path)
        elif kind in ("length", "log length") and os.path.isfile(path) and os.path.getsize(path) > values[0]:
            os.truncate(path, values[0])

    def differing(self, saved: dict[str, Fingerprint]) -> tuple[list[str], list[str]]:
        """Return the outputs that are gone, and those that something else has changed."""
        with self._working():
            gone = [name for name in saved if not os.path.exists(self.path_of(name))]
            others = saved.keys() - gone
            return gone, sorted(name for name in others if compare(self.path_of(name), saved[name]) != "same")


def _with_high_number(descriptor: int) -> int:
    """Move a descriptor out of the code's way, whose files then have the numbers that its saved variables hold."""
    try:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    except OSError:  # The limit on open files is lower.
        return descriptor
    os.close(descriptor)
    return moved


def _caller() -> str:
    """Return the file of the code that has called a function of `os` or `subprocess`."""
    names = ((frame, str(frame.f_globals.get("__name__"))) for frame in calling_frames())
    return next(
        each for each, name in names if name.partition(".")[0] not in ("os", "subprocess", "hostler")
    ).f_code.co_filename


def _is_folder(path: Any) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _tree(top: str) -> list[str]:
    inside = () if os.path.islink(top) else os.walk(top)
    return [top, *(f"{folder}/{name}" for folder, folders, files in inside for name in (*folders, *files))]


def _cut(path: str, pieces: list[list[int]]) -> bool:
    """Cut these pieces off a file's end, by their lengths and checksums. Return whether none is left."""
    if not os.path.exists(path):
        return True
    with open(path, "ab+", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size, first = os.fstat(file.fileno()).st_size, min(each[0] for each in pieces)
        while size > first:
            for position in reversed(range(len(pieces))):
                _, length, checksum = pieces[position]
                if size - length >= first and zlib.crc32(os.pread(file.fileno(), length, size - length)) == checksum:
                    size -= pieces.pop(position)[1]
                    break
            else:
                break
        file.truncate(size)
        return size <= first or not pieces
