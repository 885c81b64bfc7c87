"""Turn the options of an action into a job's request for it."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.experiment.registry import built_in_action, spelling
from hostler._core.experiment.settings import ActionSettings
from hostler._core.job.invocation import Invocation, run_name
from hostler._core.job.job import ActionRequest, Job
from hostler._core.job.settings import Settings
from hostler._core.job.strategies import STRATEGIES
from hostler._core.options.fields import options_of, pick
from hostler._core.store.initial import is_of_an_experiment
from hostler._core.worker_main.experiments import DEFAULT_ACTION


def with_action(job: Job, values: Mapping[str, Any], model: str | None = None) -> Job:
    """Return the job with the action that these values ask for.

    With `model`, a name to fall back on, the job is a child of the model folder that `--name` gives.
    """
    settings = {option.name: values[option.name] for option in options_of(ActionSettings) if option.name in values}
    pick(ActionSettings, settings)  # Options that contradict each other are refused now.
    name = values.get("action") and spelling(run_name(values["action"]))
    if name and (known := built_in_action(name)):
        name = known.name
        spans = job.settings.workers not in (None, 1) or STRATEGIES[job.settings.strategy].spans_processes
        if known.workers == "one" and spans:  # The defaults may ask for the several workers of a training.
            job = job.with_settings(workers=1, strategy=Settings.strategy, ps=Settings.ps)
        if known.workers == "one" and job.settings.backend_options.get("nodes"):
            job = job.with_backend_options(nodes=1)
    model_dir = None
    if model is not None:
        invocation = pick(Invocation, values)
        fallback = re.sub(r"[^\w.-]+", "", model).lstrip(".-") or "model"
        model_dir = os.path.abspath(os.path.join(invocation.root, invocation.name or fallback))
    return dataclasses.replace(job, action=ActionRequest(name, settings, model_dir))


def with_own_model(job: Job, given: Mapping[str, Any], values: Mapping[str, Any]) -> Job:
    """Return the job of a trial or a plain run, whose own folder holds the model if its target is an Experiment.

    The defaults of actions apply only to an Experiment. If an action's option was given, any other target is refused.
    """
    if "init_from" in given and not _starts_an_experiment(given, values):
        job = dataclasses.replace(job, init_from=values["init_from"])
        given, values = ({name: each[name] for name in each if name != "init_from"} for each in (given, values))
    if asks_for_action(given):
        if not job.target.binds_arguments:
            raise UsageError(f"the options of actions are for an Experiment: put a script's own after {job.target}")
        values = {"action": DEFAULT_ACTION, **values}
    return with_action(job, values)


def with_init_from(job: Job, given: Mapping[str, Any], values: Mapping[str, Any]) -> tuple[Job, dict[str, Any]]:
    """Give a rerun's job its `--init-from`. Return the other options too, with that one if it is an Experiment's."""
    others = {name: value for name, value in given.items() if name != "init_from"}
    if "init_from" not in given:
        return job, others
    if _starts_an_experiment(given, values):
        # By its path, since the rerun has another working folder.
        named = Path(pick(Invocation, values).root, values["init_from"])
        path = named if os.path.exists(str(named).partition(":")[0]) else values["init_from"]
        return job, others | {"init_from": os.path.abspath(path)}
    return dataclasses.replace(job, init_from=values["init_from"]), others


def _starts_an_experiment(given: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    """Tell whether an `--init-from` is the option of an Experiment's action, which takes only the weights."""
    others = {name: value for name, value in given.items() if name != "init_from"}
    return asks_for_action(others) or is_of_an_experiment(Path(pick(Invocation, values).root), values["init_from"])


def asks_for_action(given: Mapping[str, Any]) -> bool:
    """Tell whether the options that were given, defaults apart, make sense only for an Experiment."""
    return "action" in given or any(option.name in given for option in options_of(ActionSettings))
