"""Keep a copy of a run's folder on another machine: find what has changed at one end, and apply it at the other.

`artifacts.py` and `log_sync.py` carry the changes. Files are named by their path from the outermost folder.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hostler._core.store.files import replace_file, size_of
from hostler._core.store.folder import Folder
from hostler._core.store.layout import APPENDED, CHECKPOINT, LOCAL_FILES, SYNC_STATE_FILE, TEMPORARY
from hostler._core.sync import trees
from hostler._core.sync.trees import Entries, Entry, read_entries, within

Reader = Callable[[str], tuple[int, Iterable[bytes]]]  # Gives an offset, and a file's bytes from there.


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


def list_files(folder: Folder) -> Entries:
    """Return the entries of a run's folder, without those of its model's other actions.

    A folder's name ends in a slash, so that patterns take it for a part of the checkpoint that it is. The events
    file is measured first, so that no other file is older than what the events say.
    """
    top = folder.outermost.path
    others = {each.path.name for each in folder.outermost.children() if each != folder} if top != folder.path else ()

    def is_left_out(name: str) -> bool:
        parent, own = os.path.split(name)
        is_local = own in LOCAL_FILES and (top / parent / "run.json").exists()
        return is_local or name in others or bool(TEMPORARY.fullmatch(own))

    entries = trees.list_entries(top, is_left_out, first=folder.events.name)
    return {f"{name}/" if entry.is_folder else name: entry for name, entry in entries.items()}


@dataclass(frozen=True)
class SyncSnapshot:
    """The sending end's files at one moment."""

    index: Entries
    left_out: Collection[str]  # They are there, but not in the index.
    changed: dict[str, Path]  # Where to read each entry that the other end lacks.
    _holding: Path

    def settle(self, name: str) -> None:
        """Replace a file that may be being written by a copy of it. A growing one is cut to its size in the index."""
        copy = self._holding / os.urandom(8).hex()
        try:
            shutil.copy(self.changed[name], copy)
        except FileNotFoundError:
            del self.changed[name], self.index[name]
            return
        size = min(copy.stat().st_size, self.index[name].size) if grows(name) else copy.stat().st_size
        if grows(name):
            os.truncate(copy, size)
        self.changed[name], self.index[name] = copy, self.index[name]._replace(size=size)


@contextmanager
def sync_snapshot(
    folder: Folder, known: Entries, leave_out: Callable[[Entries], Collection[str]]
) -> Iterator[SyncSnapshot]:
    """Give the files that differ from `known`. Hard links hold new checkpoints, which may be rotated away meanwhile."""
    top = folder.outermost.path
    with tempfile.TemporaryDirectory(prefix=".sending-", dir=top) as holding:
        while True:
            index = list_files(folder)
            for name in (left_out := with_emptied_folders(index, leave_out(index))):
                del index[name]
            changed = {name: top / name for name, entry in index.items() if known.get(name) != entry}
            checkpoints = set(filter(None, map(checkpoint_of, changed)))
            for name in (name for name in changed if checkpoint_of(name) and index[name].is_file):
                with suppress(OSError):  # It has gone, or the file system has no hard links.
                    os.link(top / name, link := Path(holding, os.urandom(8).hex()))
                    changed[name] = link
            if all((top / each).exists() for each in checkpoints):
                break
        yield SyncSnapshot(index, left_out, changed, Path(holding))


def with_emptied_folders(index: Entries, left_out: Collection[str]) -> set[str]:
    """Add the folders of which everything is left out. The other end would take them for empty ones."""

    def folders_of(names: Iterable[str]) -> set[str]:
        return {name[: slash.end()] for name in names for slash in re.finditer("/(?=.)", name)}

    if not (holding := folders_of(left_out)):
        return set(left_out)
    return {*left_out, *(holding - folders_of(index.keys() - holding - set(left_out)))}


class SyncReceiver:
    """The receiving end. It remembers what it has, and so touches no file that the other end has left alone."""

    def __init__(self, folder: Folder) -> None:
        self._top, self._state_file = folder.outermost.path, folder.path / SYNC_STATE_FILE
        self._record = folder.path / "run.json"  # Each end keeps its own, since it says where the code is.
        self.known: Entries = {}
        self.position: list[str | int] = []  # How far a stream of changes has been read.
        with suppress(FileNotFoundError, ValueError):
            kept = json.loads(self._state_file.read_bytes())
            self.known, self.position = read_entries(kept["known"]), kept["place"]

    def remember(self) -> None:
        replace_file(self._state_file, json.dumps({"known": self.known, "place": self.position}).encode())

    def length(self, name: str) -> int:
        """Return how much of a growing file is here."""
        path = within(self._top, name)
        return min(self.known[name].size, size_of(path)) if grows(name) and name in self.known else 0

    def take(self, changed: Entries, gone: Iterable[str], read: Reader) -> None:
        """Apply changes. A checkpoint appears complete or not at all, and events come last."""
        checkpoints: dict[str, Entries] = {}
        for name, entry in changed.items():
            if checkpoint := checkpoint_of(name):
                checkpoints.setdefault(checkpoint, {})[name] = entry
        # First, since a name may have become another kind of entry. An old checkpoint waits for the new.
        gone = sorted(gone, reverse=True)
        for name in (name for name in gone if not checkpoint_of(name)):
            if entry_here := self.known.pop(name, None):
                trees.remove(self._top, name, entry_here)
        for checkpoint, files in checkpoints.items():
            self._take_checkpoint(checkpoint, files, read)
        for name in sorted(changed.keys() - set(filter(checkpoint_of, changed)), key=_urgency):
            with suppress(FileNotFoundError):  # The other end has removed it since.
                self._take_entry(name, changed[name], read)
                self.known[name] = changed[name]
        for name in filter(checkpoint_of, gone):
            self._remove_checkpoint(name)

    def _take_checkpoint(self, checkpoint: str, files: Entries, read: Reader) -> None:
        path = within(self._top, checkpoint)
        draft = path if path.exists() else path.with_name(f".draft-{os.urandom(6).hex()}")
        try:
            for name, entry in files.items():
                pieces = read(name)[1] if entry.is_file else ()
                trees.write(within(draft, name.removeprefix(f"{checkpoint}/")), entry, pieces, self._top)
            draft.rename(path)
            self.known |= files
        finally:
            if draft != path:
                shutil.rmtree(draft, ignore_errors=True)

    def _take_entry(self, name: str, entry: Entry, read: Reader) -> None:
        path = within(self._top, name)
        if path == self._record and path.exists():
            return
        # The batch of changes that made its folders may have been lost. One of them may still be a file or a link here.
        for slash in re.finditer("/", name):
            if earlier := self.known.pop(name[: slash.start()], None):
                trees.remove(self._top, name[: slash.start()], earlier)
            self.known.setdefault(name[: slash.end()], Entry(mode=stat.S_IFDIR))
        if entry.is_folder and path.is_symlink() and path.is_dir():
            return  # The user has made it a link to another disk.
        if not entry.is_folder and path.is_dir() and not path.is_symlink() and os.listdir(path):
            return  # The other end no longer has what is in it, so this is the only copy.
        offset, pieces = read(name) if entry.is_file else (0, ())
        if not (entry.is_file and grows(name)):
            trees.write(path, entry, pieces, self._top)
            return
        # In place, since a reader may have it open.
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.writelines(pieces)
            file.truncate()
        trees.set_mode_and_time(path, entry)

    def _remove_checkpoint(self, name: str) -> None:
        """Remove the checkpoint that has this file."""
        self.known.pop(name, None)
        path = within(self._top, str(checkpoint_of(name)))
        with suppress(FileNotFoundError):
            shutil.rmtree(path.rename(path.with_name(f".draft-{os.urandom(6).hex()}")))


def _urgency(name: str) -> tuple[bool, int]:
    """Return a key that sorts events after other files, and a sweep's events after its trials'."""
    return os.path.basename(name) == "events.jsonl", -name.count("/")
