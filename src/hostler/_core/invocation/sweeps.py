"""Turn the arguments of `hostler sweep`, or a W&B sweep file, into a job and a spec."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.invocation.jobs import complete, is_elsewhere, make_job
from hostler._core.job.commands import read_command
from hostler._core.job.job import Job
from hostler._core.job.target import Target, parse_target
from hostler._core.options.fields import pick
from hostler._core.sweep.settings import SearchOptions
from hostler._core.sweep.spaces import SweepFile, python_target, read_sweep_file, spaces_from_arguments
from hostler._core.sweep.spaces.parsing import spaces_in_command
from hostler._core.sweep.spaces.wandb_file import DEFAULT_COMMAND
from hostler._core.sweep.spec import SweepSpec

_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".toml")


def sweep_from_arguments(given: Mapping[str, Any], arguments: Sequence[str]) -> tuple[Job, SweepSpec, dict[str, Any]]:
    """Return the job, the spec, and the value of every option that has one."""
    is_module, given = given.get("module", False), {name: value for name, value in given.items() if name != "module"}
    if is_module or not arguments[0].lower().endswith(_FILE_SUFFIXES):
        values = complete(given)
        target, rest = read_command(arguments, is_module, is_elsewhere(values))
        spaces, args = spaces_from_arguments(rest)
        if not spaces:
            spaces, args = spaces_in_command(args)
        return make_job(target, values, args), SweepSpec(spaces, search_options(values)), values
    spaces, args = spaces_from_arguments(arguments[1:])
    path = Path(arguments[0])
    file = read_sweep_file(path)
    for warning in file.warnings:
        print(f"hostler: warning: {warning}", file=sys.stderr)
    values = complete({**_options_in(file), **given})
    target, command = _target_of(file, path)
    spec = SweepSpec(
        {**file.spaces, **spaces}, search_options(values), file.target, command, file.program, True, file.variables
    )
    return make_job(target, values, args), spec, values


def search_options(values: Mapping[str, Any]) -> SearchOptions:
    """Return the search's options. `--higher-is-better` implies `--maximize`, unless another objective is named."""
    follows = values.get("higher_is_better") and not (values.get("metric") or values.get("directions"))
    return pick(SearchOptions, {**values, "maximize": True} if follows else values)


def _options_in(file: SweepFile) -> dict[str, Any]:
    options = {
        "sampler": file.sampler,
        "pruner": file.early_terminate,
        "metric": file.metric and (file.metric,),
        "maximize": (file.goal == "maximize") if file.metric else None,
        "trials": file.run_cap,
    }
    return {name: value for name, value in options.items() if value is not None}


def _target_of(file: SweepFile, path: Path) -> tuple[Target, tuple[str, ...] | None]:
    if file.program is None and "${program}" in file.command:
        raise UsageError(f"{path}: it names no script; add `program: train.py`")
    if file.program and ":" in file.program and file.command == DEFAULT_COMMAND:
        return parse_target(_beside(path, file.program)), None
    if found := python_target(file.command, file.program):
        return parse_target(_beside(path, found[0])), found[1]
    arguments = file.command[1:] if file.command[0] == "${env}" else file.command
    return Target("command", "/usr/bin/env"), arguments


def _beside(sweep_file: Path, program: str) -> str:
    """Return a program's path: in the working folder, as W&B has it, or else beside the sweep file."""
    name = program.partition(":")[0]
    beside = not os.path.exists(name) and (sweep_file.parent / name).exists()
    return str(sweep_file.parent / program) if beside else program
