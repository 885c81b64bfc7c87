"""`hostler wait`: wait until runs have ended, and tell by the exit status whether all succeeded."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from hostler._core.cli.command import Command, root_of, say, warn_of
from hostler._core.follow.polling import polling_scheduler
from hostler._core.job.invocation import RootOptions
from hostler._core.job.text import printable
from hostler._core.options.durations import format_duration, parse_duration
from hostler._core.options.fields import one_of, option, switch
from hostler._core.protocol.findings import finding_line
from hostler._core.store.events import EventReader
from hostler._core.store.folder import Folder
from hostler._core.store.state import final_status, has_ended, read_status
from hostler._core.views.names import find_named

_TIMED_OUT = 124  # As from `timeout`.
_FOUND = 3
_EVENTS = ("finding",)
_LOOK_SECONDS = 0.1


@dataclass(frozen=True)
class _Options(RootOptions):
    timeout: float | None = option(None, parse_duration, "T", "give up after T, with status 124")
    until: str | None = option(
        None, one_of(_EVENTS), "WHAT", "finding: also return at the first, with status 3", choices=_EVENTS
    )
    json: bool = switch(False, "print a list of the summaries")


def _wait(given: dict[str, Any], arguments: list[str]) -> int:
    named = [find_named(root_of(given), name) for name in arguments]
    waiting = list(dict.fromkeys(run for folder in named for run in folder.running_parts()))
    every = list(waiting)
    try:
        status = _wait_for(waiting, given.get("timeout"), "until" in given)
    except TimeoutError:
        for folder in waiting:
            still = "ending" if has_ended(folder) else read_status(folder)
            known = ", as far as is known here" if folder.submission_file.exists() else ""
            say(f"{folder.name}: still {still} after {format_duration(given['timeout'])}{known}")
        status = _TIMED_OUT
    if given.get("json"):
        from hostler._core.job.text import strict_json
        from hostler._core.views.summary import read_summary, summary_json

        gone = {"status": "removed"}
        print(strict_json([summary_json(read_summary(f)) if f.exists() else {"name": f.name} | gone for f in every]))
    return status


def _wait_for(waiting: list[Folder], seconds: float | None, until_finding: bool) -> int:
    """Take each run off the list as it ends, and return the exit status."""
    began, statuses = time.monotonic(), set()
    readers = {folder.name: EventReader(folder.events) for folder in waiting if until_finding}
    with ExitStack() as polling:
        for folder in waiting:
            polling.enter_context(polling_scheduler(folder, warn_of(folder)))
        while True:
            for folder in list(waiting):
                if status := final_status(folder) if folder.exists() else "removed":
                    _note_files_on_host(folder)
                    say(f"{folder.name}: {status}{_failed_trials(folder)}")
                    statuses.add(status)
                    waiting.remove(folder)
            for name, reader in readers.items():
                if found := next((event for event in reader.new_events() if event["event"] == "finding"), None):
                    say(printable(f"{name}: {finding_line(found)}"))
                    return _FOUND
            if not waiting:
                return int(statuses != {"succeeded"})
            if seconds is not None and time.monotonic() - began >= seconds:
                raise TimeoutError
            time.sleep(_LOOK_SECONDS)


def _note_files_on_host(folder: Folder) -> None:
    from hostler._core.views.runs import left_on_host_text

    if folder.exists() and (left := left_on_host_text(folder)):
        say(f"note: still on its host: {left}")


def _failed_trials(folder: Folder) -> str:
    from hostler._core.views.summary import failed_trials_text, read_summary

    return failed_trials_text(read_summary(folder)) if folder.exists() and folder.record()["kind"] == "sweep" else ""


_ABOUT = "Wait until runs have ended. The status is 0 if all succeeded, and 1 if any failed, was stopped or is lost."
COMMAND = Command("wait [OPTIONS] NAME...", _ABOUT, [_Options], _wait, 1)
