"""`hostler table`: groups of runs as a table of means, for a terminal or a paper."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hostler._core.cli.command import Command, say
from hostler._core.cli.selecting import Comparing, compared
from hostler._core.job.text import printable
from hostler._core.options.fields import one_of, option
from hostler._core.sweep.scores import SCORE_HELP, parse_score

_ABOUT = """\
Print a row for each group of runs, and a column for each metric and task: the mean, its 95% interval and the count.
The best is marked where it can be told from the rest, and runs that failed or are missing are counted. NAME is a
sweep, a run or a glob. For a sweep, the defaults are its own parameters, objective, --score and --across."""
_FORMATS = ("text", "markdown", "latex", "csv")


@dataclass(frozen=True)
class _Options(Comparing):
    score: str | None = option(None, parse_score, "WHICH", SCORE_HELP, choices=("last", "best", "mean:10%"))
    format: str = option("text", one_of(_FORMATS), "FORMAT", ", ".join(_FORMATS), choices=_FORMATS)


def _table(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.views.comparison.cells import blocks_of
    from hostler._core.views.comparison.formats import table_text
    from hostler._core.views.comparison.layout import lay_out

    layout, form = lay_out(*compared(given, arguments)), given.get("format", "text")
    print(table_text(layout, blocks_of(layout), form), end="")
    for note in layout.notes if form == "csv" else ():
        say(printable(f"note: {note}"))
    return 0


COMMAND = Command("table [OPTIONS] NAME...", _ABOUT, [_Options], _table, 1)
