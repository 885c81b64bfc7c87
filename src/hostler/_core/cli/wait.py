"""`hostler wait`: wait until runs have ended, and tell by the exit status whether all succeeded."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from hostler._core.cli.command import Command, root_of, say, warn_of
from hostler._core.follow.polling import polling_scheduler
from hostler._core.job.invocation import RootOptions
from hostler._core.options.durations import format_duration, parse_duration
from hostler._core.options.fields import option
from hostler._core.store.folder import Folder
from hostler._core.store.state import final_status, has_ended, read_status
from hostler._core.views.names import find_named

_TIMED_OUT = 124  # As from `timeout`.
_LOOK_SECONDS = 0.1


@dataclass(frozen=True)
class _Options(RootOptions):
    timeout: float | None = option(None, parse_duration, "T", "give up after T, with status 124")


def _wait(given: dict[str, Any], arguments: list[str]) -> int:
    root = root_of(given)
    waiting = list(dict.fromkeys(run for name in arguments for run in find_named(root, name).running_parts()))
    try:
        return 0 if _all_succeed(waiting, given.get("timeout")) else 1
    except TimeoutError:
        for folder in waiting:
            status = "ending" if has_ended(folder) else read_status(folder)
            known = ", as far as is known here" if folder.submission_file.exists() else ""
            say(f"{folder.name}: still {status} after {format_duration(given['timeout'])}{known}")
        return _TIMED_OUT


def _all_succeed(waiting: list[Folder], seconds: float | None) -> bool:
    """Take each run off the list as it ends."""
    began, statuses = time.monotonic(), set()
    with ExitStack() as polling:
        for folder in waiting:
            polling.enter_context(polling_scheduler(folder, warn_of(folder)))
        while True:
            for folder in list(waiting):
                if status := final_status(folder) if folder.exists() else "removed":
                    say(f"{folder.name}: {status}{_failed_trials(folder)}")
                    statuses.add(status)
                    waiting.remove(folder)
            if not waiting:
                return statuses == {"succeeded"}
            if seconds is not None and time.monotonic() - began >= seconds:
                raise TimeoutError
            time.sleep(_LOOK_SECONDS)


def _failed_trials(folder: Folder) -> str:
    from hostler._core.views.summary import failed_trials_text, read_summary

    return failed_trials_text(read_summary(folder)) if folder.exists() and folder.record()["kind"] == "sweep" else ""


_ABOUT = "Wait until runs have ended. The status is 0 if all succeeded, and 1 if any failed, was stopped or is lost."
COMMAND = Command("wait [OPTIONS] NAME...", _ABOUT, [_Options], _wait, 1)
