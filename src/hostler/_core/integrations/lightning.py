"""Hooks into Lightning's `Trainer`, in both its distributions: `lightning` and `pytorch_lightning`."""

from __future__ import annotations

import csv
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from hostler._core.files.installing import note_best_checkpoint
from hostler._core.frameworks.patches import lightning as patches
from hostler._core.integrations import generators, identity, variables_for_subprocesses
from hostler._core.integrations.capturing import capture_from_trainer
from hostler._core.integrations.data_order import DataOrder, Probe, Sources, probe, selection
from hostler._core.integrations.hooking import guarded, hooked_runtime
from hostler._core.integrations.identity import Facts, as_facts, numbers_in, torch_layers
from hostler._core.integrations.save_places import full_path, pattern_in
from hostler._core.integrations.stages import begin_training
from hostler._core.integrations.training import (
    Group,
    Plan,
    Training,
    capture_only,
    has_own_sigterm_handler,
    obstacle,
    torch_group,
)
from hostler._core.integrations.users_code import is_a, is_users_class, library_base, names_used_by
from hostler._core.integrations.variables.following import Variables
from hostler._core.integrations.variables.owners import users_method
from hostler._core.integrations.variables.walking import Library, Root, numbered, settings_of, with_inner_parts
from hostler._core.job.variables import temporarily

_LIBRARY = "Lightning"
_FILE = "model.ckpt"
_SHARDED = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
_SETTINGS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "accumulate_grad_batches", "precision"),
    *("gradient_clip_val", "limit_train_batches", "limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
)
_NO_PARAMETERS = ("pin_memory", "persistent_workers", "resume")
_OUR_CALLBACK = "hostler._core.frameworks.experiments.lightning_callback"


class _Stopped(BaseException):
    """Ends `fit` at a stop. At a `KeyboardInterrupt`, Lightning would kill the other ranks and exit with status 1."""


def hook(module: ModuleType) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")
    patches.observe_metrics(package, _on_metrics)
    patches.number_logs_as_elsewhere(package)
    can_resume = patches.add_events(package, _fit_of)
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
                    training = Training(runtime, _LIBRARY, "after each epoch and at a stop")
                    callback = _callback_class(package)(self, training)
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
    """The callback of one `fit`, which saves, resumes and stops it. `_callback_class` adds Lightning's base.

    It loads a checkpoint only when the first batch is next. Up to there every attempt does the same, and the
    optimizers and the data can be seen as the code has built them. The methods that take an `original` are the events
    of `patches.add_events`.
    """

    def __init__(self, trainer: Any, training: Training) -> None:
        self._trainer, self._training = trainer, training
        self._handles_sigterm = has_own_sigterm_handler()
        self._order = DataOrder(self._check_for_stop)
        self._variables = Variables(training, self._library)
        self._probe = Probe()
        self._description: object = None
        self._named: str | None = None  # The checkpoint that the code asks for.
        self._restore: Callable[..., None] = _ignore
        self._has_loaded_named = self._is_resuming = self._has_validated = False
        self._is_in_epoch = self._goes_on_in_epoch = self._has_own_save = False
        self._removals: list[Callable[[], None]] = []
        training.write_progress = self._progress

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
        self._remove_old_checkpoints()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Be pickled and copied as a plain callback, since code may copy a model, and with it its trainer."""
        return type(self).__bases__[-1], ()

    def load_named_checkpoint(self, original: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        """Leave out one that an earlier attempt has saved. It may be half written, or older than ours."""
        self._restore, self._named = original, str(path) if path else None
        with guarded(f"{_LIBRARY}: telling this training from others"):
            self._description = _describe(self._trainer)  # Before the code's hooks can change its attributes.
        is_own = bool(path) and self._group().from_chief(self._training.is_from_earlier_attempt(self._named))
        self._has_loaded_named = bool(path) and not is_own
        original(None if is_own else path, *args, **kwargs)

    def start_training(self, original: Callable[[], None]) -> None:
        trainer, training = self._trainer, self._training
        folders = {each.dirpath for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", None)}
        patterns = [pattern_in(each, "*.ckpt") for each in sorted(folders, key=str)]
        plan = Plan(lambda: self._description, self._facts, patterns, self._named, ("max_epochs", "max_steps"))
        found, factors = training.begin(self._group(), plan), []
        with guarded(f"{_LIBRARY}: reading the learning rates"):
            groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
            factors = training.rate_factors([float(each.get("initial_lr", each["lr"]) or 0) for each in groups])
        self._is_resuming = training.saved_step is not None
        # The code's hook is to see the starting weights, as in the first attempt. It may copy them, or set some.
        has_hook = any(users_method(each, "on_train_start") for _, each, _ in self._roots())
        is_swapped = has_hook and training.progress and not training.is_from_other_run
        others = _copy_weights(trainer) if is_swapped and _strategy_kind(trainer) not in _SHARDED else {}
        if found and (self._is_resuming or not self._has_loaded_named):
            patches.load_checkpoint(trainer, f"{found}/{_FILE}" if self._is_resuming else found, self._restore)
            patches.forget_restart(trainer) if training.progress else patches.restart_as_lightning_does(trainer)
        if any(factor != 1 for factor in factors):
            with guarded(f"{_LIBRARY}: setting the learning rates after --init-from"):
                _scale_rates(trainer, factors)
        _swap_weights(trainer, others)
        original()
        _swap_weights(trainer, others)
        training.after_start_hooks()
        if training.progress and not training.is_from_other_run:
            patches.restore_last_saves(trainer, training.progress.get("last saves", ()))
            with guarded(f"{_LIBRARY}: continuing the CSV logs"):
                self._continue_logs(training.progress.get("logs", ()))
        if not self._handles_sigterm:
            training.start_polling()
        if not training.is_resumable:
            return
        loaders = patches.train_loaders(trainer), patches.validation_loaders(trainer)
        self._order = DataOrder(self._check_for_stop, *loaders)
        with guarded(f"{_LIBRARY}: reading the script's variables"):
            self._variables.start()
        if training.progress:
            self._resume(training.progress)

    def _resume(self, progress: Mapping[str, Any]) -> None:
        trainer, training, order = self._trainer, self._training, self._order
        order.load(progress["order"])
        self._goes_on_in_epoch, self._has_validated = progress["is_in_epoch"], progress["has_validated"]
        loading = self._probe.needs(progress["stream"])
        if loading != "history":
            self._variables.restore(only_loading=True)
        if not (self._goes_on_in_epoch and patches.restore_loaders(trainer)):
            for epoch in order.epochs:
                with order.skipping(epoch, self._goes_on_in_epoch and epoch is order.epochs[-1], loading):
                    order.go_to(epoch, "start")
                    before_iterating = functools.partial(order.go_to, epoch, "iterator")
                    is_first = epoch is order.epochs[0]
                    iterates = not is_first or "iterator" in epoch.marks
                    take = patches.open_epoch(trainer, epoch.number, is_first, before_iterating if iterates else None)
                    order.take_batches(epoch, take)
        for each in patches.validation_loaders(trainer) if self._has_validated else ():
            if getattr(each, "persistent_workers", False):
                iter(each)  # It draws a seed only the first time.
        for name, each, _ in self._roots() if self._goes_on_in_epoch else ():
            if self._variables.must_make_again(name, begin := users_method(each, "on_train_epoch_start")):
                begin() if name == "model" else begin(trainer, trainer.lightning_module)
        self._variables.restore()
        patches.restore_logged_values(trainer, progress["logged"])
        trainer.should_stop = progress["should_stop"] and not training.is_from_other_run
        if training.has_own_progress:
            generators.restore(progress["generators"], order.own_generators)

    def _continue_logs(self, earlier: Sequence[str]) -> None:
        """Give each `CSVLogger` its earlier rows, also in a new version's folder. It must know their columns."""
        for writer, old in zip(_csv_writers(self._trainer), earlier, strict=False):
            self._training.files.carry_over(old, path := full_path(writer.metrics_file_path))
            if os.path.isfile(path):
                with open(path, newline="") as file:
                    writer.metrics_keys = next(csv.reader(file), [])

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Have each `ModelCheckpoint` keep its best model, which it forgets if its folder has changed.

        That folder often has the time or a version in its name, and so is another in each attempt.
        """
        with guarded(f"{_LIBRARY}: keeping the best checkpoint"):
            for each in trainer.checkpoint_callbacks if self._is_resuming else ():
                state = checkpoint["callbacks"].get(each.state_key, {})
                if state.get("best_k_models") and all(map(os.path.exists, state["best_k_models"])):
                    state["dirpath"] = each.dirpath

    def start_epoch(self, original: Callable[[], None]) -> None:
        self._is_in_epoch = True
        if not self._goes_on_in_epoch:
            self._order.begin_epoch(self._trainer.current_epoch)
            self._order.mark("start")
            original()

    def reset_epoch(self, original: Callable[[], None]) -> None:
        if not self._goes_on_in_epoch:
            original()

    def start_data(self, original: Callable[[Any], None], data_fetcher: Any) -> None:
        if self._goes_on_in_epoch:
            self._goes_on_in_epoch = False
            patches.go_on_with_data(self._trainer)
        else:
            self._order.mark("iterator")
            before = patches.current_iterator(self._trainer)
            original(data_fetcher)
            if patches.current_iterator(self._trainer) is before:
                del self._order.epochs[-1].marks["iterator"]

    def run_batch(self, original: Callable[[Any], None], data_fetcher: Any) -> None:
        if not patches.takes_own_batches(self._trainer):
            self._order.before_batch()
        original(data_fetcher)

    def end_batch(self, original: Callable[..., None], *args: Any) -> None:
        """This comes after a validation that is due. At an epoch's last batch, its end is soon to come."""
        original(*args)
        trainer, training = self._trainer, self._training
        must_stop = training.should_stop()
        if not (must_stop or self._has_own_save or training.has_period):
            return
        if patches.is_accumulating(trainer) or patches.is_epoch_over(trainer) or _is_finished(trainer):
            return
        can_save = not patches.takes_own_batches(trainer)
        if must_stop:
            self._stop(can_save)
        if can_save and training.is_resumable and (self._has_own_save or training.is_save_due(trainer.global_step)):
            self._save()

    def end_epoch(self, original: Callable[[], None]) -> None:
        original()
        self._is_in_epoch = False
        if self._training.is_resumable and not self._is_pruned():
            self._save()
        if not _is_finished(self._trainer) and self._training.should_stop():
            self._stop(can_save=False)

    def save_own_checkpoint(self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """One of ours follows. The code's is from the middle of a step, and lacks the place in the data."""
        self._training.before_own_save(filepath)
        original(filepath, *args, **kwargs)
        self._has_own_save = True

    def remove_own_checkpoint(self, original: Callable[[Any, Any], None], trainer: Any, filepath: Any) -> None:
        """Wait for our next checkpoint, since the last may name this one as the best."""
        self._training.files.forget(full_path(filepath))
        self._removals.append(functools.partial(original, trainer, filepath))
        if not self._training.is_resumable or len(self._removals) > len(trainer.checkpoint_callbacks):
            self._remove_old_checkpoints()

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._has_validated = True
        self._training.show_progress()

    def _save(self) -> None:
        self._training.save(self._trainer.global_step, functools.partial(_write, self._trainer))
        self._has_own_save = False
        self._remove_old_checkpoints()

    def _stop(self, can_save: bool) -> None:
        self._training.stop(self._trainer.global_step, functools.partial(_write, self._trainer) if can_save else None)
        self._remove_old_checkpoints()
        raise _Stopped

    def _check_for_stop(self) -> None:
        if self._training.should_stop():
            raise _Stopped

    def _is_pruned(self) -> bool:
        return self._training.should_stop() and self._training.is_pruned

    def _remove_old_checkpoints(self) -> None:
        while self._removals:
            self._removals.pop(0)()

    def _group(self) -> Group:
        return torch_group(self._trainer.strategy.root_device) if self._trainer.world_size > 1 else Group()

    def _progress(self) -> dict[str, Any]:
        return {
            "is_in_epoch": self._is_in_epoch,
            "has_validated": self._has_validated,
            "should_stop": self._trainer.should_stop,
            "logged": patches.logged_values(self._trainer),
            "logs": [full_path(each.metrics_file_path) for each in _csv_writers(self._trainer)],
            "last saves": patches.last_saves(self._trainer),
            "order": self._order.state(),
            "stream": self._probe.stream,
            "variables": self._variables.changes(),
            "generators": generators.all_states(self._order.own_generators),
        }

    def _library(self) -> Library:
        trainer, loaders = self._trainer, patches.train_loaders(self._trainer)
        optimizing = with_inner_parts([*trainer.optimizers, *(each.scheduler for each in trainer.lr_scheduler_configs)])
        data = [getattr(each, name, None) for each in loaders for name in ("dataset", "collate_fn")]
        saved, is_stream = [trainer.lightning_module, *optimizing], self._probe.examples is None
        restores_groups = any(hasattr(each, "finetune_function") for each in trainer.callbacks)
        return Library(list(self._roots()), saved, data, is_stream, restores_groups)

    def _roots(self) -> Iterator[Root]:
        trainer = self._trainer
        package = sys.modules[type(trainer.fit_loop).__module__.removesuffix(".loops.fit_loop")]
        yield "model", trainer.lightning_module, names_used_by(package.LightningModule) - {"training", "_hparams"}
        yield settings_of("trainer", trainer)
        if is_users_class(type(data := getattr(patches.train_loaders(trainer)[0], "dataset", None))):
            yield "data", data, ()
        yield "datamodule", trainer.datamodule, names_used_by(package.LightningDataModule)
        for name, each in numbered(trainer.callbacks):
            if is_users_class(type(each)):
                yield name, each, names_used_by(library_base(each))

    def _facts(self) -> Facts:
        trainer, model = self._trainer, self._trainer.lightning_module
        loaders, validation = patches.train_loaders(trainer), patches.validation_loaders(trainer)
        self._probe, of_validation = probe(_sources(loaders), _sources(validation))
        facts = as_facts({name: getattr(trainer, name, None) for name in _SETTINGS}, with_texts=True)
        for owner in (model, trainer.datamodule):
            hparams = {k: v for k, v in dict(getattr(owner, "hparams", {})).items() if k not in _NO_PARAMETERS}
            facts |= as_facts(hparams, with_texts=True)
        for name, each in numbered(trainer.early_stopping_callbacks):
            facts |= as_facts({k: getattr(each, k) for k in ("patience", "min_delta", "mode")}, f"{name}.", True)
        if batch_size := getattr(loaders[0], "batch_size", None):
            facts["the batch size"] = batch_size * trainer.world_size
        facts |= identity.settings_read_by(model)
        if examples := (self._probe.examples or "") + selection(loaders):
            facts[identity.DATA] = examples
        if examples := (of_validation.examples or "") + selection(validation):
            facts[identity.VALIDATION] = examples
        if not self._has_loaded_named:  # Else that checkpoint stands for them.
            schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
            facts |= identity.optimizer_facts(trainer.optimizers, schedulers)
            facts[identity.WEIGHTS] = identity.torch_weights([model])
        return facts


def _sources(loaders: Sequence[Any]) -> Sources:
    return [(getattr(each, "dataset", None), getattr(each, "collate_fn", None)) for each in loaders]


def _weights(trainer: Any) -> dict[str, Any]:
    named = (*trainer.lightning_module.named_parameters(), *trainer.lightning_module.named_buffers())
    return {name: each.data for name, each in named if type(each).__name__ in ("Parameter", "Tensor")}


def _copy_weights(trainer: Any) -> dict[str, Any]:
    return {name: each.to("cpu", copy=True) for name, each in _weights(trainer).items()}


def _swap_weights(trainer: Any, others: dict[str, Any]) -> None:
    for name, each in _weights(trainer).items() if others else ():
        if name in others and others[name].shape == each.shape and 0 not in each.stride():
            others[name], other = each.to("cpu", copy=True), others[name]
            each.copy_(other)


def _csv_writers(trainer: Any) -> list[Any]:
    loggers = trainer.loggers if trainer.is_global_zero else ()
    return [each.experiment for each in loggers if is_a(each, "CSVLogger")]


def _ignore(*_: Any, **__: Any) -> None:
    pass


@functools.cache
def _callback_class(package: str) -> type[_Fit]:
    return type("HostlerCallback", (_Fit, sys.modules[package].Callback), {})


def _fit_of(trainer: Any) -> _Fit | None:
    if trainer.state.fn != "fit":
        return None
    return next((each for each in trainer.callbacks if isinstance(each, _Fit)), None)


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
    patches.save_checkpoint(trainer, folder / _FILE, is_sharded=_strategy_kind(trainer) in _SHARDED)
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
    if _strategy_kind(trainer) not in ("SingleDeviceStrategy", "DDPStrategy", *_SHARDED):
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


def _strategy_kind(trainer: Any) -> str:
    """Return the name of the strategy's class. A sharded one saves by its own methods, and so may be a subclass."""
    names = [kind.__name__ for kind in type.mro(type(trainer.strategy))]
    return next((name for name in names if name in _SHARDED), names[0])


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
