"""What a PyTorch Experiment's `build_optimizer` returned, and the default training step's update with it."""

from __future__ import annotations

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hostler._core.errors import UsageError
from hostler._core.experiment.checkpoints import Score
from hostler._core.experiment.engine import StepOptions


class Optimizers:
    """The parts of an Experiment's optimizer by their kind, with their state and hyperparameters.

    A `state_dict` holds hyperparameters too, so loading one undoes the values that this run was given.
    `restore_hyperparameters` puts them back.
    """

    def __init__(self, built: Any) -> None:
        self.built = built
        self.parts = list(built) if isinstance(built, tuple | list) else [built]
        if not all(hasattr(part, "state_dict") for part in self.parts):
            raise UsageError("build_optimizer must return an optimizer, or a tuple with its scheduler")
        self.optimizers = [part for part in self.parts if isinstance(part, torch.optim.Optimizer)]
        self.plateaus = [part for part in self.parts if isinstance(part, ReduceLROnPlateau)]
        self.evaluations_reported = 0
        self._schedulers = [part for part in self.parts if isinstance(part, LRScheduler) and part not in self.plateaus]
        self._first_values = {
            index: {key: copy.copy(value) for key, value in part.state_dict().items() if _is_plain(value)}
            for index, part in enumerate(self.parts)
            if part not in self.optimizers and isinstance(part.state_dict(), Mapping)
        }
        self._first_groups = {name: copy.deepcopy(_settings(group)) for name, group in self._groups().items()}
        self._first_states = [copy.deepcopy(scheduler.state_dict()) for scheduler in self._schedulers]

    def state(self) -> Any:
        states = [part.state_dict() for part in self.parts]
        return states if isinstance(self.built, tuple | list) else states[0]

    def load_state(self, saved: Any) -> None:
        for part, state in zip(self.parts, saved if isinstance(saved, list) else [saved], strict=True):
            part.load_state_dict(state)

    def hyperparameters(self) -> dict[str, Any]:
        """Return the plain values in all parts, by names such as `0/0/lr`: the part, its group, and the key."""
        found: dict[str, Any] = {}
        for index, part in enumerate(self.parts):
            if part in self.optimizers:
                groups = [_settings(group) for group in part.param_groups]
                # A scheduler changes `lr`, and keeps the one that the user chose.
                state: Any = [{**group, "lr": group.pop("initial_lr", group.get("lr"))} for group in groups]
            else:
                state = part.state_dict()
            found.update(_plain_values(state, str(index)))
        return found

    def restore_hyperparameters(self, names: Collection[str]) -> None:
        """After `load_state`, give these hyperparameters the values that `build_optimizer` gave them."""
        groups, changes_schedule = self._groups(), False
        for name in names:
            index, key, *rest = name.split("/")
            part = self.parts[int(index)]
            changes_schedule |= part in self._schedulers or rest == ["lr"]
            if first := self._first_groups.get(f"{index}/{key}"):
                keys = ("lr", "initial_lr") if rest == ["lr"] else rest[:1]
                groups[f"{index}/{key}"].update({one: copy.deepcopy(first[one]) for one in keys if one in first})
            elif part not in self._schedulers and key in (values := self._first_values.get(int(index), {})):
                part.load_state_dict({**part.state_dict(), key: values[key]})
        if self._schedulers and changes_schedule:
            for name, first in self._first_groups.items():
                groups[name].update(copy.deepcopy(first))
            self._replay_schedulers()

    def _groups(self) -> dict[str, dict[str, Any]]:
        return {
            f"{index}/{number}": group
            for index, part in enumerate(self.parts)
            for number, group in enumerate(part.param_groups if part in self.optimizers else ())
        }

    def _replay_schedulers(self) -> None:
        """Step the new schedulers as often as the saved ones were, since most derive each rate from the last."""
        left = []
        for scheduler, first in zip(self._schedulers, self._first_states, strict=True):
            left.append(_steps_taken(scheduler.state_dict()) - _steps_taken(first))
            scheduler.load_state_dict(copy.deepcopy(first))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of")  # PyTorch expects an optimizer's step between them.
            for step in range(max(left)):
                for scheduler, steps in zip(self._schedulers, left, strict=True):
                    if step < steps:
                        try:
                            scheduler.step()
                        except ValueError as error:
                            raise UsageError(
                                f"the new {type(scheduler).__name__} ends before the checkpoint's step ({error}): "
                                "make it longer"
                            ) from None

    def report_evaluation(self, metrics: Mapping[str, float], score: Score) -> None:
        """Step each `ReduceLROnPlateau`, unless the Experiment's own code steps it."""
        for plateau in self.plateaus:
            if plateau.last_epoch != self.evaluations_reported:
                continue
            if plateau.mode == "max" and not score.higher_is_better:
                raise UsageError(
                    'ReduceLROnPlateau(mode="max") needs a metric that rises: add --best-metric NAME --higher-is-better'
                )
            plateau.step(metrics["loss"] if plateau.mode == "min" and score.higher_is_better else score.value)
        self.evaluations_reported += 1


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _steps_taken(state: Mapping[str, Any]) -> int:
    # A ChainedScheduler has no count of its own.
    return int(state["last_epoch"]) if "last_epoch" in state else _steps_taken(state["_schedulers"][0])


def _plain_values(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the numbers, texts and switches in a state, by their paths."""
    if isinstance(value, Counter):  # MultiStepLR's milestones, which are its keys.
        yield name, sorted(map(int, value.elements()))
    elif isinstance(value, list | tuple) and _is_plain(value):
        yield name, list(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _plain_values(item, f"{name}/{key}")
    elif _is_plain(value):
        yield name, value
    elif isinstance(value, torch.Tensor) and name.endswith("/lr"):
        yield name, float(value)


class Updater:
    """Accumulates gradients, scales a float16 loss, updates the weights, and steps the schedulers that need no metric.

    `no_sync` is DDP's, and spares the workers an exchange of gradients for a batch that ends in no update.
    """

    def __init__(
        self,
        optimizers: Optimizers,
        options: StepOptions,
        device: torch.device,
        no_sync: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._optimizers, self._batches_per_update = optimizers, options.accumulate_steps
        self._device, self._no_sync = device, no_sync
        self._scaler = torch.amp.GradScaler(device.type, enabled=options.mixed_precision == "float16")
        self.pending = 0  # Batches whose gradients wait for the next update.
        self.has_run = False  # An Experiment's own `train_step` may never call it.

    def train_step(self, measure: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
        """Learn from the loss among the metrics that `measure` computes, and return them."""
        self.has_run = True
        if not self.pending:
            for optimizer in self._optimizers.optimizers:
                optimizer.zero_grad()
        self.pending += 1
        updates = self.pending >= self._batches_per_update
        with nullcontext() if updates else self._no_sync():
            metrics = measure()
            with torch.autocast(self._device.type, enabled=False):
                self._scaler.scale(metrics["loss"]).backward()
                if updates:
                    self._update()
        return metrics

    def _update(self) -> None:
        if self.pending > 1:
            parameters = {one for optimizer in self._optimizers.optimizers for one in parameters_of(optimizer)}
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(self.pending)
        for part in self._optimizers.parts:
            if part in self._optimizers.optimizers:
                self._scaler.unscale_(part)  # A fused optimizer would do this itself, but after the clipping.
                self._scaler.step(part)
            elif part not in self._optimizers.plateaus:
                part.step()
        self._scaler.update()
        self.pending = 0

    def state(self) -> dict[str, Any]:
        return {"pending": self.pending, "scaler": self._scaler.state_dict()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        # After a change to or from float16, the waiting gradients have the wrong scale.
        if bool(state["scaler"]) == self._scaler.is_enabled():
            self.pending = state["pending"]
            self._scaler.load_state_dict(state["scaler"])


def clip_before_each_update(optimizer: torch.optim.Optimizer, norm: float) -> None:
    """Make an optimizer clip its gradients whenever it steps, and so in an Experiment's own `train_step` too."""

    def clip(*_: Any) -> None:
        torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), norm)

    optimizer.register_step_pre_hook(clip)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
