"""A model folder's checkpoints, from any host: saving, finding by name, keeping the best, and holding against rotation.

Checkpoints and drafts are named by their path within the model folder. On a host that does not see the folder, each
method marked `@_runs_on_launcher` is run by the launcher, and files are uploaded and downloaded.
"""

from __future__ import annotations

import fcntl
import functools
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from hostler._core.errors import UsageError
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.experiment.settings import EffectiveSettings
from hostler._core.store.checkpoints import Checkpoint, Checkpoints
from hostler._core.store.files import link_tree, shown_path
from hostler._core.store.folder import Folder
from hostler._core.store.integrity import record_checksums
from hostler._core.store.layout import EXPERIMENT_PROGRESS
from hostler._core.store.lock import flock
from hostler._core.sync.remote_files import RemoteCheckpoints, RemoteFiles

PROGRESS = EXPERIMENT_PROGRESS
_SCORE = "score.json"

P = ParamSpec("P")
T = TypeVar("T")

_LAUNCHER_METHODS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Score:
    """The value of the metric that decides which checkpoint is best."""

    metric: str
    higher_is_better: bool
    value: float

    @classmethod
    def of(cls, metrics: Mapping[str, float], settings: EffectiveSettings) -> Score:
        name = settings.best_metric if settings.best_metric in metrics else settings.best_metric.removeprefix("eval_")
        if name not in metrics:
            raise UsageError(f'evaluation gives no "{name}": choose a --best-metric from {", ".join(metrics)}')
        return cls(name, settings.higher_is_better, metrics[name])

    def beats(self, other: Score | None) -> bool:
        """Return whether this score is better. A finite score beats none, and one of another metric or direction."""
        if not math.isfinite(self.value):
            return False
        if other is None or (other.metric, other.higher_is_better) != (self.metric, self.higher_is_better):
            return True
        return self.value > other.value if self.higher_is_better else self.value < other.value


class CheckpointIndex:
    """Finds checkpoints in a model folder, and keeps the best one.

    It needs direct access to the folder. `CheckpointManager` calls it in the worker, or in the launcher if the
    worker's host does not have the folder.
    """

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self.recent = Checkpoints(folder.checkpoints)
        self.best = self.recent.best

    def find(self, name: str | None, checks: bool = True) -> Path:
        """Return the checkpoint that `--checkpoint` names. If damaged, the latest is skipped, and any other refused."""
        if checks and name in (None, "latest") and (latest := self.recent.latest_intact("folder")):
            return latest.path
        recent, best = self.recent.committed("folder"), self.best.committed("folder")
        found: list[Checkpoint]
        if name is None or name == "latest":
            found = recent
        elif name == "best":
            found = best
        else:
            found = [one for one in best + recent if name in (one.path.name, str(one.step))]
            if not found and (Path(name) / PROGRESS).is_file():
                return Path(name)
        if found and checks and (damage := self.recent.damage(found[-1].path)) and found[-1].path.exists():
            raise UsageError(f"{shown_path(found[-1].path)} is damaged ({damage}): choose another checkpoint")
        if found:
            return found[-1].path
        if not recent:
            raise UsageError(f"{self._folder.path} has no checkpoint: train first, under the same --name")
        if name == "best":
            raise UsageError(f"{self._folder.path} has no best checkpoint: train-and-evaluate keeps one")
        steps = ", ".join(map(str, sorted({one.step or 0 for one in best + recent})))
        raise UsageError(f'{self._folder.path} has no checkpoint "{name}": it has those of steps {steps}')

    def find_elsewhere(self, run: str) -> Path:
        """Return the checkpoint that an `--init-from` names: NAME, NAME:CHECKPOINT, or a path."""
        name, _, checkpoint = run.partition(":")
        root = self._folder.path.parent
        if Folder(root, root.name).exists():  # The model is a trial's, so the root is one level further up.
            root = root.parent
        for path, which in ((root / name, checkpoint), (Path(run), ""), (Path(name), checkpoint)):
            if (path / PROGRESS).is_file():
                return path
            if ModelFolder(path.parent).exists() and Folder(path, name).exists():  # An action stands for its model.
                path = path.parent
            if ModelFolder(path).checkpoints.is_dir():
                return CheckpointIndex(ModelFolder(path)).find(which or None)
        raise UsageError(f'--init-from: "{run}" is no checkpoint, nor a trained model in {root}')

    def offer_best(self, checkpoint: Path, step: int, score: Score) -> None:
        """Keep a checkpoint as the best, unless a better one is kept already."""
        self.best.path.mkdir(parents=True, exist_ok=True)
        with open(self.best.path / ".lock", "ab") as lock:  # A trainer and an evaluator may both offer.
            flock(lock.fileno(), fcntl.LOCK_EX, self.best.path)
            kept = self.best.latest("folder")
            if score.beats(Score(**json.loads((kept.path / _SCORE).read_text())) if kept else None):
                self.best.discard_drafts()
                with self.best.writing("folder", step, keep=1) as draft:
                    hold(checkpoint, draft)
                    (draft / _SCORE).write_text(json.dumps(asdict(score)))


def hold(checkpoint: Path, copy: Path) -> bool:
    """Hard-link a checkpoint's files into another folder. Return False if rotation removed the checkpoint first."""
    try:
        link_tree(checkpoint, copy)
    except OSError:
        if checkpoint.exists():
            raise
    # Rotation renames before it deletes, so a checkpoint that is still there was complete throughout.
    return checkpoint.exists()


def read_progress(checkpoint: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((checkpoint / PROGRESS).read_text()))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot read {checkpoint / PROGRESS} ({error}): "
            "if the checkpoint is damaged, delete it, and the one before is used"
        ) from None


def _runs_on_launcher(
    method: Callable[Concatenate[CheckpointManager, P], T],
) -> Callable[Concatenate[CheckpointManager, P], T]:
    """Run a method where the model folder is. Its arguments must be positional, and they and its result JSON."""
    _LAUNCHER_METHODS[method.__name__] = method

    @functools.wraps(method)
    def wherever_the_folder_is(manager: CheckpointManager, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if manager.remote_files is None:
            return method(manager, *args, **kwargs)
        return cast("T", manager.remote_files.call_checkpoint_manager(manager.folder.path, method.__name__, args))

    return wherever_the_folder_is


def run_for_worker(model: Path, method: str, arguments: Sequence[Any]) -> Any:
    """Do a worker's `CallCheckpointManager`. The launcher calls this on a background thread."""
    return _LAUNCHER_METHODS[method](CheckpointManager(ModelFolder(model), None), *arguments)


class CheckpointManager:
    """Saves, finds and holds a model's checkpoints for an action, on the worker's main thread or a save's."""

    def __init__(self, folder: ModelFolder, remote_files: RemoteFiles | None) -> None:
        self.folder, self.remote_files = folder, remote_files
        self._index = CheckpointIndex(folder)

    def local_path(self, name: str) -> Path:
        """Return a path at which this process can read a checkpoint."""
        if self.remote_files:
            self.remote_files.fetch(self.folder.path / name)
        return self.folder.path / name

    def forget_copy(self, name: str) -> None:
        if self.remote_files:
            shutil.rmtree(self.folder.path / name, ignore_errors=True)

    @contextmanager
    def saving(self, step: int, best: Score | None, keep: int) -> Iterator[Path]:
        """Give a folder to fill, which becomes the latest checkpoint, and with a score perhaps the best."""
        draft, recent = self._new_draft(), self._index.recent
        try:
            store = RemoteCheckpoints(recent.path, self.remote_files) if self.remote_files else recent
            with store.filling(self.folder.path / draft) as path:
                yield path
                record_checksums(path)
            if best:  # Before the commit, since the checkpoint's progress records this best.
                self.offer_best(draft, step, asdict(best))
            self._commit(draft, step, keep)
        finally:
            self.remove(draft)

    @_runs_on_launcher
    def _new_draft(self) -> str:
        return self._name_of(self._index.recent.draft(os.urandom(6).hex()))

    @_runs_on_launcher
    def _commit(self, draft: str, step: int, keep: int) -> None:
        self._index.recent.commit(self.folder.path / draft, "folder", step, keep=keep)

    @_runs_on_launcher
    def offer_best(self, name: str, step: int, score: dict[str, Any]) -> None:
        self._index.offer_best(self.folder.path / name, step, Score(**score))

    @_runs_on_launcher
    def discard_drafts(self) -> None:
        self._index.recent.discard_drafts()

    @_runs_on_launcher
    def latest(self) -> dict[str, Any] | None:
        found = self._index.recent.latest_intact("folder")
        return {"name": self._name_of(found.path), "serial": found.serial, "step": found.step} if found else None

    @_runs_on_launcher
    def configuration_of(self, name: str | None) -> Any:
        """Return the configuration in the checkpoint that a `--checkpoint` names, or None if there is none to read.

        An action that needs the checkpoint raises the error when it loads it.
        """
        try:
            return read_progress(self._index.find(name, checks=False)).get("configuration")
        except UsageError:
            return None

    @_runs_on_launcher
    def new_holding(self) -> str:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        return os.path.basename(tempfile.mkdtemp(prefix=".held-", dir=self.folder.path))

    @_runs_on_launcher
    def remove(self, name: str) -> None:
        shutil.rmtree(self.folder.path / name, ignore_errors=True)

    @_runs_on_launcher
    def hold_named(self, name: str | None, held: str) -> str:
        """Hold the checkpoint that a `--checkpoint` names."""
        return self._hold(lambda: self._index.find(name), held)[0]

    @_runs_on_launcher
    def hold_elsewhere(self, run: str, held: str) -> list[str]:
        """Hold the checkpoint that an `--init-from` names, and also tell where it came from."""
        return self._hold(lambda: self._index.find_elsewhere(run), held)

    @_runs_on_launcher
    def hold_newer(self, serial: int, held: str) -> dict[str, int]:
        """Hold the checkpoints after this one, and return the serial number of each by its name."""
        names = {
            f"{held}/{one.path.name}": one for one in self._index.recent.committed("folder") if one.serial > serial
        }
        return {name: one.serial for name, one in names.items() if hold(one.path, self.folder.path / name)}

    @_runs_on_launcher
    def is_training(self) -> bool:
        return self.folder.is_training()

    @_runs_on_launcher
    def has_been_trained(self) -> bool:
        return self.folder.has_been_trained()

    @_runs_on_launcher
    def unused_trace(self) -> str:
        paths = (self.folder.traces / f"trace-{number:03}.json" for number in count())
        return self._name_of(next(path for path in paths if not path.exists()))

    def _hold(self, find: Callable[[], Path], held: str) -> list[str]:
        """Hard-link the checkpoint that `find` gives into `held`. If rotation deletes it first, call `find` again."""
        attempts = ((f"{held}/{number}", find()) for number in count())
        return next([name, str(source)] for name, source in attempts if hold(source, self.folder.path / name))

    def _name_of(self, path: Path) -> str:
        return str(path.relative_to(self.folder.path))
