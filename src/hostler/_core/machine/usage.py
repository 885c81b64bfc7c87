"""What workers use of the CPUs, the memory and their GPUs."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.machine.devices import open_nvml
from hostler._core.machine.processes import family_of

if TYPE_CHECKING:
    from hostler._core.protocol.events import ResourceUse

SAMPLE_SECONDS = 5


class Meter:
    """Samples what one worker uses.

    CPU time includes its descendants where the kernel lists them. Memory is its own alone, since they share it.
    """

    def __init__(self, pid: int, gpu: str | None) -> None:
        self._pid, self._gpu = pid, gpu
        self._seconds, self._when = 0.0, time.monotonic()

    def sample(self) -> ResourceUse | None:
        now = time.monotonic()
        if now - self._when < 1:
            return None
        try:
            pages = int(Path(f"/proc/{self._pid}/statm").read_bytes().split()[1])
            seconds = _ticks(self._pid) / os.sysconf("SC_CLK_TCK")
        except OSError:
            return None
        cpu = max(seconds - self._seconds, 0) / (now - self._when)
        self._seconds, self._when = seconds, now
        use: ResourceUse = {
            "cpu": round(cpu, 2),
            "memory": pages * os.sysconf("SC_PAGE_SIZE"),
            "gpu": None,
            "gpu_memory": None,
        }
        _add_gpu_use(use, self._gpu)
        return use


def work_of(pid: int) -> list[float]:
    """Return the CPU seconds that a process and its descendants have used, and the bytes that they have moved."""
    seconds = moved = 0.0
    for member in family_of(pid):
        with suppress(OSError):
            seconds += sum(map(int, Path(f"/proc/{member}/stat").read_bytes().rpartition(b")")[2].split()[11:15]))
            moved += sum(int(line.split()[1]) for line in Path(f"/proc/{member}/io").read_text().splitlines()[:2])
    return [seconds / os.sysconf("SC_CLK_TCK"), moved]


def gpu_percents(names: Sequence[str]) -> dict[str, int]:
    """Return how busy each of these GPUs is, as far as NVML knows."""
    found = {}
    for name in names:
        use: ResourceUse = {"cpu": 0, "memory": 0, "gpu": None, "gpu_memory": None}
        _add_gpu_use(use, name)
        if use["gpu"] is not None:
            found[name] = use["gpu"]
    return found


def _ticks(pid: int | str) -> int:
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:15]))
    with suppress(OSError):
        ticks += sum(map(_ticks, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return ticks


def _add_gpu_use(use: ResourceUse, name: str | None) -> None:
    if name is not None and (nvml := open_nvml()):
        with suppress(nvml.NVMLError):
            device = (
                nvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdigit() else nvml.nvmlDeviceGetHandleByUUID(name)
            )
            with suppress(nvml.NVMLError):  # A GPU that shares the machine's memory has no figure for it.
                use["gpu_memory"] = nvml.nvmlDeviceGetMemoryInfo(device).used
            use["gpu"] = nvml.nvmlDeviceGetUtilizationRates(device).gpu
