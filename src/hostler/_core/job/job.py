"""A job: a target, its arguments and its settings.

A command or a Python call makes one. As JSON it is kept in `run.json`, and sent to each worker.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hostler._core.job.settings import Settings
from hostler._core.job.target import Target
from hostler._core.options.fields import pick


@dataclass(frozen=True)
class ActionRequest:
    """The action to perform if the target is an Experiment. If it has a name, the target must be one."""

    name: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    model_dir: str | None = None  # Without one, the run's own folder holds the model.


@dataclass(frozen=True)
class Job:
    """All that is needed to run something again, other than its code and the values of its variables."""

    target: Target
    settings: Settings = field(default_factory=Settings)
    args: tuple[str, ...] = ()  # From a command line. They win over `params`.
    params: Mapping[str, Any] = field(default_factory=dict)  # Values from a file or a sweep.
    cwd: str = field(default_factory=os.getcwd)
    spellings: Mapping[str, str] = field(default_factory=dict)  # Params as typed, such as 1.10, for text parameters.
    action: ActionRequest | None = None
    # Of a run: the names of the metrics to read from its output, and the pattern to read them with.
    printed_metrics: tuple[str, ...] = ()
    metric_regex: str | None = None
    init_from: str | None = None  # As it was given. An Experiment's is among its action's settings instead.
    pickled_secrets: tuple[str, ...] = ()  # Those among the arguments of a `call`, which only its pickle has.
    moves: tuple[Any, ...] = ()  # Of the project, since a `call` was pickled with paths among its arguments.
    # For the rerun of a trial: what `wandb.config` gets, and the variables that `${envvar:NAME}` in `args` stands for.
    wandb_config: Mapping[str, Any] | None = None
    macros: tuple[str, ...] = ()
    passed: tuple[str, ...] = ()  # The names of the trial's values, which are now among `args`.
    # For a trial and its reruns.
    passes_seed: bool = False  # The program's own parameter for a seed gets `--seed`.
    constants_in: str | None = None  # The script whose `constants` are set, from the working folder.
    constants: Mapping[str, Any] = field(default_factory=dict)

    @property
    def seed_to_pass(self) -> int | None:
        return self.settings.seed if self.passes_seed else None

    def to_json(self) -> dict[str, Any]:
        """Return the job as plain values. Of its variables, only the names are kept."""
        names = list(dict.fromkeys(entry.partition("=")[0] for entry in self.settings.env))
        return {
            "target": dict(vars(self.target)),
            "settings": {**self.settings.flat(), "env": names},
            "args": list(self.args),
            "params": dict(self.params),
            "cwd": self.cwd,
            "spellings": dict(self.spellings),
            "action": self.action and dict(vars(self.action)),
            "printed_metrics": list(self.printed_metrics),
            "metric_regex": self.metric_regex,
            "init_from": self.init_from,
            "moves": list(self.moves),
            "wandb_config": self.wandb_config,
            "macros": list(self.macros),
            "passed": list(self.passed),
            "passes_seed": self.passes_seed,
            "constants_in": self.constants_in,
            "constants": dict(self.constants),
            "pickled_secrets": list(self.pickled_secrets),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Job:
        target, settings = pick(Target, data["target"]), Settings.from_flat(data["settings"])
        action = pick(ActionRequest, data["action"]) if data.get("action") else None
        return pick(cls, {**data, "target": target, "settings": settings, "action": action})

    def resumed_with(self, changes: Mapping[str, Any]) -> Job:
        """Return the job with the settings that were given for a resume."""
        values = self.settings.flat()
        if changes.get("on", self.settings.on) != self.settings.on:
            values["hosts"] = ()  # Another back end does not get the hosts of the old one.
        values |= {**changes, **{name: values[name] + changes.get(name, ()) for name in ("env", "include", "link")}}
        return dataclasses.replace(self, settings=Settings.from_flat(values))

    def with_model_dir(self, path: os.PathLike[str] | str) -> Job:
        """Return the job with its model in another folder. One without a model folder stays as it is."""
        if not (self.action and self.action.model_dir):
            return self
        return dataclasses.replace(self, action=dataclasses.replace(self.action, model_dir=str(path)))

    def with_settings(self, **changes: Any) -> Job:
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def with_backend_options(self, **changes: Any) -> Job:
        return self.with_settings(backend_options={**self.settings.backend_options, **changes})
