"""`hostler do`: perform an action on an Experiment."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.cli.command import Command
from hostler._core.cli.run import asks_for_help, launch, show_targets_help
from hostler._core.errors import UsageError
from hostler._core.experiment.registry import all_actions, built_in_action
from hostler._core.experiment.settings import ActionSettings
from hostler._core.invocation.options import action_options, launch_options
from hostler._core.job.invocation import Invocation
from hostler._core.options.fields import pick

if TYPE_CHECKING:
    from hostler._core.job.job import Job

COMMON_ACTION_OPTIONS = (
    "name",
    "max_steps",
    "epochs",
    "batch_size",
    "checkpoint",
    "workers",
    "strategy",
    "config",
    "on",
    "hosts",
    "detach",
    "dry_run",
)


def _do(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.invocation.actions import with_action
    from hostler._core.invocation.jobs import complete, is_elsewhere, make_job
    from hostler._core.job.target import parse_target

    if (":" in arguments[0] or arguments[0].endswith(".py")) and ":" not in arguments[1]:
        raise UsageError(f"the action comes first, as in `hostler do train {arguments[0]}`")
    values = complete({**given, "action": arguments[0]})
    target = parse_target(arguments[1], is_elsewhere=is_elsewhere(values))
    if not target.function:
        raise UsageError(f"name the Experiment's class too, as in {arguments[1]}:Digits")
    job = with_action(make_job(target, values, arguments[2:]), values, f"{target.stem}-{target.function}")
    if asks_for_help(job):
        show_targets_help(job)
        print(f"\n{actions_text()}")
        return 0
    return launch_action(job, pick(Invocation, values))


def launch_action(job: Job, invocation: Invocation, call: bytes | None = None) -> int:
    from hostler._core.experiment.model_folder import clean
    from hostler._core.job.text import strict_json

    assert job.action and job.action.name and job.action.model_dir
    known = built_in_action(job.action.name)
    if known is None or known.workers != "none":
        return launch(job, invocation, call)
    if invocation.dry_run:
        summary = {"path": job.action.model_dir, "deleted": False}
        print(strict_json(summary) if invocation.json else f"it would delete {job.action.model_dir}")
        return 0
    summary = clean(Path(job.action.model_dir), pick(ActionSettings, job.action.settings))
    if invocation.json:
        print(strict_json(summary))
    return 0


def actions_text() -> str:
    rows = [(", ".join((action.name, *action.aliases)), action.help) for action in all_actions()]
    lines = (
        f"  {names:32}{help}" if len(names) < 32 else f"  {names}\n{textwrap.indent(help, ' ' * 34)}"
        for names, help in rows
    )
    return "actions:\n" + "\n".join(lines)


def _about(arguments: list[str]) -> str:
    """Return the help's description. With a target among the arguments, its own actions are listed too."""
    if arguments and ":" in arguments[-1]:
        from hostler._core.job.target import parse_target
        from hostler._core.worker import loading

        target = parse_target(arguments[-1])
        loading.prepare_interpreter(target, ())
        loading.load_function(target)
    return (
        "Perform an action on an Experiment, such as train.py:Digits, whose fields are the ARGS. Actions with\n"
        "the same --name share a model folder. `hostler do --help TARGET` lists the target's own actions too.\n\n"
        + actions_text()
    )


COMMAND = Command(
    "do [OPTIONS] ACTION TARGET [ARGS...]",
    _about,
    lambda: [*action_options(with_choice=False), *launch_options()],
    _do,
    2,
    target_position=2,
    common=COMMON_ACTION_OPTIONS,
)
