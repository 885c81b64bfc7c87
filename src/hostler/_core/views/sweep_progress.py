"""The progress display of a running sweep. The sweep's loop calls it in the launcher."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hostler._core.job.secrets import hidden
from hostler._core.job.text import brief, pairs, printable
from hostler._core.job.values import flatten
from hostler._core.options.durations import format_duration
from hostler._core.sweep.journal import Trial
from hostler._core.sweep.progress import Display, Progress
from hostler._core.views.sweeps import value_text


def choose_display() -> Display:
    return LiveTable() if sys.stderr and sys.stderr.isatty() else PlainLines()


class PlainLines:
    """Prints one line for each trial that ends. It is for a stderr that is no terminal."""

    def refresh(self, progress: Progress) -> None:
        """Do nothing: lines are printed only when a trial ends."""

    def trial_ended(self, progress: Progress, trial: Trial, note: str | None) -> None:
        self.say(f"{_trial_line(progress, trial, note)}  [{_counts_text(progress)}]")

    def say(self, text: str) -> None:
        with suppress(OSError):  # A closed stderr must not end the sweep.
            print(f"hostler: {text}", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Do nothing: there is no display to remove."""


class LiveTable:
    """Redraws a table of the running trials on a terminal, below the lines of those that have ended."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def refresh(self, progress: Progress) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table

        headings = ("trial", "GPU", "time", "latest", "parameters")
        rows = Table(*(Column(heading, no_wrap=True) for heading in headings), box=None, pad_edge=False, expand=True)
        rows.columns[-1].ratio = 1
        for active in progress.active.values():
            latest = "" if active.last_value is None else brief(active.last_value)
            took = format_duration(round(time.monotonic() - active.began))
            rows.add_row(active.label, active.devices or "-", took, latest, _swept(progress, active.params))
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(progress.total, progress.counts.total(), width=24), _counts_text(progress))
        best = [f"best: {progress.best.label}, with {_swept(progress, progress.best.params)}"] if progress.best else []
        with suppress(OSError):
            self._live.start()
            self._live.update(Group("", rows, bar, *best), refresh=True)

    def trial_ended(self, progress: Progress, trial: Trial, note: str | None) -> None:
        style = None
        if trial.status == "failed":
            style = "red"
        elif progress.best and trial.label == progress.best.label:
            style = "green"
        self._print(_trial_line(progress, trial, note), style)

    def say(self, text: str) -> None:
        self._print(f"hostler: {text}")

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()

    def _print(self, text: str, style: str | None = None) -> None:
        with suppress(OSError):
            self._live.console.print(text, style=style, soft_wrap=True)


def _trial_line(progress: Progress, trial: Trial, note: str | None) -> str:
    parts = [f"{trial.label} {trial.status}", value_text(trial), _swept(progress, trial.params)]
    parts += [f"seed {trial.seed}"] if trial.seed is not None else []
    return "  ".join(filter(None, [*parts, printable(note or "")]))


def _counts_text(progress: Progress) -> str:
    parts = [f"{progress.counts.total()}" + (f"/{progress.total}" if progress.total else "") + " done"]
    parts += [f"{progress.counts[status]} {status}" for status in ("failed", "pruned") if progress.counts[status]]
    if progress.best:
        parts.append(f"best {value_text(progress.best)}")
    if left := progress.seconds_left():
        parts.append(f"{format_duration(round(left))} left")
    return ", ".join(parts)


def _swept(progress: Progress, params: Mapping[str, Any]) -> str:
    params = hidden(params)
    shown = {**dict(flatten(params)), **params} if progress.swept else dict(flatten(params))
    return pairs({name: shown[name] for name in progress.swept or shown if name in shown})
