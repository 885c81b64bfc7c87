"""The scratch folder of a host that does not see the launcher's files, as its agent has it.

It has the code in `work/`, which is the workers' working folder, and the run's folder in `runs/NAME/`.
`mirror.py` is the launcher's side.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from hostler._core.project.relocate import stand_in_for_git
from hostler._core.protocol import messages
from hostler._core.store.layout import (
    CLAIMS,
    FETCHED_CHECKPOINT,
    FETCHED_INPUT,
    OUTSIDE_CODE,
    SENT_MARK,
    WORKING_COPY,
    WRITTEN_FILES,
)
from hostler._core.sync.trees import Entries, Entry, entry_of, list_entries, read_piece, within, write

WORK, RUNS = "work", "runs"
JAX_CACHE = ".jax-cache"
FETCHED_TIME = 0  # The time that a worker gives to an input that it has downloaded, to tell it from one of its own.


_BESIDE = f"{OUTSIDE_CODE}/1/"  # How the name of `../NAME` begins, as in a snapshot.


def is_no_output(name: str) -> bool:
    """Tell whether an entry of a working folder that we have made is ours or Python's."""
    return name in (".git", SENT_MARK) or os.path.basename(name) == "__pycache__" or WORKING_COPY in name


def list_working_files(work: Path, ours: Collection[str]) -> Entries:
    """Return what is in a working folder that we have made, and what the code has put beside it.

    `ours` are the names that we have put beside it ourselves.
    """
    inside = list_entries(work, is_no_output)
    beside = list_entries(work.parent, lambda name: name == work.name or name in ours)
    return inside | {_BESIDE + name: entry for name, entry in beside.items()}


def working_file(work: Path, name: str) -> tuple[Path, str]:
    """Return the folder and the name within it for a name that `list_working_files` has given."""
    is_beside = name.startswith(_BESIDE) and not os.path.lexists(within(work, name))
    return (work.parent, name.removeprefix(_BESIDE)) if is_beside else (work, name)


def sees_run_folder(request: messages.SeesRunFolder) -> bool:
    """Tell whether this very run's folder, and the working folder, are on this host too."""
    try:
        created = json.loads(Path(request.record).read_bytes())["created"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return bool(created == request.created) and os.path.isdir(request.cwd)


class Scratch:
    """The folder itself. It knows which of its files the launcher has too, and deletes no others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._shipped = self._list(WORK)
        self._arrived = {f"{WORK}/{name}": entry for name, entry in self._shipped.items()}

    @classmethod
    def unpack(cls, entries: Entries, compressed: bytes, commit: str | None) -> Scratch:
        import tempfile
        import zlib

        path = Path(tempfile.mkdtemp(prefix="hostler-")).resolve()
        (path / WORK).mkdir()
        content, offset = memoryview(zlib.decompress(compressed)), 0
        for name, entry in entries.items():
            write(within(path / WORK, name), entry, [content[offset : offset + entry.size]], path / WORK)
            offset += entry.size
        stand_in_for_git(path / WORK, commit)
        return cls(path)

    def written(self, folder: str) -> Entries:
        """Return what workers have in a run's folder, or have added to the working folder."""
        entries = self._list(folder)
        if folder == WORK:
            return {name: entry for name, entry in entries.items() if self._shipped.get(name) != entry}
        return entries

    def read(self, folder: str, name: str, offset: int, expected: Entry) -> bytes:
        """Return a piece of a file. One of several pieces must not have changed since it was listed."""
        top, own = working_file(self.path / WORK, name) if folder == WORK else (self.path / folder, name)
        data = read_piece(within(top, own), offset)
        if offset and entry_of(top, own) != expected:
            raise OSError(f"{name} changed while it was copied")
        return data

    def settle(self, folder: str, arrived: Entries, is_needed: bool) -> None:
        """Learn that the launcher has these entries. A run's folder goes if it has no others, and is not needed."""
        self._arrived |= {f"{folder}/{name}": entry for name, entry in arrived.items()}
        if not is_needed and folder != WORK and not self._has_unsent(folder):
            shutil.rmtree(within(self.path, folder), ignore_errors=True)
            self._arrived = {name: each for name, each in self._arrived.items() if not name.startswith(f"{folder}/")}

    def close(self) -> None:
        """Remove the folder, unless it has files that were never copied back."""
        runs = [f"{RUNS}/{path.name}" for path in self.path.glob(f"{RUNS}/*")]
        if not any(map(self._has_unsent, (WORK, *runs))):
            shutil.rmtree(self.path, ignore_errors=True)

    def _has_unsent(self, folder: str) -> bool:
        return any(
            not entry.is_folder and self._arrived.get(f"{folder}/{name}") != entry
            for name, entry in self._list(folder).items()
        )

    def _list(self, folder: str) -> Entries:
        top = within(self.path, folder)
        if folder == WORK:
            return list_working_files(top, (RUNS, JAX_CACHE, CLAIMS, WRITTEN_FILES))

        def is_a_copy(name: str) -> bool:
            if FETCHED_INPUT.fullmatch(name):
                return (entry := entry_of(top, name)) is not None and entry.is_file and entry.time == FETCHED_TIME
            return WORKING_COPY in name or bool(FETCHED_CHECKPOINT.fullmatch(name))

        return list_entries(top, is_a_copy)
