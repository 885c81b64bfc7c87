"""Thin the chief's points out for the record, so that a million steps take a few megabytes."""

from __future__ import annotations

import math

from hostler._core.protocol.findings import Point

_EACH_KEPT = 1000  # Of the first steps. After those, a row is for a thousandth of the steps so far.


class LoopCurve:
    def __init__(self) -> None:
        self._points: list[Point] = []
        self._steps = self._unrecorded = 0

    def add(self, point: Point) -> tuple[int, dict[str, float]] | None:
        """Return a step and its metrics, if a row is due."""
        self._points.append(point)
        self._steps, self._unrecorded = self._steps + point["steps"], self._unrecorded + point["steps"]
        return self.take() if self._unrecorded * _EACH_KEPT >= self._steps else None

    def take(self) -> tuple[int, dict[str, float]] | None:
        """Return the means of the points since the last row."""
        points, self._points, self._unrecorded = self._points, [], 0
        if not points:
            return None
        values = {}
        for name in dict.fromkeys(name for point in points for name in point["values"]):
            own = [(each["values"][name], each["steps"]) for each in points if name in each["values"]]
            finite = [(value, steps) for value, steps in own if math.isfinite(value)]
            is_mean = len(own) > 1 and finite
            mean = sum(v * steps for v, steps in finite) / sum(steps for _, steps in finite) if is_mean else own[-1][0]
            values[f"loop/{name}"] = mean
        if timed := [each for each in points if "seconds" in each]:
            seconds = sum(each["seconds"][0] for each in timed)
            values["loop/step_seconds"] = float(f"{seconds / sum(each['steps'] for each in timed):.4g}")
            values["loop/data_wait"] = round(min(sum(each["seconds"][1] for each in timed) / (seconds or 1), 1), 3)
        return points[-1]["step"], values
