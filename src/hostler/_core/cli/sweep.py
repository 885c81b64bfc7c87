"""`hostler sweep`: start a search."""

from __future__ import annotations

from typing import Any

from hostler._core.cli.command import MODULE, Command, say
from hostler._core.cli.run import report, show_targets_help
from hostler._core.errors import UsageError
from hostler._core.invocation.options import sweep_options

_ABOUT = """\
Run TARGET once for each trial. A SPACE is 1e-4..1e-1:log, 0.0..0.5, 1..8, 32..256:32, adam,sgd, or in
Hydra's grammar; any other value is fixed. width,depth=64:2,128:4 pairs values, and 'momentum[opt=sgd]=0.0..0.9'
has a condition. Spaces come right after TARGET, or else last. In place of TARGET, a W&B sweep file may stand."""
_COMMON = (
    "trials",
    "parallel",
    "gpus_per_trial",
    "sampler",
    "pruner",
    "metric",
    "maximize",
    "seeds",
    "name",
    "on",
    "hosts",
    "time_limit",
    "detach",
)


def _sweep(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.invocation.sweeps import new_sweep, sweep_from_arguments
    from hostler._core.start import states
    from hostler._core.start.request import LaunchRequest
    from hostler._core.sweep.workload import SweepWorkload
    from hostler._core.views.sweep_progress import choose_display

    if arguments[1:] == ["--help"]:
        from hostler._core.job.commands import read_command
        from hostler._core.job.job import Job

        return show_targets_help(Job(read_command(arguments[:1], given.get("module", False))[0], args=("--help",)))
    new = new_sweep(*sweep_from_arguments(given, arguments), say)
    if not (new.spec.spaces or new.spec.options.seeds):
        raise UsageError(
            f"name what to search after {arguments[0]}, such as lr=1e-4..1e-1:log or opt=adam,sgd; or give --seeds"
        )
    if new.invocation.dry_run:
        from hostler._core.cli.dry_runs import dry_sweep

        return dry_sweep(new.job, new.spec, new.limits, new.earlier_trials, new.invocation)
    workload = SweepWorkload(new.job, new.spec, new.limits, choose_display(), {}, new.earlier, new.earlier_trials)
    return report(*states.perform(LaunchRequest(workload, new.invocation)), new.invocation)


COMMAND = Command(
    "sweep [OPTIONS] TARGET [NAME=SPACE...] [ARGS...]",
    _ABOUT,
    lambda: [*sweep_options(), MODULE],
    _sweep,
    1,
    target_position=1,
    common=_COMMON,
)
