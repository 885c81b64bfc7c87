"""`hostler plot`: groups of runs as a figure for a paper."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostler._core.cli.command import Command, say
from hostler._core.cli.selecting import Comparing, compared
from hostler._core.errors import UsageError
from hostler._core.options.fields import option, text
from hostler._core.store.files import replace_file, shown_path

_ABOUT = """\
Draw each group's mean curve with its 95% interval, in a panel for each metric and task, and print the file's path.
Runs that failed or are missing are counted below. NAME is a sweep, a run or a glob. For a sweep, the defaults are its
own parameters, objective and --across, and it is smoothed as its --score mean:N is. It needs the extra `plot`."""
_FORMATS = ("pdf", "svg", "png")


def _smoothing(value: Any) -> str | float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if 0 <= number < 1:
        return number
    if 1 <= number < 1e9 and number.is_integer():
        return f"mean:{number:.0f}"
    raise UsageError(f'"{value}": give a weight from 0 to below 1, such as 0.9, or a number of values, such as 20')


@dataclass(frozen=True)
class _Options(Comparing):
    x: str | None = option(None, text, "KEY", "the x axis: step, time, a metric or a parameter")
    smooth: str | None = option(
        None, _smoothing, "X", "a weight such as 0.9, or how many of the last values to average"
    )
    output: str | None = option(None, text, "FILE", "a name that ends in .pdf, .svg or .png", "-o")


def _plot(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.views.comparison.figure import render, require_matplotlib
    from hostler._core.views.comparison.panels import drawing_of

    if "output" not in given:
        raise UsageError("name the file to write, as in -o figure.pdf")
    path = Path(os.path.expanduser(given["output"]))
    if (form := path.suffix.lower()[1:]) not in _FORMATS:
        raise UsageError(f"--output: end the name in .pdf, .svg or .png, unlike {path.name}")
    require_matplotlib()
    drawing = drawing_of(*compared(given, arguments), given.get("x"), given.get("smooth"))
    content = render(drawing, form, lambda problem: say(f"warning: {problem}"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; name another file with -o") from None
    print(shown_path(path))
    return 0


COMMAND = Command("plot [OPTIONS] NAME... -o FILE", _ABOUT, [_Options], _plot, 1)
