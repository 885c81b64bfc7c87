"""The runtime of a worker that a launcher started, and of that worker's own subprocesses."""

from __future__ import annotations

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hostler._core.files.installing import note_training
from hostler._core.job.values import scores_in, to_json
from hostler._core.protocol import messages
from hostler._core.protocol.messages import INITIAL_STATE_KEY, WANDB_KEY_PREFIX
from hostler._core.store.checkpoints import Checkpoint, Checkpoints, Kind, serial_of
from hostler._core.store.integrity import ChecksummedFile
from hostler._core.store.renaming import pinned, wait_for_folder
from hostler._core.sync.remote_files import RemoteCheckpoints, RemoteFiles
from hostler._core.worker import sigterm
from hostler._core.worker.connection import WorkerConnection, connect
from hostler._core.worker.control_file import ControlFile
from hostler._core.worker.runtime import RankInfo

if TYPE_CHECKING:
    from hostler._core.protocol.events import MetricsDetails, RestoredEvent, SavedEvent, StageEvent
    from hostler._core.protocol.specs import RuntimeSpec

WORKER_VARIABLE = "HOSTLER_WORKER"

is_muted = False  # The code is doing something for the second time, and its metrics are dropped.
at_first_progress: list[Callable[[], None]] = []  # Each is called once, when the code has shown that it trains.


def note_progress() -> None:
    while at_first_progress:
        at_first_progress.pop()()


class ManagedRuntime:
    """The `Runtime` that reports to a launcher. The functions in `worker/api.py` call it, on the user's threads.

    A subprocess that cannot reach the agent has no connection and no control file. The hooks in `integrations/` use
    the methods from `capture` on.
    """

    def __init__(
        self,
        spec: RuntimeSpec,
        connection: WorkerConnection | None,
        control: ControlFile | None,
        is_subprocess: bool = False,
    ) -> None:
        self.rank_info = RankInfo(**spec["rank_info"])
        self.is_subprocess, self.is_trial = is_subprocess, spec["is_trial"]
        self.uses: set[Literal["restore", "checkpoint", "should_stop"]] = set()  # What the code has called so far.
        self._is_nested = False  # It is one of the ranks of a launcher that the worker is, such as torchrun.
        if is_subprocess and spec["is_program"] and (nested := _nested_rank_info(self.rank_info)):
            self.rank_info, self._is_nested = nested, True
        self.metrics_sent, self.resume_args = 0, spec["resume_args"]
        self.strategy: Any = None
        self.keep_checkpoints = spec["keep_checkpoints"]
        self.save_period = spec["save_steps"], spec["save_seconds"]
        self.has_reported = False  # Starting the worker again cold would now repeat something.
        self._spec, self._connection, self._control_file = spec, connection, control
        self.remote_files: RemoteFiles | None = None
        self._checkpoints = Checkpoints(self.run_dir() / "checkpoints")
        if connection and spec["scratch_folder"]:
            self.remote_files = RemoteFiles(connection, Path(spec["scratch_folder"]))
            self._checkpoints = RemoteCheckpoints(self._checkpoints.path, self.remote_files)
        self.initial: Checkpoints | None = None  # Those of `--init-from`.
        if spec["initial_run_dir"]:
            self.initial = dataclasses.replace(
                self._checkpoints, path=Path(spec["initial_run_dir"], "checkpoints")
            ).initial
        self._pid = os.getpid()
        self._stop_calls = 0
        self._starting_state = Path(spec["starting_state"]) if spec["starting_state"] else None
        self._has_saved_or_restored = self._has_saved = False

    def export(self) -> str:
        """Return the value of `WORKER_VARIABLE`, from which a subprocess builds its own runtime."""
        return json.dumps({**self._spec, "pid": self._pid})

    @classmethod
    def in_subprocess(cls, exported: str) -> ManagedRuntime:
        """Connect to the agent, which sends a control file for this process."""
        spec: RuntimeSpec = json.loads(exported)
        if spec["ignores_sigterm"]:
            sigterm.protect_children()
        if connected := connect(spec["agent_address"]):
            return cls(spec, WorkerConnection(connected[0], spec["agent_address"]), connected[1], is_subprocess=True)
        return cls(spec, None, None, is_subprocess=True)

    @property
    def _control(self) -> ControlFile | None:
        if self._control_file and self._connection and not self._control_file.is_open():
            self._control_file = self._connection.new_control_file()
            if self._control_file and "should_stop" in self.uses and self._pid == os.getpid():
                self._control_file.set_polling(True)
        return self._control_file

    @property
    def is_in_own_process(self) -> bool:
        """Tell whether this is the process that made the runtime, and no fork of it."""
        return self._pid == os.getpid()

    @property
    def _nested_rank(self) -> int | None:
        """The rank of a process that a launcher or the code has started. Its metrics must not pass for the chief's."""
        if not self.is_subprocess or self._is_nested:
            return self.rank_info.rank if self._is_nested else None
        own = {"RANK": self.rank_info.rank, "LOCAL_RANK": self.rank_info.local_rank}
        ahead = [int(text) - number for name, number in own.items() if (text := os.environ.get(name, "")).isdecimal()]
        return self.rank_info.rank + max([0, *ahead])

    def run_dir(self) -> Path:
        return Path(self._spec["run_dir"])

    def saved(self) -> Checkpoints:
        return self._checkpoints

    def initial_checkpoint(self, kind: Kind | None) -> Checkpoint | None:
        if found := self.initial and self.initial.latest_intact(kind):
            self.keep_state(INITIAL_STATE_KEY, "code")
        return found or None

    def state_to_restore(self) -> Path | None:
        self.uses.add("restore")
        if own := self._own_state():
            self.report_restored(own.step)
            return own.path
        initial = self.initial_checkpoint("state")
        return initial.path if initial else None

    def _own_state(self) -> Checkpoint | None:
        if self._has_saved_or_restored:
            return self._checkpoints.latest_intact("state")
        # A slow rank must begin from the same state as the chief, who may have saved again since.
        self._has_saved_or_restored = True
        if self._starting_state:
            first = self._checkpoints.latest_intact("state", up_to=serial_of(self._starting_state))
            first = first or self._checkpoints.latest_intact("state")  # A lone worker's subprocess may come that late.
            self._starting_state = first.path if first else None
            return first
        return None

    def note_checkpoint_call(self) -> None:
        self.uses.add("checkpoint")
        self._has_saved_or_restored = self._has_saved = self.has_reported = True

    def wait_for_all_ranks(self, digest: str) -> None:
        if self._connection:
            own = self.rank_info
            self._connection.ask(messages.BeginShardedSave(is_chief=own.is_chief, ranks=own.world_size, digest=digest))

    @contextmanager
    def save_state(self, step: int | None, is_best: bool) -> Iterator[ChecksummedFile]:
        # A slow rank may not have restored the starting state yet.
        spare = [self._starting_state] if self._starting_state and self.rank_info.world_size > 1 else []
        with nullcontext(self.run_dir()) if self._spec["scratch_folder"] else pinned(self.run_dir()) as run_dir:
            store = dataclasses.replace(self._checkpoints, path=run_dir / "checkpoints")
            spare = [store.path / each.name for each in spare]
            with store.writing_state(step, is_best=is_best, keep=self.keep_checkpoints, spare=spare) as file:
                yield file
        self.report_checkpoint(step)

    @contextmanager
    def save_folder(self, step: int | None) -> Iterator[Path]:
        self.uses.add("checkpoint")
        if self._connection is None or self._is_nested or (self.is_subprocess and not self._spec["is_program"]):
            raise RuntimeError("call hostler.checkpoint_folder in the worker itself, not in its subprocess")
        self._has_saved = self.has_reported = True
        self._wait_for_folder()
        from hostler._core.worker import saving

        is_ruined = saving.is_ruined()
        draft = self._checkpoints.path / self._connection.ask(messages.EnterCheckpointFolder(step=step))
        try:
            with self._checkpoints.filling(draft) as path:
                yield path
                self._wait_for_folder()
        except BaseException:
            self._connection.send(messages.AbandonCheckpointFolder())
            raise
        self._connection.ask(messages.LeaveCheckpointFolder(is_ruined=is_ruined))

    def log(self, step: int | None, values: dict[str, Any]) -> None:
        if self._connection is None:
            warnings.warn("hostler.log is not recorded from this subprocess, which cannot reach Hostler", stacklevel=3)
        self._send_metrics(step, values, None)

    def should_stop(self) -> bool:
        if (control := self._control) is None:
            return False
        # Helpers of the worker's code, such as a data loader's, may ask at any rate, and so are not counted.
        if self._pid != os.getpid() or (self.is_subprocess and not self._spec["is_program"]):
            return control.should_stop(None)
        if "should_stop" not in self.uses:
            self.uses.add("should_stop")
            control.set_polling(True)
            if self._spec["ignores_sigterm"]:
                sigterm.ignore_unless_handled()
        return self._poll(control)

    def capture(self, step: int | None, values: dict[str, Any], details: MetricsDetails | None = None) -> None:
        """Record numbers that the code gave to another library."""
        self._send_metrics(step, values, {"source": "captured", **(details or {})})

    def mark_curves(self, event: StageEvent | SavedEvent | RestoredEvent) -> None:
        """Record an event between the chief's metrics. On other ranks it does nothing."""
        if self.rank_info.is_chief and not self._nested_rank:
            self.send(messages.MarkCurves(event=event))

    def report_restored(self, step: int | None) -> None:
        if not self._has_saved:  # Later it is this attempt's own checkpoint.
            self.mark_curves({"event": "restored", "file": None, "step": step})

    def send(self, message: messages.WorkerToLauncher) -> None:
        if self._connection:
            self._connection.send(message)

    def report_script_result(self, value: Any) -> None:
        """Give a script a result, as a function has: the value that its `main` returned to a library such as Hydra."""
        if self._connection and self.rank_info.is_chief:
            self._connection.send(messages.ScriptReturned(value=to_json(value), scores=scores_in(value)))

    @contextmanager
    def polling(self) -> Iterator[Callable[[], bool]]:
        """Give a training loop a `should_stop` of its own, which all ranks must call equally often, on the main thread.

        Within the block a stop interrupts nothing. If the block ends normally after a stop has come,
        this raises `KeyboardInterrupt`, as the stop would have done outside it.
        """
        if self._control is None or self._connection is None:
            yield lambda: False
            return
        self._control.set_polling(True)
        try:
            with sigterm.ignoring() if self._spec["ignores_sigterm"] else nullcontext():
                yield lambda: self._poll(self._control)
        finally:
            self._control.set_polling("should_stop" in self.uses)
            has_missed_a_stop = "should_stop" not in self.uses and self._control.should_stop(None)
            if has_missed_a_stop and self.is_subprocess:
                self._connection.send(messages.StoppedPolling())
        if has_missed_a_stop:
            raise KeyboardInterrupt

    def is_stopped_for_good(self) -> bool:
        """After `should_stop` was true: tell whether the trial was pruned, so that there is no need to save."""
        return self._control is not None and self._control.is_final()

    def earlier_state(self, key: str) -> Any:
        """Return what `keep_state` was last given for this key in an earlier attempt of this run, or None."""
        return self._spec["integration_states"].get(key)

    def earlier_states(self) -> Mapping[str, Any]:
        return self._spec["integration_states"]

    def keep_state(self, key: str, state: Any) -> None:
        """Write a small JSON value into the run's events, and wait until it is there."""
        self.has_reported |= not key.startswith(WANDB_KEY_PREFIX)  # After `wandb.init` alone it may still start cold.
        if self._connection:
            self._connection.ask(messages.KeepIntegrationState(key=key, state=state))

    def report_background_save(self, has_ended: bool) -> None:
        if self._connection and self._pid == os.getpid() and not self.is_subprocess:
            self._connection.send(messages.BackgroundSave(has_ended=has_ended))

    def report_saving(self, seconds: float) -> None:
        if self._connection and self.rank_info.is_chief:
            self._connection.send(messages.WaitedForSave(seconds=seconds))

    def report_checkpoint(self, step: int | None) -> None:
        if self._connection:
            self._connection.send(messages.CheckpointSaved(step=step))

    def _wait_for_folder(self) -> None:
        if not self._spec["scratch_folder"]:
            wait_for_folder(self.run_dir())

    def _poll(self, control: ControlFile | None) -> bool:
        self._stop_calls += 1
        return control is not None and control.should_stop(self._stop_calls)

    def _send_metrics(self, step: int | None, values: dict[str, Any], details: MetricsDetails | None) -> None:
        if is_muted:
            return
        self.has_reported = True
        note_training()
        self.metrics_sent += 1
        message = messages.LogMetrics(step=step, values=values, details=details, nested_rank=self._nested_rank)
        if at_first_progress:
            note_progress()
        if self._connection and self._spec["awaits_pruner"] and self._pid == os.getpid():
            self._connection.ask(message)  # Waiting for the pruner makes a trial end at the same step every time.
        elif self._connection:
            self._connection.send(message)


def _nested_rank_info(workers: RankInfo) -> RankInfo | None:
    """Return this process's rank if a launcher within the worker has given it another than the worker's."""
    try:
        rank, local_rank, size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    except (KeyError, ValueError):
        return None
    if (rank, size) == (workers.rank, workers.world_size):
        return None
    device = workers.device if workers.device == "cpu" else f"cuda:{local_rank}"
    return dataclasses.replace(workers, rank=rank, local_rank=local_rank, world_size=size, device=device)
