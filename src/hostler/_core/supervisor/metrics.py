"""Record a run's metrics, each name only once."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hostler._core.protocol.events import Event, MetricsDetails, MetricsEvent
from hostler._core.store.events import pack_metrics
from hostler._core.store.tensorboard import TensorBoardWriter

# From `hostler.log`, from a hook into another library, read from the chief's output, or seen in its loop.
Source = Literal["logged", "captured", "printed", "loop"]

_PRECEDENCE: dict[Source, int] = {"printed": 0, "captured": 1, "logged": 2}


class Metrics(NamedTuple):
    """Values that one rank reported at one step."""

    rank: int
    step: int | None
    values: dict[str, Any]
    source: Source
    details: MetricsDetails | None = None  # Of captured ones.


class MetricRecorder:
    """Writes one run's metrics to its events and its TensorBoard files. Its `Supervisor` calls it on the loop.

    A name that has come from a more exact source is no longer taken from another, so its curve has each point once.
    """

    def __init__(self, record: Callable[[Event], None], tensorboard: Path) -> None:
        self._record, self._tensorboard = record, TensorBoardWriter(tensorboard)
        self._precedences: dict[str, int] = {}

    def has(self, name: str) -> bool:
        return name in self._precedences

    def add(self, metrics: Metrics) -> None:
        precedence, values = _PRECEDENCE[metrics.source], {}
        for name, value in metrics.values.items():
            if self._precedences.get(name, 0) <= precedence:
                self._precedences[name], values[name] = precedence, value
        if metrics.values and not values:
            return
        event: MetricsEvent = {
            "event": "metrics",
            "rank": metrics.rank,
            "step": metrics.step,
            "values": pack_metrics(values),
        }
        if metrics.source in ("captured", "printed"):
            event = {**event, "source": metrics.source, **(metrics.details or {})}
        self._record(event)
        if metrics.details and metrics.details["source"] == "summary":  # It is no point of a curve.
            return
        self._tensorboard.add(metrics.rank, metrics.step, values)

    def flush(self) -> None:
        self._tensorboard.flush()
