"""A run's logged values as the rows of a table, with nothing thinned out."""

from __future__ import annotations

from typing import Any

from hostler._core.store.events import read_events, unpack_metrics
from hostler._core.store.folder import Folder
from hostler._core.store.metric_log import MetricLog
from hostler._core.store.state import read_state


def metric_rows(folder: Folder) -> list[dict[str, Any]]:
    """Return a row for each step, with its `step`, its `time` in seconds from the first launch, and its values.

    If the run has several stages, each row has its `stage`, from 0. A metric that is logged twice at one step, or
    without a step, begins another row.
    """
    log, began, has_own_metrics = MetricLog(), None, read_state(folder).has_own_metrics
    for event in read_events(folder.events):
        if event["event"] != "loop" or not has_own_metrics:
            log.take(event)
        if event["event"] == "launched":
            began = began or event["time"]
    stages = {stage: number for number, stage in enumerate(sorted({stage for stage, _ in log.series}))}
    own_columns = ("step", "time", "stage") if len(stages) > 1 else ("step", "time")
    cells = [(stage, *row, name, series.axis) for (stage, name), series in log.series.items() for row in series.rows]
    rows: list[dict[str, Any]] = []
    latest: dict[tuple[int, str | None, float | None], dict[str, Any]] = {}  # By stage, axis and step.
    for stage, _, step, time, value, name, axis in sorted(cells, key=lambda cell: cell[:2]):
        # W&B's axis may itself be named `step`.
        if name == axis == "step":
            continue
        column, place = f"metrics.{name}" if name in own_columns else name, (stage, axis, step)
        if place not in latest or column in latest[place]:
            latest[place] = {"step": step, "time": round(time - (began or time), 6)}
            if len(stages) > 1:
                latest[place]["stage"] = stages[stage]
            rows.append(latest[place])
        latest[place] |= unpack_metrics({column: value})
    return rows
