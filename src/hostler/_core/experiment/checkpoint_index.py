"""A model folder's checkpoints: finding one by name, keeping the best, and protecting one from rotation."""

from __future__ import annotations

import fcntl
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.experiment.settings import EffectiveSettings
from hostler._core.store.checkpoints import Checkpoint, Checkpoints
from hostler._core.store.files import link_tree, shown_path
from hostler._core.store.folder import Folder
from hostler._core.store.layout import EXPERIMENT_PROGRESS
from hostler._core.store.lock import flock

PROGRESS = EXPERIMENT_PROGRESS
_SCORE = "score.json"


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
