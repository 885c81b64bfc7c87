"""Find what would make a new sweep's results differ from an earlier one's, and choose the code that it runs."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.errors import UsageError
from hostler._core.files.record import FileRecord
from hostler._core.job.arguments import flag_params
from hostler._core.job.job import Job
from hostler._core.job.secrets import is_secret_parameter
from hostler._core.job.text import some_of
from hostler._core.options.defaults import DEFAULTS_FILES
from hostler._core.options.fields import as_flag
from hostler._core.project.paths import is_same, paths_named_by
from hostler._core.project.snapshot import files_of
from hostler._core.store.files import shown_path
from hostler._core.store.state import read_state
from hostler._core.supervisor.files import check_data
from hostler._core.sweep.earlier.inheriting import DECIDING_SETTINGS, EarlierSweep
from hostler._core.sweep.points import OTHER_ARGUMENTS, OTHER_CODE
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.spaces import spaces_to_json
from hostler._core.sweep.spec import SweepSpec

_PROSE = (".md", ".rst", ".gitignore")


def with_changes(
    earlier: EarlierSweep, job: Job, spec: SweepSpec, limits: SweepLimits, say: Callable[[str], None]
) -> SweepSpec:
    """Return the spec with its `--code`, and with why the earlier trials are outdated, if they are."""
    name, code = earlier.name, spec.options.code
    if not earlier.has_target_of(job):
        differences, code = [f"the target {earlier.job.target}"], "current"
    else:
        differences = _other_arguments(earlier, job, spec, limits)
    if code is None and not differences and _adds_only_seeds(earlier, spec, limits):
        code = "snapshot"
    files, data = ([], None) if differences and code != "snapshot" else _changed(earlier, job, spec)
    if data and code != "current":
        raise UsageError(f"--from {name}: {data.partition(';')[0]}; put it back, or give --code current")
    if files and code is None:
        raise UsageError(
            f"--from: {some_of(files)} changed since {name} ran; give --code snapshot to go on with the earlier "
            "code, or --code current for today's, whose results are kept apart from the earlier ones"
        )
    if code == "snapshot" and not earlier.folder.snapshots()[-1].is_dir():
        raise UsageError(f"--from: {earlier.folder.snapshots()[-1]} is missing; restore it, or give --code current")
    outdated = None
    if differences:
        outdated = OTHER_ARGUMENTS
        say(f"note: {name} differs in {some_of(differences)}, so its trials are only listed, and its points run anew")
    elif (files and code == "current") or data:
        outdated = OTHER_CODE
        say(f"note: {some_of(files) or 'its data'} changed since {name} ran, so its trials are marked, and rank last")
    elif files:
        say(f"note: it runs {name}'s code, and not today's {some_of(files)}; --code current runs that")
    return dataclasses.replace(spec, options=dataclasses.replace(spec.options, code=code), outdated=outdated)


def _adds_only_seeds(earlier: EarlierSweep, spec: SweepSpec, limits: SweepLimits) -> bool:
    options, theirs = spec.options, earlier.options
    if limits.enqueue or (options.seeds, options.finalists) == (theirs.seeds, theirs.finalists):
        return False
    if limits.trials == 0 or callable(spec.spaces):
        return limits.trials == 0
    return spec.lists_points and sorted(map(repr, spaces_to_json(spec.spaces))) == sorted(
        map(repr, earlier.search["spaces"])
    )


def _other_arguments(earlier: EarlierSweep, job: Job, spec: SweepSpec, limits: SweepLimits) -> list[str]:
    theirs = earlier.job
    before, now = ({**each.params, **flag_params(each.args)} for each in (theirs, job))
    # Giving a value that was the default changes nothing.
    had = [{**state.defaults, **state.config} for state in map(read_state, earlier.trials[:1])]
    before = {**(had[0] if had else {}), **before}
    found = [as_flag(name) for name, value in now.items() if name not in before or before[name] != value]
    call, their_call = spec.call or {}, earlier.search.get("call") or {}
    if call and their_call:
        found += [name for name, digest in call["args"].items() if their_call["args"].get(name) != digest]
    found += [
        as_flag(name) for name in DECIDING_SETTINGS if getattr(job.settings, name) != getattr(theirs.settings, name)
    ]
    variables = {entry.partition("=")[0] for entry in job.settings.env} - set(theirs.settings.env)
    found += [f"--env {name}" for name in sorted(variables) if not is_secret_parameter(name)]
    if job.action and theirs.action:
        found += [
            as_flag(name) for name, value in job.action.settings.items() if theirs.action.settings.get(name) != value
        ]
    found += ["--init-from"] if job.init_from != theirs.init_from else []
    has_other_limit = limits.trial_time_limit != earlier.state.budget.get("trial_time_limit")
    was_limited = any(entry.status == "stopped" for entry in earlier.state.entries.values() if entry.has_ended)
    return [*found, "--trial-time-limit"] if has_other_limit and was_limited else found


def _changed(earlier: EarlierSweep, job: Job, spec: SweepSpec) -> tuple[list[str], str | None]:
    """Return the names of the files that its trials have used and that have changed, and a text about changed data."""
    top, settings = earlier.record["top"], earlier.job.settings
    frozen = files_of(earlier.folder.snapshots()[-1], Path(top))
    records = [FileRecord(str(folder.path), top) for folder in earlier.trials]
    if records and job.target.kind != "command" and all(each.used or job.target.kind == "call" for each in records):
        named = paths_named_by([job.args, job.params], job.cwd)
        used = {*(path for each in records for path in each.used), *PreparedJob(job).sources.files, *named}
        used = set(map(os.path.realpath, used))
    else:  # No hook has seen what they read.
        used = {str(path) for path in frozen if not path.name.endswith(_PROSE)}
    changed = [
        shown_path(path)
        for path, copy in sorted(frozen.items())
        if str(path) in used and path.name not in DEFAULTS_FILES and not is_same(path, copy)
        if not any(each.has_written(str(path)) or each.own_copy_of(str(path)) for each in records)
    ]
    if spec.call and spec.call["code"] != (earlier.search.get("call") or {}).get("code"):
        changed.insert(0, f"the function {job.target.location}")
    hosts = {worker.get("host") for each in earlier.trials[:1] for worker in read_state(each).workers}
    is_here = hosts <= {os.uname().nodename} and not settings.via
    return changed, check_data(earlier.folder, earlier.job, top) if is_here else None
