"""Every difference between two runs, for `hostler diff` and the report."""

from __future__ import annotations

import difflib
import io
import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.backends.registry import job_options
from hostler._core.errors import UsageError
from hostler._core.files.fingerprints import FIRST_FILES, Fingerprint
from hostler._core.files.outputs import record_of
from hostler._core.job.job import Job
from hostler._core.job.secrets import hidden
from hostler._core.job.text import printable, table
from hostler._core.job.values import as_text, flatten, to_json
from hostler._core.options.fields import as_flag
from hostler._core.project.notebooks import notebook_source
from hostler._core.project.paths import name_of
from hostler._core.project.snapshot import Manifest, files_of
from hostler._core.store.files import shown_size
from hostler._core.store.folder import Folder
from hostler._core.store.old_reruns import original_of
from hostler._core.store.secrets import scrubber
from hostler._core.store.state import read_state
from hostler._core.views.runs import commit_text
from hostler._core.views.table.groups import identity
from hostler._core.views.table.rows import DAMAGE, read_row

_VALUE_HEADINGS = {
    "params": "arguments",
    "options": "Hostler's options",
    "environment": "environment",
    "packages": "packages",
    "data": "data",
    "metrics": "final metrics",
}
_FILE_HEADINGS = {"configs": "config files", "code": "code"}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".gin", ".cfg", ".lock", ".txt")
_TIMINGS = ("loop/step_seconds", "loop/data_wait")  # No two runs have the same.
_LONGEST_COMPARED = 20_000  # Lines. The time of difflib can grow with their square.


def differences(a: Folder, b: Folder) -> dict[str, Any]:
    """Return what differs, as strict JSON. A side that lacks a value has no key for it."""
    return _between(_Side(a), _Side(b))


def differences_of_pairs(folders: Sequence[Folder]) -> list[dict[str, Any]]:
    """Return the differences of each pair that can be read. Each folder is read once."""
    sides, found = [], []
    for folder in folders:
        with suppress(*DAMAGE):
            sides.append(_Side(folder))
    for pair in itertools.combinations(sides, 2):
        with suppress(*DAMAGE):
            found.append(_between(*pair))
    return found


def _between(first: _Side, second: _Side) -> dict[str, Any]:
    a, b = first.folder, second.folder
    found: dict[str, Any] = {"a": a.name, "b": b.name}
    found |= {part: _differing(first.values[part], second.values[part]) for part in _VALUE_HEADINGS}
    found["data"] += _differing_data(first.data, second.data)
    found |= {part: [] for part in _FILE_HEADINGS}
    # A script that Hostler did not start has no snapshot, which does not mean that it had no code.
    paths = first.files.keys() | second.files.keys() if first.files and second.files else ()
    scrub = scrubber(*(each.path for folder in (a, b) for each in (folder, *folder.children()[-1:])))
    for path in sorted(paths):
        if path in first.outputs or path in second.outputs:
            continue
        text = _unified(path, first.files.get(path), second.files.get(path))
        if text and (path in first.private or path in second.private):
            text = f"a/{path} and b/{path} differ, and are private\n"
        if text:
            is_config = path.lower().endswith(_CONFIG_SUFFIXES)
            # In code, what follows a name such as `token` is seldom its value.
            shown = scrub(hidden(text) if is_config or path.endswith(".sh") else text)
            found["configs" if is_config else "code"].append({"path": path, "diff": shown})
    return found


def differences_text(found: Mapping[str, Any]) -> str:
    parts = []
    for part, heading in _VALUE_HEADINGS.items():
        if found[part]:
            rows = [(f"  {each['name']}", *(_shown(each, side) for side in "ab")) for each in found[part]]
            parts.append(table([(heading, found["a"], found["b"]), *rows]))
    for part, heading in _FILE_HEADINGS.items():
        if lines := "".join(each["diff"] for each in found[part]).removesuffix("\n"):
            # Tabs belong to the code.
            shown = ("\t".join(map(printable, line.split("\t"))) for line in lines.split("\n"))
            parts.append("\n".join([heading, *shown]))
    return "\n\n".join(parts) or f"{found['a']} and {found['b']} do not differ in anything that is recorded"


class _Side:
    """What is recorded of one run. A trial has its sweep's code and packages, and a model those of its training."""

    def __init__(self, folder: Folder) -> None:
        self.folder, row = folder, read_row(folder)
        if folder.record()["kind"] == "model":
            trainings = [each for each in folder.children() if "train" in each.path.name]
            folder = trainings[-1] if trainings else folder.current()
        record, state = folder.record(), read_state(folder)
        owner = folder.outermost if record["kind"] == "trial" else folder
        about, job = owner.record(), Job.from_json(record["job"]) if "job" in record else None
        snapshot, top = owner.snapshots()[-1], original_of(about.get("top", "/"))
        self.files = {os.path.relpath(path, top): stored for path, stored in files_of(snapshot, top).items()}
        files, _ = record_of(folder)
        self.private = {os.path.relpath(top / name, top) for name in Manifest.read(snapshot).private}
        closed = {path for path, stored in self.files.items() if not stored.lstat().st_mode & 0o044}
        if len(closed) < len(self.files):  # Else the user keeps all files so.
            self.private |= closed
        # What one run has left is in the other's snapshot, and is no difference in their code.
        self.outputs = {os.path.relpath(path, top) for path in (*files.written, *files.appended, *files.own_copies)}
        self.outputs -= {path for path in self.outputs if path in self.files and path.endswith(".py")}
        self.data = {name_of(path, str(top)): each for path, each in {**files.inputs_written, **files.data}.items()}
        folders = {f"{name_of(path, str(top))}/": each.files for path, each in files.data_folders.items() if each.files}
        options = _options(job) if job else {}
        # The table counts these among the parameters.
        params = {
            name: value
            for name, value in row.params.items()
            if name != "hostler.seed" and (name in state.params or options.get(as_flag(name), ()) != value)
        }
        if row.kind == "sweep" and job:
            params = {"args": list(job.args), **dict(flatten(job.params)), **dict(flatten(record["search"], "search."))}
        environment = {
            "target": str(original_of(str(job.target))) if job and os.path.isabs(str(job.target)) else row.target,
            "working folder": job and str(original_of(job.cwd)),
            "commit": commit_text(about.get("git")),
            "snapshot": "yes" if self.files else "none",
            "Python": about.get("python"),
            "Hostler": about.get("hostler"),
            "devices": state.devices,
            "workers": len(state.workers),
            "hosts": ", ".join(dict.fromkeys(worker.get("host", "") for worker in state.workers)),
        }
        result = dict(flatten({"result": row.result})) if row.result is not None else {}
        metrics = {name: value for name, value in row.metrics.items() if name not in _TIMINGS}
        self.values: dict[str, Mapping[str, Any]] = {
            "params": params,
            "options": options,
            "environment": {name: value for name, value in environment.items() if value},
            "packages": about.get("packages", {}),
            "data": {name: f"{count:,} files" for name, count in folders.items()},
            "metrics": {"status": row.status, **result} | _renamed(metrics, ("status", *result)),
        }


def _options(job: Job) -> dict[str, Any]:
    """Return the options by flag, with defaults for those that an earlier release did not record."""
    values = {option.name: option.default for option in job_options()} | job.settings.flat()
    values |= {"metric": job.printed_metrics, "metric_regex": job.metric_regex, "init_from": job.init_from}
    if job.action and job.target.binds_arguments:
        values |= {"action": job.action.name, **job.action.settings}
    return {as_flag(name): to_json(value) for name, value in values.items() if value not in (None, (), [])}


def _renamed(metrics: Mapping[str, Any], taken: tuple[str, ...]) -> dict[str, Any]:
    return {f"metrics.{name}" if name in taken else name: value for name, value in metrics.items()}


def _differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        {"name": name, **{side: to_json(own[name], exact=True) for side, own in (("a", a), ("b", b)) if name in own}}
        for name in {**a, **b}
        if (name in a) != (name in b) or identity(a[name]) != identity(b[name])
    ]


def _differing_data(a: Mapping[str, Fingerprint], b: Mapping[str, Fingerprint]) -> list[dict[str, Any]]:
    def is_same(name: str) -> bool:
        return (
            name in a
            and name in b
            and a[name].size == b[name].size
            and (a[name].time == b[name].time or a[name].digest == b[name].digest)
        )

    # Of a large data set, each run has fingerprints of other files.
    names = a.keys() & b.keys() if max(len(a), len(b)) >= FIRST_FILES else a.keys() | b.keys()
    texts = (
        {
            name: f"{shown_size(own[name].size)}, {own[name].digest.rpartition(':')[2][:8]}"
            for name in sorted(names & own.keys())
            if not is_same(name)
        }
        for own in (a, b)
    )
    return _differing(*texts)


def _unified(path: str, a: Path | None, b: Path | None) -> str:
    if (a and a.is_symlink()) or (b and b.is_symlink()):
        ends = [f"a link to {each.readlink()}" if each and each.is_symlink() else "no link" for each in (a, b)]
        return "" if ends[0] == ends[1] else f"{path}: {ends[0]} in a, {ends[1]} in b\n"
    modes = ["executable" if file and file.stat().st_mode & 0o100 else "not executable" for file in (a, b)]
    mode = f"{path}: {modes[0]} in a, {modes[1]} in b\n" if a and b and modes[0] != modes[1] else ""
    if a and b and a.read_bytes() == b.read_bytes():
        return mode
    names = f"a/{path}" if a else "/dev/null", f"b/{path}" if b else "/dev/null"
    if any(b"\0" in each.read_bytes()[:8192] for each in (a, b) if each):
        return f"{mode}{names[0]} and {names[1]} differ\n"
    first, second = _lines(a), _lines(b)
    if max(len(first), len(second)) > _LONGEST_COMPARED:
        return f"{mode}{names[0]} and {names[1]} differ, and have over {_LONGEST_COMPARED:,} lines\n"
    lines = difflib.unified_diff(first, second, *names)
    text = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    if not text and not (a and b and path.endswith(".ipynb")):
        text = f"{names[0]} and {names[1]} differ\n"  # One is empty, or they differ in bytes that are no text.
    return mode + text


def _lines(file: Path | None) -> list[str]:
    """Return a file's lines with their endings. Of a notebook, return the code."""
    if file is None:
        return []
    text = file.read_bytes().decode(errors="replace")
    if file.suffix == ".ipynb":
        with suppress(UsageError):
            text = notebook_source(file)
    return io.StringIO(text, newline="\n").readlines()


def _shown(difference: Mapping[str, Any], side: str) -> str:
    """Return a value as text, in full, since two may differ only at their ends."""
    return as_text(difference[side]) if side in difference else "-"
