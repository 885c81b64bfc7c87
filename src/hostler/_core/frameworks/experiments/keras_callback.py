"""`hostler.keras.Callback`, for users who call `fit` themselves. Keras calls it on the training thread."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import keras
import numpy as np

from hostler._core.errors import UsageError
from hostler._core.experiment.engine import set_torch_generator_states, torch_generator_states
from hostler._core.frameworks.experiments.keras_files import load_model, save_model
from hostler._core.frameworks.patches import keras as patches
from hostler._core.worker.api import checkpoint_folder, context, log, should_stop

_EPOCHS = "epochs.json"


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that logs each epoch's metrics, saves after it, and ends `fit` when the run is stopped.

    After a restart, `fit` resumes from the last checkpoint, and repeats an epoch that was cut short.

    Args:
        checkpoint: False turns saving and resuming off.

    Example:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> _ = model.fit(np.ones((8, 1)), np.ones(8), epochs=2, verbose=0, callbacks=[hostler.keras.Callback()])
        >>> hostler.context().latest_checkpoint.name
        '000001-folder-step2'
    """

    _has_begun = False  # Only a process's first `fit` resumes: a second is not the first's restart.

    def __init__(self, *, checkpoint: bool = True) -> None:
        super().__init__()
        self._checkpoints = checkpoint

    def on_train_begin(self, logs: Any = None) -> None:
        """Resume from the last checkpoint, if there is one and this is the process's first `fit`."""
        self._is_cut_short = False
        should_stop()  # After the first call, Ctrl-C sets the stop flag and does not interrupt.
        latest = context().latest_checkpoint if self._checkpoints and not Callback._has_begun else None
        if latest and (latest / _EPOCHS).exists():
            self._resume(latest)
        Callback._has_begun = True

    def _resume(self, checkpoint: Path) -> None:
        model = self.model
        if not model.built:
            raise UsageError("fit can resume only a built model: start it with a keras.Input, or call build")
        if not model.optimizer.built:
            with model.distribute_strategy.scope() if hasattr(model, "distribute_strategy") else nullcontext():
                model.optimizer.build(model.trainable_variables)
        load_model(model, checkpoint, resume=True)
        if (generators := _generators_file(checkpoint)).exists():
            set_torch_generator_states(json.loads(generators.read_text()))
        patches.set_initial_epoch(model, json.loads((checkpoint / _EPOCHS).read_text()))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """End the training if the run is to stop."""
        if should_stop():
            self.model.stop_training = True
            self._is_cut_short = batch + 1 != self.params.get("steps")

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        """Log the epoch's metrics, and save a checkpoint."""
        is_chief = context().is_chief
        done = epoch if self._is_cut_short else epoch + 1
        if is_chief and not self._is_cut_short:  # A pruner must not take part of an epoch for a complete one.
            log({name: value for name, value in (logs or {}).items() if not np.ndim(value)}, step=epoch)
        if self._checkpoints:
            with checkpoint_folder(done) as folder:
                save_model(self.model, folder if is_chief else None)
                _generators_file(folder).write_text(json.dumps(torch_generator_states()))
                if is_chief:
                    (folder / _EPOCHS).write_text(json.dumps(done))
        if should_stop():
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        """Let a later `fit` count its epochs from its own start."""
        patches.clear_initial_epoch(self.model)


def _generators_file(checkpoint: Path) -> Path:
    """Return the file for this rank's PyTorch generators, from which Keras's dropout draws on that back end."""
    return checkpoint / f"generators-{context().rank}.json"
