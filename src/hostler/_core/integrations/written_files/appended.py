"""Keeps a resumed attempt from appending a line that an earlier one has appended for the same work.

The steps after a checkpoint run again, and so does the code after a fold that has ended. Other runs may append to the
same file, so nothing is cut from it: a line that is there already is left out.
"""

from __future__ import annotations

import functools
import json
import os
import threading
import weakref
from collections import Counter, defaultdict
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

from hostler._core.files import hooks
from hostler._core.integrations.hooking import guarded, say
from hostler._core.integrations.written_files.copies import actual_path
from hostler._core.project.opening import opened
from hostler._core.project.paths import is_within
from hostler._core.store.files import replace_file, shown_path

_SMALLEST_BUFFER = 1024
_LONGEST_LINE = 1 << 16  # A progress bar may never end its line.
_TABLES = (".csv", ".tsv", ".jsonl")  # A row that comes twice may change a result. In a log it does not.


class Appended:
    """The lines since a training's latest checkpoint, until the next training begins.

    Its record has a line for each write: the file, its size before, and the digests of the lines.
    """

    def __init__(self) -> None:
        self._record: Path | None = None
        self._expected: dict[str, Counter[str]] = {}  # By file: the earlier attempts' lines that have not come again.
        self._starts: dict[str, int] = {}  # Where the first of them lies.
        self._checked: set[str] = set()  # The files in which they have been found since the last change.
        self._headers: set[str] = set()  # The code may write those only into a new file.
        self._warned: set[str] = set()
        self._pid, self._lock = os.getpid(), threading.RLock()

    def begin(self, folder: Path) -> None:
        with self._lock:
            self._record, self._starts, self._checked = folder / "appended.jsonl", {}, set()
            self._expected = defaultdict(Counter)
            with suppress(FileNotFoundError):
                for path, start, lines in map(json.loads, self._record.read_text().split("\n")[:-1]):
                    self._expected[path].update(lines)
                    self._starts[path] = min(start, self._starts.get(path, start))

    def note_checkpoint(self) -> None:
        with self._lock:
            if self._record and self._record.exists():
                left = [[path, self._starts[path], [*each.elements()]] for path, each in self._expected.items() if each]
                replace_file(self._record, "".join(f"{json.dumps(each)}\n" for each in left).encode())

    def note_replaced(self, path: str) -> None:
        self._checked.difference_update([each for each in list(self._checked) if is_within(each, path)])

    def follow(self, file: Any, path: str) -> None:
        """See the writes to a file that is open for appending, unless `--resumable` does."""
        buffer = getattr(file, "buffer", file)
        raw = getattr(buffer, "raw", buffer)
        if "a" in raw.mode and "write" not in vars(raw):
            raw.write = _Writer(self, path, raw).write

    def expects(self, path: str) -> bool:
        return bool(self._expected.get(path))

    def new_lines(self, path: str, lines: list[bytes], size: int, has_begun: bool) -> list[bytes]:
        """Record and return those of these whole lines that are to be written. The first is, if it `has_begun`."""
        if os.getpid() != self._pid:
            return lines
        new = lines
        with self._lock, guarded("keeping track of appended lines"):
            if self.expects(path):
                new = lines[:has_begun] + hooks.unhooked(self._unexpected, path, lines[has_begun:])
            if self._record and new:
                hooks.unhooked(_add, self._record, [path, size, list(map(_digest, new))])
        return new

    def _unexpected(self, path: str, lines: list[bytes]) -> list[bytes]:
        if path not in self._checked:  # It may have been put back, or begun anew.
            self._checked.add(path)
            with opened(actual_path(path)) as file:
                if not file.seek(self._starts[path]) and path.endswith((".csv", ".tsv")):
                    self._headers.add(_digest(file.readline()))
                    file.seek(0)
                self._expected[path] &= Counter(_digest(line) for line in file if line.strip())
        expected, new = self._expected[path], []
        for line in lines:
            if line.strip() and expected[key := _digest(line)]:  # A line end may be that of an earlier line.
                expected[key] -= 1
            else:
                new.append(line)
        self._expected[path] = +expected
        if (
            any(map(bytes.strip, new))
            and self._expected[path].keys() - self._headers
            and path.endswith(_TABLES)
            and path not in self._warned
        ):
            self._warned.add(path)
            say(f"warning: {shown_path(path)} has rows twice: an earlier attempt has appended others for the same work")
        return new


class _Writer:
    """Stands for the `write` of a raw file. A full buffer ends within a line, whose start may then have to wait."""

    def __init__(self, appended: Appended, path: str, raw: Any) -> None:
        self._appended, self._path, self._descriptor = appended, path, raw.fileno()
        self._raw = weakref.ref(raw)  # The file must close as soon as the code drops it.
        self._rest, self._is_rest_written = b"", True  # The start of a line.

    def write(self, data: Any) -> int:
        *lines, rest = (self._rest + bytes(data)).split(b"\n")
        written = len(self._rest) if self._is_rest_written else 0
        size = os.fstat(self._descriptor).st_size - written
        whole = [line + b"\n" for line in lines]
        new = self._appended.new_lines(self._path, whole, size, has_begun=written > 0) if whole else []
        may_wait = rest and len(data) >= _SMALLEST_BUFFER and (whole or not written)
        raw = self._raw() if may_wait and self._appended.expects(self._path) else None
        if raw is not None:
            raw.close = functools.partial(self._close, raw)
        self._rest, self._is_rest_written = rest if raw else rest[-_LONGEST_LINE:], raw is None
        self._write(b"".join(new if raw else [*new, rest])[written:])
        return len(data)

    def _close(self, raw: Any) -> None:
        del raw.close
        self._write(b"" if self._is_rest_written else self._rest)
        raw.close()

    def _write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._descriptor, data) :]


def _add(record: Path, entry: list[Any]) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    with record.open("a") as file:
        file.write(json.dumps(entry) + "\n")


def _digest(line: bytes) -> str:
    return blake2b(line, digest_size=8).hexdigest()
