"""`hostler stop`: ask runs to stop, and wait for them."""

from __future__ import annotations

from typing import Any

from hostler._core.cli.command import Command, find_run, say
from hostler._core.errors import UsageError
from hostler._core.follow.polling import wait_for_end
from hostler._core.job.invocation import RootOptions
from hostler._core.store.state import read_status


def _stop(given: dict[str, Any], arguments: list[str]) -> int:
    folders = [run for name in arguments for run in find_run(given, name).running_parts()]
    running = [folder for folder in folders if folder.is_alive()]
    for folder in running:
        if folder.record()["kind"] == "standalone":
            raise UsageError(f"Hostler did not start {folder.name}, and so cannot stop it; press Ctrl-C there")
    for folder in folders:
        if folder not in running and (top := folder.outermost).is_alive() and read_status(folder) == "running":
            raise UsageError(f"{folder.name} runs on another machine; `{top.command('stop')}` stops its whole sweep")
    for folder in running:
        folder.request_stop()
    for folder in folders:
        wait_for_end(folder, lambda problem: say(f"warning: {problem}; the request is kept, also after Ctrl-C"))
        say(f"{folder.name}: {read_status(folder)}" + ("" if folder in running else "; it was not running"))
    return 0


COMMAND = Command("stop [OPTIONS] NAME...", "Ask runs to stop, and wait until they have.", [RootOptions], _stop, 1)
