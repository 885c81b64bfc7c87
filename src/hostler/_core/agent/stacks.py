"""The stacks of the Python processes below a worker. `worker/stack_dumps.py` is their side."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hostler._core.machine import processes
from hostler._core.worker.stack_dumps import DUMP_NAME, STACKS_SIGNAL

_DUMP_FILE = re.compile(rf".*[/:]{DUMP_NAME}\w* \(deleted\)")  # As /proc shows it.


def request_dumps(worker: int) -> None:
    for pid, _ in _offering(worker):
        if processes.handles(pid, STACKS_SIGNAL):
            with suppress(OSError):
                os.kill(pid, STACKS_SIGNAL)


def read_dumps(worker: int) -> dict[str, str]:
    """Return all that each process has written so far, by a label with its id and its `RANK`."""
    dumps = {}
    for pid, file in _offering(worker):
        with suppress(OSError):
            variables = Path(f"/proc/{pid}/environ").read_bytes().decode(errors="replace").split("\0")
            label = ", ".join([f"process {pid}", *(each for each in variables if each.startswith("RANK="))])
            dumps[label] = file.read_text(errors="replace")
    return dumps


def _offering(worker: int) -> Iterator[tuple[int, Path]]:
    """Yield each process with its file. A fork, such as a data loader, shares its parent's, and is left out."""
    seen = set()
    for pid in processes.family_of(worker):
        for file in Path(f"/proc/{pid}/fd").glob("*"):
            with suppress(OSError):
                if _DUMP_FILE.fullmatch(os.readlink(file)) and (inode := file.stat().st_ino) not in seen:
                    seen.add(inode)
                    yield pid, file
