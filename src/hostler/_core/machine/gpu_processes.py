"""The processes on a GPU, by NVML, and which of them keep others from using it."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.job.hardware import NVIDIA_VARIABLE, device_names
from hostler._core.machine.devices import gpu_handles, open_nvml
from hostler._core.machine.processes import family_of

_SMALL_BYTES, _SMALL_SHARE = 512 * 2**20, 0.1  # Of each process, and of all on one GPU together.
# A training that has just begun is small and idle too, while it loads its data.
_YOUNG_SECONDS = 120


def occupying_processes(position: int) -> list[int]:
    """Return those that compute on a GPU, without the small and idle ones, such as a desktop's daemons.

    A process counts whenever NVML cannot tell its size or its use.
    """
    for handle in list(gpu_handles().values())[position : position + 1]:
        sizes = _sizes(handle)
        small = {pid: size for pid, size in sizes.items() if size is not None and size <= _SMALL_BYTES}
        idle = _idle_among(handle, small) if small else set()
        return [pid for pid in sizes if pid not in idle or _age(pid) < _YOUNG_SECONDS]
    return []


def find_stray(worker: int, given: str) -> tuple[int, int] | None:
    """Return a process of a worker that has chosen another GPU than the `given` and computes there, with that GPU.

    NVML alone would not do: in a container its process ids are the host's, and one may by chance be a worker's too.
    """
    names, others = device_names(given), dict[int, int]()
    for position, (uuid, handle) in enumerate(gpu_handles().items()):
        if not any(uuid.startswith(name) or name == _index_of(handle) for name in names):
            others |= dict.fromkeys(_sizes(handle), position)
    for pid in others.keys() & family_of(worker) if others else ():
        with suppress(OSError):
            variables = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            chosen = dict(each.partition("=")[::2] for each in variables).get(NVIDIA_VARIABLE)
            if chosen is None or not set(device_names(chosen)) <= set(names):
                return pid, others[pid]
    return None


def _index_of(handle: Any) -> str | None:
    with suppress(open_nvml().NVMLError):  # A MIG instance has none.
        return str(open_nvml().nvmlDeviceGetIndex(handle))
    return None


def _sizes(handle: Any) -> dict[int, int | None]:
    nvml = open_nvml()
    with suppress(nvml.NVMLError):
        return {each.pid: each.usedGpuMemory for each in nvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    return {}


def _idle_among(handle: Any, sizes: dict[int, int]) -> set[int]:
    nvml = open_nvml()
    with suppress(nvml.NVMLError):  # A GPU that shares the machine's memory has no size.
        if sum(sizes.values()) > _SMALL_SHARE * nvml.nvmlDeviceGetMemoryInfo(handle).total:
            return set()
    try:
        if nvml.nvmlDeviceGetComputeMode(handle) != nvml.NVML_COMPUTEMODE_DEFAULT:
            return set()  # The driver admits no second process.
        return set(sizes) - {each.pid for each in nvml.nvmlDeviceGetProcessUtilization(handle, 0) if each.smUtil}
    except nvml.NVMLError as error:
        return set(sizes) if error.value == nvml.NVML_ERROR_NOT_FOUND else set()  # No process has worked of late.


def _age(pid: int) -> float:
    """Return a process's seconds. One that is hidden from this user, or by a container, counts as old."""
    try:
        ticks = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return _YOUNG_SECONDS
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
