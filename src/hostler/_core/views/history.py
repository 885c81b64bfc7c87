"""A run's or a sweep's timeline, built from its events, for the live view, the report and notebooks."""

from __future__ import annotations

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from hostler._core.job.job import Job
from hostler._core.job.values import flatten
from hostler._core.protocol.endings import describe_status, error_line
from hostler._core.protocol.events import Event, FailureEvent, LoopEvent, MetricsEvent, Status, UsageEvent
from hostler._core.protocol.findings import finding_line
from hostler._core.store.events import EventReader, moved_events
from hostler._core.store.folder import Folder
from hostler._core.store.metric_log import Clock, MetricLog, Series, as_number
from hostler._core.store.state import RunState, read_status
from hostler._core.sweep.journal import SweepState, params_of
from hostler._core.sweep.spaces import spaces_from_json, swept_names
from hostler._core.sweep.spaces.relations import by_dotted_name
from hostler._core.views.curves import Curve

RESOURCES = ("cpu", "memory", "gpu", "gpu_memory")

_EVENTS_PER_DRAWING = 5000


@dataclass
class _Drawn:
    """A curve, and how much of which series it has."""

    series: Series
    revision: int
    curve: Curve
    rows: int = 0


@dataclass
class WorkerSpan:
    """The lifetime of one worker process: one rank in one attempt."""

    rank: int
    attempt: int
    began: float
    ended: float | None = None
    status: Status = "running"
    mode: str = ""
    ending: str = ""
    usage: dict[str, Any] = field(default_factory=dict)  # The latest sample.


@dataclass(frozen=True)
class Marker:
    """A moment that the timeline labels."""

    time: float
    kind: str  # One of restart, resume, stopping, failure and finding.
    text: str


class History:
    """A run's metric curves, worker spans, markers and resource use.

    `update` reads only the new events, so the live view can poll it. It is used on one thread.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder, self.record = folder, folder.record()
        self.job = Job.from_json(self.record["job"]) if "job" in self.record else None
        self.state = RunState(folder, "pending")
        self.began: float | None = None
        self.launched: float | None = None  # The latest launch.
        self.curves: dict[str, Curve] = {}  # Each metric's in the last stage that has it.
        self.usage: dict[str, dict[int, Curve]] = {name: {} for name in RESOURCES}
        self.checkpoints = Curve(100)
        self.worker_spans: list[WorkerSpan] = []
        self.current: dict[int, WorkerSpan] = {}  # Of the latest attempt, by rank.
        self.markers: list[Marker] = []
        self.recent_steps: deque[tuple[float, int]] = deque(maxlen=60)  # Times and steps, a second or more apart.
        self._log, self._events = MetricLog(), 0
        # A first attempt's values are forgotten once they are drawn, so that a long run takes little memory.
        self._keeps_rows = False
        self._drawn: dict[tuple[int, str], _Drawn] = {}  # By stage and name.
        self.is_stopping = False
        self._reader, self._moves = EventReader(folder.events), folder.moves()
        self.update()

    @property
    def clock(self) -> Clock:
        return self._log.clock

    @property
    def is_over(self) -> bool:
        return self.state.status not in ("pending", "running")

    @property
    def now(self) -> float:
        """The time up to which the run is known."""
        return self.state.last_time if self.is_over and self.state.last_time else time.time()

    @property
    def seconds(self) -> float:
        return self.state.seconds + max(self.now - (self.state.last_time or self.now), 0)

    def update(self) -> None:
        # The status comes first: once it is an ending, the events that follow are all there are.
        self.state.status = read_status(self.folder)
        for event in moved_events(self._reader.new_events(), self._moves):
            self.take(event)
            self.state.take(event)
        self._draw()
        if self.state.status == "lost":
            self._end_worker_spans("lost")

    def curves_of_all_stages(self) -> dict[str, Curve]:
        """Return the curves by name. If several stages have a metric, its names are such as `loss (stage 1)`."""
        stages = sorted({stage for stage, _ in self._drawn})
        counts = Counter(name for _, name in self._drawn)
        return {
            f"{name} (stage {stages.index(stage)})" if counts[name] > 1 else name: drawn.curve
            for (stage, name), drawn in sorted(self._drawn.items(), key=lambda item: item[0][1].startswith("loop/"))
            if drawn.curve.count or drawn.curve.not_finite
        }

    def take(self, event: Event) -> None:
        when = event["time"]
        if event["event"] == "attempt" and self._log.series and not self._keeps_rows:
            self._log, self._keeps_rows = MetricLog(), True
            for earlier in islice(EventReader(self.folder.events).new_events(), self._events):
                self._log.take(earlier)
        self._log.take(event)
        self._events += 1
        if not self._keeps_rows and self._events % _EVENTS_PER_DRAWING == 0:
            self._draw()
        if event["event"] == "metrics" or (event["event"] == "loop" and not self.state.has_own_metrics):
            self._take_metrics(event)
        elif event["event"] == "finding":
            self.markers.append(Marker(when, "finding", finding_line(event)))
        elif event["event"] == "usage":
            self._take_usage(event)
        elif event["event"] in ("detached", "submitted"):
            self._end_worker_spans("lost")
        elif event["event"] == "launched":
            self._end_worker_spans("lost")
            self.began, self.launched = self.began or when, when
            self.is_stopping = False
        elif event["event"] == "attempt":
            self._take_attempt(when)
        elif event["event"] == "discarded":
            self.checkpoints, self._drawn = Curve(100), {}
        elif event["event"] == "checkpoint":
            self.checkpoints.add(event["step"], when, 0)
        elif event["event"] == "stopping":
            self.is_stopping = True
            self.markers.append(Marker(when, "stopping", f"asked to stop, by {event['reason']}"))
        elif event["event"] == "failure":
            self._take_failure(event)
        elif event["event"] == "ended":
            self._end_worker_spans(event["status"], when)
        elif event["event"] == "worker-started":
            self.current[event["rank"]] = WorkerSpan(event["rank"], self.state.attempts, when)
            self.worker_spans.append(self.current[event["rank"]])
        elif event["event"] == "worker-mode" and (span := self.current.get(event["rank"])):
            span.mode = "warm" if event["warm"] else "cold"
        elif event["event"] == "worker-ended" and (span := self.current.get(event["rank"])):
            # If this worker caused a failure, the `failure` event corrects the status.
            span.ended, span.ending = when, describe_status(event["status"])
            span.status = "stopped" if event["status"] or self.is_stopping else "succeeded"

    def _draw(self) -> None:
        """Bring the curves up to date with the log."""
        for key, series in self._log.series.items():
            drawn = self._drawn.get(key)
            if drawn is None or drawn.series is not series or drawn.revision != series.revision:
                drawn = self._drawn[key] = _Drawn(series, series.revision, Curve(axis=series.axis))
            for _, step, when, value in series.rows[drawn.rows :]:
                if (number := as_number(value)) is not None:
                    drawn.curve.add(step, when, number)
            if not self._keeps_rows:
                series.rows.clear()
            drawn.rows = len(series.rows)
        shown = (
            item for item in self._drawn.items() if not (self._log.has_own_metrics and item[0][1].startswith("loop/"))
        )
        in_order = sorted(shown, key=lambda item: item[0][0])
        self.curves = {name: each.curve for (_, name), each in in_order if each.curve.count or each.curve.not_finite}

    def _take_metrics(self, event: MetricsEvent | LoopEvent) -> None:
        rank, step, when = event["rank"], event["step"], event["time"]
        steps = self.recent_steps
        if rank == 0 and step is not None and (not steps or when - steps[-1][0] >= 1):
            if steps and step < steps[-1][1]:
                steps.clear()
            steps.append((when, step))

    def _take_usage(self, event: UsageEvent) -> None:
        sample: dict[str, Any] = dict(event)
        if span := self.current.get(event["rank"]):
            span.usage = sample
        for name in RESOURCES:
            if sample.get(name) is not None:
                self.usage[name].setdefault(event["rank"], Curve(200)).add(None, event["time"], sample[name])

    def _take_attempt(self, when: float) -> None:
        if self.state.attempts:
            kind = "resume" if self.state.is_new_launch else "restart"
            self.markers.append(Marker(when, kind, f"{kind}: attempt {self.state.attempts + 1}"))
        self._end_worker_spans("lost")
        self.current = {}
        self.recent_steps.clear()

    def _take_failure(self, event: FailureEvent) -> None:
        who = "the run" if event["rank"] is None else f"rank {event['rank']}"
        self.markers.append(Marker(event["time"], "failure", f"{who}: {error_line(event)}"))
        for rank, span in self.current.items():
            span.ended = span.ended or event["time"]
            if rank == event["rank"]:
                span.status, span.ending = "failed", error_line(event)
            elif span.status != "succeeded":
                span.status = "stopped"

    def _end_worker_spans(self, status: Status, when: float | None = None) -> None:
        for span in self.current.values():
            if span.ended is None:
                span.ended, span.status = when or self.state.last_time, status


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
        when, active = event["time"], list(self.active.values())
        if event["event"] in ("launched", "detached", "submitted"):
            self._end_trial_spans(active, self.state.last_time)
        elif event["event"] == "trial-started":
            number, slot = event["number"], event["slot"]
            self._end_trial_spans([span for span in active if span.number == number or span.slot == slot], when)
            self.active[slot] = TrialSpan(number, slot, when)
            self.trial_spans.append(self.active[slot])
            self.slots[slot] = " ".join(filter(None, [event["host"], event["devices"] and f"GPU {event['devices']}"]))
        elif event["event"] == "trial-ended":
            self._end_trial_spans([span for span in active if span.number == event["number"]], when, event["status"])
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

    def _end_trial_spans(self, spans: list[TrialSpan], when: float | None, status: Status = "stopped") -> None:
        for span in spans:
            span.ended, span.status = when, status
            del self.active[span.slot]
