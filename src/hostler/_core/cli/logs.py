"""`hostler logs`: print or follow the workers' output."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from hostler._core.cli.command import Command, find_run, warn_of
from hostler._core.follow.polling import polling_scheduler
from hostler._core.job.invocation import RootOptions
from hostler._core.options.fields import option, switch, whole_number
from hostler._core.views.logs import read_logs


@dataclass(frozen=True)
class _Options(RootOptions):
    follow: bool = switch(False, "keep printing until the run ends", "-f")
    rank: int | None = option(None, whole_number(0), "N", "this rank's log alone")
    tail: int | None = option(None, whole_number(0), "N", "begin with the last N lines of each log")


def _logs(given: dict[str, Any], arguments: list[str]) -> int:
    folder = find_run(given, arguments[0]).current()
    with polling_scheduler(folder, warn_of(folder)):
        for text in read_logs(folder, given.get("rank"), given.get("follow", False), given.get("tail")):
            sys.stdout.buffer.write(text)
            sys.stdout.buffer.flush()
    return 0


COMMAND = Command("logs [OPTIONS] NAME", "Print the workers' output.", [_Options], _logs, 1, 1)
