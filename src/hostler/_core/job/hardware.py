"""A host's GPUs and CPUs as values. An agent reports them, and the launcher chooses the part that a job asks for."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hostler._core.errors import UsageError

if TYPE_CHECKING:  # An agent starts sooner without it.
    from hostler._core.job.settings import Settings

NVIDIA_VARIABLE, AMD_VARIABLE = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
APPLE_GPU, TPU = "Apple's GPU", "a TPU"

_ENOUGH_CPUS = 4  # For a GPU's worker and its data loaders.
_CONTEXT_BYTES, _TYPICAL_GPU_BYTES = 768 * 2**20, 16 * 2**30


@dataclass(frozen=True)
class Gpu:
    """One GPU of a host."""

    name: str  # An entry of its host's `gpu_variable`: an index, a UUID or a MIG name.
    cpus: tuple[int, ...] = ()  # Those near it, to pin its worker to; none if unknown.
    memory: int | None = None  # Bytes.
    position: int | None = None  # Among all of its host's, whichever are visible. The queue knows it by this.

    @property
    def is_mig(self) -> bool:
        return self.name.startswith("MIG-")


@dataclass(frozen=True)
class Hardware:
    """The GPUs and CPU threads of a host, or of a part of one."""

    host: str
    gpus: tuple[Gpu, ...]
    threads: int
    has_quota: bool = False  # A process sees more CPUs than it may keep busy.
    gpu_variable: str = NVIDIA_VARIABLE
    why_no_more_gpus: str | None = None  # What the driver, or a variable, says.
    other_device: str | None = None  # `APPLE_GPU` or `TPU`, which cannot be divided among workers.

    @classmethod
    def assumed(cls, host: str, gpus: int) -> Hardware:
        return cls(host, tuple(Gpu(str(index), position=index) for index in range(gpus)), 1)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Hardware:
        gpus = tuple(Gpu(**{**gpu, "cpus": tuple(gpu["cpus"])}) for gpu in data["gpus"])
        return cls(**{**data, "gpus": gpus})


def device_names(value: str) -> list[str]:
    """Return the entries of a value of `CUDA_VISIBLE_DEVICES`. CUDA stops at the first one that is not valid."""
    entries = (entry.strip() for entry in value.split(","))
    names = itertools.takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), entries)
    return list(dict.fromkeys(names))


def in_own_places(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Order GPUs so that no number is the name of one and the place of another: 1 and 2 become 2 and 1."""
    places = [str(place) for place in range(len(gpus))]
    by_name, others = {gpu.name: gpu for gpu in gpus}, (gpu for gpu in gpus if gpu.name not in places)
    return tuple(by_name.get(place) or next(others) for place in places)


def usable_fraction(share: float, gpus: Sequence[Gpu]) -> float:
    """Return the part of a process's share of a GPU that its framework may take. Its CUDA context needs the rest."""
    memory = min((gpu.memory or _TYPICAL_GPU_BYTES for gpu in gpus), default=_TYPICAL_GPU_BYTES)
    return round(max(share - _CONTEXT_BYTES / memory, share / 2), 4)


def choose_gpus(hardware: Hardware, settings: Settings, per_node: int | None = None, queues: bool = False) -> Hardware:
    """Return the hardware with only the GPUs that were asked for: `per_node`, `--devices` or `--num-gpus`.

    If the job `queues`, any of them may turn out to be those of `--num-gpus`, so all are kept.
    """
    hardware = _for_collectives(hardware, settings)
    by_name = {gpu.name: gpu for gpu in hardware.gpus}
    noun = "GPUs" if len(by_name) > 1 else "GPU"
    visible = f"only {noun} {', '.join(by_name)} can be seen" if by_name else "no GPU is visible"
    visible += f" ({hardware.why_no_more_gpus})" if hardware.why_no_more_gpus else ""
    if (per_node or 0) > len(by_name):
        raise UsageError(
            f"the GPUs asked for on each host are {per_node}, but {visible}: "
            "check the allocation, the driver, and any image"
        )
    if unknown := [name for name in settings.devices if name not in by_name]:
        raise UsageError(f"--devices names {unknown[0]}, but {visible}: see `hostler doctor`")
    if len(set(settings.devices)) < len(settings.devices):
        raise UsageError("--devices names a GPU twice: give each once")
    if (settings.num_gpus or 0) > len(by_name):
        raise UsageError(f"--num-gpus asks for {settings.num_gpus}, but {visible}: see `hostler doctor`")
    count = per_node if settings.num_gpus is None else settings.num_gpus
    chosen = tuple(by_name[name] for name in settings.devices) or hardware.gpus[: None if queues and count else count]
    if _joins_gpus(settings) and len(chosen) > 1 and any(gpu.is_mig for gpu in chosen):
        raise UsageError(
            f"-s {settings.strategy} cannot join MIG instances, since NCCL does not support them: "
            "use whole GPUs, or -n 1"
        )
    if not settings.pin_cpus:
        chosen = tuple(replace(gpu, cpus=()) for gpu in chosen)
    return replace(hardware, gpus=chosen, other_device=None if count == 0 else hardware.other_device)


def _joins_gpus(settings: Settings) -> bool:
    from hostler._core.job.strategies import STRATEGIES

    return STRATEGIES[settings.strategy].needs_own_gpu and settings.workers != 1


def _for_collectives(hardware: Hardware, settings: Settings) -> Hardware:
    """Leave out MIG instances if the workers exchange data, and there are whole GPUs for them."""
    whole = tuple(gpu for gpu in hardware.gpus if not gpu.is_mig)
    if settings.devices or len(whole) in (0, len(hardware.gpus)) or not _joins_gpus(settings):
        return hardware
    return replace(hardware, gpus=whole, why_no_more_gpus=f"-s {settings.strategy} cannot use MIG instances")


def share_cpus(gpus: Sequence[Gpu | None], threads: int) -> list[tuple[tuple[int, ...], int]]:
    """For processes that share a host, each with its GPU if any: return the CPUs to pin each to, and its threads.

    A process is pinned to the CPUs near its GPU only if that leaves it enough of them.
    """
    even_share = threads / len(gpus)
    sharers = Counter(gpu.cpus for gpu in gpus if gpu)
    shares: list[tuple[tuple[int, ...], int]] = []
    for gpu in gpus:
        near_share = len(gpu.cpus) / sharers[gpu.cpus] if gpu else 0
        if gpu and near_share >= min(even_share, _ENOUGH_CPUS):
            shares.append((gpu.cpus, max(int(min(near_share, even_share)), 1)))
        else:
            shares.append(((), max(int(even_share), 1)))
    return shares


def devices_text(used: Sequence[Hardware]) -> str:
    """Name the devices of some hosts or parts of hosts, as in "GPUs 0, 1" or "the CPUs of 2 hosts"."""
    gpus = list(dict.fromkeys((each.host, gpu.name) for each in used for gpu in each.gpus))
    hosts = len({each.host for each in used})
    if not gpus and (other := used[0].other_device):
        return other if hosts == 1 else f"{hosts} hosts, each with {other}"
    if hosts > 1:
        return f"{len(gpus)} GPUs of {hosts} hosts" if gpus else f"the CPUs of {hosts} hosts"
    return f"GPU{'s' if len(gpus) > 1 else ''} {', '.join(name for _, name in gpus)}" if gpus else "CPUs"
