"""Checking, saving and restoring a training: the model, and how far it has come.

All workers call these functions together.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostler._core.errors import FatalRunError, UsageError
from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.batches import Position
from hostler._core.experiment.checkpoints import PROGRESS, Score, read_progress
from hostler._core.job.secrets import hidden, secrets_in
from hostler._core.job.values import as_text
from hostler._core.options.fields import as_flag
from hostler._core.store.files import replace_file
from hostler._core.worker import background, saving
from hostler._core.worker.api import context, current

_PARTS = 16  # A variable is compared between workers by the sums of this many parts.
# Equal bits would be too much to ask: hosts with different processors round the same update differently.
_TOLERANCE = 1e-4


@dataclass
class TrainingProgress:
    """The training loop's own state. Each checkpoint holds it in `progress.json`."""

    step: int = 0
    position: Position = field(default_factory=Position)
    metrics: dict[str, float] = field(default_factory=dict)  # Of the latest training steps.
    best: Score | None = None
    evaluated_step: int | None = None
    evaluations_without_gain: int = 0
    reported_step: int | None = None  # Of the latest evaluation that the optimizer's schedulers were told.
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # As the optimizer was built, before any step.


def start_or_resume(ctx: ActionContext) -> TrainingProgress:
    """Make the model for training, as the latest checkpoint left it if there is one."""
    engine, checkpoints, source = ctx.engine, ctx.checkpoints, ctx.settings.init_from
    if ctx.is_chief:
        checkpoints.discard_drafts()
    if latest := ctx.broadcast(checkpoints.latest()):
        return _resume(ctx, checkpoints.local_path(latest["name"]))
    if not source:
        ctx.build("train", training=True)
        return TrainingProgress(hyperparameters=engine.hyperparameters())
    with ctx.holding_folder() as held:
        name, origin = ctx.broadcast(checkpoints.hold_elsewhere(source, held) if ctx.is_chief else None)
        ctx.build("train", training=True)
        with engine.keeping_generators():
            engine.load(checkpoints.local_path(name), resume=False)
    ctx.print_note(f"Starting from the weights of {origin}.")
    return TrainingProgress(hyperparameters=engine.hyperparameters())


def _resume(ctx: ActionContext, checkpoint: Path) -> TrainingProgress:
    saved = read_progress(checkpoint)
    ctx.seed = saved["seed"]
    before = saved.get("accumulate_steps", 1)
    if before != ctx.engine.options.accumulate_steps and not ctx.engine.can_change_accumulation:
        raise UsageError(
            f"this optimizer cannot go on with another --accumulate-steps than {before}: "
            "to change it, train under a new --name with --init-from"
        )
    ctx.build("train", training=True)
    hyperparameters = ctx.engine.hyperparameters()
    ctx.engine.load(checkpoint, resume=True)
    ctx.engine.step = saved["step"]
    ctx.engine.restore_hyperparameters(_changed_hyperparameters(ctx, saved, hyperparameters))
    if context().rank < len(saved["generators"]):
        ctx.engine.set_generators(saved["generators"][context().rank])
    position = Position(**saved["position"])
    position.batch = position.batch * saved["batch_size"] // ctx.experiment.batch_size
    ctx.print_note(f"Going on from step {saved['step']}.")
    _note_changed_fields(ctx, saved)
    best = Score(**saved["best"]) if saved["best"] else None
    return TrainingProgress(
        saved["step"],
        position,
        saved["metrics"],
        best,
        saved["evaluated_step"],
        saved["evaluations_without_gain"],
        saved.get("reported_step"),
        hyperparameters,
    )


def _changed_hyperparameters(ctx: ActionContext, saved: Mapping[str, Any], built: Mapping[str, Any]) -> list[str]:
    """Return the hyperparameters that this run built otherwise than the checkpoint's run did.

    A comparison with the loaded values would also undo what training has done to them, such as a decay.
    """
    before = saved.get("hyperparameters")
    if before is None:  # An older checkpoint. Its rate may come from a field that this run could not inherit.
        loaded = ctx.engine.hyperparameters() if ctx.configuration.arguments.given else {}
        before = {name: value for name, value in loaded.items() if name.endswith(("/lr", "/learning_rate"))}
    return [name for name, value in built.items() if name in before and json.dumps(before[name]) != json.dumps(value)]


def _note_changed_fields(ctx: ActionContext, saved: Mapping[str, Any]) -> None:
    if trained := saved.get("configuration"):
        before, now = (one["defaults"] | one["given"] | one["options"] for one in (trained, ctx.configuration.record()))
        for name, value in now.items():
            if before.get(name, value) != value:
                old, new = (as_text(hidden(each, name)) for each in (before[name], value))
                ctx.print_note(f"{as_flag(name)} changes from {old} to {new}.")


def save_checkpoint(ctx: ActionContext, progress: TrainingProgress, *, is_best: bool, in_background: bool) -> None:
    engine, step = ctx.engine, progress.step
    # Saving may draw random numbers, for names of files: a run that saves more often must not differ.
    with saving.timed(current()), engine.keeping_generators(), ExitStack() as committing:
        background.finish()
        check_weights(ctx, step)
        generators = engine.gather(engine.generators())
        if not ctx.is_chief:
            engine.save(None)
            return
        best = progress.best if is_best else None
        draft = committing.enter_context(ctx.checkpoints.saving(step, best, ctx.settings.keep_checkpoint_max))
        more = {
            "seed": ctx.seed,
            "batch_size": ctx.experiment.batch_size,
            "accumulate_steps": engine.options.accumulate_steps,
            "generators": generators,
            "configuration": ctx.configuration.record(),
        }
        content = json.dumps({**asdict(progress), **more}).encode()
        replace_file(draft / PROGRESS, content, is_private=bool(secrets_in(more["configuration"])))
        if in_background:
            write = engine.begin_save(draft)
            saving.start_in_background(current(), partial(_complete_save, write, committing.pop_all(), step))
        else:
            _complete_save(partial(engine.save, draft), committing.pop_all(), step)


def _complete_save(write: Callable[[], None], committing: ExitStack, step: int) -> None:
    with committing:
        write()
    current().report_checkpoint(step)


def check_weights(ctx: ActionContext, step: int) -> None:
    """Raise if a weight is not finite, or if the workers' copies of a trainable one differ."""
    summaries = {}
    for variable in ctx.engine.variables():
        if variable.kind == "constant":  # It may hold infinities on purpose, as an attention mask does.
            continue
        values = variable.read()
        # The last update can break the weights before any loss shows it.
        if not np.isfinite(values).all():
            raise diverged(ctx, f"{variable.name} holds NaN or infinity at step {step}")
        if variable.kind == "trainable" and values.size and context().world_size > 1:
            summaries[variable.name] = _summary(values)
    chiefs, *others = ctx.engine.gather(summaries)
    for rank, theirs in enumerate(others, start=1):
        for name in chiefs:
            if name in theirs and not _agree(chiefs[name], theirs[name]):
                raise FatalRunError(
                    f"{name} differs between workers 0 and {rank} at step {step}; {_what_is_saved(ctx)}. Workers share "
                    "only the gradients of backward(): make any other change to a weight the same on all of them"
                )


def diverged(ctx: ActionContext, what: str) -> FatalRunError:
    """Return the error for a loss or weights that are no longer finite."""
    return FatalRunError(f"{what}; {_what_is_saved(ctx)}. Try a lower learning rate, and check the data")


def _what_is_saved(ctx: ActionContext) -> str:
    background.finish()
    latest = ctx.checkpoints.latest()
    return f"the latest checkpoint is of step {latest['step']}" if latest else "nothing was saved"


def _summary(values: NDArray[Any]) -> list[float]:
    """Return an array's norm, and then the sums of its parts."""
    flat = values.real.astype(np.float32, copy=False).ravel()
    sums = [part.sum(dtype=np.float64) for part in np.array_split(flat, min(_PARTS, flat.size))]
    return [float(np.linalg.norm(flat)), *map(float, sums)]


def _agree(summary: list[float], other: list[float]) -> bool:
    return bool(np.allclose(summary, other, rtol=_TOLERANCE, atol=_TOLERANCE * summary[0] / _PARTS + 1e-7))
