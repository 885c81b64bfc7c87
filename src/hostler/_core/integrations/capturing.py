"""Records the numbers that code gives to other libraries, each name only once.

MLflow, TensorBoard's writers and W&B have no callback, so their logging functions are wrapped here.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from hostler._core.integrations.hooking import call_after, hooked_runtime, is_called_from
from hostler._core.job.values import as_number, flatten

_TRAINERS = ("transformers.", "lightning.", "pytorch_lightning.")

_owners: dict[str, str] = {}  # The library through which each name came first.
_passed_on: dict[str, float] = {}  # What a trainer logged last, and is now giving to its own loggers.

# Trainer and Lightning add their step under these names.
_STEP_NAMES = ("train/global_step", "trainer/global_step")

# Counted here, since `run.step` asks W&B's service process, and is always 0 in a disabled run.
_next_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def capture_from_trainer(library: str, step: Any, values: Mapping[str, Any], *, record: bool = True) -> None:
    """Record what a trainer is about to give to its loggers. Without `record`, only keep those from recording it."""
    global _passed_on
    numbers = _numbers(values)
    _passed_on = {name.replace("/", "_"): value for name, value in numbers.items()}
    if record:
        _record(library, step, numbers)


def capture_from_logger(library: str, step: Any, values: Mapping[str, Any]) -> None:
    """Record what a logging library was given, unless it came from a trainer.

    Muting the loggers while a trainer logs would be simpler, but would lose what the code's own callbacks add.
    """
    numbers = _numbers(values)
    if _passed_on and is_called_from(*_TRAINERS):
        numbers = {name: value for name, value in numbers.items() if not _is_copy(name, value)}
    _record(library, step, numbers)


def _is_copy(name: str, value: float) -> bool:
    """Tell whether this is a trainer's value, perhaps renamed: `loss` as `train/loss`, `eval_loss` as `eval/loss`."""
    flat = name.replace("/", "_")
    return any(
        flat.endswith(original) and (value == logged or (value != value and logged != logged))
        for original, logged in _passed_on.items()
    )


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {str(name): number for name, value in values.items() if (number := as_number(value)) is not None}


def _record(library: str, step: Any, numbers: Mapping[str, float]) -> None:
    if not numbers or not (runtime := hooked_runtime()):
        return
    own_rank = str(runtime.rank_info.local_rank)
    if runtime.is_subprocess and os.environ.get("LOCAL_RANK", own_rank) != own_rank:
        return  # A rank that Lightning started itself, whose values would pass for the chief's.
    if own := {name: value for name, value in numbers.items() if _owners.setdefault(name, library) == library}:
        number = None if step is None else as_number(step)
        runtime.capture(None if number is None else int(number), own)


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


def hook_wandb(module: ModuleType) -> None:
    # A disabled run is of a subclass, whose `log` does not call the other.
    call_after(getattr(module, "NoopRun", None) or module.Run, "log", _on_log)


def _on_log(
    run: Any, data: Mapping[str, Any], step: Any = None, commit: bool | None = None, *_: Any, **__: Any
) -> None:
    if run not in _next_steps:
        _next_steps[run] = getattr(run, "starting_step", 0) or 0
    current = _next_steps[run] if step is None else step
    is_committed = step is None if commit is None else commit
    _next_steps[run] = max(_next_steps[run], current + 1 if is_committed else current)
    capture_from_logger("wandb", current, {name: value for name, value in flatten(data) if name not in _STEP_NAMES})
