"""The time as the user's code reads it. It stands still between two attempts, and the set-up gets the first one's.

So a folder that is named after the time keeps its name, and a loop that runs for an hour does so in all.
"""

from __future__ import annotations

import datetime
import functools
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

_RUNNING: dict[Any, Callable[[], float]] = {each: each for each in (time.time, time.perf_counter, time.monotonic)}
_TEXTS = (time.strftime, time.localtime, time.gmtime, time.ctime, time.asctime, time.time_ns)
_MOST_KEPT = 20  # Of the values that one line reads before the training.


@dataclass
class Readings:
    """What each line has read."""

    first: dict[str, list[Any]] = field(default_factory=dict)
    latest: dict[str, Any] = field(default_factory=dict)
    clocks: dict[str, float] = field(default_factory=dict)  # At the save.


# What a call gives: the present, or on the way back into the loop what the earlier attempt read.
source: Literal["present", "first", "latest"] = "present"
_readings, _counts, _offsets = Readings(), dict[str, int](), dict[str, float]()


def adjusted(function: Any, frame: FrameType) -> Any:
    """Return what to call in place of a function, which may be a clock."""
    is_date = getattr(function, "__self__", None) in (datetime.datetime, datetime.date)
    is_random = getattr(function, "__module__", None) == "uuid"
    if not (is_date or is_random or any(function is each for each in (*_RUNNING, *_TEXTS))):
        return function
    line = f"{os.path.basename(frame.f_code.co_filename)} {frame.f_code.co_name} {function.__name__}"
    return functools.partial(read, f"{line} {frame.f_lineno - frame.f_code.co_firstlineno}", function)


def read(line: str, function: Any, *arguments: Any, **keywords: Any) -> Any:
    if len(arguments) > (function is time.strftime) and function in _TEXTS:  # It is given a time to write out.
        return function(*arguments, **keywords)
    if source != "present" and line in _readings.latest:
        count = _counts[line] = _counts.get(line, -1) + 1
        first = _readings.first[line]
        return first[count] if source == "first" and count < len(first) else _readings.latest[line]
    value = function(*arguments, **keywords)
    if function in _RUNNING:
        value += _offsets.get(function.__name__, 0.0)
    elif function is time.time_ns:
        value += int(_offsets.get("time", 0.0) * 1e9)
    elif isinstance(value, datetime.datetime):
        value += datetime.timedelta(seconds=_offsets.get("time", 0.0))
    if len(first := _readings.first.setdefault(line, [])) < _MOST_KEPT:
        first.append(value)
    _readings.latest[line] = value
    return value


def readings() -> Readings:
    now = {each.__name__: each() + _offsets.get(each.__name__, 0.0) for each in _RUNNING}
    return Readings({line: list(each) for line, each in _readings.first.items()}, dict(_readings.latest), now)


def go_on_from(saved: Readings) -> None:
    global _readings
    _readings = saved
    _offsets.update({each.__name__: saved.clocks[each.__name__] - each() for each in _RUNNING})


def hook_hydra() -> None:
    """Hydra names its folder by `${now:...}`."""

    class Clock(datetime.datetime):
        @classmethod
        def now(cls, tz: Any = None) -> Any:
            return read("hydra", datetime.datetime.now, tz)

    vars(sys.modules["hydra.core.utils"])["datetime"] = Clock
