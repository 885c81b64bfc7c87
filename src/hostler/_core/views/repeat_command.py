"""The command that repeats a run, for the report and the end of a sweep."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.backends.registry import job_options
from hostler._core.errors import UsageError
from hostler._core.experiment.checkpoints import CheckpointIndex
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.experiment.registry import built_in_action
from hostler._core.experiment.settings import ActionChoice, ActionSettings
from hostler._core.job.job import ActionRequest, Job
from hostler._core.job.settings import SET_BY_A_SWEEP
from hostler._core.options.fields import options_of
from hostler._core.options.redaction import VARIABLE_MACRO
from hostler._core.store.files import shown_path
from hostler._core.store.folder import Folder
from hostler._core.store.initial import has_checkpoint
from hostler._core.store.state import read_state
from hostler._core.via.record import read_on_host


def continue_command(folder: Folder) -> str | None:
    """Return the command that trains on from a trial's last checkpoint, if it has one."""
    return repeat_command(folder, shown_path(folder.path)) if has_checkpoint(folder) else None


def repeat_command(folder: Folder, init_from: str | None = None) -> str:
    """Return the command or Python call that repeats a run, or runs a trial as a run of its own."""
    record = folder.record()
    if "job" not in record:
        return shlex.join(["python", *record["argv"]])
    if "rerun" in record:  # It ran a snapshot, and not the current code.
        return folder.command("rerun")
    left_out = SET_BY_A_SWEEP if record["kind"] == "trial" else ()
    job = Job.from_json(record["job"])
    if record["kind"] == "trial" and (copy := read_on_host(folder)):  # Its own record is from that host.
        job = job.with_settings(via=copy.host)
        init_from = init_from and folder.name
    if init_from:
        action = job.action and dataclasses.replace(job.action, settings={**job.action.settings, "init_from": None})
        job = dataclasses.replace(job, init_from=init_from, action=action)
    values = job.settings.flat()
    changed = {
        option: value
        for option in job_options()
        if (value := values.get(option.name, option.default)) != option.default and option.name not in left_out
    }
    if job.action and job.action.name:
        given = {"action": job.action.name, **job.action.settings}
        given["checkpoint"] = _loaded_checkpoint(folder, job.action, record["created"]) or given.get("checkpoint")
        changed |= {
            option: given[option.name]
            for option in options_of(ActionChoice, ActionSettings)
            if given.get(option.name) is not None
        }
    if job.target.kind == "call":
        params = dict(job.params) or read_state(folder).params
        keywords = "".join(f", {option.name}={value!r}" for option, value in changed.items())
        keywords += f", env={record['variables']!r}" if record.get("variables") else ""
        keywords += f", init_from={job.init_from!r}" if job.init_from else ""
        return f"hostler.run({job.target.location}, {params!r}{keywords})"
    flags = [f"{option.flag}={item}" for option, value in changed.items() for item in _items(value)]
    flags += [f"--env={name}={value}" for name, value in record.get("variables", {}).items()]
    flags += [f"--metric={name}" for name in job.printed_metrics]
    flags += [f"--metric-regex={job.metric_regex}"] if job.metric_regex else []
    flags += [f"--init-from={job.init_from}"] if job.init_from else []
    if record.get("words") is not None:
        return " ".join([shlex.join(["hostler", "run", *flags, str(job.target)]), *map(_for_shell, record["words"])])
    config = ["--config", shown_path(folder.path / "config.yaml")]
    if record["kind"] != "trial" and not job.params:
        config = []  # The arguments hold all of its parameters.
    arguments = [str(job.target), *(() if config else job.args)]
    if job.action and job.action.name:
        flags = [flag for flag in flags if not flag.startswith("--action=")]
        name = f"--name={folder.name.replace('/', '-')}-{'further' if init_from else 'again'}"
        if job.action.name == "periodic-evaluate" and job.action.model_dir:  # It reads its own model's checkpoints.
            name = f"--name={Path(job.action.model_dir).name}"
        return shlex.join(["hostler", "do", name, *flags, *config, job.action.name, *arguments])
    return shlex.join(["hostler", "run", *flags, *config, *arguments])


def _loaded_checkpoint(folder: Folder, action: ActionRequest, began: float) -> str | None:
    """Return the path of the checkpoint that an action loaded from its model, which the repeat's new model lacks.

    If that one has been rotated away, return the oldest that is left.
    """
    known = built_in_action(action.name or "")
    if not action.model_dir or action.name == "periodic-evaluate" or (known and not known.loads):
        return None
    index, which = CheckpointIndex(ModelFolder(folder.path.parent)), action.settings.get("checkpoint")
    with suppress(UsageError, OSError):
        if which not in (None, "latest"):
            return shown_path(index.find(which, checks=False))
        saved = index.recent.committed("folder")
        earlier = [each for each in saved if each.path.stat().st_mtime <= began]
        return shown_path((earlier[-1] if earlier else saved[0]).path) if saved else None
    return None


def _for_shell(argument: str) -> str:
    """Quote an argument, so that the shell puts each variable's value in place of its `${envvar:NAME}`."""
    if len(pieces := VARIABLE_MACRO.split(argument)) == 1:
        return shlex.quote(argument)
    # Text and names alternate.
    return "".join(
        _variable_for_shell(piece) if index % 2 else shlex.quote(piece) for index, piece in enumerate(pieces) if piece
    )


def _variable_for_shell(name: str) -> str:
    return f'"${name}"' if name.isascii() and name.isidentifier() else f'"$(printenv {shlex.quote(name)})"'


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]
