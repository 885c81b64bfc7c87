"""`hostler resume`: continue a run or a sweep in its folder."""

from __future__ import annotations

import shlex
from typing import Any

from hostler._core.backends.registry import job_options
from hostler._core.cli import run
from hostler._core.cli.command import Command, find_run, say
from hostler._core.errors import UsageError
from hostler._core.invocation.jobs import complete, settle_hosts
from hostler._core.job.invocation import Invocation, NoticeOptions, OutputOptions
from hostler._core.options.fields import Option, boolean, options_of, pick
from hostler._core.start import states
from hostler._core.start.request import LaunchRequest
from hostler._core.store.state import read_status
from hostler._core.supervisor.workload import RunWorkload
from hostler._core.sweep.settings import SweepLimits
from hostler._core.via.record import read_on_host
from hostler._core.workload.base import stored_job
from hostler._core.workload.controller import Outcome

_ABOUT = """\
Start a stopped, failed or lost run again, from its last complete checkpoint; or continue a sweep, whose
budget --trials can raise. Options that are not given here stay as they were. ARGS take the place of
--resume-args."""
_COMMON = (
    "trials",
    "retry_failed",
    "parallel",
    "workers",
    "on",
    "hosts",
    "env",
    "restarts",
    "time_limit",
    "root",
    "detach",
    "json",
)
_RETRY_FAILED = Option("retry_failed", False, boolean, "", "run a sweep's failed trials again")


def _changeable() -> list[Option]:
    return [*options_of(SweepLimits), *job_options()]


def _resume(given: dict[str, Any], arguments: list[str]) -> int:
    # A folder does not keep these, so they come from the defaults again.
    notices = vars(pick(NoticeOptions, complete(given)))
    folder, invocation = find_run(given, arguments[0]).current(), pick(Invocation, notices | given)
    kind = folder.record()["kind"]
    if (copy := read_on_host(folder)) and given.get("via", folder.record()["job"]["settings"].get("via")) == copy.host:
        from hostler._core.via.relay import catch_up

        catch_up(folder)
    given = settle_hosts(given)
    changes = {option.name: given[option.name] for option in _changeable() if option.name in given}
    if arguments[1:]:
        changes["resume_args"] = shlex.join(arguments[1:])
    if kind == "sweep":
        from hostler._core.sweep.workload import SweepWorkload
        from hostler._core.views.sweep_progress import choose_display

        workload = SweepWorkload.resumed(folder, changes, choose_display(), given.get("retry_failed", False))
        return run.report(*states.perform(LaunchRequest(workload, invocation, folder)), invocation)
    if kind == "trial":
        raise UsageError(f"{folder.name} is a trial: `hostler resume {folder.name.partition('/')[0]}` continues it")
    if for_sweeps := [option.flag for option in (*options_of(SweepLimits), _RETRY_FAILED) if option.name in given]:
        raise UsageError(f"{for_sweeps[0]} is for sweeps, and {folder.name} is a run: leave it out")
    if read_status(folder) == "succeeded":
        say("there is nothing to resume")
        return run.report(folder, Outcome("succeeded"), invocation)
    job = stored_job(folder, changes)
    return run.report(*states.perform(LaunchRequest(RunWorkload.stored(folder, job), invocation, folder)), invocation)


COMMAND = Command(
    "resume [OPTIONS] NAME [-- ARGS...]",
    _ABOUT,
    lambda: [*options_of(OutputOptions), *_changeable(), _RETRY_FAILED],
    _resume,
    1,
    1,
    takes_args=True,
    common=_COMMON,
)
