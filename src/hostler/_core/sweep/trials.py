"""Make a trial an ordinary run: its job, its command line and its folder."""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from hostler._core.cluster.failures import Failure
from hostler._core.cluster.launch_spec import LaunchSpec
from hostler._core.job.arguments import is_config, values_in
from hostler._core.job.job import Job
from hostler._core.job.values import to_json
from hostler._core.job.variables import HASH_SEED, WANDB_PARAMS_VARIABLE, names_hash_seed
from hostler._core.options.redaction import redacted, stand_ins_for
from hostler._core.protocol.events import Event
from hostler._core.store.events import read_events
from hostler._core.store.folder import Folder
from hostler._core.store.layout import LIBRARY_CHECKPOINTS
from hostler._core.store.lock import Lock
from hostler._core.sweep.journal import params_of
from hostler._core.sweep.points import TrialRecord
from hostler._core.sweep.spaces import expand_command, script_arguments
from hostler._core.sweep.spec import SweepSpec


def trial_spec(
    slot: LaunchSpec, sweep: SweepSpec, folder: Folder, record: TrialRecord, environment: Mapping[str, str]
) -> LaunchSpec:
    """Return a slot's spec with one trial's parameters and seed."""
    job = trial_job(slot.plan.job, record)
    argv, stand_ins = trial_arguments(job, sweep, folder, record, slot.nodes[0].report["executable"], environment)
    variables = {name: value for name, value in sweep.variables.items() if name not in environment}
    if sweep.sets_wandb_config:
        variables[WANDB_PARAMS_VARIABLE] = str(folder.wandb_config)
    if job.settings.seed != slot.plan.job.settings.seed and not names_hash_seed(job.settings):
        variables[HASH_SEED] = str(slot.plan.job.settings.seed)  # All seeds share the slot's template.
    plan = dataclasses.replace(slot.plan, job=job)
    return dataclasses.replace(slot, plan=plan, argv=argv, variables=variables, stand_ins=stand_ins)


def trial_job(common: Job, record: TrialRecord) -> Job:
    values = to_json(_merged(common.params, params_of(record)), exact=True)
    job = dataclasses.replace(common, params=values, spellings=record["texts"])
    if job.constants_in:
        job = dataclasses.replace(job, constants=dict.fromkeys(common.constants, record.get("seed")) | values)
    return job.with_settings(seed=record["seed"]) if "seed" in record else job


def trial_arguments(
    job: Job, sweep: SweepSpec, folder: Folder, record: TrialRecord, interpreter: str, environment: Mapping[str, str]
) -> tuple[list[str] | None, dict[str, str]]:
    """Return a script's arguments, or None for a function; and what to record for those that may hold a secret."""
    values, texts = _merged(job.params, params_of(record)), record["texts"]
    if sweep.command is not None:
        context: Any = {"program": sweep.program, "interpreter": interpreter, "json_file": folder.path / "args.json"}
        argv, unexpanded = (
            [*expand_command(sweep.command, values, texts, environ=each, **context), *job.args]
            for each in (environment, None)
        )
        return argv, stand_ins_for(argv, unexpanded)
    if sweep.options.pass_as == "yaml":
        return [*job.args, str(folder.path / "config.yaml")], {}
    if sweep.options.pass_as == "globals":
        return list(job.args), {}
    if job.target.binds_arguments:
        return None, {}
    style: Any = sweep.options.pass_as or "flags"
    place = _place_for_parameters(job, style)
    return [*job.args[:place], *script_arguments(values, texts, style), *job.args[place:]], {}


def _place_for_parameters(job: Job, style: str) -> int:
    """Return where among a script's arguments a trial's own go."""
    if job.target.kind == "command":
        return len(job.args)  # The first flags may be a launcher's.
    # Of a flag and a config file, the later one wins in many parsers, LightningCLI's among them.
    configs = [value.position for value in values_in(job.args) if value.name and is_config(value)]
    if configs and style != "hydra":
        return configs[-1] + 1
    # Leading arguments, such as a subcommand, stay first.
    return next((index for index, argument in enumerate(job.args) if argument.startswith("-")), len(job.args))


def open_trial(folder: Folder, spec: LaunchSpec, sweep: SweepSpec, draw: TrialRecord) -> Lock:
    """Make the trial's folder, or take up what an interrupted launcher left of it.

    The folder keeps a copy of the `draw`, from which `recovery.py` restores a line that the journal has lost.
    """
    job = spec.plan.job
    folder.path.mkdir(exist_ok=True)
    lock = folder.take_lock()
    try:
        folder.checkpoints.discard_drafts()
        folder.write_config(job.params, is_for_program=sweep.options.pass_as == "yaml")
        if "${args_json_file}" in (sweep.command or ()) and not (folder.path / "args.json").exists():
            folder.secrets.write(folder.path / "args.json", json.dumps(job.params).encode(), job.params)
        if sweep.sets_wandb_config:
            folder.write_wandb_config(job.params)
        arguments = spec.argv and redacted(list(spec.argv), spec.stand_ins)
        record = {"kind": "trial", "job": job.to_json(), "words": arguments, "variables": dict(spec.variables)}
        folder.write_record({**record, "draw": draw, "created": time.time()})
    except OSError:
        lock.release()
        raise
    return lock


def with_time_left(spec: LaunchSpec, folder: Folder) -> LaunchSpec:
    """Return an interrupted trial's spec with what it has left of its time limit."""
    job = spec.plan.job
    if job.settings.time_limit is None:
        return spec
    left = max(job.settings.time_limit - _seconds_saved(read_events(folder.events)), 0)
    return dataclasses.replace(spec, plan=dataclasses.replace(spec.plan, job=job.with_settings(time_limit=left)))


def _seconds_saved(events: Iterable[Event]) -> float:
    """Return for how long a trial had run at its last checkpoint. What came after that is done again."""
    seconds, since = 0.0, None
    for event in events:
        if event["event"] == "launched":
            since = None
        elif event["event"] == "worker-started" and since is None:
            since = event["time"]
        elif event["event"] == "checkpoint" and since is not None:
            seconds, since = seconds + event["time"] - since, event["time"]
        elif event["event"] == "discarded":
            seconds = 0.0
    return seconds


def delete_checkpoints(folder: Folder) -> None:
    """Delete what Hostler has saved for a trial. Files that its code wrote by itself stay."""
    with suppress(OSError):
        folder.checkpoints.delete_all()
    draft = folder.path / f".draft-{LIBRARY_CHECKPOINTS}"
    with suppress(OSError):
        (folder.path / LIBRARY_CHECKPOINTS).rename(draft)  # So that nothing is read from a half-deleted one.
    shutil.rmtree(draft, ignore_errors=True)


def with_switches_hint(failure: Failure, params: Mapping[str, Any]) -> Failure:
    """Add a hint about `--pass-as` to the failure of a script whose parser refused `--name=true` or a list."""
    said = "\n".join(failure.details.get("last_lines", ()))
    refused = [name for name, value in params.items() if isinstance(value, bool | list) and _mentions(said, name)]
    if failure.type != "exit" or not refused:
        return failure
    hint = f"if --{refused[0]} is a switch or takes several arguments, use --pass-as switches, or --pass-as negatable"
    return dataclasses.replace(failure, message=f"{failure.message}; {hint}")


def _mentions(output: str, name: str) -> bool:
    flag = f"--{name}".replace("_", "-")
    complaint = re.search(r"(?is)error|unrecognized|usage", output)
    return bool(complaint) and flag in output.replace("_", "-")


def _merged(fixed: Mapping[str, Any], swept: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(fixed)
    for name, value in swept.items():
        both_groups = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = _merged(merged[name], value) if both_groups else value
    return merged
