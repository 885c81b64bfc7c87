"""Read the ranks' stacks: which process is which rank, where it is in the user's code, and whether it hangs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hostler._core.job.target import is_users_code
from hostler._core.options.durations import format_duration
from hostler._core.protocol.findings import Finding, place_text

_FRAME = re.compile(r'^ +File "(.*)", line (\d+),? in (.*)(?:\n {4}(.*))?', re.MULTILINE)
_COLLECTIVE_FILE = re.compile(r"distributed_c10d|/parallel/distributed|/fsdp/|collective|multihost|mpi_ops")
_WAITS_FOR_GPU = re.compile(r"\.(item|cpu|tolist|numpy|backward)\(|synchronize|float\(|\.step\(")
_LABEL = re.compile(r"(\d+): process (\d+)(?:, RANK=(\d+))?")
_MOST_IDLE_CORES, _MOST_IDLE_BYTES = 0.03, 20_000  # A second.


class Reading(NamedTuple):
    """What one rank's processes are doing."""

    stack: str
    cores: float
    bytes_per_second: float  # Read or written, also over a network.


def labels_by_rank(labels: Mapping[str, str], known: Mapping[tuple[int, int], int], is_program: bool) -> dict[int, str]:
    """Return the label of each rank's process, given all stacks by label.

    `known` has the rank of each process that has trained, by its worker and its id. A launcher comes before its ranks.
    """
    found: dict[int, str] = {int(label): label for label in labels if label.isdecimal()}
    certain = {}
    for label in labels:
        if match := _LABEL.fullmatch(label):
            worker, pid, rank = int(match[1]), int(match[2]), match[3]
            if (worker, pid) in known:
                certain[known[worker, pid]] = label
            elif is_program and "/multiprocessing/spawn.py" not in labels[label]:
                found[worker if rank is None else int(rank)] = label
    return found | certain


def innermost_users_frame(stack: str, is_innermost_first: bool = True) -> tuple[str, int, str] | None:
    """Return the path, the line's number and, if the stack has it, the line."""
    frames = _FRAME.findall(stack)
    own = [each for each in frames if is_users_code(each[0]) and each[0][0] != "<" and "/hostler/_core/" not in each[0]]
    if not own:
        return None
    path, line, _, source = own[0 if is_innermost_first else -1]
    return path, int(line), source


def hang(
    readings: Mapping[int, Reading], seconds: float, step: int | None, has_gpus: bool, source: Callable[[str, int], str]
) -> Finding | None:
    """Return the finding for ranks that have made no progress, unless one of them shows a sign of work."""
    places, calls, idle = {}, {}, []
    for rank, reading in sorted(readings.items()):
        if "/bdb.py" in reading.stack:  # It is in the debugger.
            return None
        frame = innermost_users_frame(reading.stack)
        line = source(*frame[:2]) if frame else ""
        places[rank] = place_text(*frame[:2], line) if frame else "code that is not yours"
        is_idle = reading.cores < _MOST_IDLE_CORES and reading.bytes_per_second < _MOST_IDLE_BYTES
        if call := _collective_in(reading.stack, is_idle or has_gpus):
            calls[rank] = call
        elif has_gpus and not is_idle and _WAITS_FOR_GPU.search(line):  # NCCL waits by spinning.
            calls[rank] = "the GPU's work"
        elif is_idle:
            idle.append(rank)
        else:
            return None
    if not idle and has_gpus and set(calls.values()) & {"backward", "the GPU's work"}:
        return None  # That may be one long computation.
    long, advice = (
        format_duration(seconds),
        "`hostler show --stacks` has all stacks, and --stall-timeout ends such a run",
    )
    if not idle:  # The one in another collective than the rest is the likeliest to have left one out.
        alone = [rank for rank in calls if list(places.values()).count(places[rank]) == 1]
        if len(alone) > 1:  # A backward pass is where a rank belongs.
            alone = [rank for rank in alone if calls[rank] != "backward"]
        odd = alone[0] if len(alone) == 1 else None
        listed = "; ".join(
            f"rank {rank} in {calls[rank]}, in {places[rank]}" for rank in sorted(calls, key=lambda r: r != odd)[:4]
        )
        text = (
            f"all ranks have waited for {long}: {listed}; every rank must call the same collectives in the same order"
        )
        return {"kind": "hang", "rank": odd, "step": step, "message": text}
    odd = min(idle, key=lambda rank: [places[each] for each in idle].count(places[rank]))
    waiting = sorted(set(calls.values()))
    others = f"; the other ranks wait in {' and '.join(waiting)}" if waiting else ""
    is_alike = len(idle) > 1 and len({places[each] for each in idle}) == 1 and not calls
    who = f"all {len(idle)} ranks have" if is_alike else f"rank {odd} has"
    message = f"{who} been in {places[odd]}, for {long}, with no sign of work{others}; {advice}"
    return {"kind": "hang", "rank": None if is_alike else odd, "step": step, "message": message}


def is_in_collective(reading: Reading) -> bool:
    return _collective_in(reading.stack, may_be_backward=False) is not None


def _collective_in(stack: str, may_be_backward: bool) -> str | None:
    frames = [(path, name) for path, _, name, _ in _FRAME.findall(stack) if "/hostler/_core/" not in path]
    if frames and frames[0][1] in ("_engine_run_backward", "backward") and "/torch/" in frames[0][0]:
        return "backward" if may_be_backward else None
    inner = []
    for path, name in frames:
        if is_users_code(path):
            break
        if _COLLECTIVE_FILE.search(path):
            inner.append(name)
    is_direct = frames and _COLLECTIVE_FILE.search(frames[0][0])
    return (
        next((name for name in reversed(inner) if name[0] != "_" and name != "wrapper"), inner[0])
        if is_direct
        else None
    )
