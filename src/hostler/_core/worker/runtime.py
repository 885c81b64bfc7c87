"""The interface behind `hostler.log` and its like, and what `hostler.context` returns."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from hostler._core.store.checkpoints import Checkpoint, Checkpoints, Kind
from hostler._core.store.integrity import ChecksummedFile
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
        """Whether this is rank 0, whose metrics, checkpoints and result count as the run's."""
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
        """Record that the code has called `checkpoint`. Only on the chief does `save_state` follow."""

    def wait_for_all_ranks(self, digest: str) -> None:
        """Return when all ranks are about to save the sharded tensors that this describes, or raise `UsageError`."""

    def save_state(self, step: int | None, is_best: bool) -> AbstractContextManager[ChecksummedFile]:
        """Give a file to write a state in."""

    def save_folder(self, step: int | None) -> AbstractContextManager[Path]: ...

    def report_checkpoint(self, step: int | None) -> None:
        """Record that a checkpoint is complete, if it was saved otherwise than through the methods above."""

    def report_restored(self, step: int | None) -> None:
        """Record that the code is given the checkpoint of this step, so that curves can drop what came after it."""

    def report_background_save(self, has_ended: bool) -> None:
        """Record that a background save begins or ends. A process that exits in between has not succeeded."""

    def report_saving(self, seconds: float) -> None:
        """Record how long the code has waited for a save."""

    def log(self, step: int | None, values: dict[str, Any]) -> None: ...

    def should_stop(self) -> bool: ...


@dataclass(frozen=True)
class Context(RankInfo):
    """This process's rank, role, device, strategy and run folder. `hostler.context()` returns it.

    Attributes:
        rank, local_rank: This process's number in the run, and on its host. Both count from 0.
        world_size: How many processes the run has.
        role: "worker", or under some strategies another task type, such as "chief" or "ps".
        device: The device to compute on, such as "cpu" or "cuda:0".
        restarts: How many attempts came before this one.
        seed: The value of `--seed`, or None.

    Example:
        >>> context = hostler.context()
        >>> list(range(4))[context.rank :: context.world_size]  # This worker's share.
        [0, 1, 2, 3]
    """

    _runtime: Runtime = field(kw_only=True, repr=False, compare=False)

    @property
    def strategy(self) -> Any:
        """The `tf.distribute.Strategy`, the process group, the mesh, or None."""
        return self._runtime.strategy

    @property
    def run_dir(self) -> Path:
        """The run's folder, for files of your own. Without a launcher, reading this makes the folder."""
        return self._runtime.run_dir()

    @property
    def latest_checkpoint(self) -> Path | None:
        """The path of the last intact `checkpoint_folder`, else of the last `checkpoint`'s folder, else None."""
        background.finish()
        saved = self._runtime.saved()
        latest = saved and (saved.latest_intact("folder") or saved.latest_intact())
        if latest:
            self._runtime.report_restored(latest.step)
        latest = latest or self._runtime.initial_checkpoint("folder") or self._runtime.initial_checkpoint(None)
        return latest.path if latest else None
