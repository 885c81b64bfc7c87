"""Follow one attempt: record its loop's curve, give what it reports to the detectors, and look into a silence."""

from __future__ import annotations

import json
import linecache
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostler._core.cluster.event_loop import EventLoop, TaskQueue
from hostler._core.cluster.failures import NOT_FINITE, Failure
from hostler._core.files.paths import original_of
from hostler._core.findings.curve import LoopCurve
from hostler._core.findings.losses import LossWatch
from hostler._core.findings.replicas import ReplicaWatch
from hostler._core.findings.resources import ResourceWatch
from hostler._core.findings.stacks import Reading, hang, is_in_collective
from hostler._core.findings.stages import LoopStages
from hostler._core.findings.timing import TimingWatch
from hostler._core.protocol import messages
from hostler._core.protocol.events import LoopEvent, StageEvent
from hostler._core.protocol.findings import Finding, LoopFacts, Training
from hostler._core.store.events import pack_metrics
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder
from hostler._core.store.layout import PROGRESS, owner_of

_TICK_SECONDS = 1.0
_LEAST_SILENCE, _TIMES_LONGEST = 60.0, 5
_HELD_OUT = re.compile(r"val|eval|test|best", re.IGNORECASE)
_REWARD = re.compile(r"reward|return", re.IGNORECASE)


@dataclass(frozen=True)
class Effects:
    """All that a `LoopWatch` does to the world."""

    record: Callable[[LoopEvent], None]
    mark: Callable[[StageEvent], None]
    on_finding: Callable[[Finding], None]
    read_ranks: Callable[[Mapping[tuple[int, int], int]], dict[int, Reading]]  # It blocks for some seconds.


class LoopWatch:
    """An `Attempt` calls it on the loop, except for `note_progress`."""

    def __init__(self, loop: EventLoop, folder: Folder, effects: Effects, makes_findings: bool) -> None:
        self.ranks: dict[tuple[int, int], int] = {}  # Of the processes that train, by their workers and ids.
        self._loop, self._folder, self._effects, self._makes_findings = loop, folder, effects, makes_findings
        self._curve, self._timing, self._replicas = LoopCurve(), TimingWatch(), ReplicaWatch()
        self._resources, self._stages = ResourceWatch(), LoopStages()
        self._losses: dict[int | str, LossWatch] = {}  # By rank for a loop, and else by the metric's name.
        self._facts: dict[int, LoopFacts] = {}
        self._chief: tuple[int, int] | None = None  # The process whose curve is recorded.
        self._chief_seen = 0.0
        self._names: set[str] = set()  # Of the metrics.
        self._step: int | None = None
        self._shift = self._progress = 0
        self._data_seconds = self._recorded_wait = 0.0
        self._has_rewards = self._has_gpus = self.is_closed = self._is_reading = False
        self._began = self._last_sign = self._last_tick = self._next_reading = time.monotonic()
        self._written_sign = self._began
        self._longest_silence = 0.0
        self._timer = loop.call_later(_TICK_SECONDS, self._tick)

    def note_progress(self) -> None:
        """On any thread: a worker has printed or reported something."""
        now = time.monotonic()
        if self._progress and now - self._last_sign > self._longest_silence:
            self._longest_silence = now - self._last_sign
        self._last_sign = now

    def on_loop(self, message: messages.LoopRan) -> None:
        rank, now, process = message.own_rank, time.monotonic(), (message.rank, message.pid)
        if process not in self.ranks:
            self.ranks[process] = rank
            self._losses[rank] = LossWatch("the loss")
            # A later process of a command goes on where the one before has ended. One beside it is left out.
            if rank == 0 and (self._chief is None or now - self._chief_seen > 1):
                self._flush()
                self._chief, self._shift = process, (self._step or 0) if self._chief else 0
        if facts := message.facts:
            self._facts[rank] = facts
            self._timing.set_places(rank, facts["data"], facts["loss"])
        self._resources.peaks[rank] = max(self._resources.peaks.get(rank, 0), message.memory)
        self._progress += 1
        for point in message.points:
            if "begins" in point:
                self._begin(rank, point["begins"], process == self._chief)
            if process == self._chief:
                self._chief_seen, self._step = now, point["step"] + self._shift
                self._data_seconds += point["seconds"][1] if "seconds" in point else 0
                self._record(self._curve.add(point))
            if "loss" in point["values"]:
                self._make(self._loss_of(rank).add_point(point, now))
            if self._timing.add(rank, message.size, point) and rank == 0:
                self._judge_timing()

    def _begin(self, rank: int, training: Training, is_chief: bool) -> None:
        self._losses[rank] = LossWatch("the loss")
        if is_chief and (event := self._stages.begin(training)):
            self._flush()
            self._effects.mark(event)

    def _loss_of(self, rank: int) -> LossWatch:
        loss, facts = self._losses[rank], self._facts[rank]
        loss.place, loss.is_supervised = facts["loss"], bool(facts["data"]) and facts["optimizers"] == 1
        loss.tolerance = 5 if loss.is_supervised else 20 if facts["optimizers"] == 1 else 1000
        if self._has_rewards or facts["is_reinforced"]:
            loss.tolerance, loss.is_supervised = 1e4, False
        return loss

    def _judge_timing(self, is_end: bool = False) -> None:
        is_on_gpu = any(each["is_on_gpu"] for each in self._facts.values())
        self._make(self._timing.judge(is_end, is_on_gpu, self._resources.least_busy()))

    def before_stage(self) -> None:
        """A library is about to begin a stage of the curves."""
        self._flush()
        self._stages.on_other_stage()

    def on_replicas(self, message: messages.ReplicasSampled) -> None:
        for sample in message.samples:
            self._make(self._replicas.add(message.own_rank, sample))

    def on_found(self, message: messages.Found) -> None:
        self._make({"kind": message.finding, "rank": message.own_rank, "step": message.step, "message": message.text})

    def on_metrics(self, step: int | None, values: Mapping[str, Any]) -> None:
        """The chief has logged these. Where no loop is seen, its first training loss stands for the loop's."""
        self._progress += 1
        self._stages.on_metrics()
        if self.ranks and self._has_rewards:
            return
        for name in values.keys() - self._names:
            self._names.add(name)
            self._has_rewards |= bool(_REWARD.search(name))
            if "loss" in name.lower() and not _HELD_OUT.search(name) and len(self._losses) < 4 and not self.ranks:
                self._losses[name] = LossWatch(f'"{name}"')
        if self.ranks:
            return
        self._step = self._step if step is None else step
        for key, loss in self._losses.items():
            if isinstance(value := values.get(str(key)), float):
                loss.tolerance = 1e4 if self._has_rewards or len(self._losses) > 1 else 20
                self._make(loss.add_logged(step, value, time.monotonic()))

    def on_usage(self, message: messages.WorkerUsage) -> None:
        rank, now, resources = message.rank, time.monotonic(), self._resources
        self._has_gpus |= bool(message.gpus)
        if not self.ranks:
            resources.peaks[rank] = max(resources.peaks.get(rank, 0), message.usage["memory"])
            if self._progress and not self._has_rewards:
                self._make(resources.add_memory(rank, message.usage["memory"], now, self._step, self._progress))
        is_on_gpu = any(each["is_on_gpu"] for each in self._facts.values())
        self._make(resources.add_gpus(rank, message.gpus or {}, now, self._step, self._progress, is_on_gpu))

    def close(self, failure: Failure | None) -> None:
        self.is_closed = True
        self._timer.cancel()
        self._flush()
        if self._written_sign != self._began:
            with suppress(OSError):
                (self._folder.path / PROGRESS).unlink()
        if failure and (finding := self._resources.out_of_memory(failure, self._step)):
            self._make(finding)
        for key, loss in self._losses.items():
            if isinstance(key, int) or not self.ranks:
                self._make(loss.at_end())
        self._judge_timing(is_end=True)
        if failure and failure.type == NOT_FINITE:
            self._make({"kind": "non-finite", "rank": failure.rank, "step": self._step, "message": failure.message})

    def _make(self, finding: Finding | None) -> None:
        if finding and self._makes_findings:
            self._effects.on_finding(finding)

    def _flush(self) -> None:
        self._record(self._curve.take())

    def _record(self, row: tuple[int, dict[str, float]] | None) -> None:
        if row is None:
            return
        event: LoopEvent = {"event": "loop", "rank": 0, "step": row[0] + self._shift, "values": pack_metrics(row[1])}
        if 0 in self._facts and self._facts[0]["is_counted"]:
            event["counted"] = True
        waits = [round(self._data_seconds, 6), round((total := self._timing.chiefs_wait()) - self._recorded_wait, 6)]
        self._data_seconds, self._recorded_wait = 0.0, total
        if any(waits):
            event["waits"] = waits
        self._effects.record(event)

    def _tick(self) -> None:
        now = time.monotonic()
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        if now - self._last_tick > 10 * _TICK_SECONDS:  # The launcher was suspended, and its workers with it.
            self._last_sign = min(self._last_sign + now - self._last_tick, now)
        self._last_tick, silence = now, now - self._last_sign
        if self._written_sign != self._last_sign:
            self._written_sign = self._last_sign
            with suppress(OSError):
                progress = {"time": time.time() - silence, "step": self._step if self.ranks else None}
                replace_file(self._folder.path / PROGRESS, json.dumps(progress).encode())
        is_long = silence >= max(_LEAST_SILENCE, _TIMES_LONGEST * self._longest_silence)
        if is_long and self._makes_findings and now >= self._next_reading and not self._is_reading:
            self._is_reading, sign, ranks = True, self._last_sign, dict(self.ranks)
            TaskQueue(self._loop, "findings").submit(
                lambda: self._effects.read_ranks(ranks), lambda readings: self._on_readings(sign, readings)
            )

    def _on_readings(self, sign: float, readings: dict[int, Reading]) -> None:
        now = time.monotonic()
        self._is_reading, self._next_reading = False, now + (now - sign) / 4
        if self.is_closed or sign != self._last_sign or not readings:
            return
        finding = hang(readings, now - sign, self._step, self._has_gpus, self._source)
        # Before any progress, a lone process may well be waiting for something on purpose.
        if finding and (self._progress or any(map(is_in_collective, readings.values()))):
            self._make(finding)
            self._next_reading = float("inf")

    def _source(self, path: str, line: int) -> str:
        """Return a line as the snapshot has it. The project may have been edited, or lie on another host."""
        snapshot, parts = Folder(owner_of(self._folder.path), "").snapshots()[-1], Path(original_of(path)).parts
        copies = (snapshot.joinpath(*parts[start:]) for start in range(1, len(parts)))
        return linecache.getline(str(next((each for each in copies if each.is_file()), path)), line)
