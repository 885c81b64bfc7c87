"""`hostler diff`: name every difference between two runs."""

from __future__ import annotations

from typing import Any

from hostler._core.cli.command import Command, Report, find_run
from hostler._core.job.text import strict_json
from hostler._core.views.differences import differences, differences_text

_ABOUT = """\
Name every difference between two runs: arguments, Hostler's options, the commit and the devices, packages,
final metrics, config files and code. For two sweeps of one point with --seeds, also say whether the second is
better, worse or unclear."""


def _diff(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.views.comparison.verdict import verdict_on, verdict_text

    folders = [find_run(given, name) for name in arguments]
    found = differences(*folders) | verdict_on(*folders)
    parts = [strict_json(found)] if given.get("json") else [differences_text(found), verdict_text(found)]
    print("\n\n".join(filter(None, parts)))
    return 0


COMMAND = Command("diff [OPTIONS] NAME NAME", _ABOUT, [Report], _diff, 2, 2)
