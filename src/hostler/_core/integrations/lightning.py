"""Hooks into Lightning's `Trainer`, in both its distributions: `lightning` and `pytorch_lightning`."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from hostler._core.files.installing import note_best_checkpoint
from hostler._core.frameworks.patches import lightning as patches
from hostler._core.integrations import variables_for_subprocesses
from hostler._core.integrations.capturing import capture_from_trainer
from hostler._core.integrations.hooking import guarded, hooked_runtime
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
from hostler._core.job.variables import temporarily

_LIBRARY = "Lightning"
_FILE = "model.ckpt"
_OUR_CALLBACK = "hostler._core.frameworks.experiments.lightning_callback"


class _Stopped(BaseException):
    """Ends `fit` at a stop. At a `KeyboardInterrupt`, Lightning would kill the other ranks and exit with status 1."""


def hook(module: ModuleType) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")
    patches.observe_metrics(package, _on_metrics)
    patches.number_logs_as_elsewhere(package)
    can_resume = patches.add_events(package, _choose_checkpoint, _after_epoch)
    original = module.Trainer.fit

    @functools.wraps(original)
    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        begin_training(self)
        runtime = callback = None
        with guarded(f"{_LIBRARY}: preparing to save and resume"):
            runtime = hooked_runtime()
            if runtime and can_resume and not _has_our_callback(self):
                if where := obstacle() or _obstacle_in(self):
                    capture_only(_LIBRARY, where, self.is_global_zero)
                else:
                    names_checkpoint = bool(args[4] if len(args) > 4 else kwargs.get("ckpt_path"))
                    training = Training(runtime, _LIBRARY, "after each epoch and at a stop")
                    callback = _callback_class(package)(training, names_checkpoint)
        if runtime is None:
            return original(self, *args, **kwargs)
        with _sigterm_is_no_success(), _hooks_in_new_ranks(self), _noting_best(self):
            if callback is None:
                return original(self, *args, **kwargs)
            with callback.attached_to(self):
                return original(self, *args, **kwargs)

    module.Trainer.fit = fit


@contextmanager
def _noting_best(trainer: Any) -> Iterator[None]:
    try:
        yield
    finally:
        for each in trainer.checkpoint_callbacks:
            if getattr(each, "monitor", None) and (best := getattr(each, "best_model_path", None)):
                note_best_checkpoint(best)
                break


class _Fit:
    """The callback of one `fit`, which saves, resumes and stops it. `_callback_class` adds Lightning's base."""

    def __init__(self, training: Training, names_checkpoint: bool) -> None:
        self._training, self._names_checkpoint = training, names_checkpoint
        self._is_resuming = False
        self._rate_factors: list[float] = []
        self._handles_sigterm = has_own_sigterm_handler()

    @contextmanager
    def attached_to(self, trainer: Any) -> Iterator[None]:
        is_started_rank = _starts_ranks(trainer) and trainer.local_rank > 0 and "RANK" not in os.environ
        trainer.callbacks.append(self)
        try:
            with self._training:
                yield
        except _Stopped:
            # The first rank kills all when one that it started fails.
            raise SystemExit(0) if is_started_rank else KeyboardInterrupt from None
        finally:
            trainer.callbacks[:] = [each for each in trainer.callbacks if each is not self]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Be pickled and copied as a plain callback, since code may copy a model, and with it its trainer."""
        return type(self).__bases__[-1], ()

    def choose_checkpoint(self, trainer: Any, own_checkpoint: Any) -> Path | None:
        group = torch_group(trainer.strategy.root_device) if trainer.world_size > 1 else Group()
        found = self._training.begin(group, lambda: _describe(trainer), self._names_checkpoint or bool(own_checkpoint))
        self._is_resuming = found is not None
        return found / _FILE if found else None

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Have each `ModelCheckpoint` keep its best model, which it forgets if its folder has changed.

        That folder often has the time or a version in its name, and so is another in each attempt.
        """
        with guarded(f"{_LIBRARY}: keeping the best checkpoint"):
            for each in trainer.checkpoint_callbacks if self._is_resuming else ():
                state = checkpoint["callbacks"].get(each.state_key, {})
                if state.get("best_k_models") and all(map(os.path.exists, state["best_k_models"])):
                    state["dirpath"] = each.dirpath

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """Note the learning rates as the code has built them, before a checkpoint replaces them."""
        with guarded(f"{_LIBRARY}: reading the learning rates"):
            groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
            self._rate_factors = self._training.rate_factors([float(g.get("initial_lr", g["lr"]) or 0) for g in groups])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if any(factor != 1 for factor in self._rate_factors):
            with guarded(f"{_LIBRARY}: setting the learning rates after --init-from"):
                _scale_rates(trainer, self._rate_factors)
        if not self._handles_sigterm:
            self._training.start_polling()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if not self._training.should_stop() or patches.is_accumulating(trainer):
            return
        # Resumed from here, Lightning would skip a validation or the epoch's end that is due. So those come first.
        interval = trainer.val_check_batch
        count = index if trainer.check_val_every_n_epoch else trainer.fit_loop.total_batch_idx
        if (
            not trainer.is_last_batch
            and not _is_finished(trainer)
            and (interval == 1 or not interval or (count + 1) % interval)
        ):
            self._stop(trainer)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._training.group.size == 1:  # Otherwise the ranks may have unequal numbers of batches.
            self._training.should_stop()  # It shows progress.

    def after_epoch(self, trainer: Any) -> None:
        is_last = _is_finished(trainer)  # Resumed from there, `fit` would return at once, and with no metrics.
        if not is_last and self._training.should_stop():
            self._stop(trainer)
        if self._training.is_resumable:
            self._training.save(trainer.global_step, functools.partial(_write, trainer), is_last)

    def _stop(self, trainer: Any) -> None:
        self._training.stop(trainer.global_step, functools.partial(_write, trainer))
        raise _Stopped


@functools.cache
def _callback_class(package: str) -> type[_Fit]:
    return type("HostlerCallback", (_Fit, sys.modules[package].Callback), {})


def _fit_of(trainer: Any) -> _Fit | None:
    if trainer.state.fn != "fit":
        return None
    return next((each for each in trainer.callbacks if isinstance(each, _Fit)), None)


def _choose_checkpoint(trainer: Any, own_checkpoint: Any) -> Path | None:
    fit = _fit_of(trainer)
    return fit.choose_checkpoint(trainer, own_checkpoint) if fit else None


def _after_epoch(trainer: Any) -> None:
    if fit := _fit_of(trainer):
        fit.after_epoch(trainer)


def _on_metrics(trainer: Any, metrics: Mapping[str, Any], step: Any) -> None:
    with guarded(f"{_LIBRARY}: recording metrics"):
        if not trainer.is_global_zero:
            return
        values = dict(metrics)
        if step is None and (step := values.pop("step", None)) is None:
            step = patches.logged_step(trainer)
            values.setdefault("epoch", trainer.current_epoch)
        is_left_to_callback = _has_our_callback(trainer) and trainer.state.fn == "fit"
        capture_from_trainer(_LIBRARY, step, values, record=not is_left_to_callback)


def _scale_rates(trainer: Any, factors: Sequence[float]) -> None:
    """Scale each parameter group's learning rate, and what its schedulers compute it from."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    by_group = {id(group): factor for group, factor in zip(groups, factors, strict=True)}
    for group in groups:
        for name in {"lr", "initial_lr", "max_lr", "min_lr"} & group.keys():
            group[name] *= by_group[id(group)]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    for scheduler in schedulers:
        schedulers += getattr(scheduler, "_schedulers", ())  # The parts of a sequence or a chain.
        if hasattr(scheduler, "base_lrs"):
            pairs = zip(scheduler.base_lrs, scheduler.optimizer.param_groups, strict=True)
            scheduler.base_lrs = [rate * by_group[id(group)] for rate, group in pairs]


def _write(trainer: Any, folder: Path) -> Path:
    patches.save_checkpoint(trainer, folder / _FILE)
    return folder


def _is_finished(trainer: Any) -> bool:
    limits = ((trainer.current_epoch, trainer.max_epochs), (trainer.global_step, trainer.max_steps))
    has_met_minimums = trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (
        trainer.min_steps or 0
    )
    return (trainer.should_stop and has_met_minimums) or any(
        limit not in (None, -1) and done >= limit for done, limit in limits
    )


def _has_our_callback(trainer: Any) -> bool:
    module = sys.modules.get(_OUR_CALLBACK)
    return module is not None and any(isinstance(each, module.LightningCallback) for each in trainer.callbacks)


def _obstacle_in(trainer: Any) -> str | None:
    strategy = trainer.strategy
    kinds = {kind.__name__ for each in trainer.callbacks for kind in type.mro(type(each))}
    if type(strategy).__name__ not in ("SingleDeviceStrategy", "DDPStrategy"):
        return f"under {type(strategy).__name__}"
    if strategy.launcher is not None and not _starts_ranks(trainer):
        return "under ddp_spawn or ddp_fork"
    if _starts_ranks(trainer) and sys.platform != "linux" and "RANK" not in os.environ:
        return "ranks that Lightning starts, except on Linux"  # They cannot reach the agent.
    if type(strategy.checkpoint_io).__name__ not in ("TorchCheckpointIO", "AsyncCheckpointIO"):
        return f"with {type(strategy.checkpoint_io).__name__}"
    if kinds & {"LearningRateFinder", "BatchSizeFinder"}:
        return "with Lightning's tuner"
    if trainer.fast_dev_run:
        return "a fast_dev_run"
    return None


def _starts_ranks(trainer: Any) -> bool:
    """Tell whether Lightning runs the script again for each rank that no launcher has started."""
    return type(trainer.strategy.launcher).__name__ == "_SubprocessScriptLauncher"


def _describe(trainer: Any) -> object:
    model, data = trainer.lightning_module, trainer.datamodule
    settings = [
        numbers_in(vars(each)) + numbers_in(getattr(each, "hparams", {})) for each in (model, data) if each is not None
    ]
    return torch_layers(model), settings, trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches


def _hooks_in_new_ranks(trainer: Any) -> AbstractContextManager[None]:
    """Have the ranks that Lightning starts itself install the hooks too."""
    return temporarily({} if trainer.strategy.launcher is None else variables_for_subprocesses(os.environ))


@contextmanager
def _sigterm_is_no_success() -> Iterator[None]:
    """Die by SIGTERM if that ends the block. Lightning would exit with status 0, which looks like success."""
    is_handled = has_own_sigterm_handler() or threading.current_thread() is not threading.main_thread()
    try:
        yield
    except SystemExit as error:
        if type(error).__name__ == "SIGTERMException":
            error.code = 128 + signal.SIGTERM
            if not is_handled:
                with guarded("flushing the output"):
                    sys.stdout.flush()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
        raise
