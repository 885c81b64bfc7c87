"""Tell a script's next training, such as another fold's, from another optimizer within one training."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from hostler._core.integrations.loop.tensors import Reference, reference_to
from hostler._core.worker import api

if TYPE_CHECKING:
    from hostler._core.protocol.findings import Training

_LEAST_STEPS = 10  # Of a training. Fewer are a trial of the batch size, or an inner loop.
_MOST_KEYS = 200  # Each costs a look at the source, and some code makes an optimizer for every step.


class _Birth(NamedTuple):
    calls: str
    key: str
    step: int


class Trainings:
    def __init__(self) -> None:
        self._births: weakref.WeakKeyDictionary[Any, _Birth] = weakref.WeakKeyDictionary()
        self._uses: Counter[str] = Counter()
        self._calls: str | None = None  # Those that made the main optimizer.
        self._weights: list[Reference] = []
        self._first_step = self._logs_at_first = self._logs_at_last = 0

    def on_step(self) -> None:
        """The launcher cannot count this, since a step reaches it later than the metrics that follow it."""
        self._logs_at_last = getattr(api.installed(), "metrics_sent", 0)

    def on_new_optimizer(self, optimizer: Any, step: int) -> None:
        from hostler._core.integrations.identity import call_site

        if self._uses.total() < _MOST_KEYS:
            calls, variables = call_site(())
            self._uses[place := f"{calls}-{variables}"] += 1
            self._births[optimizer] = _Birth(calls, f"{place}-{self._uses[place]}", step)

    def is_successor(self, optimizer: Any, step: int) -> bool:
        """Tell whether the code that made the main optimizer has made this one since that last stepped."""
        birth = self._births.get(optimizer)
        return bool(birth and birth.step == step >= self._first_step + _LEAST_STEPS and birth.calls == self._calls)

    def begin(self, optimizer: Any, step: int, has_replaced: bool) -> Training:
        """This is now the main optimizer. Unless it `has_replaced` the one before, that may yet go on."""
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        is_other = {id(each.get()) for each in self._weights}.isdisjoint(map(id, weights))
        is_new = has_replaced and is_other and bool(self._weights) and step >= self._first_step + _LEAST_STEPS
        birth = self._births.get(optimizer, _Birth("", "", step))
        self._first_step = step if self._weights else 0  # The first may have been resumed, late in its training.
        self._calls, self._weights = birth.calls, list(map(reference_to, weights))
        follows_curve = self._logs_at_last > self._logs_at_first
        self.on_step()
        self._logs_at_first = self._logs_at_last
        return {"key": birth.key, "is_new": is_new, "follows_curve": follows_curve}
