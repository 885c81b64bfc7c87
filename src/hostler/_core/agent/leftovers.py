"""Tell which of the processes that a worker has left behind were still at work, and which were only helpers.

The template ends them all. If one was at work, as after `python train.py &` without a `wait`, the run has failed.
"""

from __future__ import annotations

import ast
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hostler._core.job.target import is_users_code, module_files
from hostler._core.machine import processes

# These serve a training. They are named, since they are busy as they start and as they upload.
_HELPER = re.compile(
    r"(tensorboard|wandb|mlflow|aim|jupyter|ray|raylet|gcs_server|vllm|sglang|gpustat|nvitop|nvidia|rocm|py-spy"
    r"|http\.server|multiprocessing\.(resource_tracker|forkserver)|joblib|torch_shm_manager|compile_worker)([-_.].*)?"
)
_LAUNCHER = re.compile(r"torchrun|accelerate|deepspeed|mpirun|mpiexec|horovodrun|torch\.distributed\.(run|launch)")
_PYTHON = re.compile(r"python[\d.]*")

_STARTING_SECONDS = 0.2  # For a shell's fork to become its program, and for one that was just signalled to end.
_WATCHING_SECONDS = 0.3
_BUSY_SHARE = 0.1  # Of a core.
_FORKED_WITHOUT_EXEC = 0x40
_LISTENING, _CONNECTED = "0A", "01"  # States in /proc/net/tcp.


@dataclass(frozen=True)
class _Process:
    pid: int
    program: str  # Its script, its module, or else its executable.
    source: str | None  # The path of its script or module, if that is the user's Python code.
    is_fork: bool  # It runs its parent's program, as a data loader's worker does.
    seconds: float  # Of CPU time.

    def is_named(self, pattern: re.Pattern[str]) -> bool:
        name = os.path.basename(os.path.dirname(self.program) if self.program.endswith("__main__.py") else self.program)
        return not self.source and bool(pattern.fullmatch(name))


def find_unfinished(orphans: Collection[int]) -> dict[int, list[str]]:
    """Return, for each orphan, the names of the processes from it down that were at work. It may take a moment."""
    if not any(next(_without_helpers(pid), None) for pid in orphans):
        return {}
    time.sleep(_STARTING_SECONDS)
    before = {each.pid: each.seconds for pid in orphans for each in _without_helpers(pid)}
    time.sleep(_WATCHING_SECONDS if before else 0)
    found: dict[int, list[str]] = {}
    for pid in orphans:
        for each in _without_helpers(pid):
            is_busy = each.seconds - before.get(each.pid, 0) >= _BUSY_SHARE * _WATCHING_SECONDS
            if _is_at_work(each, is_busy):
                # Without its arguments, which may hold a secret.
                found.setdefault(pid, []).append(f"{os.path.basename(each.program)} (process {each.pid})")
    return found


def _is_at_work(process: _Process, is_busy: bool) -> bool:
    if process.is_fork:
        return is_busy
    if process.is_named(_LAUNCHER):
        return True
    if process.source:  # It may be waiting for data or for a GPU, so it counts unless it would never end.
        return is_busy or not (_is_server(process.pid) or _loops_for_ever(process.source))
    return is_busy and not _is_server(process.pid)


def _without_helpers(pid: int) -> Iterator[_Process]:
    """Yield a living process and its descendants, other than the known helpers and theirs."""
    skipped: set[int] = set()
    first = _describe(pid)
    for member in processes.family_of(pid) if first and not first.is_named(_HELPER) else ():
        if member not in skipped and (process := _describe(member)):
            if process.is_named(_HELPER):
                skipped.update(processes.family_of(member))
            else:
                yield process


def _describe(pid: int) -> _Process | None:
    with suppress(OSError, IndexError, ValueError):  # It has ended.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        command = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).rstrip("\0").split("\0")
        if fields[0] != b"Z":
            is_fork = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
            seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            return _Process(pid, *_program_of(command, pid), is_fork, seconds)
    return None


def _program_of(command: list[str], pid: int) -> tuple[str, str | None]:
    """Return the `program` and the `source` of a `_Process`."""
    arguments = iter(command[1:] if _PYTHON.fullmatch(os.path.basename(command[0])) else ())
    for argument in arguments:
        if argument == "-c":
            module = re.match(r"from ([\w.]+) import", next(arguments, ""))  # As `multiprocessing` starts its own.
            return module[1] if module else command[0], None
        if argument == "-m":
            name, cwd = next(arguments, ""), os.readlink(f"/proc/{pid}/cwd")
            found = module_files(f"{name}.__main__", [cwd]) or module_files(name, [cwd])
            return name, found[-1][1] if found else None
        if argument in ("-X", "-W"):
            next(arguments, None)
        elif not argument.startswith("-"):
            path = os.path.join(os.readlink(f"/proc/{pid}/cwd"), argument)
            return argument, path if path.endswith(".py") and is_users_code(path) else None
    return command[0], None


def _is_server(pid: int) -> bool:
    """Tell whether a process listens on a port. A rank does too, but one that has a peer's connection is no server."""
    sockets, states = set(), set()
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            sockets.add(os.readlink(link))
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows = map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:])
            states |= {row[3] for row in rows if f"socket:[{row[9]}]" in sockets}
    return _LISTENING in states and _CONNECTED not in states


def _loops_for_ever(source: str) -> bool:
    """Tell whether a file has a `while True` with no way out, as a monitor has."""
    with suppress(OSError, SyntaxError, ValueError):
        return any(
            isinstance(loop, ast.While)
            and isinstance(loop.test, ast.Constant)
            and not any(isinstance(each, ast.Break | ast.Return | ast.Yield) for each in ast.walk(loop))
            for loop in ast.walk(ast.parse(Path(source).read_bytes()))
        )
    return False
