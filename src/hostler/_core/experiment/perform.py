"""The entry to all actions. A worker's main calls `perform` on its main thread."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.checkpoints import CheckpointManager
from hostler._core.experiment.configuration import Configuration
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.experiment.registry import find_action
from hostler._core.worker.api import context, current


def perform(
    action: str,
    configuration: Configuration,
    model_dir: Path,
    on_begin: Callable[[Mapping[str, Any]], None] = lambda fields: None,
) -> Any:
    """Run one action on an Experiment, and return its result. A built-in action's result is JSON.

    Every worker makes the same call. The launcher holds `ModelFolder.locked` meanwhile. `on_begin` is told the fields
    that were given or inherited.
    """
    chosen, folder = find_action(action), ModelFolder(Path(model_dir))
    if chosen.workers == "none":
        raise UsageError(f"{chosen.name} needs no worker: run `hostler do {chosen.name}`")
    if chosen.workers == "one" and context().world_size > 1:
        raise UsageError(f"{chosen.name} runs on one worker: leave out -n and -s")
    which = configuration.settings.checkpoint if chosen.loads else None
    trained = CheckpointManager(folder, current().remote_files).configuration_of(which)
    ctx = ActionContext(configuration, folder, trained, inherits_defaults=chosen.loads and not chosen.trains)
    on_begin(ctx.configuration.arguments.given)
    if callable(chosen.function):
        return _call_users(chosen.function, ctx, trains=chosen.trains)
    module, _, name = chosen.function.partition(":")
    return getattr(import_module(f"hostler._core.experiment.{module}"), name)(ctx)


def _call_users(function: Callable[..., Any], ctx: ActionContext, *, trains: bool) -> Any:
    """Call a user's action with the arguments that it names."""
    wanted, offered = inspect.signature(function).parameters, {}
    if "model" in wanted:
        ctx.load_trained("train")
        if not trains:
            ctx.engine.stop_training()
        offered["model"] = ctx.engine.model
    offered |= {"experiment": ctx.experiment, "settings": ctx.settings, "model_dir": ctx.folder.path}
    return function(**{name: value for name, value in offered.items() if name in wanted})
