"""Notice a program that has written over its own run's record, as by saving a `run.json` in `{hostler.run_dir}`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from hostler._core.cluster.failures import Failure
from hostler._core.store.files import replace_file, shown_path
from hostler._core.store.folder import Folder

_FIRST_BYTES = 200  # Of the events. They hold a time, and so tell one file from another.


class RecordGuard:
    """Remembers the record as an attempt begins, and compares it when the workers have ended."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._path = folder, folder.path / "run.json"
        self._record, self._first_events = _read(self._path), _read(folder.events, _FIRST_BYTES)

    def check(self) -> Failure | None:
        """Return the failure if a file was overwritten. Our `run.json` is put back, and the program's kept by it."""
        record, events = _read(self._path), _read(self._folder.events, _FIRST_BYTES)
        if self._record and record not in (None, self._record) and not self._folder.has_our_record():
            kept = self._path.with_name("run.from-program.json")
            with suppress(OSError):
                self._path.replace(kept)
                replace_file(self._path, self._record)
            return _failure(self._path, f", and what it wrote is now in {kept.name}")
        if self._first_events and events is not None and not events.startswith(self._first_events):
            return _failure(self._folder.events, "")
        return None


def _read(path: Path, size: int = -1) -> bytes | None:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return file.read(size)
    return None


def _failure(path: Path, more: str) -> Failure:
    message = f"the program wrote over {shown_path(path)}, which is Hostler's record of the run{more}"
    return Failure(None, "UsageError", f"{message}; give it a folder such as {{hostler.run_dir}}/out", usage=True)
