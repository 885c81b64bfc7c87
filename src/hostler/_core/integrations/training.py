"""What the hooks of Trainer, Lightning and Keras share: when to stop, and which checkpoint to trust."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.errors import UsageError
from hostler._core.files.paths import original_of
from hostler._core.integrations import identity
from hostler._core.integrations.hooking import guarded, is_called_from, say
from hostler._core.protocol.events import INITIAL_STATE_KEY
from hostler._core.store.checkpoints import sync_shared
from hostler._core.store.files import shown_path
from hostler._core.store.folder import Folder
from hostler._core.store.initial import LibraryCheckpoint, read_library_checkpoint
from hostler._core.store.integrity import damage, fingerprint_of
from hostler._core.store.layout import LIBRARY_CHECKPOINTS
from hostler._core.worker import saving

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

_MOST_TRAININGS = 10  # How many a process saves. Some code calls `fit` for each of thousands of batches.
_SEARCH_PACKAGES = ("optuna.", "keras_tuner.", "ray.tune.", "hyperopt.", "sklearn.")

_begun = 0
_active: Training | None = None
_said: set[str] = set()


@dataclass(frozen=True)
class Group:
    """The processes that train one model together. `total` sums a number over them, and so waits for all."""

    rank: int = 0
    size: int = 1
    total: Callable[[int], int] = int

    def all(self, is_true: bool) -> bool:
        return self.total(int(not is_true)) == 0

    def from_chief(self, number: int) -> int:
        return self.total(number if self.rank == 0 else 0)


def torch_group(device: Any) -> Group:
    """Return PyTorch's default process group, which must exist."""
    torch = sys.modules["torch"]

    def total(number: int) -> int:
        tensor = torch.tensor([number], dtype=torch.int64, device=device)
        torch.distributed.all_reduce(tensor)
        return int(tensor.item())

    return Group(torch.distributed.get_rank(), torch.distributed.get_world_size(), total)


class Training:
    """One call of `train` or `fit`, in each rank. It is a context manager around that call.

    All ranks must call `begin`, `save`, `adopt` and `stop` together, and `should_stop` equally often.
    """

    def __init__(self, runtime: ManagedRuntime, library: str, saves_when: str) -> None:
        self._runtime, self._library, self._saves_when = runtime, library, saves_when
        self.group = Group()
        self.is_resumable = False  # A later attempt would use its checkpoints.
        self.saved_step: int | None = None
        self.is_from_other_run = False  # It begins from the checkpoint of `--init-from`.
        self.write_note: Callable[[], str] = str  # Its text is kept with each checkpoint.
        self.resumed_note = ""
        self._saves_at_stop, self._saves = False, 0
        self._key, self._variables = "", 0
        self._checkpoint: LibraryCheckpoint | None = None
        self._last: LibraryCheckpoint | None = None
        self._poll: Callable[[], bool] | None = None
        self._polling = ExitStack()

    def __enter__(self) -> Training:
        global _active
        _active = self
        return self

    def __exit__(self, *error: Any) -> None:
        global _active
        _active = None
        if error[0] is None and self.is_resumable:
            with guarded(f"{self._library}: keeping track of checkpoints"):
                self._keep(has_ended=True)
        self._polling.__exit__(*error)

    def begin(self, group: Group, describe: Callable[[], object], names_checkpoint: bool) -> Path | None:
        """Say what is hooked, and return the checkpoint to resume from. `describe` gives the model and its settings."""
        global _begun
        _begun += 1
        self.group, key = group, 0
        with guarded(f"{self._library}: telling this training from others"):
            description = (describe(), self._runtime.rank_info.rank)
            moves = Folder(self._runtime.run_dir(), "").moves()
            key = identity.training_key(description, moves, by_command_line=self._runtime.is_subprocess)
            self._variables = identity.variables_digest(moves)
        key = group.from_chief(key)
        self._key = f"{self._library.lower()}-{key:012x}"
        if not group.all(not self._code_saves() and not self._runtime.saved().latest()):
            leave_alone(self._runtime, self._library, "your code saves its own checkpoints", group.rank == 0)
        elif not key or _begun > _MOST_TRAININGS:
            self._say(f"recording metrics; only the first {_MOST_TRAININGS} trainings are saved" if key else "")
        elif names_checkpoint:
            self._saves_at_stop = True
            self._say("recording metrics, and saving at a stop; your code names the checkpoint to resume from")
            self._keep()
        elif not group.all(self._is_the_only_one()):
            self._say("recording metrics; it starts from the beginning, since it cannot be told from another training")
        else:
            return self._resume()
        return None

    def start_polling(self) -> None:
        """Stop interrupting the code at a stop: from now on the training must ask `should_stop`."""
        self._poll = self._polling.enter_context(self._runtime.polling())

    def should_stop(self) -> bool:
        return self._poll is not None and "should_stop" not in self._runtime.uses and self._poll()

    def stop(self, step: int, write: Callable[[Path], Path]) -> None:
        """Save, unless that has been done or the trial is pruned. The caller then raises."""
        if self._saves_at_stop and step and not self._runtime.is_stopped_for_good():
            if step != self.saved_step:
                self.save(step, write)
            if step == self.saved_step and self._checkpoint:
                self._say(f"stopped at step {step}, which is saved in {shown_path(self._path_of(self._checkpoint))}")

    def rate_factors(self, built: Sequence[float]) -> list[float]:
        """Keep the learning rates that the code has built. Return by how much to scale each that is then loaded.

        After `--init-from` they may differ from the other run's, and a sweep of them would else change nothing.
        """
        self.write_note = lambda: json.dumps(list(built))
        theirs = json.loads(self.resumed_note) if self.is_from_other_run and self.resumed_note else built
        factors = [new / old if old else 1.0 for old, new in zip(theirs, built, strict=True)]
        if any(factor != 1 for factor in factors):
            self._say(f"the learning rate changes from {_numbers(theirs)} to {_numbers(built)}")
        return factors

    def save(self, step: int, write: Callable[[Path], Path], is_last: bool = False) -> None:
        """Have each rank `write` into a new folder of ours. If all succeed, resume from the folder that it returns.

        The training's last checkpoint is only kept for `--init-from`.
        """
        if not self.group.all(not self._code_saves()):
            return
        # A step may repeat, and the checkpoint before must stay complete until this one is.
        self._saves += 1
        folder = draft = self._folder() / f"step-{step}-{self._runtime.rank_info.restarts}.{self._saves}"
        is_written = False
        with guarded(f"{self._library}: saving a checkpoint"), saving.timed(self._runtime):
            folder.mkdir(parents=True, exist_ok=True)
            folder = write(folder)
            sync_shared(folder)
            is_written = True
        if is_last:
            self.note_last(step, folder, is_written)
        elif not self.adopt(step, folder, is_written) and self.group.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)

    def adopt(self, step: int, folder: Path, is_written: bool = True) -> bool:
        """Resume from this folder from now on, if all ranks have written their parts. Return whether they have."""
        is_kept = False
        if self.group.all(is_written) and self.group.rank == 0:
            with guarded(f"{self._library}: keeping track of checkpoints"):
                self._checkpoint = self._record_of(step, folder)
                self._keep()
                self._runtime.report_checkpoint(step)
                is_kept = True
                for older in self._folder().glob("step-*"):
                    if not folder.absolute().is_relative_to(older):
                        shutil.rmtree(older, ignore_errors=True)
        if not self.group.from_chief(is_kept):  # Also, no rank leaves before the chief is done.
            return False
        self.saved_step = step
        return True

    def note_last(self, step: int, folder: Path, is_written: bool = True) -> None:
        """Record the checkpoint of the very last step. A restart does not use it, but another run may go on from it."""
        if self.group.all(is_written) and self.group.rank == 0:
            with guarded(f"{self._library}: keeping track of checkpoints"):
                self._last = self._record_of(step, folder)
                self._keep()

    def _record_of(self, step: int, folder: Path) -> LibraryCheckpoint:
        path, run_dir = Path(original_of(str(folder.absolute()))), self._runtime.run_dir()
        name = str(path.relative_to(run_dir) if path.is_relative_to(run_dir) else path)
        return {"path": name, "step": step, "fingerprint": fingerprint_of(folder), "note": self.write_note()}

    def _code_saves(self) -> bool:
        return not self._runtime.uses.isdisjoint(("restore", "checkpoint"))

    def _is_the_only_one(self) -> bool:
        """Tell whether every attempt so far has begun at most one training with this key, in all its processes."""
        if self.group.rank != 0:
            return True
        twice = f"{self._key}-twice"
        with guarded(f"{self._library}: keeping track of checkpoints"):
            self._folder().mkdir(parents=True, exist_ok=True)
            try:
                (self._folder() / f".begun.{self._runtime.rank_info.restarts}").touch(exist_ok=False)
            except FileExistsError:
                self._runtime.keep_state(twice, True)
                return False
            return not self._runtime.earlier_state(twice)
        return False

    def _resume(self) -> Path | None:
        self.is_resumable = self._saves_at_stop = True
        earlier = self._runtime.earlier_state(self._key) or {}
        checkpoint: LibraryCheckpoint | None = earlier.get("checkpoint")
        hooked, found = f"recording metrics, and saving {self._saves_when}", None
        if not checkpoint and (initial := self._initial_checkpoint()):
            self.saved_step, self.resumed_note, found = initial["step"], initial["note"], self._path_of(initial)
            self.is_from_other_run = True
            self._say(f"{hooked}; it goes on from step {self.saved_step}, by --init-from, with that run's optimizer")
        elif not checkpoint:
            again = "; it starts over, since this training has no checkpoint yet"
            self._say(hooked + again if self._runtime.rank_info.restarts else hooked)
        # The code may skip a training that has ended, so this may be a later one with the same key.
        elif earlier["has_ended"] and not self.group.from_chief(earlier["variables"] == self._variables):
            self._say(f"{hooked}; it starts over, since it may not be the training that ended in an earlier attempt")
        elif not self.group.all(self._is_intact(checkpoint)):
            self._say(f"{hooked}; it starts over, since {_shown(self._path_of(checkpoint))} is gone or has changed")
        else:
            self._checkpoint, self.saved_step, found = checkpoint, checkpoint["step"], self._path_of(checkpoint)
            self.resumed_note = checkpoint["note"]
            self._say(f"{hooked}; it resumes from step {self.saved_step}, in {_shown(found)}")
        self._keep(has_ended=bool(found and earlier.get("has_ended")))
        return found

    def _initial_checkpoint(self) -> LibraryCheckpoint | None:
        """Return the checkpoint of `--init-from` if it is this library's, and this is the run's first training."""
        if self._runtime.initial is None:
            return None
        initial, library, found = self._runtime.initial, self._library.lower(), None
        with guarded(f"{self._library}: reading the checkpoint of --init-from"), suppress(FileExistsError):
            if f"{library}.json" in initial.names() and self._runtime.earlier_state(INITIAL_STATE_KEY) in (
                None,
                self._key,
            ):
                if self.group.rank == 0:
                    (self._folder().parent / f".initial.{self._runtime.rank_info.restarts}").touch(exist_ok=False)
                if self._runtime.remote_files:
                    self._runtime.remote_files.fetch(initial.path / f"{library}.json")
                    self._runtime.remote_files.fetch(initial.path / library)
                found = read_library_checkpoint(initial, library)
        if not self.group.all(found is not None):
            return None
        assert found
        if not self.group.all(self._is_intact(found)):
            raise UsageError("the checkpoint of --init-from has changed since its run saved it; name another")
        if self.group.rank == 0:
            self._runtime.keep_state(INITIAL_STATE_KEY, self._key)
        return found

    def _is_intact(self, checkpoint: LibraryCheckpoint) -> bool:
        path = self._path_of(checkpoint)
        with guarded(f"{self._library}: reading the last checkpoint"):
            if self._runtime.remote_files and not os.path.isabs(checkpoint["path"]):
                self._runtime.remote_files.fetch(path)
            return damage(path, checkpoint["fingerprint"]) is None
        return False

    def _keep(self, has_ended: bool = False) -> None:
        if self.group.rank == 0:
            state = {"checkpoint": self._checkpoint, "has_ended": has_ended, "variables": self._variables}
            self._runtime.keep_state(self._key, {**state, "last": self._last})

    def _folder(self) -> Path:
        return self._runtime.run_dir() / LIBRARY_CHECKPOINTS / self._key

    def _path_of(self, checkpoint: LibraryCheckpoint) -> Path:
        return self._runtime.run_dir() / checkpoint["path"]

    def _say(self, text: str) -> None:
        if text and self.group.rank == 0:
            _say_once(f"{self._library}: {text}")


def obstacle() -> str | None:
    """Return why no training that begins here can be stopped, saved or resumed, whatever its library."""
    if _active:
        return "inside another training"
    if threading.current_thread() is not threading.main_thread():
        return "outside the main thread"
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        return "in a process that multiprocessing started"
    if is_called_from(*_SEARCH_PACKAGES):
        return "in another library's search"
    return None


def capture_only(library: str, where: str, is_chief: bool) -> None:
    """Say that a training is not managed."""
    if is_chief:
        _say_once(f"{library}: recording metrics; Hostler does not save or resume {where}")


def leave_alone(runtime: ManagedRuntime, library: str, why: str, is_chief: bool) -> None:
    """Say that the code saves and resumes by itself, and keep the launcher from saying that it starts over."""
    if is_chief and _say_once(f"{library}: recording metrics; {why}"):
        runtime.keep_state(library.lower(), {"checkpoint": None})


def has_own_sigterm_handler() -> bool:
    handler = signal.getsignal(signal.SIGTERM)
    return callable(handler) and not str(getattr(handler, "__module__", "")).startswith("hostler.")


def _numbers(values: Sequence[float]) -> str:
    return ", ".join(f"{value:g}" for value in values)


def _say_once(text: str) -> bool:
    if text in _said:
        return False
    _said.add(text)
    say(text)
    return True


def _shown(path: Path) -> str:
    """Return a path as the user knows it, also from within a working copy."""
    relative = os.path.relpath(original_of(str(path)), original_of(os.getcwd()))
    return str(path) if relative.startswith("..") else relative
