"""What a user should know of how a rerun can differ from the first run."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from hostler._core.experiment.model_folder import model_of
from hostler._core.job import placeholders
from hostler._core.project import snapshot
from hostler._core.project.provenance import installed_packages
from hostler._core.project.sources import editable_folders
from hostler._core.rerun.original_run import OriginalRun

_MOST_NAMED = 20
_SET_BY_A_SHELL = ("PWD", "OLDPWD", "PYTHONPATH", "HOME")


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
    if way := _way_to_the_project(original):
        yield f"warning: {way}, and finds today's files there"
    if changed := _changed_elsewhere(original):
        yield f"warning: {changed} has changed since, and is not in the snapshot, so today's may be imported"


def _changed_packages(original: OriginalRun) -> list[str]:
    then = {"Python": original.about.get("python"), **original.about.get("packages", {})}
    now = {"Python": sys.version.split()[0], **installed_packages()}
    return [
        f"{name} {then.get(name, '(absent)')} -> {now.get(name, '(absent)')}"
        for name in sorted(then.keys() | now.keys(), key=lambda name: (name not in then, name))
        if then.get(name) != now.get(name)
    ]


def _way_to_the_project(original: OriginalRun) -> str | None:
    """Look for the project's path, or a variable that holds it, in the target and the files that it leads to."""
    top = str(original.top)
    variables = [name for name, value in os.environ.items() if value.rstrip("/") == top and name not in _SET_BY_A_SHELL]
    unread, texts = dict(original.files), [" ".join([str(original.job.target), *original.job.args])]
    for text in texts:
        words = set(re.findall(r"[\w-]+", text))
        for path in [path for path in unread if path.stem in words]:
            texts.append(own := unread.pop(path).read_text(errors="replace"))
            if top in own:
                return f"{path.name} spells out the path {top}"
            if name := next((name for name in variables if re.search(rf"\b{re.escape(name)}\b", own)), None):
                return f"{path.name} reads ${name}, which is {top}"
    return None


def _changed_elsewhere(original: OriginalRun) -> Path | None:
    """Return a changed file of an editable package of which the snapshot has nothing."""
    for folder in map(Path, editable_folders()):
        is_known = any(path.is_relative_to(folder) for path in original.files)
        if not (is_known or Path(__file__).is_relative_to(folder)):
            sources = (path for path in snapshot.source_files(folder) if path and path.suffix == ".py")
            if changed := next((path for path in sources if path.stat().st_mtime > original.began), None):
                return changed
    return None
