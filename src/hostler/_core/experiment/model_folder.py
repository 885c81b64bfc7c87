"""The folder that all actions with one `--name` share: making it, locking it, and deleting it with `clean`."""

from __future__ import annotations

import fcntl
import itertools
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.experiment.registry import built_in_action
from hostler._core.experiment.settings import ActionSettings
from hostler._core.job.job import Job
from hostler._core.store.files import make_root
from hostler._core.store.folder import Folder
from hostler._core.store.layout import SECRETS, TAGS
from hostler._core.store.lock import Lock, acquire, flock, is_held

# The kernel drops a lock with its holder, so a killed run leaves nothing to clear up.
_IN_USE = ".in-use.lock"  # Its presence also identifies a model folder.
_TRAINING = ".training.lock"


@dataclass(frozen=True)
class ModelFolder:
    """The paths and locks of a model folder.

    The launcher locks the folder for as long as an action runs. Workers and views use the paths, and read the locks.
    """

    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def pictures(self) -> Path:
        return self.path / "pictures"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    @property
    def exports(self) -> Path:
        return self.path / "exports"

    @property
    def traces(self) -> Path:
        return self.path / "traces"

    def exists(self) -> bool:
        """Say whether this is a model folder, rather than nothing or some other folder."""
        return (self.path / _IN_USE).is_file()

    @contextmanager
    def locked(self, *, trains: bool) -> Iterator[list[Lock]]:
        """Create the folder if needed, and lock it for one action and all its restarts. Yield the locks."""
        if self.path.exists() and not (self.path.is_dir() and (not os.listdir(self.path) or self.exists())):
            raise UsageError(f"{self.path} exists, and is no model folder: choose another --name")
        make_root(self.path.parent)
        self.path.mkdir(exist_ok=True)
        with Lock(os.open(self.path / _IN_USE, os.O_RDWR | os.O_CREAT, 0o666)) as shared:
            try:
                flock(shared.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, self.path / _IN_USE)
            except BlockingIOError:
                raise UsageError(f"{self.path} is being cleaned: try again") from None
            problem = "is being trained already: stop that run, or choose another --name"
            with self._lock_exclusively(_TRAINING, problem) if trains else nullcontext() as training:
                yield [shared, training] if training else [shared]

    def lock_for_removal(self) -> Lock:
        """Lock the folder against all actions, so that it can be deleted."""
        return self._lock_exclusively(_IN_USE, "is in use by a running action: stop that first")

    def has_been_trained(self) -> bool:
        """Say whether an action that trains has ever started here."""
        return (self.path / _TRAINING).exists()

    def is_training(self) -> bool:
        return is_held(self.path / _TRAINING)

    def _lock_exclusively(self, name: str, problem: str) -> Lock:
        if held := acquire(self.path / name):
            return held
        raise UsageError(f"{self.path} {problem}")


def model_of(job: Job) -> Folder | None:
    path = job.action and job.action.model_dir
    return Folder(Path(path), Path(path).name) if path else None


@contextmanager
def holding_model(job: Job, trains_now: bool = True) -> Iterator[list[Lock]]:
    """Hold the job's model folder, if it has one, through all of its restarts.

    Without `trains_now` the training lock stays free, so that a training which this job waits for can go on.
    """
    model = model_of(job)
    if model is None or job.action is None:
        yield []
        return
    # Only the worker knows whether a user's action trains, so it takes that lock itself.
    known = built_in_action(job.action.name or "")
    with ModelFolder(model.path).locked(trains=bool(trains_now and known and known.trains)) as locks:
        if not model.exists():
            model.write_record({"kind": "model", "job": job.to_json(), "created": time.time()})
        yield locks


def create_action_folder(model: Folder, action: str) -> Folder:
    """Make an action's run folder, with a number that sorts it after the earlier ones."""
    taken = [int(digits) for path in model.path.iterdir() if (digits := path.name.partition("-")[0]).isdecimal()]
    for number in itertools.count(max(taken, default=-1) + 1):
        folder = model.child(f"{number:04}-{action}")
        try:
            folder.path.mkdir()
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"cannot make a run's folder in {model.path}: {error.strerror}") from None
        return folder
    raise AssertionError


def drop_if_unused(model: Folder) -> None:
    """Remove a model folder that has no runs, so that a mistyped first command leaves none behind."""
    first = ("run.json", TAGS, SECRETS, ".gitignore")
    if all(path.name in first or path.suffix == ".lock" for path in model.path.iterdir()):
        model.remove()


def clean(model_dir: Path, settings: ActionSettings) -> dict[str, Any]:
    """Delete a model folder. Symbolic links in it are deleted, and their targets are not."""
    folder, deleted = ModelFolder(model_dir), False
    if model_dir.is_symlink():
        raise UsageError(f"{model_dir} is a link: clean the folder itself, {model_dir.resolve()}")
    if not model_dir.exists():
        print(f"{model_dir} does not exist: there is nothing to clean", file=sys.stderr)
    elif not folder.exists():
        raise UsageError(f"{model_dir} is no model folder: `hostler rm` deletes other runs")
    elif Path.cwd().is_relative_to(model_dir.resolve()):
        raise UsageError(f"the current folder is inside {model_dir}: leave it first")
    else:
        with folder.lock_for_removal():
            deleted = settings.force_confirm or _confirm(model_dir)
            if deleted:
                shutil.rmtree(model_dir)
        print(f"{'deleted' if deleted else 'kept'} {model_dir}", file=sys.stderr)
    return {"path": str(model_dir), "deleted": deleted}


def _confirm(model_dir: Path) -> bool:
    print(f"Delete {model_dir}, with all its checkpoints and runs? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        print(file=sys.stderr)
        raise UsageError("nobody is there to confirm: add --force-confirm")
    return answer.strip().lower() in ("y", "yes")


def trainings_of(model: Folder) -> list[Folder]:
    """Return a model's trainings, oldest first. Each goes on from the one before."""
    return [each for each in model.children() if is_training(Job.from_json(each.record()["job"]))]


def is_training(job: Job) -> bool:
    """Tell whether a job's action is one of ours that trains. Of a user's action only a worker could tell."""
    from hostler._core.experiment.registry import built_in_action

    known = built_in_action((job.action and job.action.name) or "")
    return bool(known and known.trains)
