"""The run that `hostler rerun` repeats, as its folder records it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from hostler._core.errors import UsageError
from hostler._core.experiment.model_folder import is_training, model_of, trainings_of
from hostler._core.job.job import Job
from hostler._core.job.overriding import overridden, overridden_config, without_options
from hostler._core.job.settings import SET_BY_A_SWEEP
from hostler._core.job.values import script_argv
from hostler._core.job.variables import WANDB_PARAMS_VARIABLE
from hostler._core.options.redaction import VARIABLE_MACRO
from hostler._core.project import snapshot
from hostler._core.protocol.events import ParserRecord
from hostler._core.store.events import read_events
from hostler._core.store.folder import Folder
from hostler._core.store.old_reruns import original_of


class OriginalRun:
    """A run's job and code. The paths of an old rerun are those that its copy stood for."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder = _run_to_repeat(folder)
        self.record = folder.record(with_secrets=True)
        self.is_trial = self.record["kind"] == "trial"
        self.owner = folder.outermost if self.is_trial else folder  # It has the snapshot.
        self.about = self.owner.record()
        self.job = Job.from_json(self.record["job"])
        if self.is_trial and (sweeps := Job.from_json(self.about["job"])).cwd != self.job.cwd:
            # Its launcher ran on another machine, and recorded that machine's paths.
            self.job = dataclasses.replace(self.job, cwd=sweeps.cwd, target=sweeps.target)
            self.job = self.job.with_settings(via=sweeps.settings.via)
        self.snapshot = self.owner.snapshots()[-1]
        if not self.snapshot.is_dir():
            raise UsageError(f"{self.snapshot} is missing, so there is no code to run again; restore it")
        self.top = original_of(self.about["top"])
        self.cwd = original_of(os.path.realpath(self.job.cwd))
        if not self.top.is_dir():
            raise UsageError(
                f"{folder.name} ran in {self.top}, which is gone; put it back, or make it as an empty folder"
            )
        self.files = snapshot.files_of(self.snapshot, self.top)
        earlier = self.about.get("rerun", {})
        self.began: float = earlier.get("began", self.about["created"])  # Of the first run of a series of reruns.
        self.linked = list(map(Path, earlier.get("linked", ())))
        self.stem = f"{self.job.target.stem}-rerun"

    @property
    def starts_a_model(self) -> bool:
        return model_of(self.job) is not None and is_training(self.job)

    @cached_property
    def parsers(self) -> list[ParserRecord]:
        """Those that were seen to take its arguments."""
        found = [event for event in read_events(self.folder.events) if event["event"] == "parser"]
        return list({repr((each["program"], each["options"])): each for each in found}.values())

    def job_alone(self, changes: Sequence[str] = ()) -> Job:
        """Return its job, without what only a sweep gives a trial. `wandb.config` gets the `changes` too."""
        job = self.job.with_model_dir(self.folder.path.parent)  # The model's folder may have been moved.
        if self.is_trial:
            job = self._without_sweep(job)
        elif changes and job.target.is_program:  # A command's params would come after its arguments, and win.
            job = dataclasses.replace(job, args=(*job.args, *script_argv(job.params)), params={})
        if changes and job.wandb_config is not None:
            job = dataclasses.replace(job, wandb_config=overridden_config(job.wandb_config, changes, self.parsers))
        if job.constants_in:
            constants = overridden_config(job.constants, changes)
            texts = {
                name: text for name, text in job.spellings.items() if constants.get(name) == job.constants.get(name)
            }
            job = dataclasses.replace(job, constants=constants, spellings=texts)
        return job

    def overridden(self, arguments: Sequence[str], changes: Sequence[str]) -> list[str]:
        """Return its arguments with the changes, as its own program reads them."""
        if self.job.constants_in:
            changes = without_options(changes, self.job.constants)
        return overridden(self.job.target, arguments, changes, self.parsers if changes else ())

    def _without_sweep(self, job: Job) -> Job:
        variables = dict(self.record.get("variables", {}))
        if variables.pop(WANDB_PARAMS_VARIABLE, None):
            job = dataclasses.replace(job, wandb_config=job.params)
        words = self.record.get("words")
        macros = tuple(dict.fromkeys(name for word in words or () for name in VARIABLE_MACRO.findall(word)))
        env = (*(f"{name}={value}" for name, value in variables.items()), *macros)
        job = job.resumed_with({**SET_BY_A_SWEEP, "env": env})
        if words is None:
            return job
        spellings = job.spellings if job.constants_in else {}
        job = dataclasses.replace(job, passed=tuple(job.params), spellings=spellings)
        return dataclasses.replace(job, args=tuple(words), params={}, macros=macros)


def _run_to_repeat(folder: Folder) -> Folder:
    """Return the folder itself, or a model's training, having checked that it can be repeated."""
    kind = folder.record()["kind"]
    if kind == "sweep":
        raise UsageError(f"{folder.name} is a sweep: name a trial, such as {folder.name}/best")
    if kind == "standalone":
        raise UsageError(f"Hostler did not start {folder.name}, and so has no copy of its code; use `hostler run`")
    if kind != "model" and folder.outermost.record()["kind"] != "model":
        return folder
    trainings = trainings_of(folder.outermost)
    if kind == "model":
        folder = trainings[-1] if trainings else folder.current()
    if folder in trainings[1:]:
        raise UsageError(
            f"{folder.name} went on from an earlier training, and cannot be repeated alone: "
            f"rerun {trainings[0].name}, and train its new model further"
        )
    return folder
