"""`hostler report`: write the HTML report."""

from __future__ import annotations

import os
import signal
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.cli.command import Command, find_run, root_of, say
from hostler._core.cli.selecting import Selection, selected_rows
from hostler._core.errors import UsageError
from hostler._core.options.fields import option, switch, text
from hostler._core.store.files import replace_file, shown_path

if TYPE_CHECKING:
    from hostler._core.views.report.subject import Subject

_ABOUT = """\
Write one HTML file, which works offline, about a run, a model or a sweep, and print its path. Several runs or sweeps
are compared. Without NAME, with a glob, or with --where, --sort, --limit or --group-by, it takes the runs that
`hostler ls` lists."""

_MOST_RUNS = 300


@dataclass(frozen=True)
class _Options(Selection):
    output: str | None = option(None, text, "FILE", "else report.html in the first NAME's folder, or the root", "-o")
    open: bool = switch(False, "open it in a browser")
    follow: bool = switch(False, "keep the open page current until the runs end", "-f")


def _report(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.views.report.page import report_data, report_page

    subject = _subject(given, arguments)
    path = _output_path(given, arguments)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if given.get("follow") and subject.unfinished():
            _follow(given, subject, path)
        else:
            replace_file(path, report_page(report_data(subject)))
            _announce(given, path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; name another file with -o") from None
    return 0


def _subject(given: dict[str, Any], arguments: list[str]) -> Subject:
    from hostler._core.views.report.subject import Subject
    from hostler._core.views.table.query import is_glob

    has_options = any(name in given for name in ("where", "sort", "limit", "group_by"))
    if arguments and not has_options and not any(map(is_glob, arguments)):
        return Subject(list(dict.fromkeys(find_run(given, name) for name in arguments)))
    chosen = selected_rows(given, arguments)
    for row in chosen:
        row.kind = row.kind if row.folder.exists() else "unreadable"  # An earlier sweep's trial may have been deleted.
    if unreadable := [row.name for row in chosen if row.kind == "unreadable"]:
        say(f"warning: left out, as unreadable: {', '.join(unreadable)}")
    # A model without actions has nothing to draw.
    rows = [row for row in chosen if row.kind != "unreadable" and (row.kind != "model" or row.folder.children())]
    if not rows:
        raise UsageError(f"no run in {root_of(given)} matches, so there is nothing to report; `hostler ls` lists them")
    kept = rows[:_MOST_RUNS] if given.get("sort") else rows[-_MOST_RUNS:]
    if len(kept) < len(rows):
        which = "first" if given.get("sort") else "newest"
        say(f"warning: {len(rows):,} runs match, and the report has the {which} {_MOST_RUNS}; choose with --where")
    listed = {row.name: row for row in kept}
    return Subject([row.folder for row in kept], given.get("group_by", ()), listed, len(rows) - len(kept))


def _output_path(given: dict[str, Any], arguments: list[str]) -> Path:
    from hostler._core.views.table.query import is_glob

    if "output" not in given:
        has_name = arguments and not is_glob(arguments[0])
        return (find_run(given, arguments[0]).path if has_name else root_of(given)) / "report.html"
    path = Path(os.path.expanduser(given["output"]))
    if path.is_dir():
        path /= "report.html"
    if path.suffix.lower() not in (".html", ".htm"):  # No browser would draw it, and it may be somebody's source.
        raise UsageError(f"--output: the report is a web page, so end its name in .html, unlike {path.name}")
    return path


def _follow(given: dict[str, Any], subject: Subject, path: Path) -> None:
    from hostler._core.follow.polling import polling_scheduler
    from hostler._core.views.report.page import follow_report

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _exit_gracefully)
    with ExitStack() as stack:
        for folder in dict.fromkeys(each.outermost for each in subject.unfinished()):
            stack.enter_context(polling_scheduler(folder, lambda problem: say(f"warning: {problem}")))
        follow_report(subject, path, partial(_announce, given, path, is_followed=True))


def _exit_gracefully(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


def _announce(given: dict[str, Any], path: Path, is_followed: bool = False) -> None:
    print(shown_path(path), flush=True)
    if is_followed:
        say("the page stays current until the runs end; Ctrl-C ends only this command")
    if given.get("open"):
        import webbrowser

        if not webbrowser.open(path.absolute().as_uri()):
            say("found no browser here; the file is complete, so copy it to a machine that has one")


COMMAND = Command("report [OPTIONS] [NAME...]", _ABOUT, [_Options], _report)
