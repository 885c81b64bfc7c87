"""Tells the trainings of one run apart, so that after a restart none is given another's checkpoint.

Counting them would not do: a script that skips the folds that it has finished gives the same number to another.
"""

from __future__ import annotations

import ast
import hashlib
import linecache
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from hostler._core.files import hooks
from hostler._core.integrations.hooking import calling_frames
from hostler._core.job.target import is_users_code
from hostler._core.store.places import Move, unmoved


def training_key(description: object, moves: Sequence[Move], *, by_command_line: bool) -> int:
    """Return a number for the training that is about to begin, which is the same in each attempt.

    It covers the description, the user's lines that led here, and the variables of the `for` loops around those.
    """
    calls = [(_current_line(frame), _loop_variables(frame)) for frame in _users_frames()]
    return _digest((description, calls, sys.argv[1:] if by_command_line else None), moves)


def variables_digest(moves: Sequence[Move]) -> int:
    """Return a number for the whole numbers and texts that the user's frames hold, such as `fold = 3`."""
    return _digest(
        [
            sorted((k, v) for k, v in frame.f_locals.items() if type(v) in (int, str) and not k.startswith("_"))
            for frame in _users_frames()
        ],
        moves,
    )


def numbers_in(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the public entries that are numbers. Texts are left out, since they often hold the time."""
    numbers = {str(name): value for name, value in values.items() if type(value) in (int, float)}
    return sorted(item for item in numbers.items() if not item[0].startswith("_"))


def torch_layers(model: Any) -> object:
    """Return the names, kinds and settings of a PyTorch model's layers, and the shapes of their parameters."""
    layers = sorted((name, type(module).__name__, module.extra_repr()) for name, module in model.named_modules())
    lazy = sys.modules["torch"].nn.parameter.is_lazy
    return layers, sorted((name, list(each.shape)) for name, each in model.named_parameters() if not lazy(each))


def _digest(value: object, moves: Sequence[Move]) -> int:
    """Paths count as they were before the project's moves, and outside any working copy."""
    text = re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    if copy := hooks.files and hooks.files.view.spec["copy"]:
        text = text.replace(copy, "")
    text = unmoved(text, moves)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big")


def _users_frames() -> list[FrameType]:
    return [
        frame
        for frame in calling_frames()
        if is_users_code(frame.f_code.co_filename) and not str(frame.f_globals.get("__name__")).startswith("hostler.")
    ]


def _current_line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


def _loop_variables(frame: FrameType) -> list[tuple[str, Any]]:
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # The file has been edited, and is not Python now.
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
            if isinstance(node, ast.For) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
                names += [each.id for each in ast.walk(node.target) if isinstance(each, ast.Name)]
    values = frame.f_locals
    return [(name, values[name]) for name in names if isinstance(values.get(name), int | float | str)]


def call_site(arguments: Sequence[str]) -> tuple[str, str]:
    """Return digests of the user's calls that led here, and of the loops' variables with a command's `arguments`.

    Unlike `training_key`, the first outlasts an edit of the calls' own arguments, and of other lines.
    """
    calls, frames = [], _users_frames()
    for frame in frames:
        lines = linecache.getlines(frame.f_code.co_filename)[: frame.f_lineno]
        starts = [line.partition("(")[0].strip() for line in lines] or [""]
        calls.append((frame.f_code.co_name, starts[-1], starts.count(starts[-1])))
    return f"{_digest(calls, ()):012x}", f"{_digest((list(map(_loop_variables, frames)), arguments), ()):012x}"
