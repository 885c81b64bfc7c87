"""`hostler rerun`: run an earlier run's own code again."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hostler._core.backends.registry import job_options
from hostler._core.cli import run
from hostler._core.cli.command import Command, find_run, say
from hostler._core.errors import UsageError
from hostler._core.experiment.settings import ActionSettings
from hostler._core.invocation.options import action_options, launch_options
from hostler._core.job.invocation import Invocation
from hostler._core.options.fields import Option, as_flag, options_of, pick

if TYPE_CHECKING:
    from hostler._core.job.job import Job
    from hostler._core.rerun.original_run import OriginalRun

_ABOUT = """\
Start a new run with the code, the arguments, the options and the seed of an earlier one. The code is its
snapshot, and never today's. OPTIONS and ARGS replace those of the same names."""
_COMMON = ("name", "tag", "seed", "link", "workers", "on", "hosts", "env", "root", "detach", "dry_run")
_LIMITS = ("epochs", "max_steps")  # Of an Experiment. A new one replaces both.


def _rerun(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.invocation.actions import with_init_from
    from hostler._core.invocation.jobs import complete, settle_hosts
    from hostler._core.rerun.notes import rerun_notes
    from hostler._core.rerun.original_run import OriginalRun
    from hostler._core.rerun.workload import RerunWorkload
    from hostler._core.start import states
    from hostler._core.start.request import LaunchRequest
    from hostler._core.views.names import BEST

    invocation, (sweep, _, inner) = pick(Invocation, complete(given)), arguments[0].rstrip("/").rpartition("/")
    if invocation.after and inner == BEST and (unfinished := find_run(given, sweep)).is_alive():
        raise UsageError(
            f"{unfinished.name} has not ended, and a rerun needs its trial now: "
            f"put `{unfinished.command('wait')} &&` before this command, or use `hostler run --init-from`"
        )
    original = OriginalRun(find_run(given, arguments[0]))
    args = arguments[2:] if arguments[1:2] == ["--"] else arguments[1:]
    given = settle_hosts(given)
    changes = {each.name: given[each.name] for each in job_options() if each.name in given}
    if missing := next((path for path in given.get("link", ()) if not os.path.exists(path)), None):
        raise UsageError(f"--link: there is no {missing}; check the path")
    workload = RerunWorkload(original, changes, args)
    workload.job, given = with_init_from(workload.job, given, complete(given))
    job = workload.job = _with_model(_with_action_options(workload.job, given, args), original, invocation)
    say(f"running the code of {original.folder.name}")
    for note in rerun_notes(original):
        say(note)
    if invocation.dry_run:
        return run.launch(job, invocation)
    return run.report(*states.perform(LaunchRequest(workload, invocation)), invocation)


def _with_action_options(job: Job, given: Mapping[str, Any], args: Sequence[str]) -> Job:
    """Change an Experiment's options. An old one gives way to a new argument of its name, which it would overrule."""
    from hostler._core.job.arguments import flag_params
    from hostler._core.job.job import ActionRequest
    from hostler._core.worker_main.experiments import DEFAULT_ACTION

    new = {each.name: given[each.name] for each in options_of(ActionSettings) if each.name in given}
    if new and not job.target.binds_arguments:
        raise UsageError(f"{as_flag(min(new))} before NAME is for an Experiment: put a script's own after NAME")
    if not (job.action or new):
        return job
    action = job.action or ActionRequest()
    replaced = {*new, *flag_params(args)}
    replaced |= set(_LIMITS) if replaced.intersection(_LIMITS) else set()
    settings = {name: value for name, value in action.settings.items() if name not in replaced} | new
    pick(ActionSettings, settings)  # Options that contradict each other are refused now.
    # With a name, a target that is no Experiment is refused.
    name = action.name or (DEFAULT_ACTION if new else None)
    return dataclasses.replace(job, action=dataclasses.replace(action, name=name, settings=settings))


def _with_model(job: Job, original: OriginalRun, invocation: Invocation) -> Job:
    """Give a training a new model folder, since in the old one it would go on from the last checkpoint."""
    from hostler._core.store.folder import dated_name

    if not (job.action and job.action.model_dir):
        return job
    if not original.starts_a_model:
        if invocation.name:
            raise UsageError(f"{job.action.name} runs again in its own model's folder: leave out --name")
        return job
    path = os.path.abspath(os.path.join(invocation.root, invocation.name or dated_name(original.stem)))
    if os.path.lexists(path):
        raise UsageError(f'the name "{os.path.basename(path)}" is in use in {invocation.root}: choose another --name')
    return job.with_model_dir(path)


def _options() -> list[Option]:
    inherited = [*launch_options(), *action_options(with_choice=False)]
    return [each for each in inherited if each.name != "config"]


COMMAND = Command("rerun [OPTIONS] NAME [ARGS...]", _ABOUT, _options, _rerun, 1, target_position=1, common=_COMMON)
