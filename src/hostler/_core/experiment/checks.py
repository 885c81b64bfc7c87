"""The actions that look at a new model's variables, on one worker: counting them, listing them, and `test`.

`test` trains for a few steps, to find mistakes that would waste a long run.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostler._core.errors import FatalRunError, UsageError
from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.batches import Position
from hostler._core.experiment.engine import Variable
from hostler._core.job.text import table

# With fewer numbers than this, real learning could pass for decay by chance.
_FEWEST_TO_TELL_DECAY = 8


def test(ctx: ActionContext) -> dict[str, Any]:
    settings, engine, steps = ctx.settings, ctx.engine, ctx.settings.n_runs * ctx.engine.options.accumulate_steps
    if not steps:
        raise UsageError("test needs --n-runs of 1 or more")
    ctx.build("train", training=True)
    wanted = {"trainable": settings.test_variables_changed, "statistic": settings.test_update_ops}
    for scope in settings.scope:
        if not within(engine.variables(), (scope,)):
            raise UsageError(f'no variable\'s name starts with "{scope}": see list-trainable-variables')
    before = {one.name: one.read() for one in within(engine.variables(), settings.scope) if wanted.get(one.kind)}

    batches = ctx.batches("train").for_training(Position())
    for step in range(1, steps + 1):
        loss = engine.metrics(engine.train(islice(batches, 1)))["loss"]
        if not math.isfinite(loss):
            raise FatalRunError(f"test failed: the loss is {loss} at step {step}, and must be finite")

    tested = [variable for variable in engine.variables() if variable.name in before]
    problems = {
        variable.name: problem
        for variable in tested
        if (problem := _problem(variable.kind, before[variable.name], variable.read(), steps))
    }
    if problems:
        lines = "".join(f"\n  {name}: {problem}" for name, problem in problems.items())
        raise FatalRunError(f"test failed for {len(problems)} of {len(tested)} variables, in {steps} steps:{lines}")
    trainable = sum(variable.kind == "trainable" for variable in tested)
    statistics = len(tested) - trainable
    ctx.print_result(f"test passed: in {steps} steps, {trainable} variables learned and {statistics} statistics moved")
    return {"steps": steps, "loss": loss, "variables_changed": trainable, "statistics_updated": statistics}


def _problem(kind: str, before: NDArray[Any], after: NDArray[Any], steps: int) -> str | None:
    if not np.isfinite(after).all():
        return "holds NaN or infinity"
    if before.size and np.array_equal(before, after):
        if kind == "statistic":
            return "was never updated; is its layer frozen, or called in inference mode?"
        return "did not change; is it detached from the loss, or missing from the optimizer?"
    if kind == "trainable" and _only_decayed(before, after, steps):
        return "only shrank by weight decay; is it detached from the loss?"
    return None


def _only_decayed(before: NDArray[Any], after: NDArray[Any], steps: int) -> bool:
    """Return whether all values shrank by one factor, which is what weight decay does without a gradient."""
    nonzero = before != 0
    if before.dtype.kind != "f" or nonzero.sum() < _FEWEST_TO_TELL_DECAY or after[~nonzero].any():
        return False
    factors = after[nonzero].astype(np.float64) / before[nonzero]
    return bool(factors.max() <= 1 and np.ptp(factors) <= 2 * steps * np.finfo(before.dtype).eps)


def count_trainable(ctx: ActionContext) -> dict[str, Any]:
    return _count(ctx, _trainable(ctx))


def list_trainable(ctx: ActionContext) -> dict[str, Any]:
    variables = _trainable(ctx)
    listed = within(variables, ctx.settings.scope)
    if listed:
        ctx.print_result(table([(one.name, one.shape, one.dtype) for one in listed]))
    rows = [{"name": one.name, "shape": list(one.shape), "dtype": one.dtype} for one in listed]
    return {**_count(ctx, variables), "variables": rows}


def within(variables: Iterable[Variable], scopes: tuple[str, ...]) -> list[Variable]:
    """Return the variables whose names start with one of the scopes, or all if there are no scopes."""
    return [variable for variable in variables if not scopes or variable.name.startswith(scopes)]


def _trainable(ctx: ActionContext) -> list[Variable]:
    ctx.build(ctx.settings.mode or "train", training=False)
    return [variable for variable in ctx.engine.variables() if variable.kind == "trainable"]


def _count(ctx: ActionContext, variables: list[Variable]) -> dict[str, Any]:
    def total(label: str, some: list[Variable]) -> int:
        parameters = sum(math.prod(variable.shape) for variable in some)
        ctx.print_result(f"{label}: {parameters:,} parameters in {len(some)} variables")
        return parameters

    scopes = {scope: total(scope, within(variables, (scope,))) for scope in ctx.settings.scope}
    return {"scopes": scopes, "total": total("total", variables)}
