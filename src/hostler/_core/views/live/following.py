"""The loop of the live view."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.live import Live

from hostler._core.errors import UsageError
from hostler._core.job.text import printable
from hostler._core.store.folder import Folder
from hostler._core.views.live.runs import RunView
from hostler._core.views.live.sweeps import SweepView

_POLL_SECONDS, _LINE_SECONDS = 0.5, 5.0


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
        view.update()
    if not folder.exists():
        raise UsageError(f"{folder.name} has been removed")
