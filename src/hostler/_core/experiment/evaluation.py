"""The `evaluate` and `periodic-evaluate` actions, and the evaluation that others share. Each example counts once."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.checkpoints import Score, read_progress
from hostler._core.experiment.experiment import Mode
from hostler._core.worker.api import log, should_stop

_POLL_SECONDS = 0.2  # The trainer may be on another host, so there is no event to wait for.


def evaluate(ctx: ActionContext) -> dict[str, Any]:
    mode = ctx.settings.mode or "eval"
    step = ctx.load_trained(mode)
    metrics, examples = measure(ctx, mode, step)
    if examples < (ctx.batches(mode).size or 0):
        ctx.print_note(f"That left out some of {ctx.batches(mode).size} examples, by --n-eval-steps.")
    return {"step": step, "examples": examples, **prefixed(metrics)}


def measure(ctx: ActionContext, mode: Mode, step: int) -> tuple[dict[str, float], int]:
    """Evaluate the model as it is, log and print the metrics, and return them with the count of examples."""
    engine, data = ctx.engine, ctx.batches(mode)
    left_over: list[Any] = []
    sizes: list[int] = []
    was_endless = data.is_endless

    def sharded() -> Iterator[Any]:
        for own, rest, size in data.for_evaluation(ctx.settings.n_eval_steps):
            sizes.append(size)
            if rest is not None:
                left_over.append(rest)
            if own is not None:
                yield own

    with engine.keeping_generators():
        metric_sums = engine.evaluate(sharded())
        if left_over:
            metric_sums += engine.evaluate(left_over) / engine.replicas
    if data.is_endless and not was_endless:
        ctx.print_note(
            f'load_data("{mode}") does not seem to end, so an evaluation takes its first {len(sizes)} batches: '
            "--n-eval-steps sets another number, and 0 takes all."
        )
    metrics = engine.metrics(metric_sums)
    if ctx.is_chief:
        log(prefixed(metrics), step=step)
    ctx.print_result(f"step {step}  {describe(prefixed(metrics))}  ({sum(sizes)} examples)")
    return metrics, sum(sizes)


def prefixed(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the metrics with `eval_` before each name."""
    return {f"eval_{name}": value for name, value in metrics.items()}


def periodic_evaluate(ctx: ActionContext) -> dict[str, Any]:
    evaluator = _Evaluator(ctx)
    if not ctx.checkpoints.has_been_trained():
        ctx.print_note(f"Waiting for training to start in {ctx.folder.path}.")
    due = time.monotonic() + ctx.settings.delay
    while not _is_stopped(ctx):
        # Asked before the checkpoints are listed, or the trainer's last one could be missed.
        has_ended, is_due = ctx.broadcast([evaluator.training_has_ended(), time.monotonic() >= due])
        if (has_ended or is_due) and evaluator.evaluate_new():
            due = time.monotonic() + ctx.settings.period
        if has_ended:
            if not evaluator.steps and not _is_stopped(ctx):
                raise UsageError(f"training in {ctx.folder.path} has ended without a checkpoint")
            break
        time.sleep(_POLL_SECONDS)
    return {**evaluator.last, "evaluated_steps": evaluator.steps}


class _Evaluator:
    """Tracks which checkpoints have been evaluated, and whether the training has ended."""

    def __init__(self, ctx: ActionContext) -> None:
        self._ctx = ctx
        self._serial = -1
        self._has_seen_training = False
        self._wait_until = time.monotonic() + ctx.settings.delay
        self.steps: list[int] = []
        self.last: dict[str, Any] = {}

    def training_has_ended(self) -> bool:
        checkpoints = self._ctx.checkpoints
        if checkpoints.is_training():
            self._has_seen_training = True
            return False
        # A trainer that resumes may start after us: it has until the delay is over.
        is_too_late = time.monotonic() >= self._wait_until
        was_trained = checkpoints.has_been_trained() or bool(checkpoints.latest())
        return self._has_seen_training or (is_too_late and was_trained)

    def evaluate_new(self) -> bool:
        ctx = self._ctx
        latest = ctx.broadcast(ctx.checkpoints.latest())
        if not latest or latest["serial"] <= self._serial:
            return False
        with ctx.holding_folder() as held:
            serials = ctx.broadcast(ctx.checkpoints.hold_newer(self._serial, held) if ctx.is_chief else None)
            self._serial = max([latest["serial"], *serials.values()])
            for name in serials:
                if not _is_stopped(ctx):
                    self._evaluate(name)
        return True

    def _evaluate(self, name: str) -> None:
        checkpoint = self._ctx.checkpoints.local_path(name)
        ctx, progress = self._ctx, read_progress(checkpoint)
        mode, step = ctx.settings.mode or "eval", progress["step"]
        if step in self.steps:  # Saved twice, with the same weights.
            return
        if ctx.inherit(progress) or not self.steps:
            ctx.build(mode, training=False)
        ctx.engine.load(checkpoint, resume=False)
        ctx.engine.step = step
        metrics, examples = measure(ctx, mode, step)
        score = Score.of(metrics, ctx.settings)
        if ctx.is_chief and mode == "eval":
            ctx.checkpoints.offer_best(name, step, asdict(score))
        self.steps.append(step)
        self.last = {"step": step, "examples": examples, **prefixed(metrics)}


def _is_stopped(ctx: ActionContext) -> bool:
    return any(ctx.engine.gather(should_stop()))


def describe(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
