"""Tell the launcher whether the weights that the last training has left are finite, whatever the code logs."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import sys
import time
import weakref
from types import ModuleType
from typing import Any

from hostler._core.integrations.hooking import guarded, send
from hostler._core.integrations.loop.tensors import Finiteness, is_traced
from hostler._core.protocol import messages
from hostler._core.worker.managed import note_progress

_DOING = "checking that the weights are finite"
_STEPS_BETWEEN_CHECKS = 50
_HOPELESS_STEPS = 100
_MOST_NEW_EACH_SECOND = 50  # Some code makes an optimizer for every step.

_ticks = itertools.count()
_by_optimizer: weakref.WeakKeyDictionary[Any, Weights | None] = weakref.WeakKeyDictionary()
_relevant: list[Weights] = []  # Those that may yet turn out to be of the last training.
_last_report: tuple[int, str | None] | None = None


class Weights:
    """The parameters of one optimizer. They are checked now and then, and last when that optimizer goes."""

    def __init__(self, optimizer: Any) -> None:
        self.first_tick = self.last_tick = next(_ticks)
        self.born, self.has_ended = time.monotonic(), False
        self.problem: str | None = None
        self._groups, self._pid = optimizer.param_groups, os.getpid()
        self._steps, self._bad_since = 0, 0
        self._at_first = Finiteness(self._parameters())
        self._check: tuple[int, Finiteness] | None = None
        weakref.finalize(optimizer, self.end).atexit = False

    def step(self, optimizer: Any) -> None:
        self._steps += 1
        self.last_tick, self._groups = next(_ticks), optimizer.param_groups
        if self._check and self._check[1].is_ready:
            (steps, found), self._check = self._check, None
            self._judge(steps, found)
            if self.problem and steps - self._bad_since >= _HOPELESS_STEPS:
                report(self.problem, is_hopeless=True)
        if not self._steps % _STEPS_BETWEEN_CHECKS and not self._check:
            self._check = self._steps, Finiteness(self._parameters())

    def end(self) -> None:
        if self._pid == os.getpid() and not self.has_ended:
            self.has_ended = True
            with guarded(_DOING):
                self._judge(self._steps, Finiteness(self._parameters()))
            self._groups = []
            _report_last_training()

    def _parameters(self) -> list[Any]:
        return [each for group in self._groups for each in group["params"]]

    def _judge(self, steps: int, found: Finiteness) -> None:
        count, at_first = len(self._parameters()), self._at_first.others()
        # A mask may be infinite on purpose. But if most were, the training began from a ruined checkpoint.
        bad = found.others() - (at_first if len(at_first) <= count / 2 else set())
        if bad and not self.problem:
            self._bad_since = steps
        text = f"{len(bad)} of its {count} weight tensors are NaN or infinite, by step {self._bad_since}"
        self.problem = text if bad else None


def hook_torch(module: ModuleType) -> None:
    module.register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Any, *_: Any) -> None:
    if sys.modules["torch"].compiler.is_compiling():  # First, so that nothing else is traced.
        return
    with guarded(_DOING):
        if is_traced():
            return
        if optimizer not in _by_optimizer:
            _by_optimizer[optimizer] = None  # So it stays, if this fails.
            _by_optimizer[optimizer] = _begin(optimizer)
        if weights := _by_optimizer[optimizer]:
            weights.step(optimizer)


def _begin(optimizer: Any) -> Weights | None:
    note_progress()
    _end_at_exit()
    recent = [each for each in _relevant if each.born > time.monotonic() - 1]
    _relevant[:] = [each for each in _relevant if each in recent or not each.has_ended]
    if sum(each.has_ended for each in recent) >= _MOST_NEW_EACH_SECOND:
        return None
    _relevant.append(Weights(optimizer))
    return _relevant[-1]


@functools.cache
def _end_at_exit() -> None:
    def end_all() -> None:
        for each in list(_relevant):
            each.end()

    atexit.register(end_all)
    if util := sys.modules.get("multiprocessing.util"):  # Its forked processes skip `atexit`.
        util.Finalize(None, end_all, exitpriority=0)


def _report_last_training() -> None:
    """The last training has the optimizer that stepped last, and all that took turns with it."""
    last = max(_relevant, key=lambda each: each.last_tick, default=None)
    problems = [each.problem for each in _relevant if last and each.last_tick >= last.first_tick and each.has_ended]
    report(next(filter(None, problems), None))


def report(problem: str | None, is_hopeless: bool = False) -> None:
    global _last_report
    if _last_report != (state := (os.getpid(), problem)) or is_hopeless:
        _last_report = state
        with guarded(_DOING):
            nested_rank = os.environ.get("RANK", "0")
            send(messages.WeightsChecked(problem=problem, is_hopeless=is_hopeless, process=nested_rank))
