"""Give a new sweep all that decided the results of an earlier one's trials, unless its command says otherwise."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError, naming
from hostler._core.job.arguments import SCRIPT_SUFFIXES, flag_params
from hostler._core.job.job import Job
from hostler._core.job.overriding import overridden, without_options
from hostler._core.job.target import Target
from hostler._core.options.fields import pick
from hostler._core.protocol.events import ParserRecord
from hostler._core.store.events import read_events
from hostler._core.store.folder import Folder, find_in_any_root
from hostler._core.store.state import read_state
from hostler._core.sweep.journal import read_sweep
from hostler._core.sweep.scores import describe_score
from hostler._core.sweep.settings import SearchOptions, SweepLimits
from hostler._core.sweep.spaces import Space, Spaces, spaces_from_json
from hostler._core.sweep.spaces.relations import check_relations, parents_first, read_key, top_names
from hostler._core.sweep.spec import SweepSpec, flags_given

# With another of these, the same parameters give another result.
DECIDING_SETTINGS = ("workers", "strategy", "strategy_scope", "ps", "legacy_keras")
_OTHER_SETTINGS = ("seed", "deterministic", "resume_args", "integrations")
_OBJECTIVE = ("metric", "metric_regex")


class EarlierSweep:
    """The sweep that `--from` names."""

    def __init__(self, root: Path, name: str) -> None:
        with naming("--from"):
            self.folder = folder = find_in_any_root(root, name)
            if folder.record()["kind"] != "sweep":
                raise UsageError(f"{folder.name} is no sweep; --init-from starts from a run's checkpoint")
            has_secrets = bool(folder.secrets.values) or not folder.secrets.path.exists()  # They may be another user's.
            self.record = folder.record(with_secrets=has_secrets)
            self.state = read_sweep(folder, with_secrets=has_secrets)
        self.name, self.job, self.search = folder.name, Job.from_json(self.record["job"]), self.record["search"]
        self.options = pick(SearchOptions, self.search["method"])

    @cached_property
    def trials(self) -> list[Folder]:
        """The folders of its trials that have a score and that are still there, but for outdated ones."""
        entries = (entry for entry in self.state.entries.values() if entry.values and not entry.outdated)
        return [folder for entry in entries if (folder := entry.folder(self.folder)).exists()]

    @cached_property
    def parsers(self) -> list[ParserRecord]:
        return [event for each in self.trials[:1] for event in read_events(each.events) if event["event"] == "parser"]

    def has_target_of(self, job: Job) -> bool:
        ours, theirs = job.target, self.job.target
        if ours.kind == "call":
            return (ours.kind, ours.location) == (theirs.kind, theirs.location)
        return (ours.kind, ours.function) == (theirs.kind, theirs.function) and _place(job) == _place(self.job)

    def now_swept(self, spec: SweepSpec) -> dict[str, Any]:
        """Return the value that its ARGS gave to each parameter that the new sweep searches."""
        given = {**self.job.params, **flag_params(self.job.args)}
        names = () if callable(spec.spaces) else top_names(spec.spaces)
        return {name: given[name.replace("-", "_")] for name in names if name.replace("-", "_") in given}

    def defaults_now_swept(self, spec: SweepSpec, trial: Folder) -> dict[str, Any]:
        """Return the value that a trial was seen to have for each parameter that only the new sweep searches."""
        keys = () if callable(spec.spaces) else map(read_key, spec.spaces)
        theirs = {name.replace("-", "_") for name in top_names(spaces_from_json(self.search["spaces"]))}
        names = [name for key in keys if not key.parent for name in key.names if name.replace("-", "_") not in theirs]
        if not (names and trial.exists()):
            return {}
        state = read_state(trial)
        had = {name.replace("-", "_"): value for name, value in {**state.defaults, **state.config}.items()}
        return {name: had[name.replace("-", "_")] for name in names if name.replace("-", "_") in had}


def _place(job: Job) -> object:
    location = job.target.location
    return Path(job.cwd, location).resolve() if job.target.kind in ("file", "notebook") else location


def inherit(
    earlier: EarlierSweep, job: Job, spec: SweepSpec, limits: SweepLimits, given: Mapping[str, Any]
) -> tuple[Job, SweepSpec, SweepLimits]:
    """Return the new sweep with the earlier one's objective and seeds; and for the same target, all else."""
    with naming("--from"):
        spec = _with_objective(earlier, spec, given)
    if not earlier.has_target_of(job):
        return job, spec, limits
    theirs, search = earlier.job, earlier.search
    args = theirs.args
    if swept := earlier.now_swept(spec):
        args = tuple(without_options(args, swept, earlier.parsers))
    if job.args and job.args != args:
        args = _with_changes(job, args, earlier.parsers)
    settings = {name: getattr(theirs.settings, name) for name in (*DECIDING_SETTINGS, *_OTHER_SETTINGS)}
    settings = {name: value for name, value in settings.items() if name not in given}
    for name in ("env", "include", "link"):
        settings[name] = tuple(dict.fromkeys((*getattr(theirs.settings, name), *getattr(job.settings, name))))
    action = job.action
    if action and theirs.action:
        own = {name: value for name, value in action.settings.items() if name in given}
        chosen = action.name if "action" in given else theirs.action.name
        action = dataclasses.replace(action, name=chosen, settings={**theirs.action.settings, **own})
    params = {**{name: value for name, value in theirs.params.items() if name not in swept}, **job.params}
    init_from = job.init_from or theirs.init_from
    job = dataclasses.replace(job, args=args, params=params, action=action, init_from=init_from)
    if "pass_as" not in given:
        spec = dataclasses.replace(spec, options=dataclasses.replace(spec.options, pass_as=earlier.options.pass_as))
    if spec.command is None and search["command"] is not None and "pass_as" not in given:
        variables = search.get("variables", {})
        spec = dataclasses.replace(
            spec, command=tuple(search["command"]), program=search["program"], variables=variables
        )
    if "trial_time_limit" not in given:
        limits = dataclasses.replace(limits, trial_time_limit=earlier.state.budget.get("trial_time_limit"))
    return job.with_settings(**settings), spec, limits


def _with_changes(job: Job, earlier: Sequence[str], parsers: Sequence[ParserRecord]) -> tuple[str, ...]:
    """Return the earlier arguments with the job's own. What is typed again, such as a script's name, counts once."""
    scripts = [each for each in job.args if each in earlier and each.endswith(SCRIPT_SUFFIXES)]
    launcher: Sequence[str] = ()
    target, own = job.target, job.args
    if target.kind == "command" and scripts:  # As in `torchrun --standalone train.py`.
        theirs, ours = earlier.index(scripts[0]), own.index(scripts[0])
        launcher = (*(own[:ours] or earlier[:theirs]), scripts[0])
        target, earlier, own = Target("file", scripts[0]), earlier[theirs + 1 :], own[ours + 1 :]
        parsers = [each for each in parsers if each["program"] == os.path.basename(scripts[0])]
    same = 0  # Leading positional arguments, such as a subcommand.
    while own[same : same + 1] and own[same : same + 1] == tuple(earlier[same : same + 1]) and own[same][:1] != "-":
        same += 1
    return (*launcher, *overridden(target, earlier, own[same:], parsers))


def with_spaces(earlier: EarlierSweep, job: Job, spec: SweepSpec, say: Callable[[str], None]) -> SweepSpec:
    """Return the spec with the earlier spaces that it does not replace, the fixed ones among them."""
    if callable(spec.spaces) or (spec.spaces and not earlier.has_target_of(job)):
        return spec
    theirs: Spaces = spaces_from_json(earlier.search["spaces"])
    named = {name.replace("-", "_") for name in top_names(spec.spaces)} | flags_given(job)
    taken: dict[str, Space] = {}
    for key in parents_first(theirs):
        if not named & {name.replace("-", "_") for name in read_key(key).names}:
            with suppress(UsageError):  # Its condition cannot hold any more.
                if read_key(key).parent:
                    check_relations({**spec.spaces, **taken, key: theirs[key]})
                taken[key] = theirs[key]
    if taken:
        say(f"note: as in {earlier.name}: {', '.join(taken)}")
    return dataclasses.replace(spec, spaces={**spec.spaces, **taken})


def _with_objective(earlier: EarlierSweep, spec: SweepSpec, given: Mapping[str, Any]) -> SweepSpec:
    state, name, theirs, ours = earlier.state, earlier.name, earlier.options, spec.options
    if not any(getattr(ours, option) for option in _OBJECTIVE):
        ours = dataclasses.replace(ours, **{option: getattr(theirs, option) for option in _OBJECTIVE})
    if not given.keys() & {"maximize", "directions", "higher_is_better"}:
        ours = dataclasses.replace(ours, maximize=theirs.maximize, directions=theirs.directions)
    ours = dataclasses.replace(ours, score=ours.score or theirs.score)
    if "across" not in given and theirs.across and not callable(spec.spaces):
        ours = dataclasses.replace(ours, across=theirs.across)
    if "sampler" not in given and theirs.sampler == "ablation":  # As a grid, it would run every combination.
        ours = dataclasses.replace(ours, sampler="ablation")
    if theirs.seeds:
        ours = dataclasses.replace(ours, seeds=ours.seeds or theirs.seeds, finalists=ours.finalists or theirs.finalists)
    spec = dataclasses.replace(spec, options=ours, first_seed=state.seeds.first, has_direction=True)
    is_same_score = (ours.score or "last", ours.metric_regex) == (theirs.score or "last", theirs.metric_regex)
    if (ours.metric, spec.directions) != (theirs.metric, state.directions) or not is_same_score:
        goal = f"{', '.join(state.directions)} {describe_score(theirs.score, ', '.join(theirs.metric) or 'result')}"
        raise UsageError(f"{name} had another objective, to {goal}; leave out --metric, --maximize and --score")
    if theirs.seeds and (ours.seeds or 0) < theirs.seeds:
        raise UsageError(f"{name} has {theirs.seeds} seeds for a point; give at least as many, or leave out --seeds")
    if theirs.seeds and ours.finalists and not theirs.finalists:
        raise UsageError(f"{name} ran every point with all its seeds; leave out --finalists")
    if ours.seeds and not (theirs.seeds or ours.finalists):
        raise UsageError(f"{name} ran each point once, which is no mean; add --finalists to give its best more seeds")
    return spec
