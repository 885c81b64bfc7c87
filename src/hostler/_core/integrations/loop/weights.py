"""Look at the weights that optimizers hold: whether they change, and whether they are finite."""

from __future__ import annotations

import itertools
import os
import time
import weakref
from typing import Any

from hostler._core.integrations.hooking import guarded, send
from hostler._core.integrations.loop.reporting import rank_and_size, report_finding, users_line
from hostler._core.integrations.loop.tensors import Survey, scalar
from hostler._core.protocol import messages
from hostler._core.worker import saving

_DOING = "checking the weights"
_FIRST_CHECKS, _STEPS_BETWEEN_CHECKS = (10, 20), 50
_FEWEST_STEPS, _FEWEST_SECONDS, _MOST_SECONDS = 5, 2, 10  # Between checks.
_HOPELESS_STEPS = 100
_MOST_NEW_EACH_SECOND = 50  # Some code makes an optimizer for every step.
_MOST_DISCARDED = 60  # Gradients that are cleared before any step. A scaler skips the first few.
_MOST_NODES, _MOST_FOLLOWED = 100_000, 4

_ticks = itertools.count()
_by_optimizer: weakref.WeakKeyDictionary[Any, Weights | None] = weakref.WeakKeyDictionary()
_made: weakref.WeakSet[Any] = weakref.WeakSet()  # All optimizers, also those that have not stepped.
_versions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_relevant: list[Weights] = []  # Those that may yet turn out to be of the last training.
_last_report: tuple[int, str | None] | None = None


class _Backward:
    """What is known of the backward passes."""

    count = discarded = 0
    first_survey: Survey | None = None
    last_survey: Survey | None = None
    is_graph_wanted = False
    unheld = 0  # How many of the weights that the loss depends on no optimizer has, when that was last asked.


class Weights:
    """The parameters of one optimizer. They are checked now and then, and last when that optimizer goes."""

    def __init__(self, optimizer: Any) -> None:
        self.first_tick = self.last_tick = next(_ticks)
        self.born = self._checked_at = time.monotonic()
        self.has_ended = False
        self.problem: str | None = None
        self.unchanged_steps = 0
        self._groups, self._pid, self._place = optimizer.param_groups, os.getpid(), users_line()
        self._rank = rank_and_size()[0]
        self._steps = self._checked_step = self._bad_since = self._loop_step = 0
        self._at_first = self._previous = Survey(self._parameters())
        self._check: tuple[int, Survey] | None = None
        self._last: Survey | None = None  # Of an optimizer that has gone, until it is judged.
        self._tensors = len(self._parameters())
        self._backward_count = _Backward.count
        weakref.finalize(optimizer, self.end).atexit = False

    def step(self, optimizer: Any, loop_step: int, is_loss_bad: bool) -> None:
        self._steps += 1
        self.last_tick, self._groups, self._loop_step = next(_ticks), optimizer.param_groups, loop_step
        since = self._steps - self._checked_step
        if not self._check and since >= _FEWEST_STEPS and self._is_check_due(since, is_loss_bad):
            parameters = self._parameters()
            self._tensors, self._check = len(parameters), (since, Survey(parameters))
            self._checked_step, self._checked_at = self._steps, time.monotonic()
        if self._check and self._check[1].is_ready:
            (since, survey), self._check = self._check, None
            self._judge_finiteness(survey)
            if self.problem and self._steps - self._bad_since >= _HOPELESS_STEPS:
                report(self.problem, self._rank, is_hopeless=True)
            if not self.problem:
                self._judge_change(survey, since)

    def _is_check_due(self, steps: int, is_loss_bad: bool) -> bool:
        """A check costs as much as the model has tensors, so quick steps get few of them while all is well."""
        seconds = time.monotonic() - self._checked_at
        if steps < _STEPS_BETWEEN_CHECKS:
            return self._steps in _FIRST_CHECKS or seconds > _MOST_SECONDS
        return seconds > _FEWEST_SECONDS or is_loss_bad or bool(self.problem or self.unchanged_steps)

    def is_ruined(self) -> bool:
        """Tell whether the weights are not finite now. This waits for the device."""
        return not self.has_ended and bool(self._not_finite(Survey(self._parameters())))

    def end(self, wait: bool = False) -> None:
        """Let go of the weights. An optimizer may go in the midst of a training, so this need not wait for them."""
        if self._pid != os.getpid():
            return
        with guarded(_DOING):
            if not self.has_ended:
                self.has_ended, parameters, self._groups = True, self._parameters(), []
                self._tensors, self._last = len(parameters), Survey(parameters)
            if self._last and (wait or self._last.is_ready):
                last, self._last = self._last, None
                self._judge_finiteness(last, is_last=True)
                _report_last_training(self._rank)

    def _parameters(self) -> list[Any]:
        return [each for group in self._groups for each in group["params"]]

    def _not_finite(self, survey: Survey) -> set[int]:
        # A mask may be infinite on purpose. But if most were, the training began from a ruined checkpoint.
        at_first = self._at_first.not_finite()
        return survey.not_finite() - (at_first if len(at_first) <= self._tensors / 2 else set())

    def _judge_finiteness(self, survey: Survey, is_last: bool = False) -> None:
        bad, has_stayed = self._not_finite(survey), self.problem is not None
        if not has_stayed:
            self._bad_since = self._steps
        text = f"{len(bad)} of its {self._tensors} weight tensors are NaN or infinite, by step {self._bad_since}"
        self.problem = text if bad else None
        if bad and has_stayed and not is_last:
            advice = "lower the rate, clip the gradients, or look for NaN in the data"
            report_finding("non-finite", self._loop_step, f"the optimizer in {self._place}: {text}; {advice}")

    def _judge_change(self, survey: Survey, steps: int) -> None:
        is_same = bool(sums := survey.checksums()) and sums == self._previous.checksums()
        has_ever_changed = sums != self._at_first.checksums()
        self._previous, self.unchanged_steps = survey, self.unchanged_steps + steps if is_same else 0
        has_run_backward, self._backward_count = _Backward.count > self._backward_count, _Backward.count
        if not is_same:
            return
        has_gradients = any(each.grad is not None for each in self._parameters())
        others = (each for each in _relevant if each is not self and each.last_tick > self.first_tick)
        is_alone = all(each.unchanged_steps for each in others)  # A discriminator may begin later, on purpose.
        _Backward.is_graph_wanted = not has_gradients
        if self.unchanged_steps == steps:  # The next check confirms it.
            return
        if not has_gradients and _Backward.unheld and has_run_backward:
            why = (
                f"the loss depends on {_Backward.unheld} weight tensors that no optimizer holds, and on none of its own"
            )
            advice = (
                "make the optimizer from the model that is trained, after that has been copied, wrapped or replaced"
            )
        elif not is_alone:
            return
        elif not has_gradients and has_run_backward:
            why, advice = (
                "none has a gradient",
                "call zero_grad before backward, and look for a detach or frozen layers",
            )
        elif not has_gradients:
            why, advice = "no backward pass has run", "call loss.backward() before the step"
        elif all(type(rate := scalar(group.get("lr"))) is float and rate == 0 for group in self._groups):
            why, advice = "its learning rate is 0", "check the rate, and the length and unit of its schedule"
            if self.unchanged_steps < _HOPELESS_STEPS:  # A schedule may rest at 0 for a while.
                return
        elif not has_ever_changed and self.unchanged_steps >= _STEPS_BETWEEN_CHECKS:
            why = "the gradients are 0, or the updates too small for the weights' precision"
            advice = "call zero_grad before backward, raise the rate, or keep the weights in float32"
        else:  # It has converged.
            return
        text = f"{self.unchanged_steps} steps of the optimizer in {self._place} have changed no weight: {why}; {advice}"
        report_finding("not-learning", self._loop_step, text)


def on_new_optimizer(optimizer: Any) -> None:
    _made.add(optimizer)


def count_optimizers() -> int:
    return len(_made)


def before_step(optimizer: Any, loop_step: int, is_loss_bad: bool) -> None:
    try:
        weights = _by_optimizer[optimizer]
    except KeyError:
        _by_optimizer[optimizer] = None  # So it stays, if this fails.
        weights = _by_optimizer[optimizer] = _begin(optimizer)
    if weights:
        weights.step(optimizer, loop_step, is_loss_bad)


def stepped_unseen() -> list[Any]:
    """Return the optimizers whose last weight has been written since the call before."""
    found = []
    for optimizer in list(_made)[:_MOST_FOLLOWED]:
        if groups := [group for group in getattr(optimizer, "param_groups", ()) if group["params"]]:
            before, _versions[optimizer] = _versions.get(optimizer), groups[0]["params"][-1]._version
            found += [optimizer] if before not in (None, _versions[optimizer]) else []
    return found


def before_backward(loss: Any) -> None:
    _Backward.count += 1
    if _Backward.is_graph_wanted:
        _Backward.is_graph_wanted = False
        held = {id(each) for one in _made for group in getattr(one, "param_groups", ()) for each in group["params"]}
        leaves = _leaves_of(loss)
        _Backward.unheld = 0 if held & leaves else len(leaves)
    elif not _relevant and _made and _Backward.count <= _MOST_DISCARDED * 16:
        _note_unused_gradients(loss)


def _note_unused_gradients(loss: Any) -> None:
    """Notice a loop that clears its gradients, and never steps."""
    parameters = [each for one in _made for group in getattr(one, "param_groups", ()) for each in group["params"]]
    if any(each.grad is not None for each in parameters):
        return
    _Backward.discarded += 1
    if _Backward.discarded == 1:
        _Backward.first_survey = Survey(parameters)
    elif _Backward.discarded == _MOST_DISCARDED:
        _Backward.last_survey = Survey(parameters)
    elif (first := _Backward.first_survey) and (last := _Backward.last_survey) and last.is_ready:
        _Backward.last_survey = None
        if first.checksums() == last.checksums() and _leaves_of(loss) & set(map(id, parameters)):
            text = (
                f"{_MOST_DISCARDED} backward passes in {users_line()} have changed no weight: no optimizer has stepped"
            )
            report_finding("not-learning", None, f"{text}; call optimizer.step() before the gradients are cleared")


def _leaves_of(loss: Any) -> set[int]:
    pending, seen, leaves = [getattr(loss, "grad_fn", None)], set[Any](), set[int]()
    while pending and len(seen) < _MOST_NODES:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
            if type(getattr(node, "variable", None)).__name__ == "Parameter":
                leaves.add(id(node.variable))
    return leaves


def _begin(optimizer: Any) -> Weights | None:
    recent = [each for each in _relevant if each.born > time.monotonic() - 1]
    _relevant[:] = [each for each in _relevant if each in recent or not each.has_ended]
    if len(recent) >= _MOST_NEW_EACH_SECOND:
        return None
    saving.are_weights_ruined = are_ruined
    _relevant.append(Weights(optimizer))
    return _relevant[-1]


def _last_training() -> list[Weights]:
    """It has the optimizer that stepped last, and all that took turns with it."""
    last = max(_relevant, key=lambda each: each.last_tick, default=None)
    return [each for each in _relevant if last and each.last_tick >= last.first_tick]


def are_ruined() -> bool:
    with guarded(_DOING):
        return any(each.is_ruined() for each in _last_training())
    return False


def end_all() -> None:
    for each in list(_relevant):
        each.end(wait=True)


def _report_last_training(rank: int) -> None:
    report(next((each.problem for each in _last_training() if each.has_ended and each.problem), None), rank)


def report(problem: str | None, rank: int, is_hopeless: bool = False) -> None:
    global _last_report
    if _last_report != (state := (os.getpid(), problem)) or is_hopeless:
        if not is_hopeless:  # That report only stops a trial. A run is judged by the one at its end.
            _last_report = state
        with guarded(_DOING):
            send(messages.WeightsChecked(problem=problem, is_hopeless=is_hopeless, own_rank=rank))
