"""The files that all jobs of a sweep append to: its journal, and `launcher.err`.

NFS has no atomic append, and shows another host's writes only to a file that is opened after that host has closed it.
So a writer takes a lock, opens the file, writes, and closes the file before it gives the lock back.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hostler._core.protocol.events import Event
from hostler._core.store import lock
from hostler._core.store.events import EventWriter, parse_event
from hostler._core.store.folder import Folder
from hostler._core.store.layout import JOBS


class SharedJournal:
    """One job's place in the journal. Anyone may read at any time; writing takes a turn."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.has_turn = False
        self._offset = 0
        self._writer: EventWriter | None = None

    def lock_path(self, name: object) -> Path:
        return self.folder.path / JOBS / f"{name}.lock"

    def new_events(self) -> list[Event]:
        """Return what others have written since the last call."""
        events, self._offset = self._read()
        return events

    def peek(self) -> list[Event]:
        """Return what `new_events` would, from any thread."""
        return self._read()[0]

    @contextmanager
    def turn(self) -> Iterator[list[Event]]:
        """Be the only writer for the length of the block, and give the last events that others have written."""
        with lock.wait_for(self.lock_path("journal")):
            self.has_turn = True
            try:
                yield self.new_events()
            finally:
                self.has_turn, writer, self._writer = False, self._writer, None
                if writer:
                    writer.close()

    def write(self, event: Event) -> Event:
        """Append an event, and return it as it will be read. This job does not read it again."""
        assert self.has_turn
        self._writer = self._writer or EventWriter(self.folder.events)
        try:
            return self._writer.write(event)
        finally:
            self._offset = self._writer.size

    def _read(self) -> tuple[list[Event], int]:
        offset, has_turn = self._offset, self.has_turn
        with self.folder.events.open("rb") as file:
            file.seek(offset)
            data = file.read()
        if not has_turn:
            data = data.partition(b"\0")[0]  # NFS shows zeros for the pages of a write that have not arrived yet.
        *lines, torn = data.split(b"\n")
        secrets = self.folder.secrets
        # In a turn, a line without its end is a killed writer's. All must judge it alike before the next is written.
        if has_turn:
            lines, torn = [*lines, torn], b""
        return [event for line in lines if (event := parse_event(line, secrets))], offset + len(data) - len(torn)


class SharedLog(io.StringIO):
    """A text file that processes on several hosts append whole lines to."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._unfinished = path, ""

    def write(self, text: str) -> int:
        lines, end, self._unfinished = (self._unfinished + text).rpartition("\n")
        if end:
            with suppress(OSError), lock.wait_for(self._path) as held:  # Taking a lock makes NFS ask for the size.
                os.pwrite(held.descriptor, f"{lines}\n".encode(errors="replace"), os.fstat(held.descriptor).st_size)
        return len(text)
