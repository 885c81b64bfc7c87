"""The lists of options that the commands and the Python functions take.

It imports each group only when it is asked for, so that `hostler run --help` pays for no other command's.
"""

from __future__ import annotations

from hostler._core.backends.registry import job_options
from hostler._core.job.invocation import Invocation, RunOptions
from hostler._core.options.fields import Option, by_flag, options_of


def launch_options() -> list[Option]:
    """Return the options of any launch: its own, and those that are kept with its job."""
    return [*options_of(Invocation), *job_options()]


def run_options() -> list[Option]:
    return [*launch_options(), *options_of(RunOptions)]


def action_options(*, with_choice: bool = True) -> list[Option]:
    """Return the options of an Experiment's actions. `with_choice` adds `--action` itself."""
    from hostler._core.experiment.settings import ActionChoice, ActionSettings

    classes = (ActionChoice, ActionSettings) if with_choice else (ActionSettings,)
    return options_of(*classes, group="actions of an Experiment")


def sweep_options() -> list[Option]:
    from hostler._core.sweep.settings import SearchOptions, SweepLimits

    own = options_of(SweepLimits, SearchOptions)
    taken = by_flag(own)  # Another package's back end may use these names, since the registry cannot know them.
    return [*own, *(option for option in launch_options() if option.flag not in taken), *action_options()]


def every_option() -> list[Option]:
    """Return the options that may have defaults. One file holds those of all commands."""
    return [option for option in sweep_options() if option.name != "action"]
