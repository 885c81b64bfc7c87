"""One run as a row of a table, and the keys by which rows are filtered, sorted and grouped."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.job.arguments import flag_params
from hostler._core.job.job import Job
from hostler._core.job.placeholders import PLACEHOLDER, SEED
from hostler._core.job.text import brief
from hostler._core.job.values import flatten, to_json
from hostler._core.store.folder import Folder, read_tags
from hostler._core.store.old_reruns import with_original_paths
from hostler._core.store.state import RunState, read_state, read_status

# What reading a folder can raise if its files are unreadable, or hold anything but what Hostler wrote.
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError)
OUTDATED = "hostler.outdated"  # A parameter of each trial that `--from` has marked.
OWN_KEYS = ("name", "status", "tag", "created", "seconds", "result")

# The options of an action that change what is learned.
_TRAINING_OPTIONS = ("epochs", "max_steps", "batch_size", "accumulate_steps", "mixed_precision", "clip_grad_norm")

_MOST_NAMED = 12


@dataclass
class Row:
    """What a table shows of a run, a trial, a sweep or a model. `index.py` keeps these fields as JSON."""

    name: str
    path: str
    status: str = "lost"
    kind: str = "unreadable"
    target: str | None = None
    created: float | None = None
    seconds: float | None = None
    result: Any = None
    params: dict[str, Any] = field(default_factory=dict)  # Flat, with dotted names.
    metrics: dict[str, Any] = field(default_factory=dict)
    args: list[str] | None = None  # A script's, as they were typed.
    tags: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # Their kinds.
    is_superseded: bool = False  # It made its point a finalist, whose mean is that of other seeds.

    @property
    def folder(self) -> Folder:
        return Folder(Path(self.path), self.name)

    def value(self, key: str, missing: Any = None) -> Any:
        """Return the value of a key, which may begin with `params.` or `metrics.`."""
        if key in OWN_KEYS:
            value = self.tags if key == "tag" else getattr(self, key)
            return missing if value is None else value
        if key.startswith("params."):
            return self.params.get(key.removeprefix("params."), missing)
        if key.startswith("metrics."):
            return self.metrics.get(key.removeprefix("metrics."), missing)
        return self.params.get(key, self.metrics.get(key, self.params.get(key.replace("-", "_"), missing)))

    def to_json(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name not in ("args", "is_superseded")}
        params = self.params if self.args is None else {**self.params, "args": self.args}
        return values | {"params": params, "metrics": to_json(self.metrics)}


def read_row(folder: Folder) -> Row:
    """Return as much as can be read of a folder. `show` says what is wrong with an unreadable one."""
    row = Row(folder.name, str(folder.path), tags=read_tags(folder.path))
    try:
        record = folder.record()
        job = Job.from_json(record["job"]) if "job" in record else None
        if created := record.get("created"):
            time.localtime(created)  # It raises for what is no time.
        row.kind, row.target, row.created = record["kind"], str(job.target) if job else None, created
        if row.kind == "model":
            _add_actions(row, [read_row(child) for child in folder.children()])
        elif row.kind == "sweep":
            _add_best_trial(row, folder)
        else:
            _add_run(row, read_state(folder), job, record)
    except DAMAGE:
        with suppress(*DAMAGE):
            row.status = str(read_status(folder))
    return row


def _add_run(row: Row, state: RunState, job: Job | None, record: Mapping[str, Any]) -> None:
    row.status, row.seconds = str(state.status), state.seconds
    row.result = state.results[0] if state.results else None
    row.findings = [each["kind"] for each in state.findings]
    row.metrics = {name: value for name, value in state.metrics.items() if value is not None}
    if job is None:
        row.args = list(record["argv"][1:])
        row.params = flag_params(row.args)
        return
    given = dict(state.params or job.params)
    if not job.target.binds_arguments:
        row.args = list(given.pop("args") if isinstance(given.get("args"), list) else job.args)
        row.args = [with_original_paths(str(each), job.cwd) for each in row.args]
    # A function's are among the given ones, unless it has not been called yet.
    arguments = job.args if row.args is None and not state.params else row.args or ()
    flags = flag_params(arguments) | flag_params(shlex.split(state.resume_args or "") if row.args is not None else ())
    own = {
        name.replace("-", "_"): with_original_paths(value, job.cwd) if isinstance(value, str) else value
        for name, value in flatten({**given, **job.constants})
    }
    # A sweep's values come after the fixed flags, and those of `--config` before them.
    params = flags | own if row.kind == "trial" else own | flags
    seed = job.settings.seed or 0
    params = {name: seed if value == SEED else value for name, value in params.items()}
    defaults = {name: value for name, value in state.defaults.items() if name.partition(".")[0] not in params}
    if job.action and job.action.model_dir and not os.path.basename(row.name).startswith("0000-"):
        defaults = {}  # A later action of a model may have inherited other values.
    row.params = params | {name: value for name, value in defaults.items() if name not in params}
    if config := state.config:
        kept = list(own) if row.kind == "trial" or job.target.binds_arguments else []
        own_flags = (flags for program, flags in state.flags.items() if program.removesuffix(".py") in state.configs)
        parsed = [flag.lstrip("-").replace("-", "_") for flags in own_flags for flag in flags]
        row.params = _with_config(row.params, config, kept, parsed)
    options = job.action.settings if job.action and job.target.binds_arguments else {}
    row.params |= {name: options[name] for name in _TRAINING_OPTIONS if options.get(name) is not None}
    if job.settings.seed is not None:
        is_other = row.params.get("seed", seed) != seed or ("seed" in row.params and not job.passes_seed)
        row.params["hostler.seed" if is_other else "seed"] = seed


def _with_config(
    given: Mapping[str, Any], config: Mapping[str, Any], kept: Sequence[str], observed_flags: Sequence[str]
) -> dict[str, Any]:
    """Return the values that the program had, the given ones first. The command line is read only for the rest."""
    config = {name.replace("-", "_"): value for name, value in config.items()}
    names = [name.lstrip("+") for name in given]
    params = {}
    for name, value in zip(names, given.values(), strict=True):
        is_short = name[:1] in observed_flags and value is True  # As in `-b8` or `-vq`.
        is_explained = is_short or name in observed_flags or (re.fullmatch(r"arg\d+", name) and "" in observed_flags)
        if name in config:
            is_respelled = isinstance(config[name], str) and isinstance(value, int | float)  # As 1.10 is.
            is_placeholder = isinstance(value, str) and PLACEHOLDER.search(value)
            params[name] = value if is_placeholder or (name in kept and not is_respelled) else config[name]
        elif name in kept or not is_explained:
            params[name] = value
    return params | {name: value for name, value in config.items() if name not in params}


def config_of(state: RunState) -> dict[str, Any]:
    """Return the parameters that were observed: a function's arguments, and what parsers and libraries had."""
    job = state.folder.record().get("job") if state.folder.exists() else None
    if not (job and Job.from_json(job).target.binds_arguments):
        return state.config
    own = dict(flatten(state.params))
    own |= {name: value for name, value in state.defaults.items() if not {name, name.partition(".")[0]} & own.keys()}
    return dataclasses.replace(state, configs={"": own, **state.configs}).config


def _add_best_trial(row: Row, folder: Folder) -> None:
    from hostler._core.sweep.journal import read_sweep

    state = read_sweep(folder)
    row.status, row.seconds = str(state.status), state.seconds
    row.findings = [each["kind"] for each in state.findings]
    if not state.tasks and (best := state.best()):  # A mean rank would pass for a score.
        row.result = best.value


def _add_actions(row: Row, actions: list[Row]) -> None:
    """A model has the latest value of everything that its actions have."""
    for action in actions:
        is_training = "train" in os.path.basename(action.name)
        row.params = row.params | action.params if is_training else action.params | row.params
        row.metrics |= action.metrics
        row.findings = list(dict.fromkeys([*row.findings, *action.findings]))
    if actions:
        current = next((each for each in actions if each.status in ("running", "pending")), actions[-1])
        row.status, row.result = current.status, current.result
        row.seconds = sum(action.seconds or 0 for action in actions)


class Keys:
    """The keys that some rows have. A *full* key is one of `OWN_KEYS`, or begins with `params.` or `metrics.`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.params = [f"params.{name}" for name in dict.fromkeys(name for row in rows for name in row.params)]
        self.metrics = [f"metrics.{name}" for name in dict.fromkeys(name for row in rows for name in row.metrics)]
        self._full = {*OWN_KEYS, *self.params, *self.metrics}
        self._is_empty = not rows

    def full(self, key: str) -> str:
        """Return the full key for what a user has typed."""
        if key in self._full or self._is_empty:
            return key
        if key == "tags" and not {"params.tags", "metrics.tags"} & self._full:
            return "tag"
        spellings = (key, f"params.{key}", f"metrics.{key}")
        found = [each for each in spellings if each in self._full]
        loose = {each.replace("-", "_") for each in spellings}
        found = found or [each for each in (*self.params, *self.metrics) if each.replace("-", "_") in loose]
        if len({each.partition(".")[2] for each in found}) == 1:
            found = found[:1]  # A parameter wins a clash with a metric.
        if len(found) > 1:
            raise UsageError(f'"{brief(key)}" is ambiguous: write {" or ".join(found)}')
        if not found:
            known = [self.short(each) for each in (*self.params, *self.metrics, *OWN_KEYS)]
            listed = "; there are " + ", ".join(known[:_MOST_NAMED]) + (", ..." if len(known) > _MOST_NAMED else "")
            hint = did_you_mean(key, known) or did_you_mean(key, self._full) or listed
            raise UsageError(f'no run here has a parameter or metric "{brief(key)}"{hint}')
        return found[0]

    def short(self, full: str) -> str:
        """Return a full key without its prefix, unless that would name something else too."""
        name = full.partition(".")[2] or full
        first = next((each for each in (name, f"params.{name}", f"metrics.{name}") if each in self._full), None)
        return name if first == full else full
