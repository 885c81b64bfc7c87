"""Notice that a gang has stopped making progress, and find the rank that is elsewhere than the rest."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

from hostler._core.cluster.agent_connection import AgentConnection
from hostler._core.cluster.event_loop import EventLoop, TaskQueue
from hostler._core.cluster.failures import Failure
from hostler._core.options.durations import format_duration
from hostler._core.protocol import messages
from hostler._core.supervisor.stacks import ask_agents, by_place, places_text, ranks_text, read_stacks


class StallWatch:
    """Calls back, with each rank's stack, once a gang has made no progress for some time.

    Progress is any output or message, or a call of `should_stop`. An `Attempt` uses it on the loop, except
    for `note_progress`. It asks the agents on a background thread, since a host may be slow to answer.
    """

    def __init__(
        self,
        loop: EventLoop,
        agents: Sequence[AgentConnection],
        gang: int,
        seconds: float,
        on_stall: Callable[[dict[str, str]], None],
    ) -> None:
        self._loop, self._agents, self._gang, self._seconds, self._on_stall = loop, agents, gang, seconds, on_stall
        self._tasks = TaskQueue(loop, "stalls")
        self._calls = 0
        self._is_closed = False
        self._last_progress = time.monotonic()

    def start(self) -> None:
        self._loop.call_later(max(self._seconds / 4, 0.05), self._count_calls)

    def close(self) -> None:
        self._is_closed = True

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _count_calls(self) -> None:
        if not self._is_closed:
            self._tasks.submit(
                lambda: sum(ask_agents(self._agents, lambda: messages.CountStopCalls(gang=self._gang))), self._judge
            )

    def _judge(self, calls: int) -> None:
        if calls != self._calls:
            self._calls = calls
            self.note_progress()
        if time.monotonic() - self._last_progress < self._seconds:
            self.start()
        elif not self._is_closed:
            self._tasks.submit(lambda: read_stacks(self._agents, self._gang), self._on_stall)


def stall_failure(stacks: Mapping[int, str], seconds: float) -> Failure:
    """Return the failure that shows the ranks' stacks, grouped by place, and blames the smallest group."""
    ordered = by_place(stacks)
    odd = ordered[-1][1] if len(ordered) > 1 else []
    finding = f"{ranks_text(odd)} {'is' if len(odd) == 1 else 'are'} the odd one out"
    if not odd:
        finding = "all are at the same place" if len(stacks) > 1 and any(stacks.values()) else "its stack is above"
    message = f"no rank has made progress for {format_duration(seconds)}; {finding}"
    return Failure(
        min(odd or stacks, default=None), "Stall", message, f"{places_text(ordered)}\n{message}", raised=True
    )
