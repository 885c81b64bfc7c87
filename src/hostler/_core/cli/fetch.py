"""`hostler fetch`: copy back the large files that `--via` has left on its host."""

from __future__ import annotations

from typing import Any

from hostler._core.cli.command import Command, find_run, say
from hostler._core.job.invocation import RootOptions
from hostler._core.store.files import shown_path
from hostler._core.store.state import has_ended
from hostler._core.store.submission import read_submission
from hostler._core.via.record import prefix_of, read_on_host
from hostler._core.views.runs import left_on_host_text


def _fetch(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.via.relay import fetch

    for folder in [find_run(given, name) for name in arguments]:
        if not (copy := read_on_host(folder)):
            later = "; a submitted job's files are here when it has ended" if read_submission(folder.outermost) else ""
            say(f"{folder.name} has no folder on a host of --via, so nothing was fetched{later}")
            continue
        # A copy of a project has not followed its runs to their ends.
        if copy.files_of(folder) or folder.outermost.is_alive() or not has_ended(folder.current()):
            fetch(folder, say)
        names = copy.files_of(folder)
        # A trial may have files beside its own folder, among those of the sweep's working folder.
        others = {name.partition(f"/{folder.name}/")[0] for name in names if not name.startswith(prefix_of(folder))}
        places = [folder.path, *(folder.outermost.path / each / folder.name for each in sorted(others))]
        so_far = "" if has_ended(folder.current()) else "; it has not ended, so more may follow"
        say(f"the files of {folder.name} are in {' and '.join(map(shown_path, places))}{so_far}")
        if rest := left_on_host_text(folder.outermost):
            say(f"note: of {folder.outermost.name}, still on its host: {rest}")
    return 0


_ABOUT = "Copy the checkpoints and other large files of a run, a trial or a sweep from the host of --via."
COMMAND = Command("fetch [OPTIONS] NAME...", _ABOUT, [RootOptions], _fetch, 1)
