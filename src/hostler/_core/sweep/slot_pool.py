"""A running sweep's slots: which are free, and which wait for a node that was lost."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from hostler._core.cluster.cluster import Cluster, Node
from hostler._core.cluster.launch_spec import LaunchSpec
from hostler._core.job.hardware import devices_text


class SlotPool:
    """Slots are known by their index. Each is free, has a trial, waits for its nodes, or is given up.

    It runs on the loop, and calls `on_change` when a slot has come back or has been given up.
    """

    def __init__(self, cluster: Cluster, specs: Sequence[LaunchSpec]) -> None:
        self._cluster = cluster
        self.say: Callable[[str], None] = lambda text: None
        self.on_change: Callable[[], None] = lambda: None
        self.is_hopeless = False  # No slot will ever come.
        self.specs = list(specs)
        self.free = deque(range(len(specs)))
        self.last_lost: Node | None = None
        self._given_up: set[int] = set()

    @property
    def count(self) -> int:
        """How many are not given up."""
        return len(self.specs) - len(self._given_up)

    @property
    def nodes_in_use(self) -> set[Node]:
        live = (spec for spec in self.specs if not any(node.is_given_up for node in spec.nodes))
        return {node for spec in live for node in spec.nodes}

    @property
    def waiting_for(self) -> str | None:
        """The devices that the next slot is waiting for in a queue."""
        return None

    def describe(self) -> str:
        used = [hardware for slot in self.specs for hardware in slot.devices()]
        return f"{self.count} at a time on {devices_text(used)}"

    def want(self, is_wanted: bool) -> None:
        """Learn whether the sweep has a use for another slot. These slots are there in any case."""

    def give_back(self, slot: int) -> None:
        self.free.append(slot)

    def add(self, specs: Sequence[LaunchSpec]) -> None:
        self.free.extend(range(len(self.specs), len(self.specs) + len(specs)))
        self.specs += specs

    def set_aside_disconnected(self) -> None:
        """Have the lost nodes of free slots reconnected, while the other slots go on."""
        for slot in [slot for slot in self.free if any(node.agent.loss for node in self.specs[slot].nodes)]:
            self.free.remove(slot)
            later = partial(self._cluster.loop.post, partial(self._on_settled, slot))
            self._cluster.reconnect(self.specs[slot].nodes, later)

    def _on_settled(self, slot: int) -> None:
        lost = next((node for node in self.specs[slot].nodes if node.is_given_up), None)
        if lost is None:
            self.free.append(slot)
        else:
            self._given_up.add(slot)
            if lost is not self.last_lost:
                self.last_lost = lost
                self.say(f"going on without {lost.host.name}")
        self.on_change()
