"""Keep a copy of a run's folder on another machine: find what has changed at one end, and apply it at the other.

`artifacts.py` and `log_sync.py` carry the changes. Files are named by their path from the outermost folder.
"""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hostler._core.store.files import replace_file, replacing, size_of
from hostler._core.store.folder import Folder
from hostler._core.store.layout import APPENDED, CHECKPOINT, LOCAL_FILES, SYNC_STATE_FILE, TEMPORARY
from hostler._core.sync.pieces import within

Index = dict[str, tuple[int, int]]  # Each file's size, and the time of its last change in nanoseconds.


def checkpoint_of(name: str) -> str | None:
    return found[0] if (found := CHECKPOINT.match(name)) else None


def grows(name: str) -> bool:
    """Tell whether a file is only ever appended to."""
    return bool(APPENDED.fullmatch(name))


def superseded(names: Iterable[str]) -> set[str]:
    """Return the files of the checkpoints that have a later one of their kind beside them."""
    matches = {name: found for name in names if (found := CHECKPOINT.match(name))}
    latest: dict[tuple[str, str], int] = {}
    for found in matches.values():
        latest[found[1], found[3]] = max(latest.get((found[1], found[3]), 0), int(found[2]))
    return {name for name, found in matches.items() if int(found[2]) < latest[found[1], found[3]]}


def list_files(folder: Folder) -> Index:
    """Return the index of a run's files, without those of its model's other actions.

    The events file is measured first, so that no other file is older than what the events say.
    """
    top, index = folder.outermost.path, {}
    others = {child.path for child in folder.outermost.children()} - {folder.path} if top != folder.path else set()
    for parent, folders, names in os.walk(top):
        here = Path(parent)
        own = LOCAL_FILES if "run.json" in names else ()
        folders[:] = [
            name for name in folders if not (TEMPORARY.fullmatch(name) or name in own or here / name in others)
        ]
        for name in sorted(names, key=lambda name: name != folder.events.name):
            if name not in own and not TEMPORARY.fullmatch(name) and os.path.isfile(here / name):
                with suppress(FileNotFoundError):
                    status = os.stat(here / name)
                    index[str((here / name).relative_to(top))] = status.st_size, status.st_mtime_ns
    return index


@dataclass(frozen=True)
class SyncSnapshot:
    """The sending end's files at one moment."""

    index: Index
    changed: dict[str, Path]  # Where to read each file that the other end lacks.
    _holding: Path

    def settle(self, name: str) -> None:
        """Replace a file that may be being written by a copy of it. A growing one is cut to its size in the index."""
        copy = self._holding / os.urandom(8).hex()
        try:
            shutil.copyfile(self.changed[name], copy)
        except FileNotFoundError:
            del self.changed[name], self.index[name]
            return
        size = min(copy.stat().st_size, self.index[name][0]) if grows(name) else copy.stat().st_size
        os.truncate(copy, size)
        self.changed[name], self.index[name] = copy, (size, self.index[name][1])


@contextmanager
def sync_snapshot(
    folder: Folder, known: Index, leave_out: Callable[[Index], Collection[str]]
) -> Iterator[SyncSnapshot]:
    """Give the files that differ from `known`. Hard links hold new checkpoints, which may be rotated away meanwhile."""
    top = folder.outermost.path
    with tempfile.TemporaryDirectory(prefix=".sending-", dir=top) as holding:
        while True:
            index = list_files(folder)
            for name in leave_out(index):
                del index[name]
            changed = {name: top / name for name, entry in index.items() if known.get(name) != entry}
            checkpoints = set(filter(None, map(checkpoint_of, changed)))
            for name in filter(checkpoint_of, changed):
                with suppress(OSError):  # It has gone, or the file system has no hard links.
                    os.link(top / name, link := Path(holding, os.urandom(8).hex()))
                    changed[name] = link
            if all((top / each).exists() for each in checkpoints):
                break
        yield SyncSnapshot(index, changed, Path(holding))


def read_index(data: Mapping[str, Sequence[int]]) -> Index:
    return {name: (size, time) for name, (size, time) in data.items()}


class SyncReceiver:
    """The receiving end. It remembers what it has, and so touches no file that the other end has left alone."""

    def __init__(self, folder: Folder) -> None:
        self._top, self._state_file = folder.outermost.path, folder.path / SYNC_STATE_FILE
        self._record = folder.path / "run.json"  # Each end keeps its own, since it says where the code is.
        self.known: Index = {}
        self.position: list[str | int] = []  # How far a stream of changes has been read.
        with suppress(FileNotFoundError, ValueError):
            kept = json.loads(self._state_file.read_bytes())
            self.known, self.position = read_index(kept["known"]), kept["place"]

    def remember(self) -> None:
        replace_file(self._state_file, json.dumps({"known": self.known, "place": self.position}).encode())

    def length(self, name: str) -> int:
        """Return how much of a growing file is here."""
        path = within(self._top, name)
        return min(self.known[name][0], size_of(path)) if grows(name) and name in self.known else 0

    def take(self, changed: Index, gone: Iterable[str], read: Callable[[str], tuple[int, Iterable[bytes]]]) -> None:
        """Apply changes. `read` gives an offset, and a file's bytes from there.

        A checkpoint appears complete or not at all, and events come last.
        """
        checkpoints: dict[str, Index] = {}
        for name, entry in changed.items():
            if checkpoint := checkpoint_of(name):
                checkpoints.setdefault(checkpoint, {})[name] = entry
        for checkpoint, files in checkpoints.items():
            self._take_checkpoint(checkpoint, files, read)
        for name in sorted(changed.keys() - set(filter(checkpoint_of, changed)), key=_urgency):
            with suppress(FileNotFoundError):  # The other end has removed it since.
                self._take_file(name, changed[name], *read(name))
                self.known[name] = changed[name]
        for name in gone:
            self._remove(name)

    def _take_checkpoint(
        self, checkpoint: str, files: Index, read: Callable[[str], tuple[int, Iterable[bytes]]]
    ) -> None:
        path = within(self._top, checkpoint)
        draft = path if path.exists() else path.with_name(f".draft-{os.urandom(6).hex()}")
        try:
            for name, entry in files.items():
                _write(within(draft, name.removeprefix(f"{checkpoint}/")), entry, read(name)[1])
            draft.rename(path)
            self.known |= files
        finally:
            if draft != path:
                shutil.rmtree(draft, ignore_errors=True)

    def _take_file(self, name: str, entry: tuple[int, int], offset: int, pieces: Iterable[bytes]) -> None:
        path = within(self._top, name)
        if path == self._record and path.exists():
            return
        if not grows(name):
            _write(path, entry, pieces)
            return
        # In place, since a reader may have it open.
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.writelines(pieces)
            file.truncate()
        os.utime(path, ns=(entry[1], entry[1]))

    def _remove(self, name: str) -> None:
        self.known.pop(name, None)
        if checkpoint := checkpoint_of(name):
            path = within(self._top, checkpoint)
            with suppress(FileNotFoundError):
                shutil.rmtree(path.rename(path.with_name(f".draft-{os.urandom(6).hex()}")))
        else:
            within(self._top, name).unlink(missing_ok=True)


def _write(path: Path, entry: tuple[int, int], pieces: Iterable[bytes]) -> None:
    with replacing(path) as draft:
        with draft.open("wb") as file:
            file.writelines(pieces)
        os.utime(draft, ns=(entry[1], entry[1]))


def _urgency(name: str) -> tuple[bool, int]:
    """Return a key that sorts events after other files, and a sweep's events after its trials'."""
    return os.path.basename(name) == "events.jsonl", -name.count("/")
