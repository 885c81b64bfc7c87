"""Report the exception that ends a Python process of a command, since a launcher's exit status says nothing of it."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType, TracebackType
from typing import Any

_reported: list[BaseException] = []


def install() -> None:
    usual, pid = sys.excepthook, os.getpid()

    def report_and_print(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        _report(error, pid)
        usual(kind, error, trace)

    sys.excepthook = report_and_print
    atexit.register(lambda: _report(getattr(sys, "last_value", None), pid))  # The code may replace the hook.


def hook_spawn(module: ModuleType) -> None:
    """`torch.multiprocessing.spawn` catches each process's exception, and passes on only the text of one of them."""
    original = module._wrap

    @functools.wraps(original)
    def wrap(function: Callable[..., Any], rank: int, *rest: Any) -> Any:
        def reporting(*args: Any) -> Any:
            try:
                return function(*args)
            except Exception as error:
                _report(error, os.getpid(), rank)
                raise

        return original(reporting, rank, *rest)

    module._wrap = wrap  # type: ignore[attr-defined]


def _report(error: BaseException | None, pid: int, rank: int | None = None) -> None:
    if not isinstance(error, Exception) or error in _reported or pid != os.getpid():
        return
    _reported.append(error)
    with suppress(Exception):
        from hostler._core.integrations.hooking import is_launcher, send, torch_group
        from hostler._core.protocol import messages
        from hostler._core.worker.exceptions import describe_failure

        if distributed := torch_group():
            rank = distributed.get_rank()
        elif rank is None and (own := os.environ.get("RANK", "")).isdecimal():
            rank = int(own)
        if hasattr(error, "get_first_failure"):  # It is torchrun's, which knows of ranks that a signal has ended.
            rank, first = error.get_first_failure()
            send(messages.SubprocessFailed(own_rank=rank, status=first.exitcode))
        elif not is_launcher():
            send(messages.SubprocessFailed(own_rank=rank, error=describe_failure(error)))
