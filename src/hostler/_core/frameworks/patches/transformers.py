"""The private parts of Transformers' Trainer that its hook uses."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from hostler._core.frameworks.patches.base import FrameworkPatch, Target

_TESTED = ("4.57.6", "5.5.4", "5.27.1")
_TRAINER = "transformers.trainer"

DEFAULT_CALLBACKS = FrameworkPatch(
    "transformers-default-callbacks",
    "there is no public way to give every Trainer a callback, so its metrics would not be recorded",
    "transformers",
    _TESTED,
    (Target(_TRAINER, "DEFAULT_CALLBACKS"),),
)


def add_default_callback(module: ModuleType, callback: type) -> None:
    if DEFAULT_CALLBACKS.applies():
        module.DEFAULT_CALLBACKS.append(callback)


SAVE_ELSEWHERE = FrameworkPatch(
    "transformers-save-elsewhere",
    "a Trainer saves only into its output folder, where a save at a stop would push out one of the code's own",
    "transformers",
    _TESTED,
    (
        Target(_TRAINER, "Trainer._save_checkpoint", accepts=("model", "trial")),
        Target(_TRAINER, "Trainer._get_output_dir", ("trial",)),
    ),
)


def save_into(trainer: Any, folder: Path) -> Path:
    """Save a complete checkpoint within this folder, and return it. All ranks must call this."""
    if not SAVE_ELSEWHERE.applies():
        raise RuntimeError("this version of Transformers cannot save into another folder")
    args, state = trainer.args, trainer.state
    before, best = (args.save_only_model, args.push_to_hub), state.best_model_checkpoint
    args.save_only_model = args.push_to_hub = False
    trainer._get_output_dir = lambda trial: str(folder)
    try:
        type(trainer)._save_checkpoint(trainer, trainer.model_wrapped, trial=None)
    finally:
        del trainer._get_output_dir
        args.save_only_model, args.push_to_hub = before
    saved = folder / f"checkpoint-{state.global_step}"
    if state.best_model_checkpoint != best and args.should_save:  # It must not name ours, which will be deleted.
        state.best_model_checkpoint = best
        state.save_to_json(str(saved / "trainer_state.json"))
    return saved


LOOP = FrameworkPatch(
    "transformers-loop",
    "a resumed Trainer forgets its losses, its place in the data and the end of an epoch",
    "transformers",
    _TESTED,
    (
        Target(_TRAINER, "Trainer._maybe_log_save_evaluate", accepts=("tr_loss", "grad_norm", "epoch", "start_time")),
        Target(_TRAINER, "Trainer.get_batch_samples", accepts=("epoch_iterator",)),
        Target(_TRAINER, "Trainer._save_checkpoint"),
        Target(_TRAINER, "Trainer._load_rng_state", ("checkpoint",)),
        Target(_TRAINER, "Trainer._evaluate"),
        Target(_TRAINER, "speed_metrics", accepts=("split", "start_time")),
    ),
)


@contextmanager
def replaced(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Within the block, calls of an object's or a module's function go to `around`, with the original first."""
    original, had_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, functools.partial(around, original))
    try:
        yield
    finally:
        setattr(owner, name, original) if had_own else delattr(owner, name)


@contextmanager
def rotating_afterwards(trainer: Any) -> Iterator[None]:
    """Put off the deletion of old checkpoints until the end of the block."""
    calls: list[Callable[[], object]] = []
    is_method = hasattr(trainer, "_rotate_checkpoints")  # In Transformers 4.
    owner, name = (trainer, "_rotate_checkpoints") if is_method else (sys.modules[_TRAINER], "rotate_checkpoints")
    with replaced(owner, name, lambda call, *args, **kwargs: calls.append(lambda: call(*args, **kwargs))):
        yield
    for call in calls:
        call()


def _running_loss(trainer: Any) -> Any:
    """Return the tensor in which the losses since the last log are summed."""
    if (own := getattr(trainer, "_tr_loss", None)) is not None:
        return own
    frame: Any = sys._getframe()  # Transformers 4 has it in a variable.
    while frame.f_code.co_name != "_inner_training_loop" or "tr_loss" not in frame.f_locals:
        frame = frame.f_back
    return frame.f_locals["tr_loss"]


_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def loss_sums(trainer: Any) -> dict[str, float]:
    """Return what the next `loss` and the final `train_loss` are computed from. Call this within `train`."""
    sums = {name: getattr(trainer, name) for name in _SUMS if hasattr(trainer, name)}
    return {**sums, "running": _running_loss(trainer).item()}


def set_loss_sums(trainer: Any, sums: Mapping[str, float]) -> None:
    _running_loss(trainer).fill_(sums["running"])
    vars(trainer).update({name: sums[name] for name in _SUMS if name in sums and hasattr(trainer, name)})


def loss_total(trainer: Any) -> float:
    sums = loss_sums(trainer)
    return sums["_total_loss_scalar"] + sums["running"]


def set_loss_total(trainer: Any, total: float) -> None:
    set_loss_sums(trainer, {"running": 0.0, "_total_loss_scalar": total, "_initial_global_step": 0})


def end_epoch(trainer: Any, epoch: int, grad_norm: float | None, learning_rate: float | None) -> None:
    """Do what a Trainer does after an epoch's last step. Resumed from that step, it would go on to the next epoch."""
    trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
    arguments = (_running_loss(trainer), grad_norm, trainer.model_wrapped, None, epoch, None, time.time())
    trainer._maybe_log_save_evaluate(*arguments, learning_rate=learning_rate)
