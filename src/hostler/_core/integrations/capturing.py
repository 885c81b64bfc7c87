"""Records the numbers that code gives to other libraries, each name only once.

MLflow and TensorBoard's writers have no callback, so their logging functions are wrapped here, and W&B's in `wandb.py`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from hostler._core.integrations.hooking import call_after, guarded, hooked_runtime, is_called_from
from hostler._core.job.values import as_number
from hostler._core.protocol.events import MetricsDetails

_KERAS_BOARDS = ("keras.src.callbacks.tensorboard", "tf_keras.src.callbacks")
TRAINERS = ("transformers.", "lightning.", "pytorch_lightning.")

_owners: dict[str, str] = {}  # The library through which each name came first.
_passed_on: dict[str, float] = {}  # What a trainer logged last, and is now giving to its own loggers.

_tensorflow_folders: dict[str, str] = {}  # The last part of the folder to which each tag was written first.


def capture_from_trainer(library: str, step: Any, values: Mapping[str, Any], *, record: bool = True) -> None:
    """Record what a trainer is about to give to its loggers. Without `record`, only keep those from recording it."""
    global _passed_on
    numbers = _numbers(values)
    _passed_on = {name.replace("/", "_"): value for name, value in numbers.items()}
    if record:
        record_numbers(library, step, numbers)


def capture_from_logger(library: str, step: Any, values: Mapping[str, Any]) -> None:
    """Record what a logging library was given, unless it came from a trainer."""
    record_numbers(library, step, own_numbers(values))


def own_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers that a logging library is given, without those that a trainer is passing on.

    Muting the loggers while a trainer logs would be simpler, but would lose what the code's own callbacks add.
    """
    numbers = _numbers(values)
    if _passed_on and is_called_from(*TRAINERS):
        numbers = {name: value for name, value in numbers.items() if not _is_copy(name, value)}
    return numbers


def _is_copy(name: str, value: float) -> bool:
    """Tell whether this is a trainer's value, perhaps renamed: `loss` as `train/loss`, `eval_loss` as `eval/loss`."""
    flat = name.replace("/", "_")
    return any(
        flat.endswith(original) and (value == logged or (value != value and logged != logged))
        for original, logged in _passed_on.items()
    )


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {str(name): number for name, value in values.items() if (number := as_number(value)) is not None}


def record_numbers(
    library: str, step: Any, numbers: Mapping[str, float], details: MetricsDetails | None = None
) -> None:
    if not numbers or not (runtime := hooked_runtime()):
        return
    if own := {name: value for name, value in numbers.items() if _owners.setdefault(name, library) == library}:
        number = None if step is None else as_number(step)
        runtime.capture(None if number is None else int(number), own, details)


def hook_mlflow(module: ModuleType) -> None:
    if hasattr(module, "log_metric"):  # The distribution mlflow-tracing has no metrics.
        call_after(module, "log_metric", _on_metric)
        call_after(module, "log_metrics", _on_metrics)


def _on_metric(key: str, value: Any, step: Any = None, *_: Any, **__: Any) -> None:
    capture_from_logger("mlflow", step, {key: value})


def _on_metrics(metrics: Mapping[str, Any], step: Any = None, *_: Any, **__: Any) -> None:
    capture_from_logger("mlflow", step, metrics)


def hook_tensorboard(module: ModuleType) -> None:
    call_after(module.SummaryWriter, "add_scalar", _on_scalar)
    call_after(module.SummaryWriter, "add_scalars", _on_scalars)


def _on_scalar(writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
    if tag == "hp_metric" and is_called_from("lightning.", "lightning_fabric."):
        return  # A dummy value, which Lightning writes beside the hyperparameters.
    capture_from_logger("tensorboard", global_step, {tag: scalar_value})


def _on_scalars(
    writer: Any, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: Any = None, *_: Any, **__: Any
) -> None:
    values = {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}
    capture_from_logger("tensorboard", global_step, values)


def hook_tensorflow(module: ModuleType) -> None:
    from hostler._core.frameworks.patches import tensorflow as patches

    if hasattr(module, "summary"):
        patches.observe_scalars(_tensorflow_recorder)


def _tensorflow_recorder(tag: str, folder: str) -> Callable[[Any, Any], None] | None:
    """Return what records a scalar's step and value, or None if it is not to be recorded.

    In a `tf.function` this is called once, as it is traced, and what it returns at each call.
    """
    if is_called_from(*_KERAS_BOARDS) or not hooked_runtime():  # Keras's callback repeats what `fit` has logged.
        return None
    # It is usual to write `loss` to one folder for the training, and to another for the test.
    last_part = os.path.basename(folder.rstrip("/"))
    name = tag if _tensorflow_folders.setdefault(tag, last_part) == last_part else f"{last_part}/{tag}"

    def record(step: Any, value: Any) -> None:
        with guarded("recording the metrics of tf.summary"):
            capture_from_logger("tensorflow", step, {name: value})

    return record
