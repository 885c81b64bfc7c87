"""Decide whether a plain loop's next training is another stage of the run's curves."""

from __future__ import annotations

from hostler._core.protocol.events import StageEvent
from hostler._core.protocol.findings import Training


class LoopStages:
    def __init__(self) -> None:
        self._has_begun = self._has_other_stage = self._has_metrics = False

    def on_metrics(self) -> None:
        self._has_metrics = True

    def on_other_stage(self) -> None:
        self._has_other_stage = True

    def begin(self, training: Training) -> StageEvent | None:
        """The first training is marked too, so that a later attempt which skips it finds its own stage."""
        is_first, is_marked = not self._has_begun, self._has_other_stage
        # A script that logs only between its trainings, such as a score for each round, draws one curve over them all.
        is_apart = training["is_new"] and (training["follows_curve"] or not self._has_metrics)
        self._has_begun, self._has_other_stage = True, False
        if is_marked or not training["key"] or not (is_first or is_apart):
            return None
        return {"event": "stage", "kind": "loop" if is_first else "next-loop", "key": f"loop-{training['key']}"}
