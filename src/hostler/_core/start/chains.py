"""How a launch depends on other runs: those that it starts after, and those that it takes checkpoints from."""

from __future__ import annotations

import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError, naming
from hostler._core.experiment.model_folder import model_of
from hostler._core.job.job import ActionRequest, Job
from hostler._core.start.request import LaunchRequest
from hostler._core.store.files import shown_path
from hostler._core.store.folder import Folder, find_in_any_root
from hostler._core.store.initial import is_of_an_experiment
from hostler._core.store.state import final_status, has_been_launched
from hostler._core.via.record import read_on_host
from hostler._core.workload.base import Workload
from hostler._core.workload.console import Console


def with_runs_resolved(request: LaunchRequest, console: Console) -> LaunchRequest:
    """Return a command's request with the real names of the runs that it depends on."""
    if request.folder:
        return _for_resume(request, request.folder, console)
    workload, root, via = request.workload, request.root, request.workload.job.settings.via
    after = _predecessors(root, request.invocation.after, via)
    source = _source_of(workload.job, root)
    is_on_host = bool(via and source and _host_of(source) == via)
    init_from = _init_from(workload.job)
    inputs_come_later = is_on_host or bool(after and not (via and init_from))
    if init_from and not inputs_come_later:
        workload.job = _with_real_source(workload.job, root, console)
    elif init_from and not source:  # A mistyped name is refused before the wait.
        with naming("--init-from"):
            if not os.path.exists(name := init_from.partition(":")[0].removesuffix("/best")):
                find_in_any_root(root, name)
    if model := model_of(workload.job):
        _fetch_for(workload.job, model, console)
    return request.with_runs_to_wait_for(after, inputs_come_later)


def _for_resume(request: LaunchRequest, folder: Folder, console: Console) -> LaunchRequest:
    """Return the request of a resume. A run that never started waits for the same runs, unless others are given."""
    job, record = request.workload.job, folder.record()
    waits = record["waits"] if "waits" in record and not has_been_launched(folder) else {}
    after = _predecessors(request.root, request.invocation.after or waits.get("after", ()), job.settings.via)
    if folder.name in after:
        raise UsageError(f"--after: {folder.name} would wait for itself; name another run")
    _fetch_for(job, folder.outermost, console)
    if (host := _host_of(folder)) not in (None, job.settings.via) and (folder.path / f"from-{host}").exists():
        kept = shown_path(folder.path / f"from-{host}")
        console.say(f"warning: the code will not find what it wrote in its working folder on {host}; that is in {kept}")
    return request.with_runs_to_wait_for(after, waits.get("finds_inputs", False))


def record_of(request: LaunchRequest) -> dict[str, Any]:
    """Return what `run.json` keeps of the wait for other runs."""
    waits = {"after": request.invocation.after, "finds_inputs": request.inputs_come_later}
    return {"waits": waits} if request.must_wait else {}


def find_inputs(workload: Workload, folder: Folder, console: Console) -> None:
    """Do for `--init-from` and `--from` what a launch without a wait does before it makes its folder."""
    root = folder.outermost.path.parent
    if _init_from(workload.job):
        workload.job = _with_real_source(workload.job, root, console)
        # Only these, since the job also has the options of a resume, which a record does not keep.
        found = {key: workload.job.to_json()[key] for key in ("init_from", "action")}
        folder.update_record({"job": folder.record(with_secrets=True)["job"] | found})
        if copy_initial := workload.initial_checkpoints(root):
            shutil.rmtree(folder.checkpoints.initial.path, ignore_errors=True)  # An earlier try may have been stopped.
            copy_initial(folder)
    workload.update_inputs(folder)


def _predecessors(root: Path, names: tuple[str, ...], via: str | None) -> tuple[str, ...]:
    """Return the runs' own names. One in another root goes by its path."""
    if not names:
        return ()
    from hostler._core.follow.polling import refresh
    from hostler._core.views.names import BEST, real_name

    found = []
    for name in names:
        with naming("--after"):
            sweep, _, inner = name.rstrip("/").rpartition("/")
            if inner == BEST and find_in_any_root(root, real_name(root, sweep)).is_alive():
                raise UsageError(f"the best trial of {sweep} is not known before its end: give --after {sweep}")
            folder = find_in_any_root(root, real_name(root, name)).current()
        is_beside = folder.outermost.path.parent == root.absolute()
        if via and not (is_beside and _host_of(folder) == via):
            refresh(folder)
            if final_status(folder) != "succeeded":
                raise UsageError(
                    f"--after: {via} cannot see {folder.name}, which was not started with --via {via}; "
                    f"put `{folder.command('wait')} &&` before this command instead"
                )
        else:
            found.append(folder.name if is_beside else str(folder.path))
    return tuple(dict.fromkeys(found))


def _init_from(job: Job) -> str | None:
    given = job.init_from or (job.action and job.action.settings.get("init_from"))
    return str(given) if given else None


def _source_of(job: Job, root: Path) -> Folder | None:
    """Return the run, the sweep or the model in the root that `--init-from` names a part of."""
    name = (_init_from(job) or "").partition(":")[0].partition("/")[0]
    source = Folder(root.absolute() / name, name)
    return source if name and source.exists() else None


def _host_of(folder: Folder) -> str | None:
    """Return the host on which a job of this root would find the folder. There, a copy's is the original's."""
    return copy.host if (copy := read_on_host(folder)) and not folder.is_copy() else None


def _with_real_source(job: Job, root: Path, console: Console) -> Job:
    """Return the job with the trial that `SWEEP/best` stands for now, whose files are then all on this machine."""
    from hostler._core.views.names import real_name
    from hostler._core.worker_main.experiments import DEFAULT_ACTION

    name, colon, checkpoint = str(_init_from(job)).partition(":")
    name = real_name(root, name)
    if Folder(root / name, name).exists():
        _fetch_for(job, Folder(root.absolute() / name, name), console)
    source = name + colon + checkpoint
    if job.init_from and not (job.target.binds_arguments and is_of_an_experiment(root, source)):
        return dataclasses.replace(job, init_from=source)
    action = job.action or ActionRequest()
    if job.init_from:  # Only now has it turned out to be an Experiment's.
        action = dataclasses.replace(action, name=action.name or DEFAULT_ACTION)
    action = dataclasses.replace(action, settings={**action.settings, "init_from": source})
    return dataclasses.replace(job, init_from=None, action=action)


def _fetch_for(job: Job, folder: Folder, console: Console) -> None:
    """Fetch what `--via` has left of a folder on another host than the job's, which would else use an older state."""
    if (copy := read_on_host(folder)) and copy.files_of(folder) and (_host_of(folder) or "") != job.settings.via:
        from hostler._core.via.relay import fetch

        fetch(folder, console.say)
