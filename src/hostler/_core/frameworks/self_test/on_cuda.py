"""The self-test's questions to CUDA's driver, which need no framework."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from contextlib import suppress

from hostler._core.job.hardware import NVIDIA_VARIABLE, device_names
from hostler._core.warm import cuda


def numbering() -> list[list[str]] | None:
    """Return the UUIDs of the visible GPUs, first by NVML and then by CUDA."""
    import pynvml

    pynvml.nvmlInit()
    names = device_names(os.environ[NVIDIA_VARIABLE])
    if not (by_cuda := _uuids()):
        return None
    by_nvml = [
        pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(int(name))) if name.isdigit() else name
        for name in names
    ]
    return [[name[len("GPU-") :].replace("-", "") for name in by_nvml], by_cuda]


def fork_checks() -> list[bool]:
    """Return whether CUDA counts as started and whether a fork can start it, before `cuInit` and after."""
    cuda.driver_version()
    before = [cuda.is_started(), cuda.starts_in_a_fork()]
    _uuids()
    return [*before, cuda.is_started(), cuda.starts_in_a_fork()]


def first_gpus() -> list[list[str]]:
    """Return the UUIDs of this worker's GPUs, and of those that a shell's Python gets by asking for GPU 0."""
    code = f"import {__name__} as own; print(*own._uuids())"
    command = ["sh", "-c", f'{NVIDIA_VARIABLE}=0 "$0" -c "$1"', sys.executable, code]
    return [_uuids(), subprocess.run(command, capture_output=True, text=True).stdout.split()]


def _uuids() -> list[str]:
    """Start CUDA, and return the UUID of each GPU that it shows."""
    found: list[str] = []
    with suppress(OSError):
        driver, device, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuInit(0)
        while driver.cuDeviceGet(ctypes.byref(device), len(found)) == 0:
            driver.cuDeviceGetUuid_v2(uuid, device)
            found.append(uuid.raw.hex())
    return found
