"""Hooks into Transformers' `Trainer`, and so into its subclasses, such as TRL's."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from hostler._core.files.installing import note_best_checkpoint
from hostler._core.frameworks.patches import transformers as patches
from hostler._core.integrations.capturing import capture_from_trainer
from hostler._core.integrations.hooking import guarded, hooked_runtime, say
from hostler._core.integrations.identity import numbers_in, torch_layers
from hostler._core.integrations.stages import begin_training
from hostler._core.integrations.training import (
    Group,
    Training,
    capture_only,
    has_own_sigterm_handler,
    obstacle,
    torch_group,
)

_LIBRARY = "Trainer"
# Accelerate's names for the ways of training in which each rank has the whole model.
_REPLICATED = ("NO", "MULTI_CPU", "MULTI_GPU")
_SETTINGS = ("learning_rate", "weight_decay", "warmup_steps", "max_steps", "num_train_epochs", "seed", "data_seed")


def hook(module: ModuleType) -> None:
    patches.add_default_callback(module, HostlerMetricsCallback)
    original = module.Trainer.train

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        begin_training(self)
        training = None
        with guarded(f"{_LIBRARY}: preparing to save and resume"):
            training = _new_training(self)
        if training is None:
            return original(self, resume_from_checkpoint, *args, **kwargs)
        with training:
            group = torch_group(self.args.device) if self.args.world_size > 1 else Group()
            found = training.begin(group, lambda: _describe(self), names_checkpoint=bool(resume_from_checkpoint))
            callback = _StopCallback(self, training)
            self.add_callback(callback)
            earlier_loss = float(training.resumed_note or 0)
            training.write_note = lambda: repr(earlier_loss + patches.loss_sum(self))
            try:
                with patches.counting_earlier_steps(self, training.saved_step or 0, earlier_loss):
                    return original(self, str(found) if found else resume_from_checkpoint, *args, **kwargs)
            finally:
                self.pop_callback(callback)
                if best := getattr(self.state, "best_model_checkpoint", None):
                    note_best_checkpoint(best)

    module.Trainer.train = train


class _Callback:
    """A `TrainerCallback` that ignores each event. It cannot inherit from that, which this module must not import."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return _ignore


def _ignore(*_: Any, **__: Any) -> None:
    pass


class HostlerMetricsCallback(_Callback):
    """Records what a Trainer logs, also outside `train`. It comes before the callbacks of `report_to`."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any) -> None:
        with guarded(f"{_LIBRARY}: recording metrics"):
            if state.is_world_process_zero:
                capture_from_trainer(_LIBRARY, state.global_step, logs or {})


class _StopCallback(_Callback):
    """Notes the Trainer's own checkpoints, and saves and raises at a stop.

    It stops before a step, when the one before has been logged, evaluated and saved. Setting `should_training_stop`
    would instead end the epoch and the training as if they were complete, and callbacks would publish the model.
    """

    def __init__(self, trainer: Any, training: Training) -> None:
        self._trainer, self._training = trainer, training
        self._is_first_of_epoch = False
        self._has_own_optimizer = trainer.optimizer is not None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._training.is_from_other_run and not self._has_own_optimizer:
            with guarded(f"{_LIBRARY}: setting the learning rate after --init-from"):
                _use_own_learning_rate(self._trainer)
        if not has_own_sigterm_handler():  # Not sooner: `enable_jit_checkpoint` installs one at this event.
            self._training.start_polling()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        # Between epochs, the generators' states must be saved before the data loader draws from them.
        self._is_first_of_epoch = True
        self._stop_if_asked()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self._is_first_of_epoch:
            self._stop_if_asked()
        self._is_first_of_epoch = False

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._training.group.size == 1:  # Otherwise the code may evaluate on some ranks only.
            self._training.should_stop()  # It shows progress.

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Resumed from its very last step, a Trainer may take one step more.
        is_last = control.should_training_stop or state.global_step >= state.max_steps
        if self._training.is_resumable and not args.save_only_model:
            keep = self._training.note_last if is_last else self._training.adopt
            keep(state.global_step, Path(args.output_dir) / f"checkpoint-{state.global_step}")

    def _stop_if_asked(self) -> None:
        if self._training.should_stop():
            self._training.stop(self._trainer.state.global_step, functools.partial(patches.save_into, self._trainer))
            raise KeyboardInterrupt


def _use_own_learning_rate(trainer: Any) -> None:
    """Scale the loaded schedule to this run's `learning_rate`. Else all trials of a sweep would have the old one."""
    scheduler, rate = trainer.lr_scheduler, trainer.args.learning_rate
    [before] = set(scheduler.base_lrs)
    scheduler.base_lrs = [rate] * len(scheduler.base_lrs)
    for group, schedule in zip(trainer.optimizer.param_groups, scheduler.lr_lambdas, strict=True):
        # Computed anew, since a schedule that had ended at 0 may now be longer.
        group["initial_lr"], group["lr"] = rate, rate * schedule(scheduler.last_epoch)
    if rate != before and trainer.is_world_process_zero():
        say(f"{_LIBRARY}: the learning rate changes from {before:g} to {rate:g}")


def _new_training(trainer: Any) -> Training | None:
    if not (runtime := hooked_runtime()):
        return None
    kind = trainer.accelerator.distributed_type.name
    is_sharded = getattr(trainer.accelerator, "parallelism_config", None) or getattr(trainer.model, "tp_size", None)
    where = obstacle()
    if trainer.hp_search_backend is not None:
        where = "in hyperparameter_search"
    elif kind not in _REPLICATED:
        where = f"under {kind}"
    elif is_sharded:
        where = "a sharded model"
    if where:
        capture_only(_LIBRARY, where, trainer.is_world_process_zero())
        return None
    return Training(runtime, _LIBRARY, "at a stop")


def _describe(trainer: Any) -> object:
    args, data = trainer.args, trainer.train_dataset
    # By its total, so that a run can go on with other workers.
    batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    config = getattr(getattr(trainer.model, "config", None), "__dict__", {})
    try:
        examples = len(data)
    except TypeError:
        examples = None
    settings = [getattr(args, name, None) for name in _SETTINGS]
    return type(trainer).__name__, torch_layers(trainer.model), numbers_in(config), settings, batch_size, examples
