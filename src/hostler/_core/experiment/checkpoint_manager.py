"""All that an action asks of its model folder's checkpoints, from any host.

Checkpoints and drafts are named by their path within the model folder. On a host that does not see the folder, each
method marked `@_runs_on_launcher` is run by the launcher, and files are uploaded and downloaded.
"""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from hostler._core.errors import UsageError
from hostler._core.experiment.checkpoint_index import CheckpointIndex, Score, hold, read_progress
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.store.integrity import record_checksums
from hostler._core.sync.remote_files import RemoteCheckpoints, RemoteFiles

P = ParamSpec("P")
T = TypeVar("T")

_LAUNCHER_METHODS: dict[str, Callable[..., Any]] = {}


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
