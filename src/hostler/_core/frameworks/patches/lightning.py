"""The private parts of Lightning that its hook uses. `package` is `lightning.pytorch` or `pytorch_lightning`."""

from __future__ import annotations

import functools
import inspect
import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hostler._core.frameworks.patches.base import FrameworkPatch, Target

_TESTED = ("2.2.5", "2.6.6")

_LOGGERS = "trainer.connectors.logger_connector.logger_connector"
_CHECKPOINTS = "trainer.connectors.checkpoint_connector"

METRICS = FrameworkPatch(
    "lightning-metrics",
    "only a logger is told the metrics with their steps, and adding one changes where checkpoints go",
    "lightning",
    _TESTED,
    (
        Target(f"lightning.pytorch.{_LOGGERS}", "_LoggerConnector.log_metrics", ("metrics", "step")),
        Target(f"lightning.pytorch.{_LOGGERS}", "_LoggerConnector.log_eval_end_metrics", ("metrics",)),
        Target(f"lightning.pytorch.{_LOGGERS}", "_LoggerConnector.metrics"),
    ),
)


SLURM_VERSION = FrameworkPatch(
    "lightning-slurm-version",
    "the default logger names its folder after the Slurm job, which all trials of a sweep share",
    "lightning",
    _TESTED,
    (Target(f"lightning.pytorch.{_LOGGERS}", "SLURMEnvironment.job_id", ()),),
)


def number_logs_as_elsewhere(package: str) -> None:
    """In a Slurm job whose tasks Slurm did not start, have the default logger take the next free `version_N`."""
    is_ours = "SLURM_JOB_ID" in os.environ and "SLURM_NTASKS" not in os.environ
    if is_ours and SLURM_VERSION.applies(renamed=("lightning.pytorch", package)):
        connector: Any = sys.modules[f"{package}.{_LOGGERS}"]
        connector.SLURMEnvironment = type(
            "NoJob", (connector.SLURMEnvironment,), {"job_id": staticmethod(lambda: None)}
        )


def observe_metrics(package: str, observer: Callable[[Any, Mapping[str, Any], int | None], None]) -> None:
    """Give `observer` the trainer, the metrics and any explicit step, before the loggers get them, if there are any."""
    if not METRICS.applies(renamed=("lightning.pytorch", package)):
        return
    connector = sys.modules[f"{package}.{_LOGGERS}"]._LoggerConnector
    original, original_at_end = connector.log_metrics, connector.log_eval_end_metrics

    @functools.wraps(original)
    def log_metrics(self: Any, metrics: Any, step: int | None = None) -> None:
        if metrics:
            observer(self.trainer, metrics, step)
        original(self, metrics, step)

    @functools.wraps(original_at_end)
    def log_eval_end_metrics(self: Any, metrics: Any) -> None:
        original_at_end(self, metrics)
        if not self.trainer.sanity_checking:
            # Those that callbacks can monitor, but loggers do not get. They have been computed already.
            others = {name: value for name, value in self.metrics["callback"].items() if name not in metrics}
            if others and not metrics:
                others["epoch"] = self.trainer.current_epoch
            if others:
                observer(self.trainer, others, None)

    connector.log_metrics, connector.log_eval_end_metrics = log_metrics, log_eval_end_metrics


def logged_step(trainer: Any) -> int:
    """Return the step that loggers get. Unlike `global_step`, it counts a batch once even with several optimizers."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


RESUME = FrameworkPatch(
    "lightning-resume",
    "a callback can neither choose the checkpoint to resume from, nor save between two batches, nor go on from there",
    "lightning",
    _TESTED,
    (
        Target(
            f"lightning.pytorch.{_CHECKPOINTS}",
            "_CheckpointConnector._restore_modules_and_callbacks",
            accepts=("checkpoint_path",),
        ),
        Target(f"lightning.pytorch.{_CHECKPOINTS}", "_CheckpointConnector.dump_checkpoint", accepts=("weights_only",)),
        Target("lightning.pytorch.loops.fit_loop", "_FitLoop.on_run_start", ()),
        Target("lightning.pytorch.loops.fit_loop", "_FitLoop.on_advance_start", ()),
        Target("lightning.pytorch.loops.fit_loop", "_FitLoop.on_advance_end", ()),
        Target("lightning.pytorch.loops.fit_loop", "_FitLoop._should_accumulate", ()),
        Target("lightning.pytorch.loops.training_epoch_loop", "_TrainingEpochLoop.reset", ()),
        Target("lightning.pytorch.loops.training_epoch_loop", "_TrainingEpochLoop.on_run_start", ("data_fetcher",)),
        Target("lightning.pytorch.loops.training_epoch_loop", "_TrainingEpochLoop.advance", ("data_fetcher",)),
        Target("lightning.pytorch.loops.training_epoch_loop", "_TrainingEpochLoop.on_advance_end"),
        Target("lightning.pytorch.callbacks.model_checkpoint", "ModelCheckpoint._remove_checkpoint"),
    ),
)

# The method of `add_events`' receiver, and the module, the class and the method of Lightning that it wraps.
_EVENTS = {
    "load_named_checkpoint": (_CHECKPOINTS, "_CheckpointConnector", "_restore_modules_and_callbacks"),
    "start_training": ("loops.fit_loop", "_FitLoop", "on_run_start"),
    "start_epoch": ("loops.fit_loop", "_FitLoop", "on_advance_start"),
    "end_epoch": ("loops.fit_loop", "_FitLoop", "on_advance_end"),
    "reset_epoch": ("loops.training_epoch_loop", "_TrainingEpochLoop", "reset"),
    "start_data": ("loops.training_epoch_loop", "_TrainingEpochLoop", "on_run_start"),
    "run_batch": ("loops.training_epoch_loop", "_TrainingEpochLoop", "advance"),
    "end_batch": ("loops.training_epoch_loop", "_TrainingEpochLoop", "on_advance_end"),
    "save_own_checkpoint": ("trainer.trainer", "Trainer", "save_checkpoint"),
    "remove_own_checkpoint": ("callbacks.model_checkpoint", "ModelCheckpoint", "_remove_checkpoint"),
}


def add_events(package: str, receiver_of: Callable[[Any], Any]) -> bool:
    """Wrap the parts of every trainer's `fit`, and return whether that was possible.

    `receiver_of` gets the trainer. If it returns an object, that gets each call, with the original function first.
    """
    if not RESUME.applies(renamed=("lightning.pytorch", package)):
        return False

    def wrap(event: str, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            trainer = args[0] if event == "remove_own_checkpoint" else getattr(self, "trainer", self)
            if (receiver := receiver_of(trainer)) is None:
                return original(self, *args, **kwargs)
            return getattr(receiver, event)(functools.partial(original, self), *args, **kwargs)

        setattr(owner, name, wrapper)

    for event, (module, kind, name) in _EVENTS.items():
        wrap(event, getattr(sys.modules[f"{package}.{module}"], kind), name)
    return True


def is_accumulating(trainer: Any) -> bool:
    """Tell whether there are gradients that no step has used yet, and that a checkpoint would lose."""
    return bool(trainer.fit_loop._should_accumulate())


def is_epoch_over(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._is_training_done)


def takes_own_batches(trainer: Any) -> bool:
    """Tell whether `training_step` gets the iterator, so that it is not known how many batches a step takes."""
    return type(trainer.fit_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"


def train_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def validation_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return list(combined.flattened) if combined else []


def save_checkpoint(trainer: Any, path: Path, is_sharded: bool) -> None:
    """Do as `trainer.save_checkpoint`, without the barrier that a chief with a full disk would never reach."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    if is_sharded:
        trainer.strategy.save_checkpoint(checkpoint, path)
    elif trainer.is_global_zero:
        sys.modules["torch"].save(checkpoint, path)


def load_checkpoint(trainer: Any, path: str, restore: Callable[..., None]) -> None:
    """Load a checkpoint into a trainer that is about to take its first batch. `restore` is Lightning's first half."""
    connector = trainer._checkpoint_connector
    for each in trainer.lightning_module.modules():
        if hasattr(each, "reshard"):  # The sanity check leaves the outermost of FSDP2's modules gathered.
            each.reshard()
    # The run wrote the file itself, and its hyperparameters may be any objects.
    restore(path, **({"weights_only": False} if "weights_only" in inspect.signature(restore).parameters else {}))
    for each in trainer.callbacks:
        if getattr(each, "_restarting", False):  # `BaseFinetuning` adds the optimizer's groups at this event.
            each.on_fit_start(trainer, trainer.lightning_module)
    connector.restore_training_state()
    connector.resume_end()


def forget_restart(trainer: Any) -> None:
    """Have the loops go on as if they had never stopped. Their own ways to restart are inexact."""
    loop = trainer.fit_loop
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each._restarting = each._loaded_from_state_dict = each._resuming_from_checkpoint = False


def restart_as_lightning_does(trainer: Any) -> None:
    trainer.fit_loop.reset()


def open_epoch(
    trainer: Any, number: int, is_first: bool, before_iterating: Callable[[], None] | None
) -> Callable[[], Any]:
    """Start the data as for an earlier epoch, and return the function that takes a batch."""
    loop = trainer.fit_loop
    progress, now = loop.epoch_progress.current, loop.epoch_progress.current.processed
    progress.processed = number
    try:
        if not is_first:
            loop.setup_data()  # For `reload_dataloaders_every_n_epochs`.
        for each in train_loaders(trainer):
            sys.modules[type(loop).__module__]._set_sampler_epoch(each, number)
        if before_iterating:  # Else the epoch uses the iterator that was made with the loaders.
            before_iterating()
            iter(loop._data_fetcher)
    finally:
        progress.processed = now
    take: Callable[[], Any] = loop._data_fetcher.__next__
    return take


def current_iterator(trainer: Any) -> object:
    return trainer.fit_loop._combined_loader._iterator


def restore_loaders(trainer: Any) -> bool:
    """Give the loaders their saved states, if all have such, and return whether they do."""
    loop = trainer.fit_loop
    states = getattr(loop, "_combined_loader_states_to_load", [])
    loop._combined_loader_states_to_load = []
    if len(states) != len(train_loaders(trainer)):
        return False
    loop._combined_loader._load_state_dicts(states)
    iter(loop._data_fetcher)
    return True


def go_on_with_data(trainer: Any) -> None:
    """Do what is left of the start of an epoch, for one whose iterator is in its place."""
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    fetcher.fetched = loop.batch_progress.current.ready + len(getattr(fetcher, "batches", ()))
    fetcher._start_profiler, fetcher._stop_profiler = loop._on_before_fetch, loop._on_after_fetch


_LAST_SAVES = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


def last_saves(trainer: Any) -> list[dict[str, Any]]:
    """Return what each `ModelCheckpoint` knows of its last save. It decides by that whether to write `last.ckpt`."""
    return [{k: v for k, v in vars(each).items() if k in _LAST_SAVES} for each in trainer.checkpoint_callbacks]


def restore_last_saves(trainer: Any, saved: Sequence[Mapping[str, Any]]) -> None:
    for each, values in zip(trainer.checkpoint_callbacks, saved, strict=False):
        vars(each).update(values)


_LOGGED = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter")


def _shared_objects(trainer: Any) -> dict[str, Any]:
    """Return the objects that logged values refer to, and that must not be copied with them."""
    modules = {f"model.{name}": each for name, each in trainer.lightning_module.named_modules()}
    return {"strategy": trainer.strategy, "trainer": trainer, **modules}


def logged_values(trainer: Any) -> bytes:
    """Return the last values of `self.log`, and the sums of those that are averaged over the epoch."""
    names = {id(each): name for name, each in _shared_objects(trainer).items()}
    values = {name: getattr(trainer._logger_connector, name) for name in _LOGGED}
    pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": lambda _, value: names.get(id(value))})
    pickler(buffer := io.BytesIO()).dump((values, dict(trainer.fit_loop.epoch_loop._results)))
    return buffer.getvalue()


def restore_logged_values(trainer: Any, pickled: bytes) -> None:
    objects = _shared_objects(trainer)
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda _, name: objects[name]})
    values, results = unpickler(io.BytesIO(pickled)).load()
    vars(trainer._logger_connector).update(values)
    dict.update(trainer.fit_loop.epoch_loop._results, results)
