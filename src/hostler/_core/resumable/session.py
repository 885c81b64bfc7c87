"""One process under `--resumable`: it hears of its loops and steps, and has them saved, or led back to a checkpoint."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from hostler._core.files import hooks
from hostler._core.frameworks.import_hooks import when_imported
from hostler._core.integrations import generators, training
from hostler._core.integrations.digests import digest
from hostler._core.integrations.hooking import call_after, is_called_from
from hostler._core.integrations.loop import torch as watching
from hostler._core.integrations.loop.reporting import users_line
from hostler._core.integrations.loop.tensors import is_captured
from hostler._core.resumable import clocks, libraries, loops, output, places, rewriting, tensorboard
from hostler._core.resumable.checkpoints import Save
from hostler._core.resumable.loops import Loop
from hostler._core.resumable.ranks import Ranks
from hostler._core.resumable.record import Record
from hostler._core.resumable.returning import Return
from hostler._core.resumable.saving import Training
from hostler._core.resumable.state import loaders, memory, parts, pickled
from hostler._core.resumable.state.capturing import Capture
from hostler._core.resumable.state.nodes import UnsavableError
from hostler._core.resumable.state.variables import locals_of
from hostler._core.resumable.verifying import Recorder, Verifier
from hostler._core.worker import background

_MOST_TRAININGS = 20
_MOST_LOOKS = 3  # At the set-up, before loops that turn out not to train. A new optimizer allows as many again.
_LOOSE_STEPS = 20  # Outside any loop that can be saved. Fewer may be a trial of the batch size.
_LONG_SECONDS = 1
_PROBE_SECONDS = 3  # After the save at a stop, for the next loss to come.
_WARM_UP_STEPS = 100
_SCALARS = (int, float, bool, str, type(None))


def begin(script: str) -> None:
    if hooks.files:
        Session(Record(script)).begin()


class Session:
    """Decides at each loop's head whether to save, to restore, or to stop."""

    def __init__(self, record: Record) -> None:
        self.steps = 0
        self._record, self._pid = record, os.getpid()
        self._return: Return | None = None
        self._training: Training | None = None
        self._ranks: Ranks | None = None
        self._observers: list[Recorder] = []
        self._passes = 0  # Of loops, with a step in each. That is what the user would call a step.
        self._counted = self._loose_steps = self._looks = 0
        self._is_off = self._is_stopped = self._is_claimed = self._has_made_optimizer = False
        self._looked_at: Loop | None = None
        self._probe: threading.Timer | None = None
        self._outer_sites: set[Any] = set()  # Those of loops that have had a training loop in them.
        self._seen_sites: set[Any] = set()

    def begin(self) -> None:
        record, journal = self._record, self._record.journal
        loops.session, hooks.observer, pickled.on_lost = self, journal, self._on_lost
        os.register_at_fork(after_in_child=_in_fork)
        seed = record.spec["rank_info"]["seed"]
        seed_text = f"{generators.drawn_seed() if seed is None else seed} {record.rank}"
        hooks_by_module: dict[str, Callable[[], None]] = {
            "torch": self._hook_torch,
            "torch._dynamo": loops.hide_from_compiler,
            "numpy.random": partial(libraries.pin_entropy, seed_text),
            "sqlite3": lambda: call_after(sys.modules["sqlite3"], "connect", journal.note_database),
            "hydra.core.utils": clocks.hook_hydra,
            **{name: partial(tensorboard.hook, name, journal.note_new) for name in tensorboard.MODULES},
        }
        for module, hook in hooks_by_module.items():
            when_imported(module, hook, __name__)
        if not record.spec["rank_info"]["restarts"] or not (record.saves or record.folder.exists()):
            return
        if not self._claim():
            return
        journal.load()
        intact = [
            each
            for each in record.saves
            if record.checkpoints.is_intact(each["name"]) and journal.has_mark(each["name"])
        ]
        if record.saves and record.earlier["ranks"] != record.size:
            record.refuse(f"its checkpoint is of {record.earlier['ranks']} ranks, and there are now {record.size}")
        if intact:
            self._return = Return(record, intact, self._on_arrival)
        elif record.saves:
            record.refuse(f"its checkpoints in {record.folder} are gone or damaged")
        else:
            journal.undo(None)

    def _claim(self) -> bool:
        if not (self._is_claimed or self._record.is_the_only_one()):
            self._record.saves = []
            self._give_up("the command runs this program twice with the same arguments")
        self._is_claimed = True
        return not self._is_off

    def _hook_torch(self) -> None:
        torch = sys.modules["torch"]
        if not hasattr(torch, "optim"):  # It is a module of the user's.
            return
        watching.around(torch.autograd, "backward", self._before_backward)
        loading = sys.modules["torch.utils.data.dataloader"]
        watching.around(loading._BaseDataLoaderIter, "__next__", lambda *_: self._observers or None, self._after_batch)
        watching.around(torch.optim.Optimizer, "__init__", self._on_new_optimizer)
        watching.around(torch.cuda.CUDAGraph, "capture_begin", self._before_cuda_graph)
        watching.after_step.append(self._after_step)
        loaders.hook(loading)

    def _is_own_thread(self) -> bool:
        return os.getpid() == self._pid and threading.current_thread() is threading.main_thread()

    # PyTorch's hooks call these.

    def _on_new_optimizer(self, *_: Any) -> None:
        self._looks, self._has_made_optimizer = 0, True

    def _before_cuda_graph(self, *_: Any) -> None:
        """A graph keeps to the memory that it was recorded with, and a resume replaces that. Inductor records anew."""
        if not (self._is_off or is_called_from("torch._inductor")):
            if self._passes < _WARM_UP_STEPS:  # A resume would pass over them, and a recording fails without them.
                self._forget_saves()
            self._give_up(f"{users_line()} records a CUDA graph")

    def _before_backward(self, arguments: Any, keywords: Any) -> None:
        if (self._observers or self._probe) and self._is_own_thread() and not is_captured():
            loss = arguments[0] if arguments else keywords.get("tensors")
            if isinstance(loss, sys.modules["torch"].Tensor):
                self._observe("loss", lambda: float(loss.detach().double().sum()), "cpu" if loss.is_cpu else "gpu")
            self._end_probe()
        if not self._record.has_optimizer:  # The code may change its weights by hand.
            self._on_step()

    def _after_batch(self, _: Any, batch: Any) -> None:
        if batch is not None and self._is_own_thread():
            self._observe("batch", partial(digest, batch), "cpu")

    def _observe(self, kind: str, compute: Any, device: str) -> None:
        if wanting := [each for each in self._observers if each.wants(kind)]:
            value = compute()
            for each in wanting:
                each.take(kind, value, device)
        self._observers = [each for each in self._observers if not each.is_done]

    def _after_step(self) -> None:
        self._record.has_optimizer = True
        self._on_step()

    def _on_step(self) -> None:
        if self._is_off:
            return
        if not (loops.active and self._is_own_thread()):
            self._loose_steps += 1
            if training.is_active() or (self._record.saves and self._record.runtime.uses):
                self._give_up(None)
            elif self._loose_steps == _LOOSE_STEPS and not self._record.trainings:
                where = "is in no `for` or `while` of the user's code that the main thread runs"
                where = where if os.getpid() == self._pid else "is in a process that the script starts"
                self._give_up(f"the step in {users_line()} {where}")
            return
        self.steps += 1
        if self._return:
            self._return.on_step()
        elif not self._training and not self._is_stopped:
            self._begin_training()

    def _begin_training(self) -> None:
        record, loop = self._record, loops.active[0]
        if record.runtime.saved().latest():  # An earlier attempt has called `hostler.checkpoint`.
            self._give_up(None)
        if self._is_left_alone() or not self._claim():
            return
        if len(record.trainings) == _MOST_TRAININGS:
            self._give_up(f"it has more than {_MOST_TRAININGS} trainings in no loop that can be saved")
            return
        if not record.trainings:
            if self._looked_at is not loop:
                record.facts = None
                record.checkpoints.note_originals(Capture(parts.Describer()).add({}))
            record.journal.keep()
            memory.training_began = time.time() - 1
        record.trainings.append((places.chain_to(loop), record.visits[loop.site]))
        record.journal.stage = 2 * len(record.trainings) - 1
        self._training = Training(record, Ranks(len(record.trainings)), self._passes)

    def _is_left_alone(self) -> bool:
        if self._record.runtime.uses or training.is_active():
            self._give_up(None)
        return self._is_off

    def _give_up(self, why: str | None) -> None:
        """Save no more. Without a reason, the code or its library looks after itself."""
        record, self._is_off = self._record, True
        if os.getpid() != self._pid:
            return output.say(f"warning: this run cannot be resumed, since {why}") if why else None
        if self._return:
            self._return.refuse_other_way()
        if why and (record.trainings or not record.runtime.uses):
            then = f"from a later step than {record.saves[-1]['step']}" if record.saves else "and would start over"
            record.say(f"warning: this run cannot be resumed{' ' if record.saves else ', '}{then}, since {why}")
        if not why:  # Going back would undo what the code saves from now on.
            self._forget_saves()
        if not record.saves:
            record.journal.discard()
        return self._end_training(None)

    def _forget_saves(self) -> None:
        if self._record.saves and os.getpid() == self._pid and not self._return:
            background.finish()
            self._record.saves = []
            self._record.keep(Ranks(0))

    def _end_training(self, error: BaseException | None) -> None:
        if own := self._training:
            self._training = None
            own.stop_polling(error)

    # The loops call these.

    def on_entry(self, loop: Loop) -> None:
        if self._is_stopped and (loop.depth == 0 or not self._probe):
            self._end_probe(raises=False)
            raise KeyboardInterrupt
        if loop.depth == 0 and not self._is_off:
            self._record.visits[loop.site] += 1
            self._look_at_set_up(loop)
            if not self._record.trainings:
                libraries.note_set_up()
        if self._return:
            self._return.on_entry(loop)

    def _look_at_set_up(self, loop: Loop) -> None:
        """Note what the code has made before a loop that may be its first training."""
        record = self._record
        if self._return:
            is_due = self._return.is_first_training(loop)
        else:
            is_sure = (loop.frame.f_code.co_filename, loop.line) in rewriting.sure_loops
            is_due = is_sure and not record.trainings and self._looks < _MOST_LOOKS and "torch.optim" in sys.modules
            is_due = is_due and not places.is_in_import(loop)
        if is_due:
            self._looks += 1
            found = {root: each for own in places.variables([loop]).values() for root, each in own.items()}
            capture = Capture(parts.Describer(is_set_up=True)).add({"unused": found})
            self._looked_at, record.facts = loop, capture.facts()
            originals = record.checkpoints.note_originals(capture)
            if self._return:
                self._return.originals = originals

    def on_head(self, loop: Loop) -> bool:
        has_stepped, steps_done = loop.steps != self.steps, self.steps - loop.steps
        loop.steps = self.steps
        if self._return:
            if self._return.on_head(loop, has_stepped):
                return True
            if self._return:
                return False
        if self._is_stopped and not self._probe:
            raise KeyboardInterrupt
        if has_stepped:
            self._count()
            now = time.perf_counter()
            loop.last_pass, loop.time = (now - loop.time, steps_done) if loop.time > 1 else None, now
            if loop.depth:
                self._outer_sites.update(each.site for each in loops.active[:-1])
            if self._training and not self._is_stopped and not self._is_left_alone():
                self._at_head()
        elif not loop.time:
            loop.time = time.perf_counter()
        # Whether a loop has others in it is known only after its first pass.
        loop.is_watched = loop.site in self._outer_sites or (loop.site not in self._seen_sites and not self._is_off)
        if loop.is_watched:
            self._seen_sites.add(loop.site)
            loop.scalars = {name: each for name, each in locals_of(loop.frame).items() if type(each) in _SCALARS}
        return False

    def _count(self) -> None:
        is_accumulating = self._has_made_optimizer and not self._record.has_optimizer  # For the optimizer's first step.
        self._passes += self._counted != self.steps and not is_accumulating
        self._counted = self.steps

    def _at_head(self) -> None:
        own, record = self._training, self._record
        assert own
        try:
            name = own.at_head(loops.active, self._passes, self.steps)
        except UnsavableError as error:
            return self._give_up(str(error))
        if name:
            self._observers = [each for each in self._observers if isinstance(each, Verifier)]
            self._observers.append(Recorder(record.folder / f"{name}.next"))
        if own.is_stopping and (name or own.has_tried):
            self._is_stopped = True
            if record.saves and record.saves[-1]["name"] == name:
                record.say(f"stopped at step {self._passes}, which is saved")
                self._begin_probe()
            else:
                raise KeyboardInterrupt
        return None

    def _begin_probe(self) -> None:
        """Let the code go on, muted, up to its next loss, so that a resume has one to compare with."""
        output.mute()
        self._probe = threading.Timer(_PROBE_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        self._probe.daemon = True
        self._probe.start()
        # No file is to be left half written. One rank alone must not leave, while the others wait for it.
        self._record.journal.before_write = self._end_probe if self._record.size == 1 else self._probe.cancel

    def _end_probe(self, raises: bool = True) -> None:
        if self._probe and threading.current_thread() is threading.main_thread():
            self._probe.cancel()
            self._probe = self._record.journal.before_write = None
            self._observers = []
            output.unmute()
            if raises:
                raise KeyboardInterrupt

    def on_exit(self, loop: Loop, error: BaseException | None) -> None:
        record = self._record
        if self._return:
            return self._return.on_exit(loop, error)
        if loop.depth:
            is_long = (
                loop.last_pass
                and loop.last_pass[0] * (self.steps - loop.steps_at_entry) > _LONG_SECONDS * loop.last_pass[1]
            )
            if is_long and error is None and not places.has_return(loop):
                record.long_loops.add(places.chain_to(loop))
            return None
        self._looked_at = None
        self._count()
        self._end_probe(raises=False)
        if (
            self._training
            and error is None
            and not self._is_stopped
            and not _has_own_handler()
            and not self._is_left_alone()
        ):
            try:
                self._training.at_end(loop, self._passes)
            except UnsavableError as problem:
                self._give_up(str(problem))
        record.journal.stage += record.journal.stage % 2
        return self._end_training(error)  # It raises if the loop has ended by itself after a stop.

    def _on_arrival(self, loop: Loop, save: Save, ranks: Ranks) -> None:
        record, self._return = self._record, None
        memory.training_began = time.time() - 1
        self._passes, self._counted = save["step"], self.steps
        record.keep(ranks)
        record.runtime.mark_curves({"event": "restored", "file": f"{record.key}/{save['name']}", "step": None})
        for each in loops.active:
            each.steps, each.time = self.steps, 0.0
        self._outer_sites.update(each.site for each in loops.active[:-1])
        if save["has_ended"]:
            return record.say("verified: the state is the saved one")
        self._observers = [Verifier(record.folder / f"{save['name']}.next", record.say, record.refuse)]
        self._training = Training(record, Ranks(len(record.trainings)), save["step"])
        return None

    def _on_lost(self, what: str) -> None:
        (self._return or self._record).refuse(f"the code uses {what}, which could not be saved")

    def end(self, error: BaseException | None) -> None:
        self._end_probe(raises=False)
        if own := self._return:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                own.refuse_other_way()
            self._return, hooks.observer = None, None
            own.give_up(shows_output=not isinstance(error, KeyboardInterrupt))
        elif error is None:
            background.finish()


def _in_fork() -> None:
    hooks.observer = None


def _has_own_handler() -> bool:
    """Such code may have left its loop because of a signal, and not at the end."""
    handlers = map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))
    return any(getattr(getattr(each, "__code__", None), "co_filename", "") in rewriting.sources for each in handlers)
