"""The live view of a sweep."""

from __future__ import annotations

from collections import Counter

from rich.console import Console, Group, RenderableType
from rich.text import Text

from hostler._core.job.text import brief, pairs, printable
from hostler._core.options.durations import format_duration
from hostler._core.store.folder import Folder
from hostler._core.sweep.points import trial_folder
from hostler._core.views.curves import Curve
from hostler._core.views.history import History
from hostler._core.views.live import parts
from hostler._core.views.live.pace import pace_of_sweep
from hostler._core.views.sweep_history import SweepHistory
from hostler._core.views.sweeps import value_text

_FIXED_ROWS = 10  # The heading, the counts, the trend, and the tables' own.
_MOST_LEADERS = 10


class SweepView:
    """Renders a sweep for `follow`: `screen` for a terminal, and `line` for plain output."""

    def __init__(self, folder: Folder) -> None:
        self.history = SweepHistory(folder)
        self._trials: dict[int, History] = {}  # Of those that run.

    def update(self) -> None:
        self.history.update()

    def line(self) -> str:
        sweep = self.history.sweep
        best = sweep.best()
        phrases = [sweep.status, *pace_of_sweep(self.history).phrases()]
        phrases += [f"{count} {status}" for status, count in self._counts().items() if status in ("failed", "pruned")]
        return ", ".join(phrases + ([f"best {value_text(best)} ({best.label})"] if best else []))

    def fingerprint(self) -> object:
        """Return a value that changes whenever a new plain line is worth printing."""
        return self.history.sweep.status, sum(entry.has_ended for entry in self.history.sweep.entries.values())

    def screen(self, console: Console) -> RenderableType:
        history = self.history
        self._follow_trials()
        slots = [self._slot(slot, console) for slot in sorted(history.slots)]
        room = max(console.height - _FIXED_ROWS, 2)
        for_slots = min(len(slots), max(room - 3, 1))
        counts = Text("  ").join(Text.assemble(f"{n:,} ", parts.status_text(s)) for s, n in self._counts().items())
        return Group(
            *parts.heading(history, pace_of_sweep(history), console.width),
            parts.line(counts),
            *parts.table(slots, for_slots),
            *parts.table(self._leaders(min(room - for_slots, _MOST_LEADERS)), room),
            *self._trend(console),
        )

    def _counts(self) -> Counter[str]:
        return Counter(sorted(entry.status for entry in self.history.sweep.entries.values()))

    def _follow_trials(self) -> None:
        folders = {span.number: trial_folder(self.history.folder, span.number) for span in self.history.active.values()}
        self._trials = {n: self._trials.get(n) or History(folder) for n, folder in folders.items() if folder.exists()}
        for trial in self._trials.values():
            trial.update()

    def _slot(self, slot: int, console: Console) -> dict[str, str | Text]:
        history = self.history
        span = history.active.get(slot)
        trial = self._trials.get(span.number) if span else None
        name = trial and next((each for each in [*history.objectives, *trial.curves] if each in trial.curves), None)
        width = console.width // 8
        curve = parts.sparkline(trial.curves[name], width, console.options.ascii_only) if trial and name else Text()
        return {
            "slot": str(slot),
            "where": printable(history.slots[slot]) if len(set(history.slots.values())) > 1 else "",
            "trial": f"{span.number:04}" if span else Text("idle", "dim"),
            "time": format_duration(round(history.now - span.began)) if span else "",
            "latest": brief(trial.state.metrics[name]) if trial and name else "",
            "so far": Text.assemble(curve, " " * (width - len(curve))) if curve else "",
            **parts.usage_cells(span.usage for span in (trial.current.values() if trial else ())),
            "parameters": printable(pairs(history.swept(span.number))) if span else "",
        }

    def _leaders(self, most: int) -> list[dict[str, str | Text]]:
        return [
            {
                "best": Text(f"{number:04}", "green"),
                "objective": Text(value_text(trial), "bold"),
                "parameters": printable(pairs(self.history.swept(number))),
            }
            for number, trial in self.history.sweep.leaders(most).items()
        ]

    def _trend(self, console: Console) -> list[RenderableType]:
        sweep, curve, label = self.history.sweep, Curve(), "best so far  "
        better = max if sweep.directions[0] == "maximize" else min
        best = None
        for result in sweep.results():
            if result.has_ended and (means := result.means):
                best = means[0] if best is None else better(best, means[0])
                curve.add(None, 0, best)
        if curve.count < 2 or len(sweep.directions) > 1:
            return []
        drawn = parts.sparkline(curve, console.width - len(label), console.options.ascii_only)
        return ["", parts.line(Text.assemble((label, "dim"), drawn))]
