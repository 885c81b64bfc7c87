"""How the ranks agree. They use PyTorch's store and not its collectives, so that any thread can, and no GPU waits."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from typing import Any

from hostler._core.frameworks.patches import torch as patches
from hostler._core.integrations.hooking import runtime_spec, torch_group

_LONGEST_SECONDS = 3600  # The chief may be in a long evaluation.


def rank_and_size() -> tuple[int, int]:
    """Return them as the launcher has set them, which may be one within the worker."""
    own = runtime_spec()["rank_info"]
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if runtime_spec()["is_program"] and rank.isdecimal() and size.isdecimal():
        return int(rank), int(size)
    return own["rank"], own["world_size"]


class Ranks:
    """The processes of PyTorch's default group, or this one alone. All must make the same calls for each topic."""

    def __init__(self, training: int) -> None:
        group = torch_group()
        self.rank: int = group.get_rank() if group else 0
        self.size: int = group.get_world_size() if group else 1
        self._store = patches.default_store() if self.size > 1 else None
        self._prefix, self._counts = f"hostler/{training}", Counter[str]()

    def gather(self, topic: str, value: Any, seconds: float = _LONGEST_SECONDS) -> list[Any]:
        """Return each rank's value, once all have given theirs. Raise `TimeoutError` if they do not."""
        return self._exchange(topic, value, range(self.size), seconds)

    def from_chief(self, topic: str, value: Any) -> Any:
        return self._exchange(topic, value, range(1), _LONGEST_SECONDS)[0]

    def meet(self, topic: str) -> None:
        """Wait for all ranks. The chief leaves last, since the store may end with its process."""
        self.gather(topic, None)
        self._exchange(f"{topic}-left", None, range(1, self.size), _LONGEST_SECONDS, waits=self.rank == 0)

    def _exchange(self, topic: str, value: Any, senders: range, seconds: float, waits: bool = True) -> list[Any]:
        if self._store is None:
            return [value]
        self._counts[topic] += 1
        keys = [f"{self._prefix}/{topic}/{self._counts[topic]}/{rank}" for rank in senders]
        if self.rank in senders:
            self._store.set(keys[senders.index(self.rank)], json.dumps(value))
        if not waits:
            return []
        deadline, pause = time.monotonic() + seconds, 0.0002
        while not self._store.check(keys):  # Waiting in the store would keep the other threads out of it.
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(pause := min(pause * 1.5, 0.02))
        return [json.loads(self._store.get(key)) for key in keys]
