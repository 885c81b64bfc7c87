"""What the hooks of Trainer, Lightning and Keras share: when to stop, and which checkpoint to trust."""

from __future__ import annotations

import fnmatch
import glob
import json
import os
import pickle
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.errors import UsageError
from hostler._core.files.fingerprints import fingerprint
from hostler._core.files.paths import original_of
from hostler._core.integrations import generators, identity, save_places
from hostler._core.integrations.digests import digest
from hostler._core.integrations.hooking import guarded, is_called_from, say
from hostler._core.integrations.identity import ORIGIN, Facts
from hostler._core.integrations.pickling import Pickler
from hostler._core.integrations.written_files.following import follower
from hostler._core.protocol.messages import INITIAL_STATE_KEY
from hostler._core.store.checkpoints import sync_shared
from hostler._core.store.folder import Folder
from hostler._core.store.initial import LibraryCheckpoint, read_library_checkpoint
from hostler._core.store.integrity import damage, fingerprint_of
from hostler._core.store.layout import LIBRARY_CHECKPOINTS
from hostler._core.worker import saving

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

_MOST_TRAININGS = 10  # How many a process saves. Some code calls `fit` for each of thousands of batches.
_SEARCH_PACKAGES = ("optuna.", "keras_tuner.", "ray.tune.", "hyperopt.", "sklearn.")
_MOST_OLDER = 8  # Of the code's own checkpoints, to fall back on.
_MAY_BE_ANOTHER = "it may not be the training that ended in an earlier attempt"
_PROGRESS, _FACTS = "hostler-progress.pickle", "facts-"

_begun = 0
_resumed: set[str] = set()  # The keys that this process's trainings have.
_active: Training | None = None
_said: set[str] = set()


@dataclass(frozen=True)
class Group:
    """The processes that train one model together.

    `total` sums a number over them, and so waits for all. `gather` returns their bytes by rank, or only the caller's.
    """

    rank: int = 0
    size: int = 1
    total: Callable[[int], int] = int
    gather: Callable[[bytes], list[bytes]] = lambda own: [own]

    def all(self, is_true: bool) -> bool:
        return self.total(int(not is_true)) == 0

    def from_chief(self, number: int) -> int:
        return self.total(number if self.rank == 0 else 0)


def torch_group(device: Any) -> Group:
    """Return PyTorch's default process group, which must exist."""
    torch = sys.modules["torch"]
    size = torch.distributed.get_world_size()

    def total(number: int) -> int:
        tensor = torch.tensor([number], dtype=torch.int64, device=device)
        torch.distributed.all_reduce(tensor)
        return int(tensor.item())

    def gather(own: bytes) -> list[bytes]:
        gathered = [b""] * size
        torch.distributed.gather_object(own, None if torch.distributed.get_rank() else gathered)
        return gathered

    return Group(torch.distributed.get_rank(), size, total, gather)


@dataclass(frozen=True)
class Plan:
    """What a hook has seen of a training that is about to begin."""

    describe: Callable[[], object]  # For its key.
    facts: Callable[[], Facts]  # The chief's count.
    patterns: Sequence[str] = ()  # Where the code has the library save.
    named: str | None = None  # The checkpoint that the code asks to resume from.
    limits: Collection[str] = ()  # The facts that only say when it ends.
    first_epoch: int = 0  # If this differs from an earlier attempt's, the code has loaded that attempt's weights.


class Training:
    """One call of `train` or `fit`, in each rank. It is a context manager around that call.

    All ranks must call `begin`, `is_save_due`, `save`, `adopt` and `stop` together, and `should_stop` equally often.

    A checkpoint has the library's files, and our `progress`: what those lack, such as the place in the data. The run's
    events have two states for each training: its checkpoints under its key, and its facts. One that starts over gets
    a new key, so that the earlier one keeps its checkpoints.
    """

    def __init__(self, runtime: ManagedRuntime, library: str, saves_when: str) -> None:
        self._runtime, self._library, self._saves_when = runtime, library, saves_when
        self.files = follower(runtime.run_dir())
        self.group = Group()
        self.is_resumable = False  # A later attempt would use its checkpoints.
        self.saved_step: int | None = None
        self.is_from_other_run = False  # It begins from the checkpoint of `--init-from`.
        self.write_note: Callable[[], str] = str  # Its text is kept with each checkpoint.
        self.resumed_note = ""
        self.write_progress: Callable[[], dict[str, Any]] = dict
        self.progress: dict[str, Any] | None = None  # This rank's at the checkpoint, or else the chief's.
        self.has_own_progress = False
        self._lacks = ""  # In the progress that was last written.
        self._saves, self._next_look = 0, 0
        self._last_save = time.monotonic(), 0  # With its step.
        self._key, self._variables = "", 0
        self._patterns: list[str] = []
        self._checkpoints: list[LibraryCheckpoint] = []  # The newest is last.
        self._unfinished: list[str] = []  # What the code has begun to save since.
        self._poll: Callable[[], bool] | None = None
        self._polling = ExitStack()

    def __enter__(self) -> Training:
        global _active
        _active = self
        return self

    def __exit__(self, *error: Any) -> None:
        global _active
        _active = None
        self.files.end()
        if error[0] is None and self.is_resumable:
            with guarded(f"{self._library}: keeping track of checkpoints"):
                self._keep(has_ended=True)
        self._polling.__exit__(*error)

    @property
    def is_restarted(self) -> bool:
        return self._runtime.rank_info.restarts > 0

    @property
    def is_pruned(self) -> bool:
        """After `should_stop` was true: tell whether there is no need to save."""
        return self._runtime.is_stopped_for_good()

    @property
    def has_period(self) -> bool:
        return self._runtime.save_period != (None, None)

    def is_from_earlier_attempt(self, named: str | None) -> bool:
        """Tell whether this run has saved the checkpoint that the code names. Then `begin` chooses in its place."""
        if not named or not save_places.earlier_owner(self._runtime, named):
            return False
        origins = {each["facts"].get(ORIGIN) for each in self._earlier_facts().values()}
        return _origin_fact(named) not in origins and not self._code_saves() and not self._runtime.saved().latest()

    def begin(self, group: Group, plan: Plan) -> str | None:
        """Say what is hooked, and return the checkpoint to resume from, which may be the one that the code names."""
        global _begun
        _begun += 1
        self.group, key, place = group, 0, 0
        facts: Facts = {}
        is_own = bool(group.from_chief(self.is_from_earlier_attempt(plan.named)))
        with guarded(f"{self._library}: telling this training from others"):
            moves = Folder(self._runtime.run_dir(), "").moves()
            self._variables, place = identity.variables_digest(moves, plan.named), identity.place_key(moves)
            if _begun <= _MOST_TRAININGS:
                facts = plan.facts() | ({} if is_own else {ORIGIN: _origin_fact(plan.named)})
            description = (plan.describe(), self._runtime.rank_info.rank)
            key = identity.training_key(description, moves, by_command_line=self._runtime.is_subprocess)
        key, place = group.from_chief(key), group.from_chief(place)
        self._key = f"{self._library.lower()}-{key:012x}"
        if not group.all(not self._code_saves() and not self._runtime.saved().latest()):
            leave_alone(self._runtime, self._library, "your code saves its own checkpoints", group.rank == 0)
        elif not key or _begun > _MOST_TRAININGS:
            self._say(f"recording metrics; only the first {_MOST_TRAININGS} trainings are saved" if key else "")
            if group.rank == 0 and not plan.named and not plan.first_epoch:
                keep_earlier_checkpoints(self._runtime, self._library, plan.patterns)
        elif not group.all(self._is_the_only_one()):
            self._say("recording metrics; it starts from the beginning, since it cannot be told from another training")
            self._key += f"-{self._runtime.rank_info.restarts}.{_begun}"
            self._take_places(plan.patterns, None if is_own else plan.named)
            save_places.note_taken(plan.patterns, self._key)
            return None if is_own else plan.named
        else:
            return self._resume(plan, facts, place, is_own)
        return plan.named

    def after_start_hooks(self) -> None:
        """The code's hooks for the start have run again. Put back the files that they have begun anew."""
        if self.saved_step is None or self.is_from_other_run:
            return
        self.group.all(True)  # Each rank's hooks may write them.
        lost = self.files.after_start_hooks()
        if self.group.from_chief(bool(lost)):
            raise RuntimeError(f"{self._library} cannot go on, since {_too_large(lost)}; a resume will start over")

    def start_polling(self) -> None:
        """Stop interrupting the code at a stop: from now on the training must ask `should_stop`."""
        self._poll = self._polling.enter_context(self._runtime.polling())

    def should_stop(self) -> bool:
        return self._poll is not None and "should_stop" not in self._runtime.uses and self._poll()

    def show_progress(self) -> None:
        """Tell `--stall-timeout` of work other than steps. Several ranks might not all do the same amount."""
        if self.group.size == 1:
            self.should_stop()

    def check_for_stop(self) -> None:
        """Raise at a stop, at a moment when there is nothing new to save."""
        if self.should_stop():
            raise KeyboardInterrupt

    def stop(self, step: int, write: Callable[[Path], Path] | None) -> None:
        """Save, unless that has been done, cannot be, or the trial is pruned. The caller then raises."""
        if self.is_resumable and step and not self.is_pruned:
            if step != self.saved_step and write:
                self.save(step, write)
            if self._checkpoints:
                saved = "which" if step == self.saved_step else f"and step {self.saved_step}"
                self._say(f"stopped at step {step}, {saved} is saved in {_shown(self._path_of(self._checkpoints[-1]))}")

    def is_save_due(self, step: int) -> bool:
        """Tell whether `--save-checkpoints-steps` or `--save-checkpoints-secs` asks for a save now."""
        steps, seconds = self._runtime.save_period
        if not self.is_resumable or step == self.saved_step:
            return False
        if steps:
            return step // steps > (self.saved_step or 0) // steps
        if seconds is None or step < self._next_look:
            return False
        # The ranks' clocks differ, and asking the chief at each step would make all wait for their devices.
        spent, done = time.monotonic() - self._last_save[0], max(step - self._last_save[1], 1)
        steps_left = 0 if spent >= seconds else max(min(int((seconds - spent) / spent * done / 2), done, 100), 1)
        self._next_look = step + self.group.from_chief(steps_left)
        return self._next_look == step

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

    def save(self, step: int, write: Callable[[Path], Path]) -> None:
        """Have each rank `write` into a new folder of ours. If all succeed, resume from the folder that it returns."""
        if not self.group.all(not self._code_saves()):
            return
        folder = draft = self._new_folder(step)
        progress, is_written = self._pickled_progress(), False
        with guarded(f"{self._library}: saving a checkpoint"), saving.timed(self._runtime):
            folder.mkdir(parents=True, exist_ok=True)
            folder = write(folder)
            sync_shared(folder)
            is_written = True
        if not self._commit(step, folder, folder, progress if is_written else b"") and self.group.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)

    def cannot_resume(self, why: str) -> None:
        """While the progress is written: have a resume start over, unless the code itself asks for a checkpoint."""
        self._lacks = self._lacks or why
        self.warn(f"a resume would start over, since {why}")

    def warn(self, text: str) -> None:
        if self.group.rank == 0:
            _say_once(f"warning: {self._library}: {text}")

    def before_own_save(self, path: str | os.PathLike[str]) -> None:
        """The code is about to save there. If the attempt ends before the next checkpoint, that is moved away."""
        path = save_places.full_path(path)
        if self.group.rank == 0 and self.is_resumable:
            with guarded(f"{self._library}: keeping track of checkpoints"):
                if not any(fnmatch.fnmatchcase(path, each) for each in self._patterns):
                    self._patterns.append(glob.escape(path))
                    save_places.note_place(self._runtime, self._patterns[-1], self._key)
                elif not os.path.lexists(path):
                    self._unfinished.append(path)
                    self._keep()

    def adopt(self, step: int, folder: Path) -> None:
        """Resume from a checkpoint that the code has had the library save. Our progress goes in the run folder."""
        self._commit(step, folder, self._new_folder(step), self._pickled_progress())

    def _new_folder(self, step: int) -> Path:
        # A step may repeat, and the checkpoint before must stay complete until this one is.
        self._saves += 1
        return self._folder() / f"step-{step}-{self._runtime.rank_info.restarts}.{self._saves}"

    def _pickled_progress(self) -> bytes:
        self._lacks = ""
        with guarded(f"{self._library}: saving a checkpoint"):
            return Pickler.dumps(self.write_progress())
        return b""

    def _commit(self, step: int, folder: Path, progress_folder: Path, progress: bytes) -> bool:
        """Resume from this folder from now on, if all ranks have their `progress`. Return whether they have."""
        is_kept = False
        self._last_save = time.monotonic(), step
        if not self.group.all(bool(progress) and not saving.is_ruined()):
            return False
        of_all_ranks = self.group.gather(progress)
        if self.group.rank == 0:
            with guarded(f"{self._library}: keeping track of checkpoints"):
                progress_folder.mkdir(parents=True, exist_ok=True)
                (progress_folder / _PROGRESS).write_bytes(pickle.dumps((self.group.size, of_all_ranks)))
                sync_shared(progress_folder)
                record = self._record_of(step, folder)
                if self._lacks:
                    record["lacks"] = self._lacks
                if progress_folder != folder:
                    record["progress"] = self._record_of(step, progress_folder)
                # The code's own stay for as long as it keeps them. It may delete the newest, and keep the best.
                its_own = [each for each in self._checkpoints if "progress" in each and each["path"] != record["path"]]
                others = [each for each in its_own if self._path_of(each).is_dir()][-_MOST_OLDER:]
                self._checkpoints, self._unfinished = [*others, record], []
                self.files.keep()  # First: a file that is ahead of the checkpoint will be written again.
                self._keep()
                self._runtime.report_checkpoint(step)
                is_kept = True
                needed = [self._path_of(each.get("progress", each)) for each in self._checkpoints]
                for older in self._folder().glob("step-*"):
                    if not any(each.is_relative_to(older) for each in needed):
                        shutil.rmtree(older, ignore_errors=True)
        if not self.group.from_chief(is_kept):  # Also, no rank leaves before the chief is done.
            return False
        self.saved_step, self._last_save = step, (time.monotonic(), step)
        return True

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
                if self._runtime.is_subprocess and (seed := generators.drawn_seed()):
                    self._runtime.keep_state(seed[0], None)  # Two runs of one command must not get the same.
                return False
            return not self._runtime.earlier_state(twice)
        return False

    def _resume(self, plan: Plan, facts: Facts, place: int, is_own: bool) -> str | None:
        self.is_resumable = True
        runtime, base, described = self._runtime, self._key, self._earlier_facts()
        keys = [key for key in runtime.earlier_states() if re.fullmatch(rf"{base}(-[0-9.]+)?", key)]
        # A training of format 1 has no facts.
        fitting = [
            number
            for number, key in enumerate(keys, 1)
            if key not in described or not _changes(described[key], facts, plan)
        ]
        chosen = self.group.from_chief(max(fitting, default=0))
        earlier = runtime.earlier_state(keys[chosen - 1]) if chosen else {}
        recorded: list[LibraryCheckpoint] = [
            *earlier.get("older", ()),
            *filter(None, [earlier.get("checkpoint")]),
        ]
        named, why, checkpoint, is_continuing = None if is_own else plan.named, "", None, False
        if chosen:
            self._key = keys[chosen - 1]
            # The code may skip a training that has ended, so this may be a later one that looks the same.
            is_same = earlier["variables"] == self._variables or plan.first_epoch
            if earlier["has_ended"] and not self.group.from_chief(bool(is_same)):
                why = _MAY_BE_ANOTHER
            else:
                # One that has ended saves no more, and a later one gets its files back from their copies.
                spared = self.files.copied() if earlier["has_ended"] else []
                self._take_places(plan.patterns, named, earlier.get("unfinished", ()), spared)
                checkpoint = next((each for each in reversed(recorded) if self.group.all(self._is_intact(each))), None)
                if recorded and not checkpoint:
                    why = f"{_shown(self._path_of(recorded[-1]))} is gone or has changed"
                elif checkpoint and "lacks" in checkpoint and not plan.named and not earlier["has_ended"]:
                    why, checkpoint = checkpoint["lacks"], None
                lost = self.files.lost(self._key) if checkpoint and self.group.rank == 0 else None
                if self.group.from_chief(bool(lost)):
                    why, checkpoint = _too_large(lost), None
                if why:
                    self._retire(self._key)
            if is_own:
                named = described.get(self._key, {}).get("named")
        elif before := [key for key, each in described.items() if each["place"] == place and key not in _resumed]:
            old_facts = described[before[-1]]["facts"]
            why, changed = identity.describe_changes(old_facts, facts), _changes(described[before[-1]], facts, plan)
            # The code's own way to train for longer.
            if self.group.from_chief(is_own and bool(changed) and set(changed) <= set(plan.limits)):
                newest = runtime.earlier_state(before[-1])["checkpoint"]
                is_complete = newest and plan.named not in runtime.earlier_state(before[-1])["unfinished"]
                named = plan.named if is_complete else None
            other = runtime.earlier_state(before[-1])
            if other["has_ended"] and other["variables"] != self._variables:
                why += f", and {_MAY_BE_ANOTHER}"
            self._retire(before[-1])
            is_continuing = bool(is_own and named) or plan.first_epoch > described[before[-1]]["first_epoch"]
        if why or (not chosen and keys):
            self._key = f"{base}-{runtime.rank_info.restarts}.{_begun}"
        _resumed.add(self._key)
        if not chosen or why:
            self._take_places(plan.patterns, named, is_continuing=is_continuing)
        save_places.note_taken(plan.patterns, self._key)
        if self.group.rank == 0:
            self.files.begin(self._key, plan.patterns, is_resumed=bool(checkpoint))
        else:
            self.files.leave_to_chief()
        hooked = f"recording metrics, and saving {self._saves_when}"
        if checkpoint:
            self._checkpoints = recorded[: recorded.index(checkpoint) + 1]
            self._say(f"{hooked}; it resumes from step {checkpoint['step']}, in {_shown(self._path_of(checkpoint))}")
        elif named or is_continuing:
            self._say(f"{hooked}; it goes on from {named or f'epoch {plan.first_epoch}'}, as your code asks")
        elif checkpoint := self._initial_checkpoint(base):
            self.is_from_other_run = True
            self._say(f"{hooked}; it goes on from step {checkpoint['step']}, by --init-from, with that run's optimizer")
        elif runtime.rank_info.restarts:
            self._say(f"{hooked}; it starts over, since {why or 'this training has no checkpoint yet'}")
        else:
            self._say(hooked)
        self._keep(has_ended=bool(self._checkpoints and earlier["has_ended"]))
        if self.group.rank == 0 and self._key not in described:
            origin = named and save_places.full_path(named)
            start = {"named": origin, "first_epoch": plan.first_epoch}
            runtime.keep_state(_FACTS + self._key, {"place": place, "facts": facts, **start})
        generators.keep_seed(runtime)
        return self._load(checkpoint) if checkpoint else named

    def _load(self, checkpoint: LibraryCheckpoint) -> str:
        self.saved_step, self.resumed_note = checkpoint["step"], checkpoint["note"]
        self._last_save = time.monotonic(), checkpoint["step"]
        if (file := self._path_of(checkpoint.get("progress", checkpoint)) / _PROGRESS).exists():
            size, of_ranks = pickle.loads(file.read_bytes())
            self.has_own_progress = size == self.group.size and self.group.rank < len(of_ranks)
            self.progress = pickle.loads(of_ranks[self.group.rank if self.has_own_progress else 0])
        return str(self._path_of(checkpoint))

    def _earlier_facts(self) -> dict[str, Any]:
        states = self._runtime.earlier_states().items()
        return {key.removeprefix(_FACTS): state for key, state in states if key.startswith(_FACTS)}

    def _retire(self, key: str) -> None:
        """Keep the checkpoints of a training that has changed, in case it changes back, but not for `--init-from`."""
        state = self._runtime.earlier_state(key)
        if self.group.rank == 0 and state["checkpoint"]:
            older = [*state.get("older", ()), state["checkpoint"]]
            self._runtime.keep_state(key, {**state, "checkpoint": None, "older": older})

    def _take_places(
        self,
        patterns: Sequence[str],
        named: str | None,
        unfinished: Sequence[str] = (),
        spared: Sequence[str] = (),
        is_continuing: bool = False,
    ) -> None:
        """Have the places where the code saves hold this training's checkpoints, and no other's."""
        self._patterns = list(patterns)
        if self.group.rank == 0 and is_continuing:
            for pattern in patterns:
                save_places.note_place(self._runtime, pattern, self._key)
        elif self.group.rank == 0:
            spared = [*spared, save_places.full_path(named)] if named else spared
            _say_kept(self._library, save_places.take(self._runtime, patterns, self._key, spared))
            for path in filter(os.path.lexists, unfinished):
                save_places.set_aside(path, "unfinished")
        self.group.all(True)  # No rank reads them before they are in place.

    def _initial_checkpoint(self, key: str) -> LibraryCheckpoint | None:
        """Return the checkpoint of `--init-from` if it is this library's, and this is the run's first training."""
        if self._runtime.initial is None:
            return None
        initial, library, found = self._runtime.initial, self._library.lower(), None
        with guarded(f"{self._library}: reading the checkpoint of --init-from"), suppress(FileExistsError):
            if f"{library}.json" in initial.names() and self._runtime.earlier_state(INITIAL_STATE_KEY) in (None, key):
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
            self._runtime.keep_state(INITIAL_STATE_KEY, key)
        return found

    def _is_intact(self, checkpoint: LibraryCheckpoint) -> bool:
        path = self._path_of(checkpoint)
        if "progress" in checkpoint and not self._is_intact(checkpoint["progress"]):
            return False
        with guarded(f"{self._library}: reading the last checkpoint"):
            if self._runtime.remote_files and not os.path.isabs(checkpoint["path"]):
                self._runtime.remote_files.fetch(path)
            return damage(path, checkpoint["fingerprint"]) is None
        return False

    def _keep(self, has_ended: bool = False) -> None:
        if self.group.rank == 0:
            older, newest = self._checkpoints[:-1], self._checkpoints[-1] if self._checkpoints else None
            state = {"checkpoint": newest, "older": older, "unfinished": self._unfinished}
            self._runtime.keep_state(self._key, {**state, "has_ended": has_ended, "variables": self._variables})

    def _folder(self) -> Path:
        return self._runtime.run_dir() / LIBRARY_CHECKPOINTS / self._key

    def _path_of(self, checkpoint: LibraryCheckpoint) -> Path:
        return self._runtime.run_dir() / checkpoint["path"]

    def _say(self, text: str) -> None:
        if text and self.group.rank == 0:
            _say_once(f"{self._library}: {text}")


def _changes(earlier: dict[str, Any], facts: Facts, plan: Plan) -> list[str]:
    changed = identity.changes(earlier["facts"], facts)
    return [name for name in changed if name != identity.WEIGHTS or plan.first_epoch <= earlier["first_epoch"]]


def _too_large(path: str | None) -> str:
    return f"{_shown(Path(path)) if path else 'a file'} has been replaced, and was too large to keep"


def _origin_fact(named: str | None) -> str:
    if named and os.path.isdir(named):
        return fingerprint_of(Path(named))
    return fingerprint(named).digest if named and os.path.isfile(named) else digest(named)


def is_active() -> bool:
    """Tell whether this process is within a library's `train` or `fit`."""
    return _active is not None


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


def keep_earlier_checkpoints(runtime: ManagedRuntime, library: str, patterns: Sequence[str]) -> None:
    """In the chief of a training that is not managed, and so starts over: move an earlier attempt's out of its way."""
    key = f"attempt-{runtime.rank_info.restarts + 1}"
    _say_kept(library, save_places.take(runtime, patterns, key))
    save_places.note_taken(patterns, key)


def _say_kept(library: str, folders: Sequence[str]) -> None:
    for folder in folders:
        _say_once(f"{library}: the checkpoints of an earlier attempt are kept in {_shown(Path(folder))}")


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
