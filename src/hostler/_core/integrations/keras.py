"""Hooks into Keras's `fit`. Keras 3 is stopped, saved and resumed; of Keras 2, only the metrics are recorded."""

from __future__ import annotations

import functools
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hostler._core.files.installing import note_best_checkpoint
from hostler._core.frameworks.patches import keras as patches
from hostler._core.integrations.capturing import capture_from_trainer
from hostler._core.integrations.hooking import guarded, hooked_runtime
from hostler._core.integrations.identity import numbers_in
from hostler._core.integrations.stages import begin_training
from hostler._core.integrations.training import (
    Group,
    Training,
    capture_only,
    has_own_sigterm_handler,
    leave_alone,
    obstacle,
)

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

_LIBRARY = "Keras"
_OUR_CALLBACK = "hostler._core.frameworks.experiments.keras_callback"
_PROGRESS, _BEST_WEIGHTS = "progress.json", "best-weights-{}.npz"
# What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember. Keras saves none of it.
_CALLBACK_STATE = ("best", "best_epoch", "wait", "cooldown_counter")


def hook(keras: ModuleType) -> None:
    original = keras.Model.fit
    signature = inspect.signature(original)

    @functools.wraps(original)
    def fit(*args: Any, **kwargs: Any) -> Any:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)
        begin_training(call.arguments["self"])
        callback = None
        with guarded(f"{_LIBRARY}: adding a callback"):
            callback = _add_callback(keras, call.arguments)
        if not isinstance(callback, _Fit):
            return original(*call.args, **call.kwargs)
        with callback.training:
            try:
                history = original(*call.args, **call.kwargs)
            finally:
                callback.clean_up()
            with guarded(f"{_LIBRARY}: restoring the history"):
                callback.complete(history)
            return history

    keras.Model.fit = fit


class _Metrics:
    """A callback that records each epoch's metrics. `_with_base` adds Keras's base."""

    def __init__(self, is_chief: bool) -> None:
        super().__init__()
        self._is_chief = is_chief

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        with guarded(f"{_LIBRARY}: recording metrics"):
            if self._is_chief:
                capture_from_trainer(_LIBRARY, epoch, logs or {})


class _Fit(_Metrics):
    """A callback that also saves, resumes and stops one `fit`. It comes after the code's own callbacks.

    It asks for a stop before each batch: a callback for the end of one makes Keras wait for the device there.
    """

    model: Any
    params: dict[str, Any]

    def __init__(self, runtime: ManagedRuntime, group: Group, arguments: Mapping[str, Any], others: list[Any]) -> None:
        super().__init__(group.rank == 0)
        self.training = Training(runtime, _LIBRARY, "after each epoch and at a stop")
        self._runtime, self._group, self._others = runtime, group, others
        self._has_initial_epoch = "initial_epoch" in arguments
        self._epoch = self._step = 0  # The complete epochs, and the batches begun.
        self._history: list[tuple[int, dict[str, float]]] = []
        self._found: Path | None = None
        self._has_resumed, self._resumed_epochs = False, 0

    def before_other_callbacks(self, logs: Any = None) -> None:
        if any(_is_a(each, "BackupAndRestore") for each in self._others):
            leave_alone(self._runtime, _LIBRARY, "BackupAndRestore saves and resumes", self._is_chief)
        elif found := self.training.begin(self._group, self._describe, names_checkpoint=self._has_initial_epoch):
            self._found = found
            for each in self._others:
                if _is_a(each, "CSVLogger"):
                    each.append = True  # It would empty its file, and the earlier epochs do not come again.

    def on_train_begin(self, logs: Any = None) -> None:
        rate, factor = getattr(getattr(self.model, "optimizer", None), "learning_rate", None), 1.0
        if rate is not None and hasattr(rate, "assign"):  # Else it is a schedule, which is not loaded.
            with guarded(f"{_LIBRARY}: reading the learning rate"):
                [factor] = self.training.rate_factors([float(rate.numpy())])
        if self._found:
            self._load(self._found)
        if rate is not None and factor != 1:
            rate.assign(float(rate.numpy()) * factor)
        if not has_own_sigterm_handler():
            self.training.start_polling()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._stop_if_asked()
        self._step += 1

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._group.size == 1:  # Otherwise the ranks may have unequal numbers of batches.
            self.training.should_stop()  # It shows progress.

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        self._epoch = epoch + 1
        self._history.append((epoch, {k: v for k, v in (logs or {}).items() if isinstance(v, int | float)}))
        # Resumed from its last epoch, `fit` would not stop early again, nor report any metrics.
        is_last = self._epoch >= self.params["epochs"] or self.model.stop_training
        if not is_last:
            self._stop_if_asked()
        if self.training.is_resumable:
            self.training.save(self._step, self._write, is_last)

    def clean_up(self) -> None:
        if self._has_resumed:
            patches.clear_initial_epoch(self.model)

    def complete(self, history: Any) -> None:
        """Put the epochs of earlier attempts before this one's, in what `fit` returns."""
        for epoch, logs in reversed(self._history[: self._resumed_epochs]):
            history.epoch.insert(0, epoch)
            for name, value in logs.items():
                history.history.setdefault(name, []).insert(0, value)

    def _stop_if_asked(self) -> None:
        if self.training.should_stop():
            self.training.stop(self._step, self._write)
            raise KeyboardInterrupt

    def _describe(self) -> object:
        model = self.model
        layers = [(type(layer).__name__, layer.trainable, numbers_in(vars(layer))) for layer in model.layers]
        optimizer = getattr(model, "optimizer", None)
        shapes = [tuple(weight.shape) for weight in model.weights]
        return layers, shapes, type(optimizer).__name__, numbers_in(vars(optimizer or self)), self.params["epochs"]

    def _write(self, folder: Path) -> Path:
        from hostler._core.frameworks.experiments import keras_files

        keras_files.save_weights(self.model, folder if self._is_chief else None)
        if not self._is_chief:
            return folder
        numpy, states = sys.modules["numpy"], []
        for index, callback in enumerate(self._others):
            values = {name: getattr(callback, name, None) for name in _CALLBACK_STATE}
            numbers = {k: numpy.array(v).item() for k, v in values.items() if isinstance(v, int | float | numpy.number)}
            states.append((type(callback).__name__, numbers))
            if isinstance(weights := getattr(callback, "best_weights", None), list):
                numpy.savez(folder / _BEST_WEIGHTS.format(index), *weights)
        progress = {"epoch": self._epoch, "history": self._history, "callbacks": states}
        (folder / _PROGRESS).write_text(json.dumps(progress))
        return folder

    def _load(self, folder: Path) -> None:
        from hostler._core.frameworks.experiments import keras_files

        progress = json.loads((folder / _PROGRESS).read_text())
        keras_files.resume_from_weights(self.model, folder)
        patches.set_initial_epoch(self.model, progress["epoch"])
        self._step, self._history = self.training.saved_step or 0, progress["history"]
        self._has_resumed, self._resumed_epochs = True, len(self._history)
        for index, (callback, (kind, numbers)) in enumerate(zip(self._others, progress["callbacks"], strict=False)):
            if type(callback).__name__ != kind:
                continue
            vars(callback).update(numbers)
            if (path := folder / _BEST_WEIGHTS.format(index)).exists():
                with sys.modules["numpy"].load(path) as weights:
                    callback.best_weights = list(weights.values())


@functools.cache
def _with_base(callback: type, keras: ModuleType) -> Callable[..., _Metrics]:
    return type("HostlerCallback", (callback, keras.callbacks.Callback), {})


def _add_callback(keras: ModuleType, arguments: dict[str, Any]) -> _Metrics | None:
    """Add our callback to the arguments of `fit`, and return it."""
    model, given = arguments["self"], arguments.get("callbacks")
    is_complete_list = isinstance(given, keras.callbacks.CallbackList)
    others = _flat(given.callbacks if given and is_complete_list else given)
    ours = sys.modules.get(_OUR_CALLBACK)
    if not (runtime := hooked_runtime()) or (ours and any(isinstance(each, ours.Callback) for each in others)):
        return None
    for each in others:
        if getattr(each, "save_best_only", False) and "{" not in (path := str(getattr(each, "filepath", "{"))):
            note_best_checkpoint(path)
    group = _group_of(keras, model)
    where = obstacle() or ("with a CallbackList" if is_complete_list else None)
    if isinstance(group, Group) and not where:
        callback = _with_base(_Fit, keras)(runtime, group, arguments, others)
    else:
        capture_only(_LIBRARY, where or str(group), runtime.rank_info.is_chief)
        callback = _with_base(_Metrics, keras)(runtime.rank_info.is_chief)
    if given and is_complete_list:
        if not any(isinstance(each, _Metrics) for each in others):
            given.callbacks.append(callback)
    elif isinstance(callback, _Fit):
        first = keras.callbacks.LambdaCallback(on_train_begin=callback.before_other_callbacks)
        arguments["callbacks"] = [first, *others, callback]
    else:
        arguments["callbacks"] = [*others, callback]
    return callback


def _is_a(callback: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type.mro(type(callback)))


def _flat(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, Mapping):
        return _flat([callbacks[name] for name in sorted(callbacks)])
    if isinstance(callbacks, list | tuple):
        return [callback for each in callbacks for callback in _flat(each)]
    return [] if callbacks is None else [callbacks]


def _group_of(keras: ModuleType, model: Any) -> Group | str:
    """Return the processes that train this model, or else where it trains, if they cannot save together."""
    if int(getattr(keras, "__version__", "2").partition(".")[0]) < 3:
        return "Keras 2"
    framework = keras.backend.backend()
    if framework == "jax" and sys.modules["jax"].process_count() > 1:
        return "on several JAX processes"
    if framework == "torch" and (dist := sys.modules["torch"].distributed).is_available() and dist.is_initialized():
        return "in a PyTorch process group"
    if framework != "tensorflow":
        return Group()
    strategy = model.distribute_strategy
    kind = type(strategy).__name__
    if kind in ("CollectiveAllReduceStrategy", "MultiWorkerMirroredStrategy"):
        return _multi_worker_group(strategy)
    return (
        Group()
        if kind in ("_DefaultDistributionStrategy", "OneDeviceStrategy", "MirroredStrategy")
        else f"under {kind}"
    )


def _multi_worker_group(strategy: Any) -> Group:
    tf, resolver = sys.modules["tensorflow"], strategy.cluster_resolver
    tasks = resolver.cluster_spec().as_dict()
    chiefs, workers = len(tasks.get("chief", ())), len(tasks.get("worker", ()))
    if chiefs + workers < 2:
        return Group()
    local_replicas = len(strategy.extended.worker_devices)

    def total(number: int) -> int:
        parts = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant([0 if context.replica_id_in_sync_group % local_replicas else number], tf.int64)
        )
        return int(strategy.reduce("SUM", parts, axis=None)[0])

    return Group(0 if resolver.task_type == "chief" else chiefs + resolver.task_id, chiefs + workers, total)
