"""`input-bound` and `straggler`, from where each rank's steps spend their time."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from hostler._core.protocol.findings import Finding, Point

_STRETCH_SECONDS, _STRETCH_STEPS = 1.0, 4  # Steps are judged together, since a loader's workers deliver in bursts.
_STRETCHES, _FEWEST_AT_END = 8, 3
_BUSY_PERCENT = 80
_LEAST_WAIT = 0.01  # Seconds a step. Below that, a tiny model's loop would count, which nobody can speed up.


class _Stretch(NamedTuple):
    """The mean seconds of some steps."""

    total: float
    data: float
    own: float  # All but backward passes and collectives, in which a rank may be waiting for others.


@dataclass
class _Rank:
    stretches: deque[_Stretch] = field(default_factory=lambda: deque(maxlen=_STRETCHES))
    sums: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0, 0.0])  # Steps, and the seconds of a `Point`.
    steps: int = 0
    own_seconds: float = 0.0
    step: int = 0
    places: dict[str, str] = field(default_factory=dict)

    def usual(self, part: str) -> float:
        return float(median(getattr(each, part) for each in self.stretches))


class TimingWatch:
    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._size = 1

    def set_places(self, rank: int, data: str, loss: str) -> None:
        self._ranks.setdefault(rank, _Rank()).places = {"data": data, "loss": loss}

    def add(self, rank: int, size: int, point: Point) -> bool:
        """Return whether there is something new to judge."""
        own, self._size = self._ranks.setdefault(rank, _Rank()), size
        if "seconds" not in point:
            return False
        own.sums = [a + b for a, b in zip(own.sums, (point["steps"], *point["seconds"]), strict=True)]
        own.steps, own.step = own.steps + point["steps"], point["step"]
        own.own_seconds += point["seconds"][0] - point["seconds"][2]
        steps, total, data, sync = own.sums
        if total < _STRETCH_SECONDS or steps < (_STRETCH_STEPS if total < 4 * _STRETCH_SECONDS else 1):
            return False
        own.stretches.append(_Stretch(total / steps, data / steps, (total - sync) / steps))
        own.sums = [0.0] * 4
        return True

    def chiefs_wait(self) -> float:
        """Return for how many seconds in all rank 0 has waited for the slowest rank."""
        means = {rank: own.own_seconds / own.steps for rank, own in self._ranks.items() if own.steps}
        return (max(means.values()) - means[0]) * self._ranks[0].steps if 0 in means and self._size > 1 else 0.0

    def judge(self, is_end: bool = False, is_on_gpu: bool = False, least_busy: float | None = None) -> Finding | None:
        """A GPU works while its process waits, in any line that reads a result. So one must be seen to idle.

        A GPU that waits for another rank counts as busy, since NCCL spins.
        """
        if is_on_gpu and (least_busy or 0) >= _BUSY_PERCENT:
            return None
        fewest = _FEWEST_AT_END if is_end else _STRETCHES
        ranks = {rank: own for rank, own in self._ranks.items() if len(own.stretches) >= fewest}
        if len(ranks) < self._size or not ranks:
            return None
        may_straggle = self._size > 1 and (least_busy is not None or not is_on_gpu)
        return (self._straggler(ranks) if may_straggle else None) or self._input_bound(ranks)

    def _straggler(self, ranks: dict[int, _Rank]) -> Finding | None:
        rank = max(ranks, key=lambda each: ranks[each].usual("own"))
        slow, others = ranks[rank], [own for each, own in ranks.items() if each != rank]
        usual, total = median(each.usual("own") for each in others), slow.usual("total")
        least = max(0.3 * total, 2 * _LEAST_WAIT, usual)
        if sum(each.own - usual < least for each in slow.stretches) > 1:
            return None
        wait = slow.usual("own") - usual
        if slow.usual("data") - median(each.usual("data") for each in others) > wait / 2:
            cause = (
                f"it waits for data in {slow.places.get('data')}; look at its disk, its shard and its loader's workers"
            )
        else:
            cause = (
                f"it comes late to {slow.places.get('loss') or 'the step'}; look for work that only it does, "
                "for longer batches, and for another job on its device"
            )
        message = f"the others wait {_ms(wait)} of each step's {_ms(total)} for rank {rank}: {cause}"
        return {"kind": "straggler", "rank": rank, "step": slow.step, "message": message}

    def _input_bound(self, ranks: dict[int, _Rank]) -> Finding | None:
        for own in ranks.values():
            if sum(each.data < max(_LEAST_WAIT, each.total / 2) for each in own.stretches) > 1:
                return None
        own = ranks[min(ranks)]
        data, total = own.usual("data"), own.usual("total")
        message = (
            f"{data / total:.0%} of each step's {_ms(total)} is spent waiting for data, in {own.places.get('data')}; "
            "raise the loader's num_workers, prepare the data beforehand, or put it on a faster disk"
        )
        return {"kind": "input-bound", "rank": None, "step": own.step, "message": message}


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
