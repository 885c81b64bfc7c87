"""The report's page: one HTML file that holds its data, its scripts and Plotly, and may load nothing else.

`--follow` keeps an open page current without a server, together with `assets/follow.js`. A page that was opened from a
file cannot fetch another file, but it can load one as a script. Reloading the page itself would need no second file,
but would start Plotly again every few seconds, and end whatever the reader was doing.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hostler import __version__
from hostler._core.errors import UsageError
from hostler._core.job.values import to_json
from hostler._core.store.files import replace_file
from hostler._core.store.secrets import scrubber
from hostler._core.views.report.runs import runs_data
from hostler._core.views.report.subject import Subject
from hostler._core.views.report.sweeps import sweep_data, sweep_summary

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = (
    *(
        "view",
        "elements",
        "table",
        "expressions",
        "filter",
        "panel",
        "axes",
        "colours",
        "charts",
        "saving",
        "timeline",
        "curves",
    ),
    *("differences", "workers", "runs", "parallel", "trials", "sweep", "sweeps", "follow", "main"),
)

_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
{policies}
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<noscript>This report is drawn by the scripts within it: allow JavaScript to see it.</noscript>
<script id="data" type="application/json">{data}</script>
<script>{library}</script>
<script>{script}</script>
</body>
</html>
"""

_LEAST_SECONDS, _POLL_SECONDS = 2.0, 0.2
_REST_PER_WORK = 5  # The job may need this machine's cores.


@dataclass(frozen=True)
class Live:
    """How a followed page gets newer data: the name of the script beside it, and the nonce that lets that run."""

    file: str
    nonce: str


def report_data(subject: Subject) -> dict[str, Any]:
    sweeps = [folder for folder in subject.folders if folder.record()["kind"] == "sweep"]
    if sweeps and len(subject.folders) == 1:
        data = sweep_data(subject.sweep_history(sweeps[0]))
    else:
        data = runs_data(subject, [folder for folder in subject.folders if folder not in sweeps])
        data["sweeps"] = [sweep_summary(subject.sweep_history(sweep)) for sweep in sweeps]
    names = [folder.name for folder in subject.folders]
    title = ", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more"
    # Logs and tracebacks are as the program printed them.
    actions = [run for each in subject.folders if each not in sweeps for run in each.children()]
    data = scrubber(*(each.path for each in (*subject.folders, *actions)))(data)
    return {**data, "title": title, "written": time.time(), "version": __version__}


def report_page(data: Mapping[str, Any], live: Live | None = None) -> bytes:
    library, script = _plotly(), "\n".join((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    own = f"{_digest(library)} {_digest(script)}"
    # A second line of defence: only these two scripts run, and nothing is fetched.
    policies = [f"default-src 'none'; img-src data: blob:; style-src 'unsafe-inline'; script-src {own}"]
    if live:
        # Both policies must allow a script: it needs the nonce, and has to come from where the page does.
        policies = [f"{policies[0]} 'nonce-{live.nonce}'", f"script-src {own} 'self' file:"]
    return _PAGE.format(
        policies="\n".join(f'<meta http-equiv="Content-Security-Policy" content="{each}">' for each in policies),
        title=html.escape(data["title"]),
        style=(_ASSETS / "report.css").read_text("utf-8"),
        data=_embedded({**data, "live": live and asdict(live)}),
        library=library,
        script=script,
    ).encode(errors="replace")


def update_script(data: Mapping[str, Any]) -> bytes:
    """Return the script that gives a followed page this data. It holds the data as one string, never as code."""
    return f"hostlerUpdate({data['written']!r}, {json.dumps(_embedded(data))});\n".encode()


def _embedded(data: Any) -> str:
    """Return the data as JSON with every `<` escaped, so that no text can close the script element."""
    try:
        text = json.dumps(data, allow_nan=False, separators=(",", ":"))
    except ValueError:
        text = json.dumps(to_json(data), separators=(",", ":"))
    return text.replace("<", "\\u003c")


def _plotly() -> str:
    """Return Plotly's JavaScript. We need only this file of the package, so we do not import it."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise UsageError("the report is drawn by Plotly, which is missing: pip install plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def _digest(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def follow_report(subject: Subject, path: Path, on_written: Callable[[], None]) -> None:
    """Keep the page at this path current until nothing runs. However this ends, it leaves a self-contained page."""
    script = path.with_name(f"{path.name}.live.js")
    data = report_data(subject)
    try:
        replace_file(script, update_script(data))
        replace_file(path, report_page(data, Live(script.name, secrets.token_hex(16))))
        on_written()
        due = time.monotonic() + _LEAST_SECONDS
        while _is_unfinished(subject):
            time.sleep(_POLL_SECONDS)
            if (began := time.monotonic()) >= due:
                data = report_data(subject)
                replace_file(script, update_script(data))
                due = time.monotonic() + max(_LEAST_SECONDS, _REST_PER_WORK * (time.monotonic() - began))
        data = report_data(subject)
    finally:
        # The page comes first: an open one reloads itself when it finds the script gone.
        if script.exists():
            try:
                replace_file(path, report_page(data))
            finally:
                script.unlink(missing_ok=True)


def _is_unfinished(subject: Subject) -> bool:
    if gone := [folder.name for folder in subject.folders if not folder.exists()]:
        raise UsageError(f"{gone[0]} has been removed")
    return bool(subject.unfinished())
