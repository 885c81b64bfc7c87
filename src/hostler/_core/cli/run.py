"""`hostler run`, and the reporting of an outcome, which `do`, `sweep` and `resume` share."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hostler._core.cli.command import MODULE, Command, say
from hostler._core.errors import UsageError
from hostler._core.invocation.options import run_options
from hostler._core.job.invocation import Invocation
from hostler._core.options.fields import options_of, pick, switch

if TYPE_CHECKING:
    from hostler._core.job.job import Job
    from hostler._core.store.folder import Folder
    from hostler._core.workload.controller import Outcome

_ABOUT = """\
TARGET is a script or a module (train.py, pkg.train), a function in one (train.py:fit), a notebook
(nb.ipynb, nb.ipynb:fit), or any command (torchrun ..., ./job.sh). Every argument after TARGET is the
code's own; `TARGET --help` lists a function's arguments."""

COMMON_OPTIONS = (
    "workers",
    "strategy",
    "name",
    "config",
    "on",
    "hosts",
    "env",
    "seed",
    "restarts",
    "time_limit",
    "detach",
    "dry_run",
)


@dataclass(frozen=True)
class _Watching:
    help_group = "warm-start options"

    watch: bool = switch(False, "run again, warm, each time a source file is saved")


def _run(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.invocation.jobs import check_run_defaults, complete, is_elsewhere, make_job, with_printed_metrics
    from hostler._core.job.commands import read_command

    watches, is_module = given.pop("watch", False), given.pop("module", False)
    values = complete(given)
    target, args = read_command(arguments, is_module, is_elsewhere(values))

    def current_job() -> Job:
        job = with_printed_metrics(make_job(target, values, args), values)
        if "init_from" not in given:
            return job
        from hostler._core.invocation.actions import with_own_model

        return with_own_model(job, given, {"root": pick(Invocation, values).root, "init_from": values["init_from"]})

    job = current_job()
    if asks_for_help(job):
        return show_targets_help(job)
    check_run_defaults(given, values)
    if watches and not values.get("dry_run"):
        from hostler._core.cli.watch import watch

        return watch(job, pick(Invocation, values), current_job, report)
    return launch(job, pick(Invocation, values))


def launch(job: Job, invocation: Invocation, call: bytes | None = None) -> int:
    if invocation.dry_run:
        from hostler._core.cli.dry_runs import dry_run

        return dry_run(job, invocation)
    from hostler._core.start import states
    from hostler._core.start.request import LaunchRequest
    from hostler._core.supervisor.workload import RunWorkload

    return report(*states.perform(LaunchRequest(RunWorkload(job, call), invocation)), invocation)


def report(folder: Folder, outcome: Outcome, invocation: Invocation) -> int:
    """Say how a run or a sweep ended, and return the exit status."""
    from hostler._core.job.text import strict_json
    from hostler._core.views.runs import left_on_host_text
    from hostler._core.views.summary import ending_text, read_summary, summary_json

    state = read_summary(folder, None if invocation.detach else outcome)
    if invocation.json:
        print(strict_json(summary_json(state)), flush=True)
    elif invocation.detach:
        print(folder.name, flush=True)
    if outcome.failure and outcome.failure.usage:
        raise UsageError(outcome.failure.message)
    if outcome.stop and not folder.exists():
        say(f"{folder.name} was stopped by {outcome.stop.reason}")
    else:
        if not invocation.detach and (left := left_on_host_text(folder)):
            say(f"note: still on its host: {left}")
        say(ending_text(state))
    return outcome.exit_status


def asks_for_help(job: Job) -> bool:
    return job.args == ("--help",) or (job.target.binds_arguments and ("--help" in job.args or job.args == ("-h",)))


def show_targets_help(job: Job) -> int:
    """Print the target's own help in this process. It needs no workers, and leaves no folder."""
    from hostler._core.worker import loading
    from hostler._core.worker.parameters import describe

    if job.target.kind == "command":
        import subprocess

        from hostler._core.job.commands import command_line, with_own_programs

        environment = with_own_programs(os.environ)
        return subprocess.run(command_line([job.target.location, *job.args], {}, 0), env=environment).returncode
    loading.prepare_interpreter(job.target, job.args)
    if job.target.function:
        print(f"usage: ... {job.target} [ARGS...]\n\n{describe(loading.load_function(job.target))}")
    else:
        loading.run_as_main(job.target)
    return 0


COMMAND = Command(
    "run [OPTIONS] TARGET [ARGS...]",
    _ABOUT,
    lambda: [*run_options(), *options_of(_Watching), MODULE],
    _run,
    1,
    target_position=1,
    common=COMMON_OPTIONS,
)
