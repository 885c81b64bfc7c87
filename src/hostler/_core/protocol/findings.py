"""What a worker reports of its training loop, and the findings that the launcher makes of it."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypedDict

FindingKind = Literal[
    "non-finite",
    "diverging",
    "not-learning",
    "same-data",
    "ranks-differ",
    "input-bound",
    "straggler",
    "hang",
    "memory-growth",
    "out-of-memory",
    "idle-gpu",
]
# With any of these, the rest of the run is likely to be of no use.
WASTEFUL = ("non-finite", "diverging", "not-learning", "same-data", "ranks-differ", "hang", "idle-gpu")

_LONGEST_LINE = 80
_LEAST_SECONDS, _LEAST_BYTES = 20, 200 * 1024**2  # Of a growth.
_MOST_SAMPLES = 240


class Finding(TypedDict):
    kind: FindingKind
    rank: int | None  # None if no single rank is at fault.
    step: int | None
    message: str


class Training(TypedDict):
    """Another optimizer has become the main one."""

    key: str  # Of the place that made it, alike in each attempt. Empty if that is not known.
    is_new: bool  # It has replaced an earlier one, and holds none of that one's weights.
    follows_curve: bool  # The code has logged metrics between the earlier one's steps.


class _Timed(TypedDict, total=False):
    begins: Training
    seconds: list[float]  # Of all its steps: in all, waiting for data, and in backward passes and collectives.


class Point(_Timed):
    """Some steps in a row."""

    step: int  # The last.
    steps: int
    values: dict[str, float]  # Their means.


class LoopFacts(TypedDict):
    loss: str  # The user's line that calls `backward`.
    data: str  # The one that reads a data loader, if there is one.
    is_on_gpu: bool
    is_reinforced: bool  # It has imported a library of environments.
    optimizers: int
    is_counted: bool  # The steps begin at 1 in each attempt, also in one that resumes.


class _Caused(TypedDict, total=False):
    cause: str  # Why the weights may differ: `bypass`, `no-sync` or `no-wrapper`.


class Sample(_Caused):
    """A digest of what several ranks should have alike, or should not."""

    of: Literal["inputs", "loss", "weights"]
    ranks: list[int]
    step: int
    place: str
    digest: int


class Growth(NamedTuple):
    bytes: int
    seconds: float
    steps: int
    now: int


class MemorySeries:
    """A process's memory over its steps. Older samples are thinned out, so that a slow rise shows too."""

    def __init__(self, least_seconds: float = _LEAST_SECONDS, least_bytes: int = _LEAST_BYTES) -> None:
        self._samples: deque[tuple[float, int, int]] = deque()
        self._least_seconds, self._least_bytes = least_seconds, least_bytes

    def add(self, when: float, step: int, size: int) -> None:
        self._samples.append((when, step, size))
        if len(self._samples) > _MOST_SAMPLES:
            samples = list(self._samples)
            self._samples = deque([*samples[: _MOST_SAMPLES // 2 : 2], *samples[_MOST_SAMPLES // 2 :]])

    def rise_since(self, seconds: float) -> int:
        then = self._samples[-1][0] - seconds
        return self._samples[-1][2] - next(size for when, _, size in self._samples if when >= then - 0.001)

    def growth(self) -> Growth | None:
        """Return a rise that has gone on through each fifth of some last stretch, and that is not slowing."""
        samples = list(self._samples)
        for count in sorted({min(each, len(samples)) for each in (25, 60, _MOST_SAMPLES)}):
            own = samples[-count:]
            if count < 11 or own[-1][0] - own[0][0] < self._least_seconds or own[-1][2] - own[0][2] < self._least_bytes:
                continue
            # The lowest in each sixth, since memory also comes and goes within a step.
            floors = [min(own[n * count // 6 : (n + 1) * count // 6], key=lambda each: each[2]) for n in range(6)]
            rates = [(b[2] - a[2]) / max(b[1] - a[1], 1) for a, b in itertools.pairwise(floors)]
            steps, rise = floors[-1][1] - floors[0][1], floors[-1][2] - floors[0][2]
            if steps >= 10 and rise >= self._least_bytes / 2 and min(rates) > rise / steps / 3:
                return Growth(own[-1][2] - own[0][2], own[-1][0] - own[0][0], own[-1][1] - own[0][1], own[-1][2])
        return None


def growth_text(what: str, growth: Growth) -> str:
    rise = f"{growth.bytes / 2**20:,.0f} MiB in {growth.steps:,} steps, to {growth.now / 2**20:,.0f} MiB"
    return f"{what} has risen by {rise}, and is not levelling off"


def place_text(path: str, line: int, source: str) -> str:
    """Return a line of the user's code as a finding names it."""
    code = source.strip()
    code = code if len(code) <= _LONGEST_LINE else f"{code[: _LONGEST_LINE - 3]}..."
    return f"{os.path.basename(path)}:{line}" + (f", `{code}`" if code else "")


def finding_line(finding: Mapping[str, Any]) -> str:
    trial = f"{finding['trial']}: " if "trial" in finding else ""
    return f"{trial}{finding['kind']}: {finding['message']}"
