"""Keep what workers write on a host that does not see the run folder the same as if they had written it here."""

from __future__ import annotations

import filecmp
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from hostler._core.protocol import messages
from hostler._core.store.folder import Folder
from hostler._core.store.layout import FETCHED_CHECKPOINT, HOSTLERS_OWN, RECORD_FILES
from hostler._core.sync import trees
from hostler._core.sync.trees import Entries, Entry, read_entries, read_piece

R = TypeVar("R")

_PROGRESS_SECONDS = 5


class Agent(Protocol):
    def ask(self, request: messages.Request[R]) -> R: ...


@dataclass
class Writers:
    """What the mirrors of one folder share: which host's version each file here is, since the attempt began."""

    hosts: dict[str, str] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Mirror:
    """A folder here, and its counterpart in one host's scratch folder. Its methods block, and raise OSError."""

    agent: Agent
    host: str
    scratch: Path
    source: str  # Within the scratch folder.
    destination: Path
    say: Callable[[str], None]  # It is called on the thread that copies.
    writers: Writers = field(default_factory=Writers)
    # Each entry as the host had it, and as it was here, when the two were last made the same.
    _theirs: Entries = field(default_factory=dict)
    _ours: Entries = field(default_factory=dict)

    def send(self, part: str, cancelled: threading.Event) -> None:
        """Before an attempt: give the host what earlier ones, on any host, have left in a part of the destination."""
        prefix = f"{part}/" if part else ""

        def is_left_out(name: str) -> bool:
            if not name.startswith(prefix):
                return name != part
            if name == f"{prefix}config.yaml":
                return not Folder(self.destination / part, "").has_programs_config()
            return bool(HOSTLERS_OWN.fullmatch(name.removeprefix(prefix)) or FETCHED_CHECKPOINT.fullmatch(name))

        with self.writers.lock:
            self.writers.hosts.clear()
            here = trees.list_entries(self.destination, is_left_out)
            changed = {name: entry for name, entry in here.items() if self._ours.get(name) != entry}
            gone = [name for name in self._ours if name not in here and not is_left_out(name)]
            if not gone and all(name == part for name in changed):
                return
            self.agent.ask(messages.RemoveScratchEntries(folder=self.source, names=sorted(gone, reverse=True)))
            for name in gone:
                self._ours.pop(name), self._theirs.pop(name, None)
            progress = _Progress(self.say, f"to {self.host}", changed, cancelled)
            for name, entry in changed.items():
                for offset, data in trees.pieces_of(entry, partial(read_piece, self.destination / name)):
                    progress.add(len(data))
                    self.agent.ask(
                        messages.PutScratchEntry(folder=self.source, name=name, entry=entry, offset=offset, data=data)
                    )
                self._ours[name] = entry
            self._theirs = read_entries(self.agent.ask(messages.ListScratchEntries(folder=self.source)))
            self.agent.ask(messages.SettleScratchFolder(folder=self.source, arrived=self._theirs, is_needed=True))

    def fetch(self, cancelled: threading.Event) -> None:
        """Copy what has changed on the host. If a file cannot be copied the others still are, and none is deleted."""
        with self.writers.lock:
            there = read_entries(self.agent.ask(messages.ListScratchEntries(folder=self.source)))
            changed = {name: entry for name, entry in there.items() if self._theirs.get(name) != entry}
            progress, problems = _Progress(self.say, f"from {self.host}", changed, cancelled), []
            for name, entry in changed.items():
                try:
                    self._fetch_entry(name, entry, progress)
                except (ConnectionError, InterruptedError):
                    raise
                except OSError as error:
                    problems.append(error)
            if problems:
                raise problems[0]
            for name in sorted(self._theirs.keys() - there.keys(), reverse=True):
                if (ours := self._ours.pop(name, None)) and trees.remove(self.destination, name, ours):
                    self.writers.hosts.pop(name, None)
                del self._theirs[name]

    def finish(self, cancelled: threading.Event, is_needed: bool = False) -> None:
        """After an attempt: fetch, and let the host delete what has arrived, unless a restart needs it there."""
        self.fetch(cancelled)
        self.agent.ask(messages.SettleScratchFolder(folder=self.source, arrived=self._theirs, is_needed=is_needed))

    def left_behind(self, problem: object) -> str:
        return f"the files in {self.host}:{self.scratch / self.source} stay there: {problem}"

    def _fetch_entry(self, name: str, entry: Entry, progress: _Progress) -> None:
        def read(offset: int) -> bytes:
            return self.agent.ask(messages.ReadScratchFile(folder=self.source, name=name, entry=entry, offset=offset))

        if entry.is_folder and (self.destination / name).is_dir() and name not in self._ours:
            self._theirs[name] = self._ours[name] = entry  # It may be a link to another disk, which must stay.
            return
        path = self.destination / name
        if path.name in RECORD_FILES and name.count("/") < 2 and path.exists() and Folder(path.parent, "").is_ours():
            raise OSError(f"the program wrote {name}, which is Hostler's record of the run; give it another name")
        first = self.writers.hosts.setdefault(name, self.host) if entry.is_file else self.host
        own_name = name if first == self.host else f"{name}.from-{self.host}"
        try:
            for offset, data in trees.pieces_of(entry, read):
                progress.add(len(data))
                trees.put(self.destination, own_name, entry, offset, data)
        except OSError:
            trees.discard_draft(self.destination, own_name, entry)
            raise
        self._theirs[name] = entry
        own_path = self.destination / own_name
        if own_name == name:
            self._ours[name] = trees.entry_of(self.destination, name) or entry
        elif path.is_file() and filecmp.cmp(path, own_path, shallow=False):
            os.unlink(own_path)
            self._ours[name] = entry
        else:
            self._ours[name] = entry  # This differs from the file here, so the next attempt sends that to the host.
            self.say(f"warning: {first} and {self.host} both wrote {name}; that of {self.host} is kept as {own_name}")


class _Progress:
    """Says how far a long copy has come, and ends it if it is cancelled."""

    def __init__(self, say: Callable[[str], None], way: str, entries: Entries, cancelled: threading.Event) -> None:
        self._say, self._way, self._total, self._cancelled = say, way, _size(entries), cancelled
        self._done, self._said_at = 0, time.monotonic()

    def add(self, size: int) -> None:
        if self._cancelled.is_set():
            raise InterruptedError("the copy was cancelled")
        self._done += size
        if time.monotonic() - self._said_at > _PROGRESS_SECONDS:
            self._said_at = time.monotonic()
            self._say(f"copying files {self._way}: {self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB")


def _size(entries: Entries) -> int:
    return sum(entry.size for entry in entries.values())
