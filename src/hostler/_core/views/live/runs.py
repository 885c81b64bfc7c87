"""The live view of a run."""

from __future__ import annotations

from rich.console import Console, Group, RenderableType
from rich.text import Text

from hostler._core.job.text import brief, pairs, printable, text_width
from hostler._core.protocol.events import PlannedWorker
from hostler._core.store.folder import Folder
from hostler._core.views.history import History
from hostler._core.views.live import parts
from hostler._core.views.live.pace import pace_of_run
from hostler._core.views.logs import last_lines, log_of

_FIXED_ROWS = 9  # The heading, an event, and the tables' own.
_LONGEST_NAME = 32


class RunView:
    """Renders a run for `follow`: `screen` for a terminal, and `line` for plain output."""

    def __init__(self, folder: Folder) -> None:
        self.history = History(folder)

    def update(self) -> None:
        self.history.update()

    def line(self) -> str:
        state = self.history.state
        return "  ".join(
            filter(None, [", ".join([state.status, *pace_of_run(self.history).phrases()]), pairs(state.metrics)])
        )

    def fingerprint(self) -> object:
        """Return a value that changes whenever a new plain line is worth printing."""
        state = self.history.state
        return state.status, state.attempts, state.step, pairs(state.metrics)

    def screen(self, console: Console) -> RenderableType:
        history = self.history
        metrics, workers = self._metrics(console), self._workers()
        room = max(console.height - _FIXED_ROWS, 2)
        for_workers = min(len(workers), max(room // 2, room - len(metrics)))
        failures = [printable(marker.text) for marker in history.markers if marker.kind == "failure"]
        warning = f"attempt {history.state.attempts}, after a failure of "
        return Group(
            *parts.heading(history, pace_of_run(history), console.width),
            *(parts.line(warning + text, "yellow") for text in failures[-1:]),
            *parts.table(metrics, room - for_workers),
            *parts.table(workers, for_workers),
        )

    def _metrics(self, console: Console) -> list[dict[str, str | Text]]:
        metrics, curves = self.history.state.metrics, self.history.curves
        names = {name: printable(name) for name, value in metrics.items() if value is not None}
        latest = {name: brief(metrics[name]) for name in names}
        taken = sum(
            min(max(map(text_width, [title, *cells.values()])), _LONGEST_NAME) + 2
            for title, cells in (("metric", names), ("latest", latest))
        )
        width, is_ascii = max(console.width - taken, 1), console.options.ascii_only
        return [
            {
                "metric": names[name],
                "latest": Text(latest[name], "bold"),
                "so far": parts.sparkline(curves[name], width, is_ascii) if name in curves else "",
            }
            for name in names
        ]

    def _workers(self) -> list[dict[str, str | Text]]:
        workers = self.history.state.workers
        has_roles = any(worker["role"] != "worker" for worker in workers)
        return [self._worker(worker, has_roles) for worker in workers]

    def _worker(self, worker: PlannedWorker, has_roles: bool) -> dict[str, str | Text]:
        history = self.history
        span = history.current.get(worker["rank"])
        last_line = last_lines(log_of(history.folder, worker), 1)
        if span:
            status: str = span.status
        else:
            status = "starting" if history.job else history.state.status
        return {
            "rank": str(worker["rank"]),
            "role": worker["role"] if has_roles else "",
            "host": printable(worker.get("host") or "")[:20],
            "state": parts.status_text(status),
            **parts.usage_cells([span.usage] if span and span.ended is None else []),
            "output": Text("".join(last_line), "dim"),
        }
