"""Text about a run for the commands: its ending, its failure, its details and its plan."""

from __future__ import annotations

import shlex
import time
from collections.abc import Mapping, Sequence
from typing import Any

from hostler._core.files.outputs import outputs_of
from hostler._core.job.job import Job
from hostler._core.job.plan import Plan
from hostler._core.job.text import brief, pairs, printable, some_of, strict_json, table
from hostler._core.options.durations import format_duration
from hostler._core.protocol.findings import finding_line
from hostler._core.store.files import shown_path, shown_size
from hostler._core.store.folder import Folder, read_tags
from hostler._core.store.old_reruns import copy_around
from hostler._core.store.state import RunState, notice_problems, read_status, starts_over, waiting_reason
from hostler._core.store.submission import read_submission
from hostler._core.via.record import prefix_of, read_on_host

_MOST_SHOWN = 20
_NOTABLY_IDLE = 30  # Seconds.


def failure_text(name: str, error: Mapping[str, Any]) -> str:
    """Describe a failure. The cause and the log's path come last, so that they stay on the screen."""
    who = "" if error["rank"] is None else f"rank {error['rank']} "
    lines = [f"{name} failed; the first failure was {who}on {error.get('host', 'the host of its launcher')}:"]
    if error.get("last_lines"):
        lines += ["the last lines of its log:", *(f"  | {line}" for line in error["last_lines"])]
    subject = who if error["message"].startswith(("was ", "exited ")) else ""
    lines.append((error.get("traceback") or subject + error["message"]).rstrip())
    if error.get("log"):
        lines.append(f"log: {shown_path(error['log'])}")
    return "\n".join(lines)


def ending_text(state: RunState) -> str:
    name, took = state.folder.name, format_duration(state.seconds)
    if state.error:
        return failure_text(name, state.error)
    if state.status in ("pending", "running"):
        return background_text(state.folder)
    if state.status == "stopped":
        job, then = Job.from_json(state.folder.record()["job"]), "continues it"
        if starts_over(job, state.folder, state.integration_states):
            unless = ", unless it resumes by itself or has --resume-args; --resumable would have saved a PyTorch loop"
            then = "starts it over" + ("" if job.settings.resumable else unless)
        return f"{name} was stopped by {state.reason} after {took}; `{state.folder.command('resume')}` {then}"
    result = state.results[0] if state.results else None
    return (
        f"{name} {state.status} in {took}"
        + ("" if result is None else f"; result: {brief(result)}")
        + _kinds_found(state)
    )


def _kinds_found(state: RunState) -> str:
    return "; findings: " + ", ".join(each["kind"] for each in state.findings) if state.findings else ""


def background_text(folder: Folder) -> str:
    commands = ", ".join(f"`{folder.command(verb)}`" for verb in ("show -f", "logs -f", "stop"))
    if reason := waiting_reason(folder):  # Its launcher has not looked yet whether it has to wait.
        where = f"is in the background, and to start it needs {reason}"
    elif read_status(folder) == "running":
        where = "runs in the background"
    else:
        where = "is submitted" if folder.submission_file.exists() else "is starting in the background"
    return f"{folder.name} {where}: {commands}"


def details_text(state: RunState) -> str:
    record, summary = state.folder.record(), state.summary()
    job = Job.from_json(record["job"]) if "job" in record else None
    params, arguments = dict(state.params), record.get("argv", ())[1:]
    if job and not job.target.binds_arguments:
        params.pop("args", None)
        arguments = record.get("words") or state.params.get("args") or job.args
    outputs = outputs_of(state.folder)
    rows = {
        "name": state.folder.name,
        "status": state.status + (f" (by {state.reason})" if state.reason else ""),
        "idle for": (summary["idle_seconds"] or 0) >= _NOTABLY_IDLE and format_duration(summary["idle_seconds"]),
        "tags": ", ".join(read_tags(state.folder.path)),
        **whereabouts(state.folder),
        "path": shown_path(state.folder.path),
        "target": job and str(job.target),
        "arguments": shlex.join(map(str, arguments)),
        "resumed with": state.resume_args,
        "rerun of": record.get("rerun", {}).get("of"),
        "works in": job and copy_around(job.cwd) and shown_path(job.cwd),
        "strategy": job and job.settings.strategy,
        "workers": len(state.workers),
        "created": _when(record),
        "ran for": format_duration(state.seconds),
        "time": job and time_text(state),
        "restarts": summary["restarts"] - state.resumes,
        "resumes": state.resumes,
        "commit": commit_text(record.get("git"), length=12),
        "note": changes_text(state),
        "params": pairs(params),
        "config": pairs(config) if len(config := state.config) <= _MOST_SHOWN else f"{len(config)} values, in --json",
        "metrics": pairs(state.metrics) + ("" if state.step is None else f" (step {state.step})"),
        "result": None if summary["result"] is None else brief(summary["result"]),
        "checkpoint": (latest := state.folder.checkpoints.latest()) and shown_path(latest.path),
        "best checkpoint": outputs.best_checkpoint and shown_path(outputs.best_checkpoint),
        "outputs": some_of(list(map(shown_path, outputs.kept))),
        "replaced since": some_of(list(map(shown_path, outputs.replaced))),
    }
    text = table([(name, value) for name, value in rows.items() if value]) + findings_text(state.findings)
    return f"{text}\n\n{failure_text(state.folder.name, state.error)}" if state.error else text


def findings_text(findings: Sequence[Mapping[str, Any]]) -> str:
    return "".join(f"\n\n{printable(finding_line(each))}" for each in findings)


def whereabouts(folder: Folder) -> dict[str, str | None]:
    """Say what a run or a sweep waits for, where else it is, and what became of its notices."""
    submission, copy = read_submission(folder), read_on_host(folder)
    queue = None
    if submission and (submission.reason or not submission.via):
        job = "" if submission.via else f"{submission.backend} job {submission.handle.get('id')}  "
        queue = job + submission.reason
    return {
        "waits for": waiting_reason(folder),
        "queue": queue,
        "on host": f"{copy.host}:{copy.path}/{prefix_of(folder)}".rstrip("/") if copy else None,
        "only there": left_on_host_text(folder),
        "notices": "; ".join(notice_problems(folder)),
    }


def left_on_host_text(folder: Folder) -> str | None:
    """Name the large files that `--via` has not copied back, by the folders that they are in."""
    files = copy.files_of(folder) if (copy := read_on_host(folder)) else {}
    if not files:
        return None
    places = sorted({name.removeprefix(prefix_of(folder)).partition("/")[0] for name in files})
    named = ", ".join(places[:3]) + (", ..." if len(places) > 3 else "")
    return f"{shown_size(sum(files.values()))} in {named}; `{folder.command('fetch')}` copies them here"


def changes_text(state: RunState) -> str:
    files = some_of(state.changed_files)
    return files and f"it has read {files}, which changed after the command"


def time_text(state: RunState) -> str:
    """Say where a run's time went."""
    return ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in state.spent.parts().items() if seconds)


def commit_text(git: Mapping[str, Any] | None, length: int | None = None) -> str | None:
    if not git:
        return None
    commit: str = git["commit"][:length]
    return f"{commit} (with changes)" if git["dirty"] else commit


def plan_summary(plan: Plan, request: Any) -> dict[str, Any]:
    workers = [{"rank": w.rank, "local_rank": w.local_rank, "role": w.role, "host": w.host} for w in plan.workers]
    return {"workers": workers, "request": request}


def plan_text(plan: Plan) -> str:
    rows = [(w.rank, w.local_rank, w.role, w.host) for w in plan.workers]
    heading = f"{plan.job.target}, with the strategy {plan.job.settings.strategy}"
    return f"{heading}\n{table([('RANK', 'LOCAL', 'ROLE', 'HOST'), *rows])}"


def request_text(request: Any) -> str:
    return "" if request is None else f"\n\nthe back end would send:\n{strict_json(request)}"


def _when(record: Mapping[str, Any]) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record["created"])) if record.get("created") else ""
