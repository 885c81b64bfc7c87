"""Patches of Keras 3, which `adapters.configure`, the Keras engines and our callback apply in a worker."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.frameworks.patches.base import FrameworkPatch, Target
from hostler._core.job.strategies import STRATEGIES

_TESTED = ("3.16.0",)


def patch_fit(world_size: int, strategy: str) -> None:
    """Apply the patches of `fit`, which concern Keras 3 only. Call this once Keras is imported."""
    keras = sys.modules["keras"]
    if int(getattr(keras, "__version__", "0").partition(".")[0]) < 3:
        return
    if world_size > 1:
        share_backup_folder()
    if keras.backend.backend() != "tensorflow":
        return
    build_from_first_replica()
    if STRATEGIES[strategy].has_servers:
        refuse_fit_on_parameter_servers()


BATCH_SHAPES = FrameworkPatch(
    "keras-batch-shapes",
    "to learn a batch's shapes, fit averages the replicas' parts, which fails on text and on unequal parts",
    "keras",
    _TESTED,
    (Target("keras", "Model._maybe_symbolic_build", ("iterator", "data_batch")),),
)


def build_from_first_replica() -> None:
    """Make Keras take a batch's shapes from the first replica's part."""
    if not BATCH_SHAPES.applies():
        return
    import keras

    original = keras.Model._maybe_symbolic_build

    @functools.wraps(original)
    def maybe_symbolic_build(self: Any, iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None and BATCH_SHAPES.applies_to(self, "_distribute_strategy"):
            strategy = self._distribute_strategy
            if strategy is not None:
                for *_, batches in iterator:
                    iterator, data_batch = None, strategy.experimental_local_results(next(batches))[0]
                    break
        original(self, iterator, data_batch)

    keras.Model._maybe_symbolic_build = maybe_symbolic_build


PARAMETER_SERVERS = FrameworkPatch(
    "keras-fit-on-parameter-servers",
    "fit cannot run on parameter servers, and does not say so",
    "keras",
    _TESTED,
    (Target("keras", "Model.fit"), Target("keras", "Model.distribute_strategy")),
)


def refuse_fit_on_parameter_servers() -> None:
    if not PARAMETER_SERVERS.applies():
        return
    import keras

    original = keras.Model.fit

    @functools.wraps(original)
    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        import tensorflow as tf

        if isinstance(getattr(self, "distribute_strategy", None), tf.distribute.ParameterServerStrategy):
            raise UsageError(
                "Keras 3's fit cannot run on parameter servers: use tf.keras with --legacy-keras, or a custom loop"
            )
        return original(self, *args, **kwargs)

    keras.Model.fit = fit


SHARED_BACKUP = FrameworkPatch(
    "keras-shared-backup",
    "with BackupAndRestore all workers write one file at once, and fail",
    "keras",
    _TESTED,
    (
        Target("keras", "callbacks.BackupAndRestore._save_model", ()),
        Target("keras", "callbacks.BackupAndRestore.on_train_end", ("logs",)),
    ),
)


def share_backup_folder() -> None:
    """Make each worker write its backup apart, and then rename it into place.

    Letting only the chief write would not do: workers on other hosts may not see its folder.
    """
    if not SHARED_BACKUP.applies():
        return
    backup = sys.modules["keras"].callbacks.BackupAndRestore
    original_save, original_end = backup._save_model, backup.on_train_end

    @functools.wraps(original_save)
    def save_model(self: Any) -> None:
        if "://" in str(self.backup_dir) or not SHARED_BACKUP.applies_to(
            self, "_weights_path", "_training_metadata_path"
        ):
            original_save(self)
            return
        folder, paths = os.path.abspath(self.backup_dir), (self._weights_path, self._training_metadata_path)
        os.makedirs(folder, exist_ok=True)
        # Beside the folder, which a faster worker deletes at the end of its training. A mount point has no such place.
        parent = os.path.dirname(folder)
        is_usable = os.access(parent, os.W_OK) and os.stat(parent).st_dev == _device_of(folder, parent)
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=parent if is_usable else folder) as own:
            drafts = [os.path.join(own, os.path.basename(path)) for path in paths]
            self._weights_path, self._training_metadata_path = drafts
            try:
                original_save(self)
            finally:
                self._weights_path, self._training_metadata_path = paths
            with suppress(FileNotFoundError):
                for draft, path in zip(drafts, paths, strict=True):
                    os.replace(draft, path)

    @functools.wraps(original_end)
    def on_train_end(self: Any, logs: Any = None) -> None:
        with suppress(OSError):  # Another worker is deleting the folder too, or will.
            original_end(self, logs)

    backup._save_model, backup.on_train_end = save_model, on_train_end


def _device_of(folder: str, parent: str) -> int:
    try:
        return os.stat(folder).st_dev
    except FileNotFoundError:
        return os.stat(parent).st_dev


BUILD_METRICS = FrameworkPatch(
    "keras-build-metrics",
    "there is no public way to create the variables of metrics and optimizer without taking a step",
    "keras",
    _TESTED,
    (Target("keras", "Model._symbolic_build", accepts=("data_batch",)),),
)


def build_metrics(model: Any, batch: Any) -> None:
    """Create the variables of a compiled model's metrics, loss and optimizer, as `fit` does first."""
    if BUILD_METRICS.applies():
        model._symbolic_build(data_batch=batch)


INITIAL_EPOCH = FrameworkPatch(
    "keras-initial-epoch",
    "a callback has no public way to set the epoch, so a resumed fit would count from 0",
    "keras",
    _TESTED,
)


def set_initial_epoch(model: Any, epoch: int) -> None:
    """Make the running `fit` start at this epoch, as Keras's own BackupAndRestore does."""
    if INITIAL_EPOCH.applies_to(model, "_initial_epoch"):
        model._initial_epoch = epoch


def clear_initial_epoch(model: Any) -> None:
    if hasattr(model, "_initial_epoch"):
        model._initial_epoch = None


EPOCH_ITERATOR = FrameworkPatch(
    "keras-epoch-iterator",
    "fit has no public way to pass over batches, so a resumed one would get other data than an unbroken one",
    "keras",
    _TESTED,
    (Target("keras.src.trainers.epoch_iterator", "EpochIterator._enumerate_iterator", ()),),
)


class TrainingData:
    """The data of the `fit` that is running. `steps` yields once for each step of the next epoch."""

    def __init__(self) -> None:
        frame: Any = sys._getframe()
        while frame.f_code.co_name != "fit" or "epoch_iterator" not in frame.f_locals:
            frame = frame.f_back
        self._iterator = frame.f_locals["epoch_iterator"]
        self.history = frame.f_locals["callbacks"]._history
        self.steps: Callable[[], Iterator[Any]] = self._iterator._enumerate_iterator
        adapter = self._iterator.data_adapter
        self.kind = type(adapter).__name__.removesuffix("Adapter")
        self.spans_epochs = self._iterator.steps_per_epoch is not None  # An epoch goes on where the last has ended.
        self.has_length = self.spans_epochs or adapter.num_batches is not None
        self.last_batch: Any = None
        is_stacked = type(self._iterator).__name__.startswith("JAX") and (
            "super_batch" in inspect.signature(adapter.get_jax_iterator).parameters
        )
        self._batches_a_step = 1 if is_stacked else self._iterator.steps_per_execution

    def replace_steps(self, steps: Callable[[], Iterator[Any]]) -> None:
        self._iterator._enumerate_iterator = steps

    def load(self, step: Any) -> None:
        """Take a step's batches, as the training function does."""
        for _ in range(self._batches_a_step):
            self.last_batch = next(step[-1])

    def ending_with_the_data(self) -> Any:
        """Return the context in which `StopIteration` ends an epoch."""
        return self._iterator.catch_stop_iteration()


def layers_of(model: Any) -> list[Any]:
    """Return a model, and its layers at any depth."""
    return list(model._flatten_layers())


def trained_by(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def seed_state() -> Any:
    """Return the variable from which `keras.random` draws when it is given no seed, if it has done so."""
    generator = sys.modules["keras.src.backend.common.global_state"].get_global_attribute("global_seed_generator")
    return generator and generator.state


def set_seed_state(value: Any) -> None:
    sys.modules["keras.src.random.seed_generator"].global_seed_generator().state.assign(value)


def has_global_seed() -> bool:
    """Tell whether TensorFlow's random operations give the same numbers in each attempt."""
    return sys.modules["tensorflow.python.eager.context"].global_seed() is not None


def tensors_in(dataset: Any) -> list[Any]:
    """Return the arrays or file names that a `tf.data.Dataset` was made from."""
    own = [each.numpy() for each in getattr(dataset, "_tensors", ()) if each.dtype.name not in ("variant", "resource")]
    return own + [each for source in dataset._inputs() for each in tensors_in(source)]


HIDE_OPTIMIZER = FrameworkPatch(
    "keras-load-without-optimizer",
    "load_weights also loads the optimizer, and fails if the saved one is of another kind",
    "keras",
    _TESTED,
)


@contextmanager
def optimizer_hidden(model: Any) -> Iterator[None]:
    """Hide the optimizer from `load_weights`, which finds it by walking the model's attributes."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and "optimizer" not in vars(model):
        HIDE_OPTIMIZER.warn("Model.optimizer is no longer a plain attribute")
    vars(model).pop("optimizer", None)
    try:
        yield
    finally:
        if optimizer is not None:
            vars(model)["optimizer"] = optimizer
