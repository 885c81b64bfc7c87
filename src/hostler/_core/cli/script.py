"""`hostler.main`: a script as a launcher of itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

from hostler import __version__
from hostler._core.cli.command import HELP, help_text
from hostler._core.cli.do import COMMON_ACTION_OPTIONS, actions_text, launch_action
from hostler._core.cli.main import guarded
from hostler._core.cli.run import COMMON_OPTIONS, launch
from hostler._core.errors import UsageError, did_you_mean
from hostler._core.experiment.model_folder import holding_model
from hostler._core.invocation.actions import with_action
from hostler._core.invocation.jobs import complete, job_from_python, make_job
from hostler._core.invocation.options import action_options, launch_options
from hostler._core.job.invocation import Invocation
from hostler._core.job.job import ActionRequest
from hostler._core.job.outside_cluster import parse_tf_config
from hostler._core.job.target import Target
from hostler._core.options.fields import FlagReader, Option, as_flag, boolean, by_flag, pick, read_mapping
from hostler._core.worker.arguments import ArgumentReader, bind_arguments
from hostler._core.worker.parameters import Signature, describe, read_signature
from hostler._core.worker_main import execution, stand_in
from hostler._core.worker_main.cluster_task import as_cluster_task
from hostler._core.worker_main.experiments import check_action, is_experiment

_VERSION = Option("version", False, boolean, "", "show Hostler's version", ("-v",))
_PREFIX = "--hostler-"


def main(function: Callable[..., Any], /, argv: Sequence[str] | None = None, **defaults: Any) -> NoReturn:
    """Make a script its own launcher: read options and arguments from the command line, run, and exit.

    Each worker runs the script again up to this call. A flag that names one of the function's parameters is the
    function's, and `--hostler-NAME` is always the launcher's.

    Args:
        function: The function or Experiment to run.
        argv: The command line, in place of `sys.argv[1:]`.
        **defaults: Defaults for the options, which flags, variables and the defaults file override.

    Example:
        >>> def fit(lr: float = 0.1):
        ...     hostler.log(loss=lr)
        >>> if __name__ == "__main__":  # python train.py -n 2 --lr 0.01
        ...     hostler.main(fit, restarts=1)
    """
    command_line = list(sys.argv[1:] if argv is None else argv)
    if running := execution.active:
        job = running.job
        running.call(function, *((job.args, job.params) if job.target.calls_main else (command_line, {})))
        sys.exit(0)
    if stand_in.is_started_rank():
        stand_in.call_as_worker(function)
        sys.exit(0)
    sys.exit(guarded(lambda: _launch(function, command_line, defaults)))


def _launch(function: Callable[..., Any], command_line: list[str], defaults: dict[str, Any]) -> int:
    signature, performs = read_signature(function), is_experiment(function)
    options = [*action_options(), *launch_options()] if performs else launch_options()
    given, args = _split(list(command_line), signature, [*options, _VERSION, HELP])
    if given.pop("version", False):
        print(f"hostler {__version__}")
        return 0
    if given.pop("help", False):
        about = [describe(function), actions_text()] if performs else [describe(function)]
        about.append(f"Write {_PREFIX}NAME for an option below where an argument has the same name.")
        usage = f"{os.path.basename(sys.argv[0])} [OPTIONS] [ARGS...]"
        common = ("action", *COMMON_ACTION_OPTIONS) if performs else COMMON_OPTIONS
        print(help_text(usage, "\n\n".join(about), [*options, _VERSION, HELP], common, command_line))
        return 0
    preset = read_mapping(defaults, options, "hostler.main")
    values = {"action": "train"} | preset | complete(given)
    values["env"] = preset.get("env", ()) + values["env"]
    invocation, target = pick(Invocation, values), _own_script()
    job, call = (make_job(target, values, args), None) if target else job_from_python(function, args, values)
    if performs:
        job = with_action(job, values, f"{job.target.stem}-{signature.name}")
        check_action(job.action or ActionRequest(), in_worker=False)
    arguments = bind_arguments(signature, job.args, make_job(job.target, values).params)
    task = parse_tf_config(os.environ.get("TF_CONFIG"))
    if task is None or invocation.dry_run:
        return (launch_action if performs else launch)(job, invocation, call)
    with (
        holding_model(job) if task.rank == 0 else nullcontext(),
        as_cluster_task(job, task, invocation.root, None if performs else invocation.name) as running,
    ):
        running.call_bound(function, arguments)
    return 0


def _split(
    command_line: list[str], signature: Signature, options: Sequence[Option]
) -> tuple[dict[str, Any], list[str]]:
    """Return the launcher's options, and the arguments that are the function's.

    A flag is the function's if it names one of its parameters, or if the launcher has no such option.
    """
    launcher, function = FlagReader(options), ArgumentReader(signature)
    short_flags = {flag for flag in by_flag(options) if not flag.startswith("--")}
    args: list[str] = []
    while command_line and command_line[0] != "--":
        flag, equals, value = command_line[0].partition("=")
        if flag.replace("_", "-").startswith(_PREFIX):
            command_line[0] = f"--{flag[len(_PREFIX) :]}{equals}{value}"
            if not launcher.take(command_line):
                raise launcher.unknown(command_line[0])
        elif function.knows(command_line[0]) or not launcher.take(command_line):
            known = [*map(as_flag, signature.by_path()), *(option.flag for option in options)]
            if not (function.knows(flag) or signature.takes_any or "." in flag) and flag.startswith("-"):
                raise UsageError(f"there is no option {flag}{did_you_mean(flag, known) or '; --help lists them'}")
            before = list(command_line)
            # A list's values end at an option, which may have a single dash.
            end = next((i for i in range(2, len(command_line)) if command_line[i] in short_flags), len(command_line))
            own = command_line[:end]
            taken = end - len(own) if function.take(own) else 1
            args += before[:taken]
            del command_line[:taken]
    return launcher.values, args + command_line[1:]


def _own_script() -> Target | None:
    """Return this program as a target, or None at a prompt or in a notebook."""
    module = sys.modules["__main__"]
    if spec := getattr(module, "__spec__", None):
        name = spec.name.removesuffix(".__main__")
        return None if name.startswith(("ipykernel", "IPython")) else Target("module", name, calls_main=True)
    path = getattr(module, "__file__", None)
    return Target("file", os.path.relpath(path), calls_main=True) if path and os.path.isfile(path) else None
