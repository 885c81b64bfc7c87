"""The interface behind `hostler.log` and its like, and what `hostler.context` returns."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from hostler._core.store.checkpoints import Checkpoint, Checkpoints, Kind
from hostler._core.sync.remote_files import RemoteFiles
from hostler._core.worker import background


@dataclass(frozen=True)
class RankInfo:
    """One process's rank, role and device in its run."""

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    role: str = "worker"
    device: str = "cpu"
    restarts: int = 0
    seed: int | None = None

    @property
    def is_chief(self) -> bool:
        return self.rank == 0


class Runtime(Protocol):
    """Where a process's metrics and checkpoints go: a `ManagedRuntime` under a launcher, else a `StandaloneRuntime`."""

    rank_info: RankInfo
    strategy: Any
    keep_checkpoints: int
    remote_files: RemoteFiles | None  # Set on a host that does not see the run's folder.

    def run_dir(self) -> Path: ...

    def saved(self) -> Checkpoints | None:
        """Return the checkpoints to read, without making a folder for them."""

    def initial_checkpoint(self, kind: Kind | None) -> Checkpoint | None:
        """Return the checkpoint that `--init-from` gave. The caller is about to use it."""

    def state_to_restore(self) -> Path | None: ...

    def note_checkpoint_call(self) -> None:
        """Learn that the code has called `checkpoint`. Only on the chief does `save_state` follow."""

    def wait_for_all_ranks(self, digest: str) -> None:
        """Return when all ranks are about to save the sharded tensors that this describes, or raise `UsageError`."""

    def save_state(self, step: int | None, is_best: bool) -> AbstractContextManager[Path]:
        """Give a folder to write a state in."""

    def save_folder(self, step: int | None) -> AbstractContextManager[Path]: ...

    def report_checkpoint(self, step: int | None) -> None:
        """Record that a checkpoint is complete, if it was saved otherwise than through the methods above."""

    def report_background_save(self, has_ended: bool) -> None:
        """Record that one begins or ends, so that a process that exits in between does not count as successful."""

    def report_saving(self, seconds: float) -> None:
        """Record how long the code has waited for a save."""

    def log(self, step: int | None, values: dict[str, Any]) -> None: ...

    def should_stop(self) -> bool: ...


@dataclass(frozen=True)
class Context(RankInfo):
    """This process's rank, role, device, strategy and run folder."""

    _runtime: Runtime = field(kw_only=True, repr=False, compare=False)

    @property
    def strategy(self) -> Any:
        """The `tf.distribute.Strategy`, the process group, the mesh, or None."""
        return self._runtime.strategy

    @property
    def run_dir(self) -> Path:
        return self._runtime.run_dir()

    @property
    def latest_checkpoint(self) -> Path | None:
        """The last committed `checkpoint_folder`; failing that, the folder of the last `checkpoint`."""
        background.finish()
        saved = self._runtime.saved()
        latest = saved and (saved.latest_intact("folder") or saved.latest_intact())
        latest = latest or self._runtime.initial_checkpoint("folder") or self._runtime.initial_checkpoint(None)
        return latest.path if latest else None
