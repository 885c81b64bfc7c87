"""`hostler show --follow`: the live view of a run or a sweep. It polls the folder on the command's main thread."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from hostler._core.errors import UsageError
from hostler._core.job.text import brief, pairs, printable, text_width
from hostler._core.options.durations import format_duration
from hostler._core.protocol.events import PlannedWorker
from hostler._core.protocol.findings import finding_line
from hostler._core.store.folder import Folder
from hostler._core.sweep.planner import Planner
from hostler._core.sweep.points import trial_folder
from hostler._core.sweep.spaces.data import encode
from hostler._core.sweep.spaces.listing import ablation_points, on_grid, point_at
from hostler._core.sweep.spaces.relations import count_points
from hostler._core.views.curves import Curve
from hostler._core.views.history import History, SweepHistory
from hostler._core.views.logs import last_lines, log_of
from hostler._core.views.sweeps import value_text

_STYLES = {"running": "cyan", "succeeded": "green", "failed": "red", "lost": "magenta", "pruned": "yellow"}
_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-=+*#"
_USAGE_HEADINGS = {"cpu": "CPU", "memory": "memory", "gpu": "GPU", "gpu_memory": "GPU mem"}

_RUN_ROWS = 9  # The heading, an event, and the tables' own.
_LONGEST_NAME = 32

_SWEEP_ROWS = 10  # The heading, the counts, the trend, and the tables' own.
_MOST_LEADERS = 10

_POLL_SECONDS, _LINE_SECONDS = 0.5, 5.0

_STEP_COUNTS = ("max_steps", "total_steps", "num_steps", "steps")
_EPOCH_COUNTS = ("max_epochs", "num_epochs", "epochs")
_RECENT_TRIALS = 50


def status_text(status: str) -> Text:
    return Text(status, _STYLES.get(status, "dim"))


def heading(history: History, pace: Pace, width: int) -> list[RenderableType]:
    status: str = history.state.status
    if status == "running" and history.is_stopping:
        status = "stopping"
    took, target = format_duration(round(history.seconds)), printable(str(history.job.target)) if history.job else ""
    title = Text.assemble((history.folder.name, "bold"), "  ", status_text(status), f"  {took}  ", (target, "dim"))
    bar = Table.grid(padding=(0, 2))
    phrases = line(", ".join(pace.phrases()))
    if pace.total:
        bar.add_row(ProgressBar(pace.total, pace.done or 0, width=width // 4, complete_style="cyan"), phrases)
    return [line(title), bar if pace.total else phrases]


def line(text: str | Text, style: str = "") -> Text:
    made = Text(text, style) if isinstance(text, str) else text
    made.no_wrap, made.overflow = True, "ellipsis"
    return made


def sparkline(curve: Curve, width: int, is_ascii: bool) -> Text:
    blocks = _ASCII_BLOCKS if is_ascii else _BLOCKS
    return Text("".join(blocks[round(share * (len(blocks) - 1))] for share in curve.profile(width)), "cyan")


def usage_cells(samples: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return, by heading, what some workers use together."""
    known = [sample for sample in samples if sample]
    cells = {}
    for name, title in _USAGE_HEADINGS.items():
        values = [sample[name] for sample in known if sample.get(name) is not None]
        if not values:
            cells[title] = ""
        elif name.endswith("memory"):
            cells[title] = f"{sum(values) / 2**30:.1f}G" if sum(values) >= 2**30 else f"{sum(values) / 2**20:.0f}M"
        else:
            cells[title] = f"{sum(values) / len(values) if name == 'gpu' else 100 * sum(values):.0f}%"
    return cells


def table(rows: Sequence[Mapping[str, str | Text]], most: int) -> list[RenderableType]:
    """Return a table of at most `most` rows, without empty columns. The last column is cut to the remaining width."""
    if not rows:
        return []
    shown = rows if len(rows) <= most else rows[: max(most - 1, 1)]
    *names, last = rows[0]
    names = [name for name in names if any(row[name] for row in shown)]
    columns = [Column(name, no_wrap=True, max_width=32) for name in names]
    columns.append(Column(last if any(row[last] for row in shown) else "", no_wrap=True, ratio=1))
    made = Table(*columns, box=None, pad_edge=False, expand=True, header_style="dim")
    for row in shown:
        made.add_row(*(line(row[name]) for name in [*names, last]))
    return ["", made, *([line(f"and {len(rows) - len(shown)} more", "dim")] if len(shown) < len(rows) else [])]


class RunView:
    """Renders a run for `follow`: `screen` for a terminal, and `line` for plain output."""

    def __init__(self, folder: Folder) -> None:
        self.history = History(folder)

    def line(self) -> str:
        state = self.history.state
        progress = ", ".join([state.status, *pace_of_run(self.history).phrases()])
        return "  ".join(filter(None, [progress, pairs(state.metrics), *(each["kind"] for each in state.findings)]))

    def fingerprint(self) -> object:
        """Return a value that changes whenever a new plain line is worth printing."""
        state = self.history.state
        return state.status, state.attempts, state.step, pairs(state.metrics), len(state.findings)

    def screen(self, console: Console) -> RenderableType:
        history = self.history
        metrics, workers = self._metrics(console), self._workers()
        room = max(console.height - _RUN_ROWS - len(history.state.findings[-2:]), 2)
        for_workers = min(len(workers), max(room // 2, room - len(metrics)))
        failures = [printable(marker.text) for marker in history.markers if marker.kind == "failure"]
        warning = f"attempt {history.state.attempts}, after a failure of "
        return Group(
            *heading(history, pace_of_run(history), console.width),
            *(line(warning + text, "yellow") for text in failures[-1:]),
            *(line(printable(finding_line(each)), "yellow") for each in history.state.findings[-2:]),
            *table(metrics, room - for_workers),
            *table(workers, for_workers),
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
                "so far": sparkline(curves[name], width, is_ascii) if name in curves else "",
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
            "state": status_text(status),
            **usage_cells([span.usage] if span and span.ended is None else []),
            "output": Text("".join(last_line), "dim"),
        }


class SweepView:
    """Renders a sweep for `follow`: `screen` for a terminal, and `line` for plain output."""

    def __init__(self, folder: Folder) -> None:
        self.history = SweepHistory(folder)
        self._trials: dict[int, History] = {}  # Of those that run.

    def line(self) -> str:
        sweep = self.history.sweep
        best = None if sweep.tasks else sweep.best()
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
        room = max(console.height - _SWEEP_ROWS - len(history.state.findings[-2:]), 2)
        for_slots = min(len(slots), max(room - 3, 1))
        counts = Text("  ").join(Text.assemble(f"{n:,} ", status_text(s)) for s, n in self._counts().items())
        return Group(
            *heading(history, pace_of_sweep(history), console.width),
            line(counts),
            *(line(printable(finding_line(each)), "yellow") for each in history.state.findings[-2:]),
            *table(slots, for_slots),
            *table(self._leaders(min(room - for_slots, _MOST_LEADERS)), room),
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
        curve = sparkline(trial.curves[name], width, console.options.ascii_only) if trial and name else Text()
        return {
            "slot": str(slot),
            "where": printable(history.slots[slot]) if len(set(history.slots.values())) > 1 else "",
            "trial": f"{span.number:04}" if span else Text("idle", "dim"),
            "time": format_duration(round(history.now - span.began)) if span else "",
            "latest": brief(trial.state.metrics[name]) if trial and name else "",
            "so far": Text.assemble(curve, " " * (width - len(curve))) if curve else "",
            **usage_cells(span.usage for span in (trial.current.values() if trial else ())),
            "parameters": printable(pairs(history.swept(span.number))) if span else "",
        }

    def _leaders(self, most: int) -> list[dict[str, str | Text]]:
        return [
            {
                "best": Text(f"{number:04}", "green"),
                "mean rank" if self.history.sweep.tasks else "objective": Text(value_text(trial), "bold"),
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
        drawn = sparkline(curve, console.width - len(label), console.options.ascii_only)
        return ["", line(Text.assemble((label, "dim"), drawn))]


def follow(folder: Folder, output: TextIO) -> None:
    """Show a run until it ends: redrawn on a terminal, and as plain lines elsewhere."""
    view = SweepView(folder) if folder.record()["kind"] == "sweep" else RunView(folder)
    console = Console(file=output, markup=False, emoji=False, highlight=False)
    if output.isatty() and console.is_interactive:
        with Live(console=console, auto_refresh=False, transient=True, vertical_overflow="crop") as live:
            for _ in _poll_until_ended(view):
                live.update(view.screen(console), refresh=True)
        return
    printed, due = None, 0.0
    for _ in _poll_until_ended(view):
        if time.monotonic() >= due and (fingerprint := view.fingerprint()) != printed:
            print(printable(f"{time.strftime('%H:%M:%S')}  {folder.name}: {view.line()}"), file=output, flush=True)
            printed, due = fingerprint, time.monotonic() + _LINE_SECONDS


def _poll_until_ended(view: RunView | SweepView) -> Iterator[None]:
    folder = view.history.folder
    while not view.history.is_over:
        yield
        time.sleep(_POLL_SECONDS)
        view.history.update()
    if not folder.exists():
        raise UsageError(f"{folder.name} has been removed")


@dataclass(frozen=True)
class Pace:
    """Progress and speed, in steps or trials."""

    unit: str
    done: int | None
    total: int | None
    rate: float | None  # Units a second.
    time_limit_in: float | None

    @property
    def seconds_left(self) -> float | None:
        estimates = [] if self.time_limit_in is None else [self.time_limit_in]
        if self.total and self.rate and self.done is not None:
            estimates.append((self.total - self.done) / self.rate)
        return max(min(estimates), 0) if estimates else None

    def phrases(self) -> list[str]:
        parts = []
        if self.done is not None:
            parts.append(f"{self.unit} {self.done:,}" + (f" of {self.total:,}" if self.total else ""))
        if self.rate and self.rate >= 1:
            parts.append(f"{self.rate:,.{0 if self.rate >= 100 else 1}f} {self.unit}s/s")
        elif self.rate:
            parts.append(f"{format_duration(1 / self.rate)} a {self.unit}")
        if (left := self.seconds_left) is not None:
            parts.append(f"{'at most' if left == self.time_limit_in else 'about'} {format_duration(round(left))} left")
        return parts


def pace_of_run(history: History) -> Pace:
    steps, step = history.recent_steps, history.state.step
    rate = (steps[-1][1] - steps[0][1]) / (steps[-1][0] - steps[0][0]) if len(steps) > 1 else None
    total = _planned_steps(history)
    return Pace("step", step, total if total and (step or 0) <= total else None, rate, _time_limit_in(history))


def pace_of_sweep(history: SweepHistory) -> Pace:
    entries = [entry for entry in history.sweep.entries.values() if not entry.is_elsewhere]
    took, slots = [entry.seconds for entry in entries if entry.seconds], max(len(history.slots), 1)
    recent = (took[slots:] or took)[-_RECENT_TRIALS:]  # The first in each slot includes the template's start-up.
    rate = slots * len(recent) / sum(recent) if recent else None
    points = min(filter(None, (history.sweep.budget["trials"], _grid_size(history))), default=None)
    total = points and Planner(history.sweep, prunes=False).trials_in_all(points)
    return Pace("trial", sum(entry.has_ended for entry in entries), total, rate, _time_limit_in(history))


def _planned_steps(history: History) -> int | None:
    """Guess the total number of steps from the action's options, or from arguments with common names."""
    action = history.job.action if history.job else None
    is_action = bool(action and action.name)
    given = {**history.state.params, **(action.settings if action and is_action else {})}
    names: tuple[str, ...] = _STEP_COUNTS
    # Epochs are the steps only where the steps go up one by one, and nothing else counts epochs.
    longest = max((curve.count for curve in history.curves.values()), default=0)
    if not is_action and "epoch" not in history.curves and longest >= (history.state.step or 0):
        names += _EPOCH_COUNTS
    return next((given[name] for name in names if type(given.get(name)) is int), None)


def _time_limit_in(history: History) -> float | None:
    limit = history.job.settings.time_limit if history.job else None
    if limit is None or history.launched is None or history.is_over:
        return None
    left = history.launched + limit - history.now
    return left if left > 0 else None  # It is stopping, or was resumed with another limit.


def _grid_size(history: SweepHistory) -> int | None:
    """Return the number of a grid's or an ablation's points that no earlier sweep has run."""
    sweep = history.sweep
    records = [sweep.tasks.without_task(entry.record) for entry in sweep.entries.values()]
    if not history.spaces or (sweep.baseline is None and not any("dials" in record for record in records)):
        return None
    listed = on_grid(sweep.tasks.searched(history.spaces))
    earlier = [record["params"] for record in records if "from" in record and "outside" not in record]
    if sweep.baseline is not None:
        return sum(encode(point_at(listed, each)[0]) not in earlier for each in ablation_points(listed))
    return count_points(listed) - len(set(map(repr, earlier)))
