"""`hostler show`: describe a run, or rank a sweep's trials."""

from __future__ import annotations

import shutil
import sys
from dataclasses import dataclass
from typing import Any

from hostler._core.cli.command import Command, Report, find_run, warn_of
from hostler._core.errors import UsageError
from hostler._core.follow.polling import polling_scheduler
from hostler._core.job.text import strict_json
from hostler._core.options.fields import switch
from hostler._core.store.folder import Folder
from hostler._core.store.state import read_status
from hostler._core.sweep.journal import SweepState
from hostler._core.views import runs, sweeps
from hostler._core.views.summary import read_summary, summary_json
from hostler._core.views.table.printing import rows_text
from hostler._core.views.table.rows import Keys, read_row


@dataclass(frozen=True)
class _Options(Report):
    csv: bool = switch(False, "print a sweep's trials as CSV")
    follow: bool = switch(False, "first watch it live, until it ends", "-f")
    stacks: bool = switch(False, "print where in its code each rank of a live run is")


def _show(given: dict[str, Any], arguments: list[str]) -> int:
    folder = find_run(given, arguments[0])
    kind = folder.record()["kind"]
    is_sweep = kind == "sweep"
    if given.get("stacks"):
        return _show_stacks(given, folder)
    if given.get("csv") and (not is_sweep or given.get("json")):
        raise UsageError("--csv is for a sweep, and without --json")
    if given.get("follow"):
        from hostler._core.views.live import follow

        with polling_scheduler(folder.current(), warn_of(folder)):
            follow(folder.current(), sys.stderr if given.get("csv") or given.get("json") else sys.stdout)
    state = read_summary(folder.current())
    if given.get("json"):
        print(strict_json(summary_json(state)))
    elif isinstance(state, SweepState) and given.get("csv"):
        print(sweeps.as_csv(state), end="")
    else:
        print(sweeps.details_text(state) if isinstance(state, SweepState) else runs.details_text(state))
        if kind == "model":
            actions = list(map(read_row, folder.children()))
            print(f"\n{rows_text(actions, Keys(actions), (), ['created'], shutil.get_terminal_size().columns)[0]}")
    return 0


def _show_stacks(given: dict[str, Any], folder: Folder) -> int:
    from hostler._core.supervisor.stacks import request_stacks, stacks_text

    if given.get("csv") or given.get("follow"):
        raise UsageError("--stacks goes without --csv and --follow")
    has_parts = folder.record()["kind"] in ("sweep", "model")
    live = [run for run in (folder.children() if has_parts else [folder]) if run.is_locked()]
    if (not live and folder.outermost.submission_file.exists()) or read_status(folder) == "pending":
        raise UsageError(
            f"{folder.name} waits in a queue, or runs where this folder is not shared, so it has no stacks here"
        )
    if not live:
        raise UsageError(
            f"nothing of {folder.name} is running, so it has no stacks; `{folder.command('logs')}` has its output"
        )
    if folder.record()["kind"] == "standalone":
        raise UsageError(f"Hostler did not start {folder.name}, and so cannot ask for its stacks")
    found = request_stacks(live)
    if given.get("json"):
        print(strict_json(found))
    else:
        print("\n\n".join((f"{name}:\n" if has_parts else "") + stacks_text(stacks) for name, stacks in found.items()))
    return 0


COMMAND = Command("show [OPTIONS] NAME", "Describe a run, or rank a sweep's trials.", [_Options], _show, 1, 1)
