"""The functions that the self-test runs as jobs. `framework` names a module of this folder."""

from __future__ import annotations

import hashlib
import importlib
import os
import signal
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Protocol, cast

from hostler._core.project.provenance import installed_version
from hostler._core.worker.api import checkpoint, context, restore

FRAMEWORKS = ("torch", "jax", "tensorflow")

_SIZE = 256
_REDUCTIONS = 3
_HOLDING_SECONDS = 2


class Framework(Protocol):
    """The functions of each framework's module. Arrays are of float32, and on the worker's own device."""

    def to_device(self, values: Any) -> Any: ...

    def to_host(self, array: Any) -> Any: ...

    def ones(self, count: int) -> Any:
        """Return an array whose memory has been taken. Raise if the device has too little."""

    def is_on_gpu(self, array: Any) -> bool: ...

    def all_reducer(self, count: int) -> Any:
        """Return a function that sums an array of ones over all devices, and returns the first sum."""

    def devices(self) -> int:
        """Return how many take part in that sum."""


def probe() -> dict[str, Any]:
    """Return what this worker's host has, and how much of its GPUs' memory is in use."""
    versions = {name: installed_version(name) for name in FRAMEWORKS if find_spec(name)}
    found = {"device": context().device, "frameworks": versions, "has_numpy": bool(find_spec("numpy"))}
    # Containers and nodes may share a host name, but each has its own first worker.
    return found | {"host": os.uname().nodename, "is_first_on_host": context().local_rank == 0, "gpus": _gpus()}


def compute(framework: str) -> str:
    """Return a digest of a fixed computation on this worker's device."""
    import numpy

    own = _framework(framework)
    matrix = own.to_device(numpy.random.default_rng(0).standard_normal((_SIZE, _SIZE), numpy.float32))
    product = matrix @ matrix
    if context().device != "cpu" and not own.is_on_gpu(product):
        raise RuntimeError(f"{framework} has computed on the CPU, and not on {context().device}")
    return hashlib.sha256(own.to_host(product).tobytes()).hexdigest()[:16]


def crash_and_go_on(framework: str) -> dict[str, Any]:
    """Save and be killed. After the restart, return what was restored, a digest and an all-reduce's figures."""
    own, here = _framework(framework), context()
    if not here.restarts:
        own.all_reducer(1)()  # All ranks are there.
        checkpoint({"ones": own.ones(_SIZE)}, 1, background=True)
        if here.is_chief and here.latest_checkpoint:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    restored = restore()["ones"]
    count = 2**20 if here.device == "cpu" else 2**24
    reduce = own.all_reducer(count)
    reduce()
    began = time.perf_counter()
    sums = [reduce() for _ in range(_REDUCTIONS)]
    return {
        "is_restored": bool(own.to_host(restored).sum() == _SIZE) and own.is_on_gpu(restored) == (here.device != "cpu"),
        "digest": compute(framework),
        "is_summed": sums == [own.devices()] * _REDUCTIONS,
        "devices": own.devices(),
        "bytes_per_second": 4 * count * _REDUCTIONS / (time.perf_counter() - began),
    }


def exceed_limit(framework: str, total_bytes: int) -> bool:
    """Take a twentieth of the GPU's memory, and return whether a quarter more is refused."""
    own = _framework(framework)
    held = [own.ones(total_bytes // 20 // 4)]
    try:
        held.append(own.ones(total_bytes // 4 // 4))
    except Exception:  # Each framework has its own kind for this.
        return True
    return False


def hold_memory(framework: str, held_bytes: int, trial: int) -> float:
    """Hold memory for long enough that the other trials take theirs meanwhile."""
    own = _framework(framework)
    held = own.ones(max(held_bytes // 4, 1))
    compute(framework)
    time.sleep(_HOLDING_SECONDS if held_bytes else 0)
    return float(own.to_host(held[:1])[0]) + trial


def ask_cuda(question: str, trial: int = 0) -> Any:
    """Call a function of `on_cuda.py`. A sweep needs a parameter, which `trial` is."""
    return getattr(importlib.import_module(f"{__package__}.on_cuda"), question)()


def train(framework: str, steps: int) -> Any:
    """Only PyTorch has this."""
    return importlib.import_module(f"{__package__}.on_{framework}").train(steps)


def _framework(name: str) -> Framework:
    return cast("Framework", importlib.import_module(f"{__package__}.on_{name}"))


def _gpus() -> dict[str, Any]:
    """Return the model, the size, the used bytes and the utilization of each visible GPU that NVML knows."""
    found: dict[str, Any] = {}
    with suppress(Exception):  # No package, or no driver.
        import pynvml

        pynvml.nvmlInit()
        by_index, by_uuid = pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetHandleByUUID
        for name in filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")):
            handle = by_index(int(name)) if name.isdigit() else by_uuid(name)
            model = f"{pynvml.nvmlDeviceGetName(handle)}, driver {pynvml.nvmlSystemGetDriverVersion()}"
            found[name] = {"total": 0, "used": 0, "model": model, "percent": None}
            with suppress(pynvml.NVMLError):
                found[name]["percent"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            with suppress(pynvml.NVMLError):  # A GPU that shares the machine's memory has no figures for it.
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                found[name] |= {"total": memory.total, "used": memory.used}
    return found
