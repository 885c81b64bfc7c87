"""`hostler.torch.LightningCallback`. Lightning's Trainer calls it on the training thread of each worker."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

from hostler._core.worker.api import checkpoint_folder, context, log, should_stop

# Lightning has two distributions, and a Trainer takes only the callbacks of its own.
if "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

_FILE = "model.ckpt"


class LightningCallback(Callback):  # type: ignore[misc]
    """A Lightning callback that logs each epoch's metrics, saves after it, and ends `fit` when the run is stopped.

    Args:
        checkpoint: False turns saving off.

    Example:
        >>> callback = hostler.torch.LightningCallback()
        >>> trainer = lightning.Trainer(max_epochs=2, callbacks=[callback])
        >>> def fit(model, loader):
        ...     trainer.fit(model, loader, ckpt_path=callback.latest_checkpoint)  # Resumes after a restart.
    """

    def __init__(self, *, checkpoint: bool = True) -> None:
        self._checkpoints = checkpoint

    @property
    def latest_checkpoint(self) -> Path | None:
        """The file of the last checkpoint, for the `ckpt_path` of `fit`, or None if there is none yet."""
        folder = context().latest_checkpoint
        return folder / _FILE if folder and (folder / _FILE).exists() else None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """End the training if the run is to stop."""
        _stop_if_asked(trainer)  # After the first call, Ctrl-C sets the stop flag and does not interrupt.

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """End the training if the run is to stop."""
        _stop_if_asked(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Log the epoch's metrics, and save a checkpoint."""
        # Read on every rank: it may reduce over them.
        metrics = {name: value for name, value in trainer.callback_metrics.items() if value.numel() == 1}
        if trainer.is_global_zero and trainer.is_last_batch:
            log(metrics, step=trainer.current_epoch)
        if self._checkpoints:
            with checkpoint_folder(trainer.global_step) as folder:
                trainer.save_checkpoint(folder / _FILE)
        _stop_if_asked(trainer)


def _stop_if_asked(trainer: Any) -> None:
    if should_stop():
        trainer.should_stop = True
        # Otherwise Lightning would train until it reaches these minimums, and be killed first.
        trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None
