"""The scratch folder of a host that does not see the launcher's files, as its agent has it.

It has the code in `work/`, which is the workers' working folder, and the run's folder in `runs/NAME/`.
`mirror.py` is the launcher's side.
"""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.protocol import messages
from hostler._core.store.layout import FETCHED_CHECKPOINT, FETCHED_INPUT
from hostler._core.sync.pieces import read_piece, within
from hostler._core.sync.trees import Entries, entry_of, list_entries

if TYPE_CHECKING:
    from hostler._core.protocol.specs import TreeEntry

WORK, RUNS = "work", "runs"
FETCHED_TIME = 0  # The time that a worker gives to an input that it has downloaded, to tell it from one of its own.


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
    def unpack(cls, code: bytes) -> Scratch:
        import io
        import tempfile
        import zipfile

        path = Path(tempfile.mkdtemp(prefix="hostler-")).resolve()
        (path / WORK).mkdir()
        archive = zipfile.ZipFile(io.BytesIO(code))
        for member in archive.infolist():
            file = archive.extract(member, path / WORK)
            if executable := member.external_attr >> 16 & 0o111:  # Extracting drops the mode.
                os.chmod(file, os.stat(file).st_mode | executable)
        return cls(path)

    def written(self, folder: str) -> Entries:
        """Return what workers have in a run's folder, or have added to the working folder."""
        entries = self._list(folder)
        if folder == WORK:
            return {name: entry for name, entry in entries.items() if self._shipped.get(name) != entry}
        return entries

    def read(self, folder: str, name: str, offset: int, expected: TreeEntry) -> bytes:
        """Return a piece of a file. One of several pieces must not have changed since it was listed."""
        data = read_piece(within(self.path / folder, name), offset)
        if offset and entry_of(self.path / folder, name) != expected:
            raise OSError(f"{name} changed while it was copied")
        return data

    def settle(self, folder: str, arrived: Entries, is_needed: bool) -> None:
        """Learn that the launcher has these entries. The folder goes if it has no others, unless it is needed again."""
        self._arrived |= {f"{folder}/{name}": entry for name, entry in arrived.items()}
        if not is_needed and not self._has_unsent(folder):
            shutil.rmtree(within(self.path, folder), ignore_errors=True)
            self._arrived = {name: each for name, each in self._arrived.items() if not name.startswith(f"{folder}/")}

    def close(self) -> None:
        """Remove the folder, unless it has files that were never copied back."""
        runs = [f"{RUNS}/{path.name}" for path in self.path.glob(f"{RUNS}/*")]
        if not any(map(self._has_unsent, (WORK, *runs))):
            shutil.rmtree(self.path, ignore_errors=True)

    def _has_unsent(self, folder: str) -> bool:
        return any(
            entry["kind"] != "folder" and self._arrived.get(f"{folder}/{name}") != entry
            for name, entry in self._list(folder).items()
        )

    def _list(self, folder: str) -> Entries:
        top = within(self.path, folder)
        if folder == WORK:
            return list_entries(top, lambda name: os.path.basename(name) == "__pycache__")

        def is_a_copy(name: str) -> bool:
            if FETCHED_INPUT.fullmatch(name):
                return (entry := entry_of(top, name)) is not None and entry.get("time") == FETCHED_TIME
            return bool(FETCHED_CHECKPOINT.fullmatch(name))

        return list_entries(top, is_a_copy)
