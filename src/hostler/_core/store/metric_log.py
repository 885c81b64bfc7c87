"""Which of a run's values count after its restarts, and in which stage. Curves and `history()` come from here."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, cast

from hostler._core.protocol.events import Event, MetricsEvent, StageEvent
from hostler._core.store.events import read_events
from hostler._core.store.folder import Folder

Row = tuple[int, float | None, float, Any]  # The event's position, the step, the time, and the value as it is stored.

# A metric's values are those of its most exact source, and then of its lowest rank.
_INEXACTNESS = {None: 0, "captured": 0, "printed": 1, "summary": 2}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_LARGEST = 1e308  # Python's integers go further than floats do.
_LOOP = -1  # In the place of a rank, since the loop's steps are counted apart.


@dataclass(eq=False)
class Series:
    """One metric's values in one stage."""

    origin: tuple[int, int]  # Its inexactness and its rank.
    attempt: int  # The latest that has added to it.
    axis: str | None
    is_counted: bool
    rows: list[Row] = field(default_factory=list)
    revision: int = 0  # It rises when rows are dropped.


class Clock:
    """Tells how long a run had been running at a time. The pause before a resume does not count."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._last_work = 0.0
        self._is_paused = False
        self._pauses: list[tuple[float, float]] = []

    def take(self, event: Event) -> None:
        if self._began is None:
            if event["event"] == "launched":
                self._began = self._last_work = event["time"]
        elif event["event"] in ("launched", "detached", "submitted"):
            self._is_paused = True
        elif not self._is_paused:
            self._last_work = event.get("time", self._last_work)
        elif event["event"] in ("attempt", "trial-started", "metrics"):
            self._pauses.append((self._last_work, event["time"]))
            self._is_paused, self._last_work = False, event["time"]

    def seconds_at(self, time: float) -> float:
        paused = sum(min(time, end) - start for start, end in self._pauses if start < time)
        return time - (self._began or time) - paused


class MetricLog:
    """Takes a run's events in order, and keeps a `Series` for each stage and name."""

    def __init__(self) -> None:
        self._position = 0
        self.clock = Clock()
        self._clear()

    def _clear(self) -> None:
        self.series: dict[tuple[int, str], Series] = {}
        self.has_own_metrics = False  # Besides those of its loop.
        self._attempt = self._stage = 0
        self._stages: dict[str, int] = {}  # By key.
        self._kinds: list[set[str]] = [set()]  # Of the keys that each stage has.
        self._saves: dict[str | int | None, int] = {}  # The position of each file's and each step's latest save.
        self._restored: int | None = None  # The position of the latest save that this attempt has read.
        self._shifts: dict[tuple[int, int], float] = {}  # What this attempt adds to counted steps, by stage and rank.

    def take(self, event: Event) -> None:
        self._position += 1
        self.clock.take(event)
        if event["event"] == "metrics":
            self.has_own_metrics = True
            self._take_metrics(event)
        elif event["event"] == "loop":
            self._take_metrics(cast("MetricsEvent", event), is_loop=True)
        elif event["event"] == "attempt":
            self._attempt, self._stage, self._restored, self._shifts = self._attempt + 1, 0, None, {}
        elif event["event"] == "discarded":
            self._clear()
        elif event["event"] == "stage":
            self._take_stage(event)
        elif event["event"] == "checkpoint":
            self._saves[event["step"]] = self._position
        elif event["event"] == "saved":
            self._saves[event["file"]] = self._position
        elif event["event"] == "restored" and (save := self._saves.get(event["file"] or event["step"])):
            self._restored = max(self._restored or 0, save)

    def last_series(self, name: str) -> Series | None:
        """Return a metric's series in the last stage that has it."""
        stages = [stage for stage, own in self.series if own == name]
        return self.series[max(stages), name] if stages else None

    def values(self, name: str) -> list[float]:
        """Return the numbers of that series, those that are not finite included."""
        series = self.last_series(name)
        return [number for row in series.rows if (number := as_number(row[3])) is not None] if series else []

    def _take_stage(self, event: StageEvent) -> None:
        """A stage has at most one training and one W&B run of its own, whichever of them begins first."""
        if event["key"] not in self._stages:
            if event["kind"] == "next-loop" or event["kind"] in self._kinds[self._stage] - {"loop"}:
                self._stage = len(self._kinds)
                self._kinds.append(set())
            self._kinds[self._stage].add(event["kind"])
            self._stages[event["key"]] = self._stage
        self._stage = self._stages[event["key"]]

    def _take_metrics(self, event: MetricsEvent, is_loop: bool = False) -> None:
        source, is_counted = event.get("source"), "counted" in event
        origin, step = (_INEXACTNESS.get(source, 0), event["rank"]), event.get("x", event["step"])
        added: list[tuple[Series, Any]] = []
        continued: list[tuple[Series, Any]] = []
        for name, value in event["values"].items():
            series = self.series.get((self._stage, name))
            if value is None or (series and origin > series.origin):
                continue
            if series is None or origin < series.origin or source == "summary":  # A summary has one value.
                series = self.series[self._stage, name] = Series(origin, self._attempt, event.get("axis"), is_counted)
            elif series.attempt != self._attempt:
                series.attempt = self._attempt
                continued.append((series, value))
            added.append((series, value))
        dropped = self._rewind(continued, None if is_counted else step) if continued else None
        if is_counted and step is not None and added and self._attempt > 1:
            step += self._shift(_LOOP if is_loop else event["rank"], step, [series for series, _ in continued], dropped)
        for series, value in added:
            series.rows.append((self._position, step, event["time"], value))

    def _rewind(self, continued: list[tuple[Series, Any]], step: float | None) -> Row | None:
        """Drop the rows that this attempt does again, given its first values. Return the first row that is dropped."""
        repeated = self._repeated_position(continued)
        dropped: list[Row] = []
        for series, _ in continued:
            if (kept := self._count_to_keep(series.rows, step, repeated)) < len(series.rows):
                dropped.append(series.rows[kept])
                del series.rows[kept:]
                series.revision += 1
        return min(dropped, key=lambda row: row[0], default=None)

    def _repeated_position(self, continued: list[tuple[Series, Any]]) -> int | None:
        """Return the position of an event whose values have come again, if this attempt may well begin there."""
        if self._restored is None:
            # Nothing else says that it has started over, so all its measurements must be those of the first rows.
            measured = [(series.rows, value) for series, value in continued if series.rows and isinstance(value, float)]
            is_same = all(rows[0][3] == value for rows, value in measured)
            found = [rows[0][0] for rows, value in measured if is_same and [row[3] for row in rows].count(value) == 1]
            return min(found, default=None)
        found = []
        for series, value in continued:
            rows, first = series.rows, _count_before(series.rows, self._restored)
            for index in range(first, min(first + 2, len(rows))):
                # A value that the row before has too, such as a constant learning rate, tells nothing.
                if rows[index][3] == value and (index == 0 or rows[index - 1][3] != value):
                    found.append(rows[index][0])
        return max(found, default=None)

    def _count_to_keep(self, rows: list[Row], step: float | None, repeated: int | None) -> int:
        """Return how many rows come before the work that this attempt does again, which begins at this step."""
        if self._restored is None:  # It has started over, or has gone on from something that was not seen.
            if rows and repeated is not None and step in (None, rows[0][1]):
                return 0
            return len(rows) if step is None else _first_at(rows, _start_of_count(rows, len(rows)), step)
        saved = _count_before(rows, self._restored)
        start = _start_of_count(rows, saved)
        first_step = rows[start][1] if saved else None
        if step is not None and (first_step is None or step > first_step):  # The counter was restored too.
            # A save in the background is complete only some steps after the one that it holds.
            in_question = range(start, saved) if _start_of_count(rows, len(rows)) == start else ()
            again = next((index for index in in_question if rows[index][1] == step), None)
            return _first_at(rows, saved, step) if again is None else again
        if repeated is not None:
            return _count_before(rows, repeated)
        # Code may log a step after it has saved it. So one row alone is kept, unless its step or its value comes again.
        return len(rows) if len(rows) == saved + 1 and (step is None or rows[saved][1] != step) else saved

    def _shift(self, rank: int, step: float, continued: list[Series], dropped: Row | None) -> float:
        """Return what to add to a step that a library has counted, so that it goes on from the rows that were kept."""
        shift = self._shifts.get((self._stage, rank))
        if shift is None and dropped and dropped[1] is not None:
            shift = dropped[1] - step
        if shift is None or any(_last_step(series) >= step + shift for series in continued):
            own = [
                series
                for (stage, name), series in self.series.items()
                if stage == self._stage
                and series.is_counted
                and rank == (_LOOP if name.startswith("loop/") else series.origin[1])
            ]
            shift = max(map(_last_step, own), default=-1) + 1 - step
        self._shifts[self._stage, rank] = shift
        return shift


def read_metric_log(folder: Folder) -> MetricLog:
    log = MetricLog()
    for event in read_events(folder.events):
        log.take(event)
    return log


def as_number(value: Any) -> float | None:
    """Return a stored value as a float, or None if it is no number."""
    is_number = value in _NOT_FINITE if isinstance(value, str) else abs(value) <= _LARGEST
    return float(value) if is_number else None


def _count_before(rows: list[Row], position: int) -> int:
    return bisect_left(rows, position, key=lambda row: row[0])


def _first_at(rows: list[Row], start: int, step: float) -> int:
    """Return the index of the first row from `start` on that is at this step or past it."""
    return next((i for i in range(start, len(rows)) if (own := rows[i][1]) is not None and own >= step), len(rows))


def _start_of_count(rows: list[Row], end: int) -> int:
    """Return where the steps last began again before `end`, as a count of batches does in each epoch."""
    index = max(end - 1, 0)
    while index and (rows[index - 1][1] or 0) <= (rows[index][1] or 0):
        index -= 1
    return index


def _last_step(series: Series) -> float:
    return step if series.rows and (step := series.rows[-1][1]) is not None else -1
