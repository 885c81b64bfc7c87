"""Report the exception that ends a Python process of a command, since a launcher's exit status says nothing of it."""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress
from types import TracebackType

_reported: list[BaseException] = []


def install() -> None:
    usual, pid = sys.excepthook, os.getpid()

    def report_and_print(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        _report(error, pid)
        usual(kind, error, trace)

    sys.excepthook = report_and_print
    atexit.register(lambda: _report(getattr(sys, "last_value", None), pid))  # The code may replace the hook.


def _report(error: BaseException | None, pid: int) -> None:
    if not isinstance(error, Exception) or error in _reported or pid != os.getpid():
        return
    _reported.append(error)
    with suppress(Exception):
        from hostler._core.integrations.hooking import is_launcher, send
        from hostler._core.protocol import messages
        from hostler._core.worker.exceptions import describe_failure

        rank = int(own) if (own := os.environ.get("RANK", "")).isdecimal() else None
        if hasattr(error, "get_first_failure"):  # It is torchrun's, which knows of ranks that a signal has ended.
            rank, first = error.get_first_failure()
            send(messages.SubprocessFailed(own_rank=rank, status=first.exitcode))
        elif not is_launcher():
            send(messages.SubprocessFailed(own_rank=rank, error=describe_failure(error)))
