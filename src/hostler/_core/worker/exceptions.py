"""Describe an exception for the launcher, with its traceback as plain Python would have it."""

from __future__ import annotations

import os
import re
import traceback
from types import TracebackType
from typing import TYPE_CHECKING

from hostler._core.errors import FatalRunError, UsageError

if TYPE_CHECKING:
    from hostler._core.protocol.specs import ExceptionReport

_OUR_CODE = os.path.dirname(os.path.dirname(__file__))
# A frame of what stands in for `open` and its like, which under plain Python have none.
_HOOKS_FRAME = re.compile(rf'  File "{re.escape(_OUR_CODE)}/(?:files|integrations/loop)/.*\n(?:    .*\n)*')
_LONGEST_TEXT = 64 * 1024


def describe_failure(error: BaseException) -> ExceptionReport:
    try:
        message = str(error)
    except Exception:
        message = "<its message cannot be printed>"
    trace = _from_users_code(error.__traceback__)
    if trace is None and not isinstance(
        error, UsageError | FatalRunError | SyntaxError | KeyboardInterrupt | SystemExit
    ):
        trace = error.__traceback__  # None of it is in the user's code, so it may be a fault of ours.
    text = _HOOKS_FRAME.sub("", "".join(traceback.format_exception(type(error), error, trace)))
    return {
        "type": type(error).__name__,
        "message": message[:_LONGEST_TEXT],
        "traceback": text[-_LONGEST_TEXT:],
        "usage": isinstance(error, UsageError),
        "explained": isinstance(error, UsageError | FatalRunError),
    }


def _from_users_code(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_code.co_filename.startswith((_OUR_CODE, "<frozen ")):
        trace = trace.tb_next
    return trace
