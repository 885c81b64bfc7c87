"""Turn what the hooks see into points of a curve: the loss, the rate, and where each step's time went.

A step is that of the *main* optimizer, which is the first to step, until it falls silent. The loss of a step is the sum
of those that were backpropagated for it.
"""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from types import FrameType
from typing import TYPE_CHECKING, Any

from hostler._core.integrations.hooking import calling_frames, guarded, send
from hostler._core.integrations.loop import replicas, weights
from hostler._core.integrations.loop.memory import MemoryWatch, resident_bytes
from hostler._core.integrations.loop.reporting import rank_and_size, report_finding, users_line
from hostler._core.integrations.loop.tensors import Later, is_captured, scalar
from hostler._core.integrations.loop.trainings import Trainings
from hostler._core.protocol import messages
from hostler._core.worker.managed import note_progress

if TYPE_CHECKING:
    from hostler._core.protocol.findings import LoopFacts, Point, Training

_SENT_AT_ONCE, _EACH_A_POINT = 20, 1000  # So many of the first steps.
_SECONDS_A_MESSAGE, _SECONDS_A_POINT = 0.25, 0.1  # After those.
_MOST_VALUES = 32  # Of one name, in one point's mean.
_MOST_OPTIMIZERS, _SILENT_STEPS, _MOST_SKIPPED = 4, 50, 50
_NAMES = [(f"loss{end}", f"lr{end}", f"grad_norm{end}") for end in ("", "_2", "_3", "_4")]
_ENVIRONMENTS = ("gym", "gymnasium", "envpool", "dm_env", "pettingzoo", "torchrl")

_clock = time.perf_counter
is_muted = False  # The code is taking steps for the second time, which are no part of its curve.


class _Loop:
    """The training of this process, whose main thread is `thread`."""

    def __init__(self, thread: int | None) -> None:
        self.step, self.thread = 0, thread
        self.loss: Any = None  # Since the last step of any optimizer.
        self.unscaled: Any = None
        self.norm: Any = None
        self.skipped = 0  # Steps in a row that a scaler has left out.
        self.is_in_backward = self.is_in_collective = self.has_hooked_steps = self.is_loss_placed = False
        self.open_steps: list[int] = []  # The ids of their frames, the outermost first.
        self.waits: dict[int, float] = {}  # For each data loader's iterator, since the last backward pass.
        self.data_seconds = self.sync_seconds = 0.0  # Since the last point.
        self.places: dict[int, str] = {}  # Where each iterator is read.
        self.facts: LoopFacts = {
            "loss": "",
            "data": "",
            "is_on_gpu": False,
            "is_reinforced": False,
            "optimizers": 1,
            "is_counted": True,
        }
        self.trainings = Trainings()
        self._begins: Training | None = None  # For the next point.
        self._sent_facts: LoopFacts | None = None
        self._optimizers: list[weakref.ref[Any]] = []
        self._since_main = self._own_steps = self._steps_in_point = 0
        self._values: dict[str, list[Any]] = {}
        self._point_began: float | None = None
        self._sent_at = 0.0
        self._unread: deque[tuple[Point, list[str], Later | None]] = deque()
        self._points: list[Point] = []
        self._rank, self._memory = (0, 1), MemoryWatch()

    def before_step(self, optimizer: Any) -> None:
        weights.before_step(optimizer, self.step, type(self.loss) is float and not math.isfinite(self.loss))
        if self._rank[1] > 1 and self._optimizers[0]() is optimizer:
            replicas.before_step(optimizer, self.step)

    def on_step(self, optimizer: Any) -> None:
        if is_muted:
            self.loss = self.norm = None
            return
        place = self._place_of(optimizer)
        if place is None:
            self.loss = self.norm = None
            return
        rate, values = _highest_rate(optimizer.param_groups), self._values
        for name, value in zip(_NAMES[place], (self.loss, rate, self.norm), strict=False):
            if value is not None and len(own := values.setdefault(name, [])) < _MOST_VALUES:
                own.append(value)
        if not place:
            self._on_main_step()
        self.loss = self.norm = None
        self.skipped = 0

    def _place_of(self, optimizer: Any) -> int | None:
        known = self._optimizers
        if not (known and known[0]() is optimizer):
            self._since_main += 1
            has_replaced = not known or known[0]() is None or self.trainings.is_successor(optimizer, self.step)
            if has_replaced or self._since_main > _SILENT_STEPS * len(known) * _MOST_OPTIMIZERS:
                self._begin(optimizer, has_replaced)
            else:
                known[1:] = [each for each in known[1:] if each() is not None]
                if not any(each() is optimizer for each in known) and len(known) < _MOST_OPTIMIZERS:
                    known.append(weakref.ref(optimizer))
                    self.facts["optimizers"] = len(known)
                return next((place for place, each in enumerate(known) if each() is optimizer), None)
        self._since_main = 0
        return 0

    def _begin(self, optimizer: Any, has_replaced: bool) -> None:
        if not self._optimizers:
            note_progress()
            atexit.register(_end, os.getpid())
            if util := sys.modules.get("multiprocessing.util"):  # Its forked processes skip `atexit`.
                util.Finalize(None, _end, (os.getpid(),), exitpriority=0)
            # An optimizer that counts its steps has brought the count along from its checkpoint.
            count = next((each.get("step") for each in optimizer.state.values() if isinstance(each, dict)), None)
            if type(count := scalar(count)) is float and not self.step:
                self.step, self.facts["is_counted"] = max(int(count) - 1, 0), False
        begins = self.trainings.begin(optimizer, self.step, has_replaced)
        if begins["is_new"] or not has_replaced or not self._optimizers:
            if self._steps_in_point:
                self._add_point(None)
            self._begins, self._point_began, self._sent_at = begins, None, 0.0
            self.is_loss_placed &= not self._optimizers
        self._optimizers[:], self._rank = [weakref.ref(optimizer)], rank_and_size()
        first = next((each for group in optimizer.param_groups for each in group["params"]), None)
        self.facts["is_on_gpu"] = bool(first is not None and first.is_cuda)
        self.facts["optimizers"] = 1
        self.facts["is_reinforced"] = not sys.modules.keys().isdisjoint(_ENVIRONMENTS)

    def _on_main_step(self) -> None:
        now = _clock()
        self.step += 1
        self._own_steps += 1
        self._steps_in_point += 1
        self.trainings.on_step()
        if self._rank[1] > 1:
            replicas.after_step(self._rank[0], self._own_steps, self.step, self.loss)
        if self._own_steps <= _EACH_A_POINT or now - (self._point_began or 0) >= _SECONDS_A_POINT:
            self._add_point(now)
            if self._own_steps <= _SENT_AT_ONCE or now - self._sent_at >= _SECONDS_A_MESSAGE:
                self._sent_at = now
                self._send(wait=False)

    def _add_point(self, now: float | None) -> None:
        count, began = self._steps_in_point, self._point_began
        point: Point = {"step": self.step, "steps": count, "values": {}}
        if self._begins:
            point["begins"], self._begins = self._begins, None
        if now is not None and began is not None:
            point["seconds"] = [now - began, self.data_seconds, self.sync_seconds]
        on_device: list[tuple[str, Any]] = []
        for name, own in self._values.items():
            if len(own) == 1 and type(own[0]) is float:
                point["values"][name] = own[0]
            elif there := [(name, each) for each in own if type(each) is not float]:
                on_device += there
            else:
                point["values"][name] = _mean(own)
        if on_device:
            device = on_device[0][1].device
            later = Later(sys.modules["torch"].stack([each.to(device, non_blocking=True) for _, each in on_device]))
            self._unread.append((point, [name for name, _ in on_device], later))
        else:
            self._unread.append((point, [], None))
        self._values, self._steps_in_point, self._point_began = {}, 0, now
        self.data_seconds = self.sync_seconds = 0.0

    def _send(self, wait: bool) -> None:
        while self._unread and (wait or not (later := self._unread[0][2]) or later.is_ready):
            point, names, later = self._unread.popleft()
            if later:
                numbers = list(zip(names, later.value(), strict=True))
                point["values"] |= {name: _mean([n for own, n in numbers if own == name]) for name in set(names)}
            self._points.append(point)
        if self._points:
            points, self._points = self._points, []
            facts = None if self.facts == self._sent_facts else self.facts.copy()
            self._sent_facts = facts or self._sent_facts
            memory = self._memory.sample(self.step) if not wait else resident_bytes()
            rank, size = self._rank
            send(messages.LoopRan(own_rank=rank, size=size, pid=os.getpid(), points=points, facts=facts, memory=memory))

    def end(self) -> None:
        if self._steps_in_point:
            self._add_point(None)
        self._send(wait=True)


def _highest_rate(groups: list[dict[str, Any]]) -> Any:
    highest = None
    for group in groups[:8]:
        if type(rate := group.get("lr")) is not float:
            return _highest_of_any_type(groups)
        if highest is None or rate > highest:
            highest = rate
    return highest


def _highest_of_any_type(groups: list[dict[str, Any]]) -> Any:
    rates = [rate for group in groups[:8] if (rate := scalar(group.get("lr"))) is not None]
    return max(rates) if all(type(each) is float for each in rates) and rates else next(iter(rates), None)


def _mean(numbers: list[float]) -> float:
    """A batch whose loss alone is not finite must not hide the others."""
    if len(numbers) == 1:
        return numbers[0]
    finite = [each for each in numbers if math.isfinite(each)]
    return math.fsum(finite) / len(finite) if finite else numbers[-1]


_loop = _Loop(threading.main_thread().ident)


_inherited: list[_Loop] = []


def _start_afresh() -> None:
    global _loop
    _inherited.append(_loop)  # To free one of its CUDA events would abort this fork, such as a loader's worker.
    _loop = _Loop(threading.get_ident())


os.register_at_fork(after_in_child=_start_afresh)


def _end(pid: int) -> None:
    if pid == os.getpid():
        with guarded("watching the training loop"):
            _count_unseen_steps()
            _loop.end()
            replicas.end()
            weights.end_all()


def count() -> int:
    return _loop.step


def go_on_from(step: int) -> None:
    """The training has been restored to this step."""
    _loop.step, _loop.facts["is_counted"] = step, False


def on_new_optimizer(args: Any, _: Any) -> None:
    weights.on_new_optimizer(args[0])
    _loop.trainings.on_new_optimizer(args[0], _loop.step)


def before_step(optimizer: Any, frame: FrameType) -> None:
    """One optimizer may call another's step, or its base class's, and only the outermost frame counts."""
    if is_captured():
        return
    if opened := _loop.open_steps:  # Those that have raised are no longer on the stack.
        outer = {id(each) for each in calling_frames() if each.f_code is frame.f_code and each is not frame}
        opened[:] = [each for each in opened if each in outer]
    _loop.has_hooked_steps = True
    if not opened:
        _loop.before_step(optimizer)
    opened.append(id(frame))


def after_step(optimizer: Any) -> None:
    if _loop.open_steps and not is_captured():
        _loop.open_steps.pop()
        if not _loop.open_steps:
            _loop.on_step(optimizer)


def before_backward(args: Any, kwargs: Any) -> float | None:
    loop = _loop
    if loop.is_in_backward or is_captured():  # Activation checkpointing calls it again from within.
        return None
    if not loop.has_hooked_steps:
        _count_unseen_steps()
    loss = args[0] if args else kwargs.get("tensors")
    value, loop.unscaled = scalar(loss) if loop.unscaled is None else loop.unscaled, None
    if loop.loss is None:
        loop.loss = value
    elif value is not None:
        is_alike = type(value) is type(loop.loss) and getattr(value, "device", 0) == getattr(loop.loss, "device", 0)
        loop.loss = loop.loss + value if is_alike else value
    if waits := loop.waits:
        if len(waits) == 1:
            longest, seconds = waits.popitem()
        else:
            longest, seconds = max(waits, key=waits.__getitem__), sum(waits.values())
            waits.clear()
        loop.data_seconds += seconds
        loop.facts["data"] = loop.places.get(longest, loop.facts["data"])
    if not loop.is_loss_placed:
        loop.facts["loss"], loop.is_loss_placed = users_line(), True
    weights.before_backward(loss)
    loop.is_in_backward = True
    return _clock()


def _count_unseen_steps() -> None:
    """A compiled step calls no hook, but still raises its weights' versions."""
    if not _loop.has_hooked_steps:
        for optimizer in weights.stepped_unseen():
            _loop.before_step(optimizer)
            _loop.on_step(optimizer)


def after_backward(began: float, _: Any) -> None:
    _loop.is_in_backward = False
    _loop.sync_seconds += _clock() - began  # Under DDP, this is where a rank waits for the others.


def after_clipping(_: Any, norm: Any) -> None:
    _loop.norm = scalar(norm)


def before_clipping_by_norm(args: Any, kwargs: Any) -> None:
    _loop.norm = scalar(args[2] if len(args) > 2 else kwargs.get("total_norm"))


def before_scaling(args: Any, kwargs: Any) -> None:
    _loop.unscaled = scalar(args[1]) if len(args) > 1 else None


def before_scaler_update(args: Any, _: Any) -> None:
    """If the loss is still there, the scaler has skipped the step."""
    loop = _loop
    loss, loop.loss, loop.norm, loop.unscaled = loop.loss, None, None, None
    loop.skipped = 0 if loss is None or not args[0].is_enabled() else loop.skipped + 1
    if loop.skipped == _MOST_SKIPPED:  # The scaler itself has just waited for the device.
        what = (
            "the gradients are"
            if math.isfinite(float(loss))
            else f"the loss is {float(loss)}, and so the gradients are"
        )
        text = f"{what} not finite, and the scaler has skipped {_MOST_SKIPPED} steps in a row, in {loop.facts['loss']}"
        report_finding("non-finite", loop.step, f"{text}; try bfloat16 or a lower rate, and look for NaN in the data")


def before_batch(args: Any, _: Any) -> tuple[int, float] | None:
    if threading.get_ident() != _loop.thread or not sys.modules["torch"].is_grad_enabled():
        return None  # It is fetched ahead, or for an evaluation.
    if (key := id(args[0])) not in _loop.places:
        if len(_loop.places) > _MOST_VALUES:
            _loop.places.clear()
        _loop.places[key] = users_line()
    return key, _clock()


def after_batch(token: tuple[int, float], batch: Any) -> None:
    key, began = token
    if batch is None:  # It has ended. If no backward pass has come between its batches, they were an evaluation's.
        _loop.waits.pop(key, None)
        _loop.places.pop(key, None)
    else:
        _loop.waits[key] = _loop.waits.get(key, 0.0) + _clock() - began


def after_new_iterator(began: float, iterator: Any) -> None:
    if sys.modules["torch"].is_grad_enabled() and len(_loop.waits) < _MOST_VALUES:
        _loop.waits[id(iterator)] = _clock() - began  # Its workers have started.
        _loop.places.pop(id(iterator), None)


def before_collective(*_: Any) -> float | None:
    if _loop.is_in_collective or _loop.is_in_backward:
        return None
    _loop.is_in_collective = True
    return _clock()


def after_collective(began: float, _: Any) -> None:
    _loop.is_in_collective = False
    _loop.sync_seconds += _clock() - began
