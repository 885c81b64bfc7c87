"""Hooks into Keras's `fit`. Keras 3 is stopped, saved and resumed; of Keras 2, only the metrics are recorded."""

from __future__ import annotations

import functools
import glob
import inspect
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hostler._core.files.installing import note_best_checkpoint
from hostler._core.frameworks.patches import keras as patches
from hostler._core.integrations import generators, identity
from hostler._core.integrations.capturing import capture_from_trainer
from hostler._core.integrations.data_order import DataOrder, Epoch, probe
from hostler._core.integrations.digests import digest, is_array
from hostler._core.integrations.hooking import guarded, hooked_runtime, torch_group
from hostler._core.integrations.identity import Facts, as_facts, numbers_in
from hostler._core.integrations.save_places import full_path, pattern_in
from hostler._core.integrations.stages import begin_training
from hostler._core.integrations.training import (
    Group,
    Plan,
    Training,
    capture_only,
    has_own_sigterm_handler,
    obstacle,
)
from hostler._core.integrations.users_code import is_a, is_users_class, library_base, names_used_by
from hostler._core.integrations.variables.following import Variables
from hostler._core.integrations.variables.walking import Library, Root, numbered

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

_LIBRARY = "Keras"
_OUR_CALLBACK = "hostler._core.frameworks.experiments.keras_callback"
_EPOCHS = "progress.json"
# Keras saves nothing of these, or of the user's functions that they hold.
_STATEFUL_CALLBACKS = (
    "EarlyStopping",
    "ReduceLROnPlateau",
    "ModelCheckpoint",
    "LambdaCallback",
    "LearningRateScheduler",
)
_SETTINGS = (
    "epochs",
    "batch_size",
    "shuffle",
    "steps_per_epoch",
    "validation_split",
    "validation_freq",
    "class_weight",
)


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

    It saves and stops between two steps, in `_steps`: a callback for the end of one makes Keras wait for the device.
    """

    model: Any
    params: dict[str, Any]

    def __init__(self, runtime: ManagedRuntime, group: Group, arguments: Mapping[str, Any], others: list[Any]) -> None:
        super().__init__(group.rank == 0)
        self.training = Training(runtime, _LIBRARY, "after each epoch and at a stop")
        self.training.write_progress = self._progress
        self._runtime, self._group, self._others, self._arguments = runtime, group, others, dict(arguments)
        self._order, self._variables = DataOrder(self.training.check_for_stop), Variables(self.training, self._library)
        self._data: patches.TrainingData
        self._epoch = self._step = 0  # The complete epochs, and the steps done.
        self._history: list[tuple[int, dict[str, float]]] = []
        self._found: Path | None = None
        self._undoing = ExitStack()  # The code may give its callbacks to another `fit`.
        self._resumed_epochs = 0
        self._is_in_epoch = self._goes_on_in_epoch = self._has_ended = False
        self._backup = next((each for each in others if is_a(each, "BackupAndRestore")), None)
        # One of ours goes with each checkpoint that the code saves within an epoch.
        self._own_periods = [each.save_freq for each in others if type(getattr(each, "save_freq", None)) is int]

    def before_other_callbacks(self, logs: Any = None) -> None:
        self._data = patches.TrainingData()
        patterns = [_pattern_of(each.filepath) for each in self._others if is_a(each, "ModelCheckpoint")]
        named = None
        if self._backup:
            patterns.append(pattern_in(self._backup.backup_dir, "*.*"))
            named = weights if os.path.exists(weights := f"{self._backup.backup_dir}/latest.weights.h5") else None
        plan = Plan(self._describe, self._facts, patterns, named, ("epochs",), self._arguments.get("initial_epoch", 0))
        found = self.training.begin(self._group, plan)
        if self._backup and found != named:
            self._backup.on_train_begin = lambda logs=None: None  # It would load its own, which may be half written.
            self._undoing.callback(vars(self._backup).pop, "on_train_begin", None)
        if found and self.training.saved_step is not None:
            self._found = Path(found)
            self._continue_logs()

    def _continue_logs(self) -> None:
        """A `CSVLogger` would empty its file, and the earlier epochs do not come again."""
        for each in self._others:
            if is_a(each, "CSVLogger") and not each.append:
                self._undoing.callback(vars(each).update, append=False, append_header=True)
                each.append = True
                self.training.files.carry_over(full_path(each.filename), full_path(each.filename))

    def on_train_begin(self, logs: Any = None) -> None:
        self.training.after_start_hooks()
        rate, factor = getattr(getattr(self.model, "optimizer", None), "learning_rate", None), 1.0
        if rate is not None and not _schedule_of(self.model):  # A schedule is not loaded.
            with guarded(f"{_LIBRARY}: reading the learning rate"):
                [factor] = self.training.rate_factors([float(rate.numpy())])
        if not has_own_sigterm_handler():
            self.training.start_polling()
        if self.training.is_resumable:
            with guarded(f"{_LIBRARY}: reading the script's variables"):
                self._variables.start()
        if self._found:
            self._load(self._found)
        if rate is not None and factor != 1:
            rate.assign(float(rate.numpy()) * factor)
        self._data.replace_steps(self._steps)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._is_in_epoch = epoch, True

    def _steps(self) -> Iterator[Any]:
        """Yield an epoch's steps in the place of Keras's own iterator."""
        training, data = self.training, self._data
        if self._goes_on_in_epoch:
            steps = self._go_on_in_epoch()
        else:
            self._order.begin_epoch(self._epoch)
            self._order.mark("start")
            steps = data.steps()
        for step in steps:
            done = self._order.epochs[-1].batches
            # Without a length there may be no further batch, and `fit` cannot end an epoch that has had no step.
            can_save = data.has_length and done > 0
            self._stop_if_asked(can_save)
            is_own_due = any(self._step % period == 0 for period in self._own_periods)
            if can_save and training.is_resumable and (training.is_save_due(self._step) or is_own_due):
                training.save(self._step, self._write)
            self._order.before_batch()
            self._step += 1
            yield step

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.training.show_progress()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        self._epoch, self._is_in_epoch = epoch + 1, False
        self._history.append((epoch, {k: v for k, v in (logs or {}).items() if isinstance(v, int | float)}))
        self._has_ended = self._epoch >= self.params["epochs"] or self.model.stop_training
        if not self._has_ended:
            self._stop_if_asked(can_save=True)
        if self.training.is_resumable:
            self.training.save(self._step, self._write)

    def clean_up(self) -> None:
        self._undoing.close()

    def complete(self, history: Any) -> None:
        """Add the numbers of earlier attempts' epochs to what `fit` returns. Keras empties them after `_load`."""
        history.epoch[:0] = [epoch for epoch, _ in self._history[: self._resumed_epochs]]

    def _stop_if_asked(self, can_save: bool) -> None:
        if self.training.should_stop():
            self.training.stop(self._step, self._write if can_save else None)
            raise KeyboardInterrupt

    def _describe(self) -> object:
        model = self.model
        layers = [(type(layer).__name__, layer.trainable, numbers_in(vars(layer))) for layer in model.layers]
        optimizer = getattr(model, "optimizer", None)
        shapes = [tuple(weight.shape) for weight in model.weights]
        return layers, shapes, type(optimizer).__name__, numbers_in(vars(optimizer or self)), self.params["epochs"]

    def _facts(self) -> Facts:
        model, arguments = self.model, self._arguments
        facts = as_facts({name: arguments.get(name) for name in _SETTINGS}, with_texts=True)
        if optimizer := getattr(model, "optimizer", None):
            facts |= as_facts(dict(numbers_in(vars(optimizer))))
            if schedule := _schedule_of(model):
                facts |= as_facts(vars(schedule), "schedule.")
            else:
                facts["learning_rate"] = float(f"{float(optimizer.learning_rate.numpy()):.6g}")
        loss = getattr(model, "loss", None)
        facts["the loss"] = digest(getattr(loss, "__name__", loss))
        facts |= as_facts(getattr(loss, "__dict__", {}), "loss.")
        for name, each in numbered(self._others):
            facts |= as_facts({k: getattr(each, k, None) for k in ("patience", "min_delta", "factor")}, f"{name}.")
        facts |= identity.settings_read_by(model, loss, *(getattr(each, "schedule", None) for each in self._others))
        if self._data.kind == "ArrayData":
            facts[identity.DATA] = digest([arguments.get(name) for name in ("x", "y", "sample_weight")])
        elif self._data.kind == "TFDataset" and hasattr(arguments["x"], "_inputs"):
            facts[identity.DATA] = digest([self.params["steps"], patches.tensors_in(arguments["x"])])
        elif self._data.kind == "TorchDataLoader":
            facts[identity.DATA] = probe([(arguments["x"].dataset, arguments["x"].collate_fn)])[0].examples
        else:
            facts[identity.DATA] = digest([self.params["steps"], _arrays_in(arguments["x"])])
        facts[identity.VALIDATION] = digest(arguments.get("validation_data"))
        # Under a strategy, reading a variable that differs between the replicas would take all workers.
        facts[identity.WEIGHTS] = digest("".join(digest(_local_value(each)) for each in model.weights))
        return facts

    def _library(self) -> Library:
        from hostler._core.frameworks.experiments import keras_files

        model, optimizers = self.model, keras_files.optimizers_of(self.model).values()
        saved = [*patches.layers_of(model), *model.variables, *model.metrics_variables, *optimizers]
        saved += [each for optimizer in optimizers for each in optimizer.variables]
        return Library(list(self._roots()), saved, is_stream=self._data.kind != "ArrayData")

    def _roots(self) -> Iterator[Root]:
        for name, each in numbered(self._others):
            if is_users_class(type(each)) or any(is_a(each, kind) for kind in _STATEFUL_CALLBACKS):
                yield name, each, ("_model", "params")
        if is_users_class(type(self.model)):
            yield "model", self.model, names_used_by(sys.modules["keras"].Model)
        for name, each in numbered(patches.layers_of(self.model)[1:]):
            if is_users_class(type(each)):
                yield name, each, names_used_by(library_base(each))

    def _progress(self) -> dict[str, Any]:
        seed = patches.seed_state()
        return {
            "has_ended": self._has_ended,
            "is_in_epoch": self._is_in_epoch,
            "metrics": [each.numpy() for each in self.model.metrics_variables] if self._is_in_epoch else [],
            "comparisons": {name: op.__name__ for name, each in numbered(self._others) if (op := _comparison(each))},
            "seed": None if seed is None else seed.numpy(),
            "order": self._order.state(),
            "variables": self._variables.changes(),
            "generators": generators.all_states(),
        }

    def _write(self, folder: Path) -> Path:
        from hostler._core.frameworks.experiments import keras_files

        keras_files.save_weights(self.model, folder if self._is_chief else None)
        if self._is_chief:
            (folder / _EPOCHS).write_text(json.dumps({"epoch": self._epoch, "history": self._history}))
        return folder

    def _load(self, folder: Path) -> None:
        from hostler._core.frameworks.experiments import keras_files

        epochs, progress = json.loads((folder / _EPOCHS).read_text()), self.training.progress
        keras_files.resume_from_weights(self.model, folder)
        has_ended = progress and progress["has_ended"] and not self.training.is_from_other_run
        patches.set_initial_epoch(self.model, self.params["epochs"] if has_ended else epochs["epoch"])
        self._step, self._history = self.training.saved_step or 0, epochs["history"]
        self._resumed_epochs = len(self._history)
        self._undoing.callback(patches.clear_initial_epoch, self.model)
        for _, logs in self._history:
            self.model.history = self._data.history
            for name, value in logs.items():
                self._data.history.history.setdefault(name, []).append(value)
        if progress is None:
            _load_callbacks_of_format_1(self._others, epochs["callbacks"], folder)
            return
        self._order.load(progress["order"])
        self._goes_on_in_epoch = progress["is_in_epoch"]
        for epoch in self._order.epochs[: -1 if self._goes_on_in_epoch else None]:
            with self._data.ending_with_the_data():
                for _ in self._go_through(epoch, loads_all=self._depends_on_history()):
                    pass
        self._restore(progress)
        self.model.stop_training = bool(has_ended) and epochs["epoch"] < self.params["epochs"]

    def _go_on_in_epoch(self) -> Iterator[Any]:
        """Return the steps that are left. The callbacks have begun the epoch again, and Keras has reset the metrics."""
        from hostler._core.frameworks.experiments import keras_files

        progress, self._goes_on_in_epoch = self.training.progress, False
        assert progress and self._found
        steps = self._go_through(self._order.epochs[-1], loads_all=True)
        if len(self.model.metrics_variables) != len(progress["metrics"]):
            patches.build_metrics(self.model, self._data.last_batch)
        if not self.training.is_from_other_run:
            keras_files.resume_from_weights(self.model, self._found)  # A schedule may have changed the rate again.
        for variable, value in zip(self.model.metrics_variables, progress["metrics"], strict=True):
            variable.assign(value)
        self._restore(progress)
        return steps

    def _go_through(self, epoch: Epoch, loads_all: bool) -> Iterator[Any]:
        """Take the steps that an earlier attempt has taken of an epoch, without training. Return the others."""
        self._order.go_to(epoch, "start")
        steps, taken, ending = self._data.steps(), itertools.count(), list[BaseException]()

        def take() -> None:
            step = next(steps)
            if next(taken) == 0 or loads_all:  # The data is shuffled at the first.
                try:
                    self._data.load(step)
                except StopIteration as error:
                    ending.append(error)
                    raise

        self._order.take_batches(epoch, take)
        if ending and not self._data.has_length:
            raise ending[0]
        return steps

    def _depends_on_history(self) -> bool:
        """Tell whether an epoch's batches may depend on the loading of earlier epochs'."""
        if self._data.spans_epochs or not self._data.has_length:
            return True
        return patches.has_global_seed() if self._data.kind == "TFDataset" else self._data.kind != "ArrayData"

    def _restore(self, progress: Mapping[str, Any]) -> None:
        self._variables.restore()
        # A callback chooses it after its first epoch, and in doing so changes other attributes.
        for name, each in numbered(self._others):
            if name in progress["comparisons"] and not _comparison(each):
                each.monitor_op = getattr(sys.modules["keras"].ops, progress["comparisons"][name])
        if progress["seed"] is not None:
            patches.set_seed_state(progress["seed"])
        if self.training.has_own_progress:
            generators.restore(progress["generators"])


def _load_callbacks_of_format_1(callbacks: list[Any], states: list[Any], folder: Path) -> None:
    for index, (callback, (kind, numbers)) in enumerate(zip(callbacks, states, strict=False)):
        if type(callback).__name__ == kind:
            vars(callback).update(numbers)
            if (path := folder / f"best-weights-{index}.npz").exists():
                with sys.modules["numpy"].load(path) as weights:
                    callback.best_weights = list(weights.values())


def _comparison(callback: Any) -> Any:
    operation = getattr(callback, "monitor_op", None)
    return operation if getattr(operation, "__name__", None) in ("less", "greater") else None


def _schedule_of(model: Any) -> Any:
    rate = getattr(model.optimizer, "_learning_rate", None)
    return rate if callable(rate) else None


def _local_value(variable: Any) -> Any:
    value = variable.value
    return value.values[0] if isinstance(getattr(value, "values", None), tuple) else value


def _arrays_in(data: Any) -> list[Any]:
    """Return the arrays that a generator or a `PyDataset` holds."""
    held = data.gi_frame.f_locals if getattr(data, "gi_frame", None) else getattr(data, "__dict__", {})
    return [each for each in held.values() if is_array(each)]


def _pattern_of(filepath: Any) -> str:
    return re.sub(r"{[^}]*}", "*", glob.escape(full_path(filepath)))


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
    if isinstance(group, Group) and not patches.EPOCH_ITERATOR.applies():
        where = "under this version of Keras"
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
    if framework == "torch" and torch_group():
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
