"""`idle-gpu`, `out-of-memory`, and `memory-growth` outside PyTorch's loops: from what the agents see of processes."""

from __future__ import annotations

import re
from collections import deque
from statistics import fmean

from hostler._core.cluster.failures import Failure
from hostler._core.findings.stacks import innermost_users_frame
from hostler._core.job.text import printable
from hostler._core.options.durations import format_duration
from hostler._core.protocol.findings import Finding, MemorySeries, growth_text, place_text
from hostler._core.store.files import shown_size

_IDLE_WHILE_TRAINING, _IDLE_AT_ALL = 45, 15 * 60
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemory|^MemoryError|ResourceExhausted|RESOURCE_EXHAUSTED|can't allocate memory|OOM killer:"
)
_OF_A_DEVICE = re.compile(r"CUDA|GPU|RESOURCE_EXHAUSTED|ResourceExhausted")


class ResourceWatch:
    def __init__(self) -> None:
        self.peaks: dict[int, int] = {}  # Resident bytes by rank.
        self._memory: dict[int, MemorySeries] = {}
        self._idle: dict[tuple[int, str], tuple[float, int]] = {}  # Since when, and the progress at that time.
        self._percents: dict[tuple[int, str], deque[int]] = {}  # The latest of each GPU.
        self._began = 0.0  # When the first progress was seen.

    def add_memory(self, rank: int, size: int, now: float, step: int | None, progress: int) -> Finding | None:
        """Without a look inside, a buffer that fills cannot be told from a leak, so this waits for far more."""
        series = self._memory.setdefault(rank, MemorySeries(least_seconds=50, least_bytes=1024**3))
        series.add(now, progress if step is None else step, size)
        if not (growth := series.growth()):
            return None
        advice = "look for arrays that are kept from step to step, and for functions that are compiled again and again"
        message = f"rank {rank}'s {growth_text('memory', growth)}; {advice}"
        return {"kind": "memory-growth", "rank": rank, "step": step, "message": message}

    def add_gpus(
        self, rank: int, percents: dict[str, int], now: float, step: int | None, progress: int, is_on_gpu: bool
    ) -> Finding | None:
        """`progress` counts the steps and metrics so far. `is_on_gpu` says that the weights are known to be on one."""
        for name, percent in percents.items():
            self._percents.setdefault((rank, name), deque(maxlen=3)).append(percent)
            if percent:
                self._idle[rank, name] = now, progress
        others_work = any(percents.values())
        self._began = self._began if self._began or not progress else now
        has_trained = bool(self._began and now - self._began >= _IDLE_WHILE_TRAINING)
        for name in percents:
            since, then = self._idle.setdefault((rank, name), (now, progress))
            trains_elsewhere = has_trained and progress - then >= 3 and (others_work or not is_on_gpu)
            if now - since >= (_IDLE_WHILE_TRAINING if trains_elsewhere else _IDLE_AT_ALL):
                advice = "move the model and the batches to it, and check that the framework is a build for CUDA"
                if others_work:
                    advice = "start a worker for each GPU with -n, or hold fewer"
                elif not trains_elsewhere:
                    advice = "do that work in a run of its own, with --num-gpus 0"
                message = (
                    f"rank {rank} holds GPU {name}, and has not used it for {format_duration(now - since)}; {advice}"
                )
                return {"kind": "idle-gpu", "rank": rank, "step": step, "message": message}
        return None

    def least_busy(self) -> float | None:
        """Return the percentage of the time for which the least busy GPU has lately worked, if that is known."""
        return min(map(fmean, self._percents.values()), default=None)

    def out_of_memory(self, failure: Failure, step: int | None) -> Finding | None:
        said = f"{failure.type}: {failure.message}"
        if not _OUT_OF_MEMORY.search(said):
            return None
        frame = innermost_users_frame(failure.traceback or "", is_innermost_first=False)
        where = f" in {place_text(*frame)}" if frame else ""
        when = " before its first step" if step is None else f" after step {step}"
        if _OF_A_DEVICE.search(said):
            used = " ".join(re.split(r"(?<=\.) ", failure.message)[:5])
            what, advice = (
                "its device's",
                "lower the batch size and accumulate, or use mixed precision or checkpointing",
            )
        else:
            peaks = sorted(self.peaks.items(), key=lambda each: -each[1])[:4]
            used = ", ".join(f"rank {rank} had {shown_size(size)}" for rank, size in peaks)
            asked = re.sub(r"^\[enforce fail.*?DefaultCPUAllocator: |\. Error code.*", "", failure.message)
            used = "; ".join(filter(None, [used and f"when last seen, {used}", asked]))
            what, advice = "the host's", "lower the batch size or the loader's workers, or keep less data in memory"
        message = (
            f"rank {failure.rank} ran out of {what} memory{when}{where}: {printable(used[:400]).rstrip('.')}; {advice}"
        )
        return {"kind": "out-of-memory", "rank": failure.rank, "step": step, "message": message}
