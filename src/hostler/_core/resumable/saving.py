"""One training: when to save, and the save itself. A training is an outermost loop in which an optimizer steps."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from hostler._core.integrations import generators
from hostler._core.integrations.loop import steps as curve
from hostler._core.resumable import clocks, libraries, places, rewriting
from hostler._core.resumable.checkpoints import Level, OutdatedError, Progress, Save, python_version
from hostler._core.resumable.loops import NOTHING, Loop
from hostler._core.resumable.ranks import Ranks
from hostler._core.resumable.record import Record
from hostler._core.resumable.state import loaders, streams
from hostler._core.resumable.state.capturing import Capture
from hostler._core.resumable.state.nodes import UnsavableError
from hostler._core.resumable.state.parts import Describer
from hostler._core.worker import background, saving

_DEFAULT_SECONDS = 600
_SOON_SECONDS = 1  # A stop waits this long for the head of an outer loop, from which less is done again.
_PATIENCE_SECONDS = 120  # For the other ranks to begin the same training.
_KEPT = 2  # The older one is for when the newer has not left a host that is lost.


def capture_at(loops: Sequence[Loop], has_ended: bool, describer: Describer) -> Capture:
    variables = places.variables(loops, has_ended)
    variables["unused"] |= libraries.variables()
    return Capture(describer).add(variables)


class Training:
    """Its methods raise `UnsavableError` in all ranks if they do in one."""

    def __init__(self, record: Record, ranks: Ranks, step: int) -> None:
        self._record, self._ranks, self._runtime = record, ranks, record.runtime
        self._number = len(record.trainings) - 1
        self._steps, seconds = self._runtime.save_period
        self._seconds = _DEFAULT_SECONDS if seconds is None and not self._steps else seconds
        self._saved_at, self._saved_step, self._next_look = time.monotonic(), step, 0
        self._polling = ExitStack()
        self._should_stop = self._polling.enter_context(self._runtime.polling())
        self._due: tuple[int, float] | None = None  # The deepest loop to save in, until this step.
        self._walked: set[int] = set()
        self._heads = self._saves = 0
        self.is_stopping = self._is_overdue = False

    @property
    def has_tried(self) -> bool:
        """After a stop has come: tell whether there has been a save since, or an attempt at one."""
        return self._due is None

    def stop_polling(self, error: BaseException | None) -> None:
        """From now on a stop interrupts the code. If one has come, this raises."""
        self._polling.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    def at_head(self, loops: Sequence[Loop], step: int, steps: int) -> str | None:
        """Save if that is due, and return the checkpoint's name. `steps` counts those of all optimizers."""
        loop, self._heads = loops[-1], self._heads + 1
        if self._heads == 1:
            try:
                self._ranks.gather("begun", None, _PATIENCE_SECONDS)
            except TimeoutError:
                raise UnsavableError(f"not all ranks train in {places.describe(loop)}") from None
        if self._should_stop() and not self.is_stopping:
            self.is_stopping, self._due = True, self._plan(loops, steps, _SOON_SECONDS)
            if self._runtime.is_stopped_for_good():
                raise KeyboardInterrupt
        if self._heads == 1 and self._ranks.size > 2 and steps < 2:  # DDP settles the order of its sums in the second.
            return None
        if self._due is None and self._is_period_over(step):
            self._due = self._plan(loops, steps, max(_SOON_SECONDS, (self._seconds or 0) / 10))
        elif self._due is None and self._heads == 2:  # The user is to hear now of what cannot be saved.
            self._agree(lambda: self._capture(loops, False), loops)
        if self._due is None or (loop.depth > self._due[0] and steps <= self._due[1]):
            return None
        if any(each.iterator is NOTHING and not each.is_watched for each in loops[:-1]):
            return None  # This pass of an outer `while` began unseen, so a resume could not set its counters.
        if loop.can_return is None:
            loop.can_return = places.can_return_to(loops)
        return self._save(loops, step, has_ended=False) if loop.can_return else None

    def at_end(self, loop: Loop, step: int) -> None:
        """Save, so that a later attempt can pass over this training."""
        if self._heads and not (self._should_stop() and self._runtime.is_stopped_for_good()):
            self._save([loop], step, has_ended=True)

    def _is_period_over(self, step: int) -> bool:
        if self._is_overdue and self._ranks.size == 1:  # Several ranks would each learn of that at another step.
            return True
        if self._steps or self._seconds is None:
            return bool(self._steps and step // self._steps > self._saved_step // self._steps)
        spent = time.monotonic() - self._saved_at
        if self._ranks.size == 1 or self._heads < self._next_look:
            return self._ranks.size == 1 and spent >= self._seconds
        # The ranks' clocks differ, so the chief says when to look again: after half of the time that is left.
        pace = max(step - self._saved_step, 1) / max(spent, 1e-3)
        heads = (
            0
            if spent >= self._seconds or self._is_overdue
            else max(min(int((self._seconds - spent) * pace / 2), self._heads, 100), 1)
        )
        self._next_look = self._heads + self._ranks.from_chief("look", heads)
        return bool(self._next_look == self._heads)

    def _plan(self, loops: Sequence[Loop], steps: int, seconds: float) -> tuple[int, float]:
        plan: tuple[int, float] = len(loops), math.inf
        for loop in reversed(loops[:-1]):
            if loop.last_pass and loop.last_pass[0] < seconds and loop.last_pass[1] <= (self._steps or math.inf):
                plan = loop.depth, steps + 2 * loop.last_pass[1]
        depth, last_step = self._ranks.from_chief("plan", plan)
        return depth, last_step

    def _capture(self, loops: Sequence[Loop], has_ended: bool) -> Capture:
        for thread in threading.enumerate():
            frame = None if thread is threading.main_thread() else sys._current_frames().get(thread.ident or 0)
            while frame and frame.f_code.co_filename not in rewriting.sources:
                frame = frame.f_back
            if frame:
                raise UnsavableError(f"the function `{frame.f_code.co_name}` runs on a thread, which cannot be saved")
        libraries.check()
        self._record.journal.check()
        (describer := Describer()).walked = self._walked
        capture = capture_at(loops, has_ended, describer)
        if loaders.receive_owed(capture):
            capture = capture_at(loops, has_ended, describer)
        loaders.ask_workers(capture)
        return capture

    def _agree(self, work: Callable[[], Any], loops: Sequence[Loop]) -> Any:
        result, problem = None, ""
        try:
            result = work()
        except UnsavableError as error:
            problem = str(error)
        except Exception as error:
            problem = f"saving it has failed ({type(error).__name__}: {error})"
        answers = self._ranks.gather("state", [problem, places.chain_to(loops[-1]), saving.is_ruined()])
        if problem := next((f"in rank {n}, {own[0]}" if n else own[0] for n, own in enumerate(answers) if own[0]), ""):
            raise UnsavableError(problem)
        if any(each[1] != answers[0][1] for each in answers):
            raise UnsavableError(f"not all ranks train in {places.describe(loops[-1])}")
        return None if any(each[2] for each in answers) else result

    def _prepare(
        self, loops: Sequence[Loop], has_ended: bool, may_go_on: bool
    ) -> tuple[Callable[[str], None], Progress, bool]:
        record, walked = self._record, len(self._walked)
        capture = self._capture(loops, has_ended)
        levels = [Level(places.chain_to(each), places.describe(each), each.scalars) for each in loops]
        open_files = [each._replace(path=record.journal.name_of(each.path)) for each in streams.flushed_outputs()]
        progress = Progress(
            *(levels, list(record.trainings), set(record.long_loops), clocks.readings(), open_files, {}),
            *(record.code(), record.facts, record.places(), python_version(), record.has_optimizer, curve.count()),
        )
        in_background = may_go_on and record.checkpoints.has_room_to_copy(capture)
        try:
            return (
                record.checkpoints.prepare(capture, progress, libraries.state(), in_background),
                progress,
                in_background,
            )
        except Exception:
            if len(self._walked) == walked:
                raise
        return self._prepare(loops, has_ended, may_go_on)

    def _save(self, loops: Sequence[Loop], step: int, has_ended: bool) -> str | None:
        record, runtime = self._record, self._runtime
        self._due, self._saves = None, self._saves + 1
        name = f"step-{step}-{runtime.rank_info.restarts}.{self._number}.{self._saves}"
        with saving.timed(runtime):
            background.finish()
            self._is_overdue = False
            record.checkpoints.keep_only([each["name"] for each in record.saves])
            may_go_on = not (self.is_stopping or has_ended)
            prepared = self._agree(lambda: self._prepare(loops, has_ended, may_go_on), loops)
            self._saved_at, self._saved_step = time.monotonic(), step
            if prepared is None:
                return None
            write, progress, in_background = prepared
            if not record.saves:
                generators.keep_seed(runtime)
            record.journal.mark(name)
            progress.outputs = dict(record.journal.outputs)
            self._ranks.meet("marked")  # No rank writes to a file before all have marked their journals.
            runtime.mark_curves({"event": "saved", "file": f"{record.key}/{name}"})
            save = Save(name=name, step=step, training=self._number, has_ended=has_ended)
            if in_background:
                saving.start_in_background(
                    runtime, lambda: self._write(write, save), needs_other_ranks=self._ranks.size > 1
                )
            else:
                self._write(write, save)
                self._saved_at = time.monotonic()
        return name

    def _write(self, write: Callable[[str], None], save: Save) -> None:
        record = self._record
        is_written: bool | None = False
        try:
            write(save["name"])
            is_written = True
        except OutdatedError:
            is_written = None  # The next save copies it.
        except Exception as error:
            record.say(f"warning: the checkpoint of step {save['step']} was not saved: {type(error).__name__}: {error}")
        outcomes = self._ranks.gather("written", is_written)
        self._is_overdue = None in outcomes
        if all(outcomes):
            latest = [*record.saves, save][-_KEPT:]
            record.saves = [each for each in record.saves if each["has_ended"] and each not in latest] + latest
            record.keep(self._ranks)
            if record.rank == 0:
                self._runtime.report_checkpoint(save["step"])
            self._ranks.meet("kept")
            record.journal.forget_before(latest[0]["name"])
            record.checkpoints.keep_only([each["name"] for each in record.saves])
