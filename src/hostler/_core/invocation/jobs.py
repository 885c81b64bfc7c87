"""Make a job from what a command, `hostler.run`, `hostler.sweep` or `hostler.main` was given."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hostler._core.backends.registry import BUILT_IN, all_backends, job_options, options_of_backends
from hostler._core.errors import UsageError
from hostler._core.invocation.options import every_option
from hostler._core.job.commands import read_command
from hostler._core.job.hosts import parse_hosts, read_hostfile
from hostler._core.job.invocation import RootOptions, RunOptions
from hostler._core.job.job import Job
from hostler._core.job.secrets import secrets_in
from hostler._core.job.settings import Settings
from hostler._core.job.target import Target
from hostler._core.job.values import is_too_large_for_json, to_json
from hostler._core.options.defaults import merge_layers, option_layers
from hostler._core.options.documents import read_document
from hostler._core.options.fields import pick

AnyTarget = Callable[..., Any] | str | os.PathLike[str]


def complete(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given values, with the defaults of the variables and the project's file for the rest."""
    values = merge_layers({**layer, **_hosts_of(layer)} for layer in option_layers(given, every_option()))
    for option in given.keys() & {"init_from", "from_"}:
        from hostler._core.views.names import real_name, without_last

        # Resolve `@last` now, since it changes. With `--after`, a sweep's best is resolved only after the wait.
        name, colon, checkpoint = values[option].partition(":")
        root, knows_best = Path(values.get("root", RootOptions.root)), not values.get("after")
        values[option] = (real_name if knows_best else without_last)(root, name) + colon + checkpoint
    return values


def is_elsewhere(values: Mapping[str, Any]) -> bool:
    """Tell whether the job is to run in an environment that may have what this one lacks."""
    return bool(values.get("via") or values.get("install"))


def settings_of(values: Mapping[str, Any]) -> Settings:
    """Return the settings among these values. The built-in back ends' defaults are recorded too."""
    values = settle_hosts(values)
    defaults = {option.name: option.default for option in options_of_backends(BUILT_IN)}
    given = {option.name: values[option.name] for option in job_options() if option.name in values}
    return Settings.from_flat(defaults | given)


def settle_hosts(values: Mapping[str, Any]) -> dict[str, Any]:
    """Parse the hosts, and read the hostfile now, so that a job holds its hosts, one to an entry."""
    if not (values.get("hosts") or values.get("hostfile")):
        return dict(values)
    file = _hosts_of(values)["hostfile"]
    hosts = read_hostfile(Path(file).expanduser()) if file else parse_hosts(",".join(values["hosts"]))
    return {**values, "hosts": tuple(map(str, hosts)), "hostfile": None}


def _hosts_of(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by which a layer of options overrules the hosts of the layers below.

    `hosts` and `hostfile` each replace both, and a back end that takes no hosts clears both.
    """
    named = {"hosts": layer.get("hosts", ()), "hostfile": layer.get("hostfile")}
    if all(named.values()):
        raise UsageError("give --hosts or --hostfile, not both")
    backend = all_backends().get(layer.get("on", ""))
    return named if any(named.values()) or (backend and not backend.takes_hosts) else {}


def make_job(
    target: Target, values: Mapping[str, Any], args: Sequence[str] = (), params: Mapping[str, Any] | None = None
) -> Job:
    from_file = _read_config(Path(values["config"])) if values.get("config") else {}
    return Job(target, settings_of(values), tuple(args), to_json({**from_file, **(params or {})}, exact=True))


def job_from_python(
    target: AnyTarget, args: Mapping[str, Any] | Sequence[str] | None, values: Mapping[str, Any]
) -> tuple[Job, bytes | None]:
    """Return the job and, if its target is a function of this process, that function and its arguments pickled."""
    if isinstance(args, str) or not isinstance(args, Mapping | Sequence | None):
        raise UsageError('give the arguments as a mapping, such as {"lr": 0.01}, or as a list of strings')
    params, arguments = (args, ()) if isinstance(args, Mapping) else ({}, tuple(map(str, args or ())))
    if isinstance(target, str | os.PathLike):
        named, rest = read_command([os.fspath(target), *arguments], is_elsewhere=is_elsewhere(values))
        return make_job(named, values, rest, params), None
    if not callable(target):
        raise UsageError(f'the target must be a function, or text such as "train.py:fit", not {target!r}')
    from hostler._core.invocation.pickling import pickle_call

    params = {**make_job(Target("call", ""), values).params, **params}
    pickled_target, call = pickle_call(target, params)
    secrets = tuple(secrets_in(to_json({k: v for k, v in params.items() if not is_too_large_for_json(v, 100_000)})))
    return Job(pickled_target, settings_of(values), arguments, pickled_secrets=secrets), call


def check_run_defaults(given: Mapping[str, Any], values: Mapping[str, Any], for_experiment: bool = False) -> None:
    """Refuse a default `init_from`, which is for an Experiment's weights, and would give a plain run a wrong start."""
    if "init_from" in values and "init_from" not in given and not for_experiment:
        raise UsageError(
            f"init_from is among the defaults, where it is for an Experiment's actions: give --init-from "
            f"{values['init_from']} to start this run from it, or move it to a preset to start afresh"
        )


def with_printed_metrics(job: Job, values: Mapping[str, Any]) -> Job:
    """Return a run's job with `--metric` and `--metric-regex`."""
    from hostler._core.supervisor.scraping import scrapers_by_name

    wanted = pick(RunOptions, values)
    scrapers_by_name(wanted.metric, wanted.metric_regex)  # A bad pattern is refused now.
    return dataclasses.replace(job, printed_metrics=wanted.metric, metric_regex=wanted.metric_regex)


def _read_config(path: Path) -> dict[str, Any]:
    params = read_document(path)
    # An empty file is more likely a failed export than a wish for the default arguments.
    if path.is_file() and path.stat().st_size == 0:
        raise UsageError(f"{path} is empty: write the arguments in it, or leave out --config")
    return params
