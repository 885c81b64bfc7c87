"""Reading of workers' logs, for `hostler logs`, the live view and the report."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.text import printable
from hostler._core.store.folder import Folder
from hostler._core.store.state import read_state
from hostler._core.sweep.journal import SweepState
from hostler._core.sweep.points import trial_folder

_CHUNK = 1024 * 1024
_POLL_SECONDS = 0.1
_BYTES_A_LINE, _LONGEST_LINE = 4096, 1000
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")


def read_logs(folder: Folder, rank: int | None, follow: bool, tail: int | None = None) -> Iterator[bytes]:
    """Yield a run's logs, and with `follow` go on until it ends. For a sweep, yield each trial's in turn."""
    if folder.record()["kind"] != "sweep":
        yield from _run_logs(folder, rank, follow, tail)
        return
    for number in itertools.count(len(SweepState.before_events(folder).entries)):
        trial = trial_folder(folder, number)
        while follow and not trial.exists() and folder.is_alive():
            time.sleep(_POLL_SECONDS)
        if not trial.exists():
            return
        yield f"==> {trial.name} <==\n".encode()
        yield from _run_logs(trial, rank, follow, tail)


def log_of(folder: Folder, worker: Mapping[str, Any]) -> Path:
    """Return the path of a worker's log. `worker` is an item of an `attempt` event."""
    return folder.log(f"{worker['role']}-{worker['index']}")


def last_lines(log: Path, count: int) -> list[str]:
    """Return a log's end as a terminal would have left it, without colours, and without blank lines."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - count * _BYTES_A_LINE, 0))
        text = _ESCAPES.sub("", file.read(count * _BYTES_A_LINE).decode(errors="replace"))
        lines = (line.rstrip("\r").rpartition("\r")[2].strip("\b") for line in text.split("\n"))
        return [printable(line[:_LONGEST_LINE].expandtabs()) for line in lines if line.strip()][-count:]
    return []


def _run_logs(folder: Folder, rank: int | None, follow: bool, tail: int | None) -> Iterator[bytes]:
    while not (workers := read_state(folder).workers) and follow and folder.is_alive():
        time.sleep(_POLL_SECONDS)
    if rank is not None and rank >= len(workers):
        raise UsageError(f"{folder.name} has no rank {rank}: it has {len(workers)}, counted from 0")
    chosen = workers if rank is None else [workers[rank]]
    logs = [_Log(log_of(folder, w), f"[{w['rank']}] ".encode() if len(chosen) > 1 else b"") for w in chosen]
    for log in logs if tail is not None else ():
        log.skip_all_but(tail or 0)
    while True:
        more_to_come = follow and folder.is_alive()
        for log in logs:
            yield from log.new_text(more_to_come)
        if not more_to_come:
            return
        time.sleep(_POLL_SECONDS)


class _Log:
    """Reads one log file as it grows, and puts a prefix before each line."""

    def __init__(self, path: Path, prefix: bytes) -> None:
        self._path, self._prefix, self._offset = path, prefix, 0

    def skip_all_but(self, lines: int) -> None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            self._offset = end = file.seek(0, os.SEEK_END)
            end -= 1  # A last newline begins no line.
            while lines and self._offset:
                file.seek(start := max(end - _CHUNK, 0))
                chunk = file.read(end - start)
                parts = chunk.rsplit(b"\n", lines)
                self._offset = start + len(parts[0]) + 1 if len(parts) > lines else start
                lines, end = lines - (len(parts) - 1), start

    def new_text(self, more_to_come: bool) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while lines := file.readlines(_CHUNK):
                unfinished = bool(self._prefix) and not lines[-1].endswith(b"\n")
                if unfinished and more_to_come:
                    lines.pop()
                self._offset += sum(map(len, lines))
                text = b"".join(self._prefix + line for line in lines)
                if unfinished and not more_to_come:
                    text += b"\n"
                yield text
                if unfinished:
                    return
