"""The `count-trainable-variables` and `list-trainable-variables` actions, which run on one worker."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.engine import Variable
from hostler._core.job.text import table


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
