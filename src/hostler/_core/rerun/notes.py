"""What a user should know of how a rerun can differ from the first run."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from hostler._core.experiment.model_folder import model_of
from hostler._core.job import placeholders
from hostler._core.project.provenance import installed_packages
from hostler._core.rerun.original_run import OriginalRun

_MOST_NAMED = 20


def rerun_notes(original: OriginalRun) -> Iterator[str]:
    job = original.job
    if changes := _changed_packages(original):
        more = f", and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
        yield f"note: packages have changed since: {', '.join(changes[:_MOST_NAMED])}{more}"
    if original.snapshot != original.owner.code:
        yield f"note: {original.folder.name} was resumed; this is the code of its last resume"
    if model_of(job) and not original.starts_a_model:
        yield "note: the action reads the model's checkpoints as they are now"
    if job.target.kind == "command" and job.settings.seed is not None and placeholders.SEED not in " ".join(job.args):
        yield f"note: --seed does not seed a command, so the result may differ; ARGS can hold {placeholders.SEED}"


def _changed_packages(original: OriginalRun) -> list[str]:
    then = {"Python": original.about.get("python"), **original.about.get("packages", {})}
    now = {"Python": sys.version.split()[0], **installed_packages()}
    return [
        f"{name} {then.get(name, '(absent)')} -> {now.get(name, '(absent)')}"
        for name in sorted(then.keys() | now.keys(), key=lambda name: (name not in then, name))
        if then.get(name) != now.get(name)
    ]
