"""This host's CPUs and GPUs, found without starting a context: NVIDIA's by NVML, and AMD's by the kernel."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hostler._core.job.hardware import AMD_VARIABLE, APPLE_GPU, NVIDIA_VARIABLE, TPU, Gpu, Hardware, device_names

_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)
_PLUGINS_UNSAFE_TO_FORK = {"libtpu": TPU, "intel_extension_for_pytorch": "an XPU"}

# Kubernetes sets no quota for a request without a limit, so the back end passes the request on.
NODE_CPUS_VARIABLE = "HOSTLER_NODE_CPUS"


def find_hardware(environment: Mapping[str, str], root: Path = Path("/")) -> Hardware:
    """`root` is where `/dev`, `/proc` and `/sys` are."""
    cpus = visible_cpus()
    threads = min(len(cpus), cpu_quota(environment, root) or len(cpus))
    known, problem = _ask_nvml(cpus)
    variable, named_by = NVIDIA_VARIABLE, NVIDIA_VARIABLE
    if not known and (count := _count_amd_gpus(environment, root)):
        known, problem = {str(index): Gpu(str(index), position=index) for index in range(count)}, None
        variable = AMD_VARIABLE
        named_by = AMD_VARIABLE if AMD_VARIABLE in environment else NVIDIA_VARIABLE  # HIP reads both.
    gpus = tuple(known.values())
    if (inherited := environment.get(named_by)) is not None:
        # The entries are trusted as they are.
        gpus = tuple(_describe(name, known) for name in device_names(inherited))
        problem = f'{named_by} is "{inherited}"'
    return Hardware(os.uname().nodename, gpus, threads, threads < len(cpus), variable, problem, _other_device(root))


def gpu_uuids() -> list[str]:
    """Return those of all GPUs that NVML knows, by their positions."""
    return list(gpu_handles())


@functools.cache
def gpu_handles() -> dict[str, Any]:
    """Return NVML's handle of each GPU or MIG instance by its UUID."""
    handles: dict[str, Any] = {}
    nvml = open_nvml()
    for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
        with suppress(nvml.NVMLError):
            whole = nvml.nvmlDeviceGetHandleByIndex(index)
            handles |= {nvml.nvmlDeviceGetUUID(each): each for each in list(_mig_handles(nvml, whole)) or [whole]}
    return handles


@functools.cache
def open_nvml() -> Any:
    """Return pynvml, started for as long as this process lives, or None."""
    with suppress(Exception):  # No package, or no driver.
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


def host_cold_reason(hardware: Hardware) -> str | None:
    """Say why no worker on this host can be a fork."""
    if sys.platform != "linux":
        return "forking a framework is safe on Linux only"
    # Not by `/dev/kfd` alone, which a processor's own graphics bring to a machine with NVIDIA's cards.
    unsafe = ["ROCm"] if hardware.gpu_variable == AMD_VARIABLE else []
    unsafe += [TPU] if hardware.other_device == TPU else []
    unsafe += [name for plugin, name in _PLUGINS_UNSAFE_TO_FORK.items() if find_spec(plugin)]
    return f"{unsafe[0]} does not survive a fork" if unsafe else None


def _describe(name: str, known: dict[str, Gpu]) -> Gpu:
    match = next((gpu for uuid, gpu in known.items() if gpu.name == name or uuid.startswith(name)), None)
    return replace(match, name=name) if match else Gpu(name, position=int(name) if name.isdigit() else None)


def _ask_nvml(cpus: set[int]) -> tuple[dict[str, Gpu], str | None]:
    """Return the GPUs by their UUIDs, and why there are no more."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # Far quicker than the import, on a host without a driver.
        import pynvml
    except (OSError, ImportError) as error:
        return {}, f"NVML cannot be loaded: {error}"
    found: dict[str, Gpu] = {}
    problem = None
    try:
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                whole = _read_gpu(pynvml, handle, str(index), cpus)
                found |= dict(_mig_instances(pynvml, handle, whole)) or {pynvml.nvmlDeviceGetUUID(handle): whole}
            except pynvml.NVMLError as error:
                problem = f"NVML says of GPU {index}: {error}"
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        problem = f"NVML says: {error}"
    return {uuid: replace(gpu, position=position) for position, (uuid, gpu) in enumerate(found.items())}, problem


def _read_gpu(pynvml: Any, handle: Any, name: str, cpus: set[int]) -> Gpu:
    near: tuple[int, ...] = ()
    with suppress(pynvml.NVMLError):
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, max(cpus) // _WORD_BITS + 1)
        near = tuple(cpu for cpu in sorted(cpus) if words[cpu // _WORD_BITS] >> (cpu % _WORD_BITS) & 1)
    return Gpu(name, near, _memory(pynvml, handle))


def _memory(pynvml: Any, handle: Any) -> int | None:
    with suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    return None


def _mig_instances(pynvml: Any, handle: Any, whole: Gpu) -> Iterator[tuple[str, Gpu]]:
    """Yield the parts that MIG has divided a GPU into, with their UUIDs."""
    for part in _mig_handles(pynvml, handle):
        uuid = pynvml.nvmlDeviceGetUUID(part)
        yield uuid, replace(whole, name=uuid, memory=_memory(pynvml, part))


def _mig_handles(pynvml: Any, handle: Any) -> Iterator[Any]:
    with suppress(pynvml.NVMLError):  # Most GPUs have no MIG.
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(pynvml.NVMLError):  # This place is empty.
                    yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)


def _count_amd_gpus(environment: Mapping[str, str], root: Path) -> int:
    """Count those that ROCm would show this process. HIP numbers them from 0, whichever they are."""
    if not os.access(root / "dev/kfd", os.R_OK | os.W_OK):
        return 0
    count = 0
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        with suppress(OSError, KeyError, ValueError):  # The kernel hides a GPU that is outside our cgroup.
            properties = dict(line.split() for line in path.read_text().splitlines())
            device = root / f"dev/dri/renderD{properties['drm_render_minor']}"
            count += int(properties["simd_count"]) > 0 and os.access(device, os.R_OK | os.W_OK)
    if (chosen := environment.get("ROCR_VISIBLE_DEVICES")) is not None:
        return min(count, len([entry for entry in chosen.split(",") if entry.strip()]))
    return count


def _other_device(root: Path) -> str | None:
    if sys.platform == "darwin" and os.uname().machine == "arm64":
        return APPLE_GPU
    # From v5 on, a TPU's chips are VFIO devices.
    has_tpu = (root / "dev/accel0").exists() or ((root / "dev/vfio/0").exists() and find_spec("libtpu"))
    return TPU if has_tpu else None


def visible_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cpu_quota(environment: Mapping[str, str], root: Path = Path("/")) -> int | None:
    """Return the lowest limit of this process's cgroups and their parents. A container sees all of its host's CPUs."""
    quotas = [math.ceil(each) for folder in _cgroups(root) if (each := _quota_in(folder))]
    if (requested := environment.get(NODE_CPUS_VARIABLE, "")).isdecimal() and int(requested):
        quotas.append(int(requested))
    return min(quotas, default=None)


def _cgroups(root: Path) -> Iterator[Path]:
    """Yield the folders that may limit the CPU. In a container the mount's top is its own cgroup, whatever its path."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # Version 2 has no controllers' names.
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _quota_in(folder: Path) -> float | None:
    with suppress(OSError, ValueError):  # Without a limit it is "max" in version 2, and -1 in version 1.
        if (folder / "cpu.max").exists():
            quota, period = map(int, (folder / "cpu.max").read_text().split())
        else:
            quota, period = (int((folder / f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
        return quota / period if quota > 0 else None
    return None
