"""Turn the arguments of `hostler sweep`, a W&B sweep file or a call of `hostler.sweep` into a job and a spec."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.invocation.actions import with_own_model
from hostler._core.invocation.jobs import complete, is_elsewhere, make_job
from hostler._core.job.commands import read_command
from hostler._core.job.invocation import Invocation
from hostler._core.job.job import Job
from hostler._core.job.target import Target, parse_target
from hostler._core.options.fields import pick
from hostler._core.protocol.events import Event
from hostler._core.sweep.adapting import adapt
from hostler._core.sweep.directions import is_cost, is_score
from hostler._core.sweep.earlier.changes import with_changes
from hostler._core.sweep.earlier.inheriting import EarlierSweep, inherit, with_spaces
from hostler._core.sweep.earlier.trials import earlier_trials
from hostler._core.sweep.settings import SearchOptions, SweepLimits
from hostler._core.sweep.spaces import SweepFile, python_target, read_sweep_file, spaces_from_arguments
from hostler._core.sweep.spaces.parsing import spaces_in_command
from hostler._core.sweep.spaces.wandb_file import DEFAULT_COMMAND
from hostler._core.sweep.spec import SweepSpec

_OBJECTIVE = ("metric", "metric_regex", "maximize", "directions", "score")
_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".toml")


def sweep_from_arguments(given: Mapping[str, Any], arguments: Sequence[str]) -> tuple[Job, SweepSpec, dict[str, Any]]:
    """Return the job, the spec, and the options that the command or its sweep file has given."""
    is_module, given = given.get("module", False), {name: value for name, value in given.items() if name != "module"}
    if is_module or not arguments[0].lower().endswith(_FILE_SUFFIXES):
        values = complete(given)
        target, rest = read_command(arguments, is_module, is_elsewhere(values))
        spaces, args = spaces_from_arguments(rest)
        if not spaces:
            spaces, args = spaces_in_command(args)
        return make_job(target, values, args), SweepSpec(spaces, SearchOptions()), given
    spaces, args = spaces_from_arguments(arguments[1:])
    path = Path(arguments[0])
    file = read_sweep_file(path)
    given = {**_for_objective_of(given, _options_in(file)), **given}
    target, command = _target_of(file, path)
    spec = SweepSpec(
        {**file.spaces, **spaces}, SearchOptions(), file.target, command, file.program, True, file.variables
    )
    return make_job(target, complete(given), args), spec, given


@dataclass(frozen=True)
class NewSweep:
    job: Job
    spec: SweepSpec
    limits: SweepLimits
    invocation: Invocation
    earlier: EarlierSweep | None
    earlier_trials: list[Event]


def earlier_sweep(values: Mapping[str, Any]) -> EarlierSweep | None:
    return EarlierSweep(Path(pick(Invocation, values).root), values["from_"]) if values.get("from_") else None


def new_sweep(job: Job, spec: SweepSpec, given: Mapping[str, Any], say: Callable[[str], None]) -> NewSweep:
    """Complete a sweep with its options, with what it inherits by `--from`, and with what its libraries need."""
    values = complete(given)
    job, limits, invocation = with_own_model(job, given, values), pick(SweepLimits, values), pick(Invocation, values)
    spec, earlier = _with_search_options(spec, given, values), earlier_sweep(values)
    if earlier:
        job, spec, limits = inherit(earlier, job, spec, limits, given)
        spec = with_spaces(earlier, job, spec, say)
    job, spec, limits = adapt(job, spec, limits, say)
    if not earlier:
        return NewSweep(job, spec.with_direction(), limits, invocation, None, [])
    if earlier.options.seeds and earlier.has_target_of(job):
        job = dataclasses.replace(job, passes_seed=job.passes_seed and earlier.job.passes_seed)
    spec = with_changes(earlier, job, spec, limits, say)
    return NewSweep(job, spec, limits, invocation, earlier, earlier_trials(earlier, spec, Path(invocation.root), say))


def _with_search_options(spec: SweepSpec, given: Mapping[str, Any], values: Mapping[str, Any]) -> SweepSpec:
    """`--higher-is-better` implies `--maximize`, unless another objective is named."""
    defaults = {}
    if not values.get("from_"):  # Else the earlier sweep has the objective.
        defaults = complete({name: given[name] for name in ("preset", "root") if name in given})
    own = {name: value for name, value in values.items() if name not in _OBJECTIVE or name in given}
    values = {name: value for name, value in _for_objective_of(given, defaults).items() if name in _OBJECTIVE} | own
    if values.get("higher_is_better") and not (values.get("metric") or values.get("directions")):
        values["maximize"] = True
    if not values.get("from_") and "code" not in given:
        values.pop("code", None)
    if str(values.get("sampler")).lower() == "ablation":
        values["sampler"] = "ablation"  # Views tell an ablation by this.
    return dataclasses.replace(
        spec,
        options=pick(SearchOptions, values),
        has_direction=bool(values.keys() & {"maximize", "directions"}),
        has_default_metric="metric" in values and "metric" not in given,
    )


def _for_objective_of(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults without the direction and the pattern, if those are for another metric than the given one."""
    dropped = {"maximize", "directions"} if given.keys() & {"maximize", "directions"} else set()
    if given.get("metric") and given["metric"] != defaults.get("metric"):
        if defaults.get("metric"):
            dropped |= {"maximize", "directions", "metric_regex"}
        elif any(map(is_cost if defaults.get("maximize") else is_score, given["metric"])):
            dropped.add("maximize")
    return {name: value for name, value in defaults.items() if name not in dropped}


def _options_in(file: SweepFile) -> dict[str, Any]:
    options = {
        "sampler": file.sampler,
        "pruner": file.early_terminate,
        "metric": file.metric and (file.metric,),
        "maximize": file.goal and file.goal == "maximize",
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
