"""The files that this process has open for writing."""

from __future__ import annotations

import fcntl
import io
import itertools
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.files import hooks
from hostler._core.files.paths import original_of

_TEXTS = (".txt", ".log", ".out", ".csv", ".tsv", ".jsonl")  # `codecs.open` writes them as bytes.


def is_log(file: Any, path: str) -> bool:
    return (isinstance(file, io.TextIOBase) or path.endswith(_TEXTS)) and bool(file.seekable())


class OpenFiles:
    """Those at one moment. Logs are flushed, and can go on from a copy. Others, such as archives, cannot."""

    def __init__(self) -> None:
        self.log_files: dict[Any, str] = {}
        for reference, path in list(hooks.outputs.values()):
            file = reference()
            with suppress(ValueError):  # It is closed, or its buffer has been detached.
                if file is not None and is_log(file, path):
                    file.flush()
                    self.log_files[file] = original_of(path)
        self._others = []
        for number in set(map(int, hooks.unhooked(os.listdir, "/dev/fd"))) - {each.fileno() for each in self.log_files}:
            with suppress(OSError):
                if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                    self._others.append(os.fstat(number))

    @property
    def logs(self) -> Collection[str]:
        return set(self.log_files.values())

    def is_other(self, status: os.stat_result) -> bool:
        return any(os.path.samestat(status, each) for each in self._others)

    def go_to_end(self, path: str) -> None:
        for file in [file for file, its_path in self.log_files.items() if its_path == path]:
            file.seek(0, os.SEEK_END)

    def prepend(self, path: str, earlier: Path) -> None:
        """Put a log's earlier lines before those that it has now, without repeating a header."""
        old, new = earlier.read_bytes().splitlines(True), Path(path).read_bytes().splitlines(True)
        header = sum(1 for _ in itertools.takewhile(bool, map(bytes.__eq__, old, new)))
        Path(path).write_bytes(b"".join(old + new[header:]))
        self.go_to_end(path)
