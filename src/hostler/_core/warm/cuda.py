"""Questions to CUDA's driver library. None of them starts CUDA in the calling process, which may still fork."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress

_LIBRARY = "libcuda.so.1"
_NOT_INITIALIZED = 3  # Before `cuInit`; and from `cuInit` itself in the fork of a process that has called it.
_PROBE = f"import ctypes; print(ctypes.CDLL({_LIBRARY!r}).cuInit(0))"
_PROBE_SECONDS = 120


def driver_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports, or None without its library.

    NVML would not do: it does not know of a forward-compatibility package on the library path.
    """
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def is_started() -> bool:
    """Tell whether this process has called `cuInit`. If so, its forks cannot use a GPU."""
    with suppress(OSError):
        library = ctypes.CDLL(_LIBRARY, mode=os.RTLD_NOLOAD)
        return bool(library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
    return False


def starts_in_a_fork() -> bool:
    """Tell whether a fork of this process may call `cuInit`. That takes no memory on a GPU."""
    if (pid := os.fork()) == 0:
        status = 0
        with suppress(OSError):
            status = ctypes.CDLL(_LIBRARY).cuInit(0)
        os._exit(status == _NOT_INITIALIZED)
    return os.waitpid(pid, 0)[1] == 0


def start_error() -> int:
    """Return the error that `cuInit` gives in a new process, or 0 for none."""
    import subprocess

    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        probe = subprocess.run([sys.executable, "-I", "-S", "-c", _PROBE], capture_output=True, timeout=_PROBE_SECONDS)
        return int(probe.stdout)
    return 0
