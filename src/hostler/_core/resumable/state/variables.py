"""Reads and sets the variables of running frames."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any


def is_special(name: str) -> bool:
    """Tell whether a name is Python's own, or one that Dynamo has put among the globals, which end in a number."""
    return name.startswith("__") and not re.fullmatch(r"__(?!import_)[A-Za-z]+(_[A-Za-z]+)*", name)


def locals_of(frame: FrameType) -> dict[str, Any]:
    found = dict(space := frame.f_locals)
    if space is not frame.f_globals and sys.version_info < (3, 13) and frame.f_trace is None:
        space.clear()  # It is a copy that the frame keeps, and would keep alive what the code deletes.
    return {name: value for name, value in found.items() if not is_special(name)}


def set_locals(frame: FrameType, values: Mapping[str, Any]) -> None:
    space = frame.f_locals
    for name, value in values.items():
        space[name] = value
    if space is not frame.f_globals and sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        locals_of(frame)
