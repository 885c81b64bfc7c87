"""A sweep's timeline, built from its events, for the live view, the report and notebooks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hostler._core.job.values import flatten
from hostler._core.protocol.events import Event, Status, TrialEndedEvent
from hostler._core.store.folder import Folder
from hostler._core.sweep.journal import SweepState, params_of
from hostler._core.sweep.spaces import spaces_from_json, swept_names
from hostler._core.sweep.spaces.relations import by_dotted_name
from hostler._core.views.history import History


@dataclass
class TrialSpan:
    """The time that a trial ran in one slot. An interrupted trial gets another span when it runs again."""

    number: int
    slot: int
    began: float
    ended: float | None = None
    status: Status = "running"


class SweepHistory(History):
    """A `History` that also has the sweep's trials, and which of them ran in which slot when."""

    def __init__(self, folder: Folder) -> None:
        self.sweep = SweepState.before_events(folder)
        self.trial_spans: list[TrialSpan] = []
        self.active: dict[int, TrialSpan] = {}  # By slot.
        self.slots: dict[int, str] = {}  # Each slot's host and GPUs, as text.
        super().__init__(folder)
        search = self.record["search"]
        self.spaces = spaces_from_json(search["spaces"])
        self._swept = swept_names(self.spaces)
        count = len(self.sweep.directions)
        unnamed = ["value"] if count == 1 else [f"value {index}" for index in range(count)]
        self.objectives: list[str] = search["method"]["metric"] or unnamed

    def update(self) -> None:
        super().update()
        self.sweep.settle(self.state)
        if self.is_over:
            self._end_trial_spans([*self.active.values()], self.state.last_time)

    def take(self, event: Event) -> None:
        when = event["time"]
        if event["event"] in ("launched", "detached", "submitted"):
            self._end_trial_spans([*self.active.values()], self.state.last_time)
        elif event["event"] == "trial-started":
            number, slot = event["number"], event["slot"]
            self._end_trial_spans(
                [span for span in self.active.values() if span.number == number or span.slot == slot], when
            )
            self.active[slot] = TrialSpan(number, slot, when)
            self.trial_spans.append(self.active[slot])
            self.slots[slot] = " ".join(filter(None, [event["host"], event["devices"] and f"GPU {event['devices']}"]))
        elif event["event"] == "trial-ended":
            self._end_trial_spans(
                [span for span in self.active.values() if span.number == event["number"]], when, event
            )
        super().take(event)
        self.sweep.take(event)

    def swept(self, number: int) -> dict[str, Any]:
        """Return a trial's parameters by their dotted names, without the fixed ones."""
        params = params_of(self.sweep.entries[number].record)
        flat = dict(flatten(params))
        if not self.spaces:  # A function drew them.
            return flat
        # A choice among dicts is one parameter.
        values = by_dotted_name(params)
        return {name: values[name] for name in self._swept if name in values}

    def _end_trial_spans(
        self, spans: list[TrialSpan], when: float | None, ending: TrialEndedEvent | None = None
    ) -> None:
        for span in spans:
            span.ended, span.status = when, ending["status"] if ending else "stopped"
            del self.active[span.slot]
