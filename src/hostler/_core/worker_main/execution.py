"""Run a job's target in this process: bind its arguments, build its strategy, and call it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hostler._core.errors import UsageError
from hostler._core.frameworks import adapters
from hostler._core.frameworks.adapters import Setup
from hostler._core.job.job import ActionRequest, Job
from hostler._core.job.values import flatten
from hostler._core.worker.runtime import Runtime

if TYPE_CHECKING:
    from hostler._core.worker.arguments import Arguments


@dataclass
class Execution:
    """One call of a job's target, on a worker's main thread. It keeps the result for whoever reports it."""

    job: Job
    setup: Setup
    runtime: Runtime
    on_begin: Callable[[Mapping[str, Any]], None] = lambda params: None
    result: Any = None
    objective: Any = None  # What a sweep takes for the score.
    defaults: dict[str, Any] = field(default_factory=dict)  # Of the function's parameters, for the record.

    def build_strategy(self) -> Any:
        if self.runtime.strategy is None:
            self.runtime.strategy = adapters.build_strategy(self.setup)
        return self.runtime.strategy

    def call(self, function: Callable[..., Any], argv: Sequence[str], params: Mapping[str, Any]) -> Any:
        return self.call_bound(function, bind(function, argv, params, self.job.spellings, self.job.seed_to_pass))

    def call_bound(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        from hostler._core.worker_main.experiments import check_action, is_experiment, perform_action

        if swept := sys.modules.get("hostler._core.integrations.parameters.swept"):  # A script has called `main`.
            swept.take(swept.names())
        request, performs = self.job.action or ActionRequest(), is_experiment(function)
        if performs and self.job.init_from:
            raise UsageError(
                f'--init-from: "{self.job.init_from}" is no checkpoint of an Experiment, nor a trained model'
            )
        if performs:
            check_action(request)
        elif request.name:
            raise UsageError(f"{arguments.signature.name} is no subclass of hostler.Experiment, and so has no actions")
        strategy, self.defaults = self.build_strategy(), arguments.signature.plain_defaults()
        if performs:  # Its engine enters the strategy's scope, where its framework needs that.
            self.result, self.objective = perform_action(
                request, function, arguments, self.runtime, self.job.settings, self.on_begin
            )
            return self.result
        self.on_begin(arguments.given)
        with self.scope():
            result = arguments.call(function, strategy)
            if inspect.iscoroutine(result):
                import asyncio

                result = asyncio.run(result)
        self.result = self.objective = result
        return self.result

    def scope(self) -> Any:
        return adapters.scope(self.runtime.strategy) if self.job.settings.strategy_scope else nullcontext()


def bind(
    function: Callable[..., Any],
    argv: Sequence[str],
    params: Mapping[str, Any],
    spellings: Mapping[str, str],
    seed: int | None,
) -> Arguments:
    from hostler._core.job.arguments import seed_among
    from hostler._core.worker.arguments import bind_arguments
    from hostler._core.worker.parameters import read_signature

    signature = read_signature(function)
    typed = {name: text for name, text in spellings.items() if signature.takes_text(name)}
    if seed is not None and (name := seed_among(signature.by_path())) and name not in dict(flatten(params)):
        typed[name] = str(seed)
    return bind_arguments(signature, argv, {**params, **typed})


# Set in a worker, where `hostler.main` must call its function and not launch it again.
active: Execution | None = None
