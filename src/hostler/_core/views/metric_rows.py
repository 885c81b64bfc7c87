"""A run's logged values as the rows of a table, with nothing thinned out."""

from __future__ import annotations

from typing import Any

from hostler._core.store.events import read_events, unpack_metrics
from hostler._core.store.folder import Folder

_OWN_COLUMNS = ("step", "time")


def metric_rows(folder: Folder) -> list[dict[str, Any]]:
    """Return a row for each step, with its `step`, its `time` in seconds from the first launch, and its values.

    As in the curves, a metric's values are those of the lowest rank that logs it, without the steps that a restart
    went back over. A metric that is logged twice at one step, or without a step, begins another row.
    """
    logged: dict[tuple[str, int], list[tuple[int, int | None, float, Any]]] = {}  # By name and rank.
    from_earlier_attempts: set[tuple[str, int]] = set()
    began = None
    for position, event in enumerate(read_events(folder.events)):
        if event["event"] == "launched":
            began = began or event["time"]
        elif event["event"] == "discarded":
            logged.clear()
        elif event["event"] == "attempt":
            from_earlier_attempts = set(logged)
        elif event["event"] == "metrics":
            step, seconds = event["step"], round(event["time"] - (began or event["time"]), 6)
            for name, value in unpack_metrics(event["values"]).items():
                if value is None:
                    continue
                points = logged.setdefault((name, event["rank"]), [])
                if step is not None and (name, event["rank"]) in from_earlier_attempts:
                    from_earlier_attempts.remove((name, event["rank"]))
                    points[:] = [each for each in points if each[1] is None or each[1] < step]
                points.append((position, step, seconds, value))
    lowest: dict[str, int] = {}
    for name, rank in logged:
        lowest[name] = min(rank, lowest.get(name, rank))
    cells = [(*point, name) for name, rank in lowest.items() for point in logged[name, rank]]
    rows: list[dict[str, Any]] = []
    latest: dict[int | None, dict[str, Any]] = {}  # By step.
    for _, step, seconds, value, name in sorted(cells, key=lambda cell: cell[0]):
        column = f"metrics.{name}" if name in _OWN_COLUMNS else name
        if step not in latest or column in latest[step]:
            latest[step] = {"step": step, "time": seconds}
            rows.append(latest[step])
        latest[step][column] = value
    return rows
