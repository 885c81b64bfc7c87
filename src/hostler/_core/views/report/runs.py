"""The report's data for one run, several runs, or a model's actions. `assets/runs.js` draws it.

Names and values are pairs, since a JavaScript object would reorder some names, and take `__proto__` for its own.
"""

from __future__ import annotations

import base64
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.experiment.checkpoints import CheckpointIndex
from hostler._core.experiment.model_folder import ModelFolder, trainings_of
from hostler._core.experiment.registry import built_in_action
from hostler._core.job.job import ActionRequest
from hostler._core.job.text import brief
from hostler._core.job.values import as_text, to_json
from hostler._core.options.durations import format_duration
from hostler._core.protocol.findings import finding_line
from hostler._core.store.folder import Folder
from hostler._core.views.curves import Curve
from hostler._core.views.differences import differences_of_pairs
from hostler._core.views.history import History
from hostler._core.views.logs import last_lines, log_of
from hostler._core.views.report.subject import Subject
from hostler._core.views.runs import commit_text, failure_text, time_text
from hostler._core.views.table.groups import counts_in_means
from hostler._core.views.table.rows import OUTDATED, Keys, Row, read_row

_MOST_LOGS, _LOG_LINES = 8, 200
_FEW_RUNS = 8  # Beyond these, each run gets a smaller share of points and of log lines.
_BUCKETS, _LEAST_BUCKETS, _LEAST_LOG_LINES = 1000, 40, 20
_LONGEST_DIFF = 100_000
_MOST_SHEETS, _WIDEST_SHEET = 12, 1600
_PACKAGES = re.compile(r"torch|tensorflow(-cpu)?|keras|jax|numpy|transformers|lightning")

_LARGEST_EXACT = 2**53  # JavaScript would round a larger integer, such as a seed.


def runs_data(subject: Subject, folders: Sequence[Folder]) -> dict[str, Any]:
    models = [folder for folder in folders if folder.record()["kind"] == "model"]
    runs = list(dict.fromkeys(run for each in folders for run in (_actions(each) if each in models else [each])))
    is_model, rows = models == list(subject.folders), [_row(subject, run) for run in runs]
    share = min(_FEW_RUNS / max(len(runs), 1), 1)
    groups = _groups(rows, subject.group_by)
    return {
        "kind": "model" if is_model else "runs",
        "runs": [_run(subject.history(row.folder), row, share) | {"group": groups[row.name]} for row in rows],
        "groupBy": list(subject.group_by),
        "leftOut": subject.left_out,
        "diffs": [] if len(models) == len(subject.folders) == 1 or len(runs) > _FEW_RUNS else _diffs(runs),
        "pictures": _pictures(list(dict.fromkeys(map(_model_of, runs)))),
    }


def facts(history: History) -> dict[str, Any]:
    """Return the data that the reports of runs and sweeps share."""
    record, state, job = history.record, history.state, history.job
    versions = [
        f"{name} {version}" for name, version in record.get("packages", {}).items() if _PACKAGES.fullmatch(name)
    ]
    setup = {
        "folder": str(history.folder.path),
        "time": job and record["kind"] != "sweep" and time_text(state),
        "working folder": job and job.cwd,
        "commit": commit_text(record.get("git")),
        "code": str(history.folder.code) if history.folder.code.is_dir() else None,
        "Python": record.get("python"),
        "packages": ", ".join(versions),
    }
    return {
        "name": history.folder.name,
        "status": state.status,
        "reason": state.reason,
        "target": str(job.target) if job else record.get("argv", [""])[0],
        "strategy": job.settings.strategy if job else "off",
        "created": record.get("created"),
        "seconds": history.seconds,
        "took": format_duration(history.seconds),
        "failure": state.error and failure_text(history.folder.name, state.error),
        "findings": [[each["kind"], finding_line(each).replace(f"{each['kind']}: ", "", 1)] for each in state.findings],
        "setup": [[name, value] for name, value in setup.items() if value],
    }


def _actions(model: Folder) -> list[Folder]:
    model.current()  # Refuses a model without runs.
    return model.children()


def _row(subject: Subject, run: Folder) -> Row:
    row = read_row(run)
    if (listed := subject.listed.get(run.name)) and listed.result is not None:
        row.result = listed.result  # A trial's is its objective, which only its sweep knows.
    row.is_superseded = bool(listed and listed.is_superseded)
    if listed and OUTDATED in listed.params:
        row.params[OUTDATED] = listed.params[OUTDATED]
    return row


def _groups(rows: Sequence[Row], group_by: Sequence[str]) -> dict[str, str]:
    """Return the name of each run's group under `--group-by`."""
    keys, full = Keys(rows), {key: key for key in group_by}
    for key in group_by:
        with suppress(UsageError):  # Only runs that the filter dropped have it.
            full[key] = keys.full(key)
    names = {row.name: " ".join(f"{key}={as_text(row.value(full[key], 'none'))}" for key in full) for row in rows}
    marks = {row.name: row.params[OUTDATED] for row in rows if full and OUTDATED in row.params}
    return names | {name: f"{names[name]} ({mark})" for name, mark in marks.items()}


def _diffs(runs: Sequence[Folder]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = to_json(differences_of_pairs(runs), exact=True) if len(runs) > 1 else []
    for file in (file for each in found for file in (*each["configs"], *each["code"])):
        if len(file["diff"]) > _LONGEST_DIFF:
            file["diff"] = file["diff"][:_LONGEST_DIFF] + "\n@@ cut here; `hostler diff` prints the rest @@"
    return found


def _run(history: History, row: Row, share: float) -> dict[str, Any]:
    state, began = history.state, history.began or history.now
    buckets = max(round(_BUCKETS * share), _LEAST_BUCKETS)

    def since_launch(time: float) -> float:
        return time - began

    curves = history.curves_of_all_stages()
    return {
        **facts(history),
        "countsInMeans": counts_in_means(row) or not history.is_over,
        "tags": row.tags,
        "action": history.job and history.job.action and history.job.action.name,
        "restarts": sum(marker.kind == "restart" for marker in history.markers),
        "step": state.step,
        "result": None if row.result is None else brief(row.result),
        "score": row.result if type(row.result) in (int, float) else None,
        "params": param_pairs(row.params),
        "metrics": [[name, brief(value)] for name, value in state.metrics.items() if value is not None],
        "values": metric_pairs(state.metrics),
        "curves": [[name, curve_data(curve, history.clock.seconds_at, buckets)] for name, curve in curves.items()],
        "usage": {
            name: [[rank, curve_data(curve, since_launch, buckets)] for rank, curve in sorted(curves.items())]
            for name, curves in history.usage.items()
        },
        "workers": state.workers,
        "lives": [
            {**vars(span), "began": span.began - began, "ended": (span.ended or history.now) - began, "usage": None}
            for span in history.worker_spans
        ],
        "marks": [{**vars(marker), "time": marker.time - began} for marker in history.markers],
        "checkpoints": curve_data(history.checkpoints, since_launch),
        "logs": _logs(history, max(round(_LOG_LINES * share), _LEAST_LOG_LINES)),
        "repeat": _rerun_command(history),
        "resume": history.job and state.status in ("stopped", "failed", "lost") and history.folder.command("resume"),
    }


def _rerun_command(history: History) -> str | None:
    """Return the command that repeats a run, unless `hostler rerun` would refuse it."""
    folder, action = history.folder, history.job and history.job.action
    if not history.job or (action and action.model_dir and folder in trainings_of(folder.outermost)[1:]):
        return None
    loaded = action and _loaded_checkpoint(folder, action, folder.record()["created"])
    return folder.command("rerun", *([f"--checkpoint={loaded}"] if loaded else []))


def _loaded_checkpoint(folder: Folder, action: ActionRequest, began: float) -> str | None:
    """Return the path of the checkpoint that an action loaded from its model, which may have newer ones by now.

    If that one has been rotated away, return the oldest that is left.
    """
    known = built_in_action(action.name or "")
    if not action.model_dir or action.name == "periodic-evaluate" or (known and (known.trains or not known.loads)):
        return None
    index, which = CheckpointIndex(ModelFolder(folder.path.parent)), action.settings.get("checkpoint")
    with suppress(UsageError, OSError):
        if which not in (None, "latest"):
            return str(index.find(which, checks=False))
        saved = index.recent.committed("folder")
        earlier = [each for each in saved if each.path.stat().st_mtime <= began]
        return str((earlier[-1] if earlier else saved[0]).path) if saved else None
    return None


def _logs(history: History, count: int) -> list[dict[str, Any]]:
    """Return the last lines of the workers' logs, the failed worker's first."""
    failed_rank = history.state.error.get("rank") if history.state.error else None
    workers = sorted(history.state.workers, key=lambda worker: worker["rank"] != failed_rank)[:_MOST_LOGS]
    logs = [(worker["rank"], log_of(history.folder, worker)) for worker in workers]
    return [
        {"rank": rank, "file": path.name, "text": "\n".join(lines), "failed": rank == failed_rank}
        for rank, path in logs
        if (lines := last_lines(path, count))
    ]


def _model_of(run: Folder) -> Folder:
    """Return the folder that has a run's pictures: the model folder for an action, and otherwise the run's own."""
    parent = Folder(run.path.parent, os.path.dirname(run.name))
    return parent if ModelFolder(parent.path).exists() else run


def _pictures(folders: Sequence[Folder]) -> list[dict[str, str]]:
    """Return the latest contact sheets of each folder, and fewer of each if many have some."""
    found = {each: sorted(ModelFolder(each.path).pictures.glob("*.png"), key=os.path.getmtime) for each in folders}
    most = max(min(4 * _MOST_SHEETS // max(sum(map(bool, found.values())), 1), _MOST_SHEETS), 1)
    sheets = [(f"{folder.name}: {path.stem}", path) for folder, paths in found.items() for path in paths[-most:]]
    return [{"name": name, "url": url} for name, path in sheets if (url := _data_url(path))]


def _data_url(path: Path) -> str | None:
    from PIL import Image

    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        image.thumbnail((_WIDEST_SHEET, _WIDEST_SHEET))
        image.save(png := io.BytesIO(), "png")
        return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return None  # It is being written just now, or damaged.


def exact(value: Any) -> Any:
    """Return a parameter's value as JSON that loses nothing in JavaScript."""
    return str(value) if type(value) is int and abs(value) > _LARGEST_EXACT else to_json(value, exact=True)


def param_pairs(params: Mapping[str, Any]) -> list[list[Any]]:
    return [[name, exact(value)] for name, value in params.items()]


def metric_pairs(metrics: Mapping[str, Any]) -> list[list[Any]]:
    return [[name, to_json(value, exact=True)] for name, value in metrics.items() if value is not None]


def rounded(value: float) -> float:
    return float(f"{value:.8g}")


def curve_data(curve: Curve, seconds_at: Callable[[float], float], buckets: int | None = None) -> dict[str, Any]:
    """Return a curve's points and gaps. `seconds_at` places a time along the axis."""
    points = (curve.thinned(buckets) if buckets else curve).points()
    gaps = [
        {"step": gap.steps, "time": list(map(seconds_at, gap.times)), "count": gap.count, "value": gap.text}
        for gap in curve.gaps
    ]
    return {
        "step": [point[1] for point in points],
        "time": [round(seconds_at(point[2]), 3) for point in points],
        "value": [rounded(point[3]) for point in points],
        "count": curve.count,
        "notFinite": curve.not_finite,
        "gaps": gaps,
    } | ({"axis": curve.axis} if curve.axis else {})
