"""The run that `hostler rerun` repeats, as its folder records it."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from hostler._core.errors import UsageError
from hostler._core.experiment.model_folder import model_of
from hostler._core.experiment.registry import built_in_action
from hostler._core.job.job import Job
from hostler._core.job.settings import SET_BY_A_SWEEP
from hostler._core.options.redaction import VARIABLE_MACRO
from hostler._core.project import snapshot
from hostler._core.project.working_copy import original_of
from hostler._core.store.folder import Folder


class OriginalRun:
    """A run's job and code. If it is a rerun itself, the paths are those that its working copy stood for."""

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
        self.files = snapshot.files_of(self.snapshot, self.top)
        earlier = self.about.get("rerun", {})
        self.began: float = earlier.get("began", self.about["created"])  # Of the first run of a series of reruns.
        self.linked = list(map(Path, earlier.get("linked", ())))
        self.stem = f"{self.job.target.stem}-rerun"

    @property
    def starts_a_model(self) -> bool:
        return model_of(self.job) is not None and _trains(self.job)

    def job_alone(self) -> Job:
        """Return its job, without what only a sweep gives a trial."""
        job = self.job.with_model_dir(self.folder.path.parent)  # The model's folder may have been moved.
        if not self.is_trial:
            return job
        variables = tuple(f"{name}={value}" for name, value in self.record.get("variables", {}).items())
        job = job.resumed_with({**SET_BY_A_SWEEP, "env": variables})
        if (words := self.record.get("words")) is None:
            return job
        if any(map(VARIABLE_MACRO.search, words)):
            raise UsageError(
                f"the arguments of {self.folder.name} hold variables' values, which a run would record: "
                f"use the command that `{self.owner.command('show')}` prints, with the code in {self.snapshot}"
            )
        return dataclasses.replace(job, args=tuple(words), params={}, spellings={})


def _run_to_repeat(folder: Folder) -> Folder:
    """Return the folder itself, or a model's training, having checked that it can be repeated."""
    kind = folder.record()["kind"]
    if kind == "sweep":
        raise UsageError(f"{folder.name} is a sweep: name a trial, such as {folder.name}/best")
    if kind == "standalone":
        raise UsageError(f"Hostler did not start {folder.name}, and so has no copy of its code; use `hostler run`")
    if kind != "model" and folder.outermost.record()["kind"] != "model":
        return folder
    trainings = [each for each in folder.outermost.children() if _trains(Job.from_json(each.record()["job"]))]
    if kind == "model":
        folder = trainings[-1] if trainings else folder.current()
    if folder in trainings[1:]:
        raise UsageError(
            f"{folder.name} went on from an earlier training, and cannot be repeated alone: "
            f"rerun {trainings[0].name}, and train its new model further"
        )
    return folder


def _trains(job: Job) -> bool:
    """Of a user's action only a worker could tell."""
    known = built_in_action((job.action and job.action.name) or "")
    return bool(known and known.trains)
