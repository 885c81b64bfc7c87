"""`--notify` and `--on-end`: tell people and programs how a run or a sweep has ended. Neither can fail it."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from hostler._core import boot
from hostler._core.errors import UsageError
from hostler._core.job.invocation import NoticeOptions
from hostler._core.job.text import pairs
from hostler._core.protocol.endings import describe_status, error_line
from hostler._core.protocol.findings import WASTEFUL, Finding, finding_line
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder
from hostler._core.store.layout import NOTICE_PROBLEMS
from hostler._core.store.state import RunState, notice_problems
from hostler._core.views import runs
from hostler._core.views.summary import ending_text, read_summary, summary_json
from hostler._core.workload.controller import Outcome

_SENDING_SECONDS = 60
_MOST_METRICS = 12


def check_notices(options: NoticeOptions) -> None:
    """Refuse a notice that could not be sent, at the start, while somebody is watching."""
    if options.notify:
        _check_urls(options.notify)


def _check_urls(urls: Sequence[str]) -> None:
    if not find_spec("apprise"):
        raise UsageError("--notify needs Apprise, which is not installed: pip install apprise")
    if unread := _run_notifier({"urls": urls, "message": None}):
        advice = "see its documentation for the service"
        if unread[0].startswith("http"):
            advice = "for a webhook of your own, write json://HOST/PATH or jsons://"
        raise UsageError(f"--notify: Apprise cannot read {unread[0]}; {advice}")


def send_notices(options: NoticeOptions, folder: Folder, outcome: Outcome, say: Callable[[str], None]) -> None:
    """Tell of a launch's ending in each way that its options ask for."""

    def warn(text: str) -> None:
        """It goes to the folder too, since nobody sees what a detached launcher says."""
        say(f"warning: {text}")
        with suppress(OSError):
            replace_file(folder.path / NOTICE_PROBLEMS, "\n".join([*notice_problems(folder), text]).encode())

    (folder.path / NOTICE_PROBLEMS).unlink(missing_ok=True)
    summary, text = _describe(folder, outcome)
    if options.notify:
        failed = summary.get("counts", {}).get("failed")
        title = f"{folder.name} {outcome.status}" + (
            f"; {failed} of {len(summary['trials'])} trials failed" if failed else ""
        )
        message = {"title": title, "body": text, "status": outcome.status}
        for url in _run_notifier({"urls": list(dict.fromkeys(options.notify)), "message": message}):
            warn(f"the message to {url} could not be sent; `apprise -v -b test URL` says why")
    if options.on_end:
        # Its output goes to stderr, since stdout may be taken by `--json`.
        variables = {**os.environ, "HOSTLER_RUN_NAME": folder.name}
        try:
            data = json.dumps(summary).encode() + b"\n"
            status = subprocess.run(options.on_end, shell=True, input=data, stdout=2, env=variables).returncode
        except OSError as error:
            warn(f"the command of --on-end could not be started: {error.strerror}")
        else:
            if status:
                warn(f"the command of --on-end {describe_status(status)}")


class FindingNotice:
    """Sends the first finding that wastes the run, without holding that up."""

    def __init__(self, options: NoticeOptions, folder: Folder, say: Callable[[str], None]) -> None:
        self._urls, self._folder, self._say = list(dict.fromkeys(options.notify)), folder, say

    def send(self, finding: Finding) -> None:
        if self._urls and finding["kind"] in WASTEFUL:
            urls, self._urls = self._urls, []
            where = f"{os.uname().nodename}:{self._folder.path}"
            body = f"{finding_line(finding)}\n`{self._folder.command('stop')}` stops it\n{where}"
            message = {"title": f"{self._folder.name}: {finding['kind']}", "body": body, "status": "stopped"}
            threading.Thread(target=self._deliver, args=({"urls": urls, "message": message},)).start()

    def _deliver(self, request: Mapping[str, Any]) -> None:
        for url in _run_notifier(request):
            self._say(f"warning: the message to {url} could not be sent; `apprise -v -b test URL` says why")


def _describe(folder: Folder, outcome: Outcome) -> tuple[dict[str, Any], str]:
    """Return what `--json` prints, and the text of a message. That has no line of a log, which may hold anything."""
    if not folder.exists():
        return {"name": folder.name, "status": outcome.status}, f"{folder.name} has been moved or removed"
    state = read_summary(folder, outcome)
    if error := state.error:
        who = "" if error["rank"] is None else f" of rank {error['rank']} on {error.get('host')}"
        lines = [f"{folder.name} failed; the first failure{who}: {error_line(error)}"]
    else:
        lines = [ending_text(state)]
    if isinstance(state, RunState) and state.metrics:
        step = "" if state.step is None else f" (step {state.step})"
        lines.append(pairs(dict([*state.metrics.items()][:_MOST_METRICS])) + step)
    lines += map(finding_line, state.findings)
    if isinstance(state, RunState) and state.changed_files:
        lines.append(f"note: {runs.changes_text(state)}")
    return summary_json(state), "\n".join([*lines, f"{os.uname().nodename}:{folder.path}"])


def _run_notifier(request: Mapping[str, Any]) -> list[str]:
    """Return the URLs that it failed on, without their secrets.

    Apprise gets a process of its own, since it logs URLs, and a service may never answer.
    """
    urls = request["urls"]
    try:
        done = subprocess.run(
            boot.command(boot.NOTIFIER),
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=_SENDING_SECONDS,
        )
        printed = done.stdout
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or b""
    except OSError:
        printed = b""
    failed = [index for index in range(len(urls)) if b"%d" % index not in printed.split()]
    return [_shown(urls[index]) + (f" (number {index + 1})" if len(urls) > 1 else "") for index in failed]


def _shown(url: str) -> str:
    scheme, is_url, _ = url.partition("://")
    return f"{scheme}://..." if is_url and scheme.isalnum() else "a text that is no URL"
