"""How a run or a sweep ended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hostler._core.cluster.failures import Failure
from hostler._core.protocol.endings import Stop
from hostler._core.protocol.events import EndedEvent, EndStatus, Status
from hostler._core.store.events import ended_event


@dataclass(frozen=True)
class Outcome:
    """What a launch returns. Its status is `running` if another process has the run, and `pending` if requeued."""

    status: Status = "running"
    stop: Stop | None = None
    failure: Failure | None = None
    has_begun: bool = False  # The target got its arguments, and was called.
    result: Any = None  # The chief's, as JSON.
    scores: Sequence[float | None] = ()  # The numbers in the chief's result.
    seconds: float = 0.0
    signals: Sequence[int] = ()  # Those that asked the launcher to end, including any that came after the run's end.
    pickled_result: bytes = b""
    is_recorded: bool = True  # False if the folder lacks something, as when its disk was full.

    @property
    def exit_status(self) -> int:
        if self.failure:
            return 2 if self.failure.usage else 1
        if self.status == "lost":
            return 1
        if not self.stop:
            return 0
        return self.stop.exit_status or (128 + self.signals[0] if self.signals else 0)

    def event(self) -> EndedEvent:
        """Return the event that records this ending."""
        assert self.status not in ("pending", "running", "lost")
        event = ended_event(self.status, self.stop.reason if self.stop else None)
        if self.failure:
            event["error"], event["usage"] = self.failure.to_json(), self.failure.usage
        return event


def end_status(stop: Stop | None, failure: Failure | None) -> EndStatus:
    if failure:
        return "failed"
    return stop.status if stop else "succeeded"
