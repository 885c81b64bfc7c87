"""Hooks into Hydra: it records the composed config, and the value of `main`, which `hydra.main` itself drops."""

from __future__ import annotations

import functools
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from hostler._core.integrations.hooking import guarded, hooked_runtime, is_helper
from hostler._core.integrations.parameters import config, swept
from hostler._core.job.arguments import seed_among

_DOING = "recording Hydra's config"


def hook(module: ModuleType) -> None:
    """Wrap `Hydra.run`. Hydra's own callbacks can be added only through a config, which `--cfg` would then show."""
    run = module.Hydra.run

    @functools.wraps(run)
    def run_and_report(self: Any, config_name: Any, task_function: Any, overrides: Any, *more: Any, **rest: Any) -> Any:
        if (seed := swept.seed()) is not None:
            with suppress(Exception):  # Hydra reports what is wrong with the config, in a moment.
                composed = self.compose_config(config_name, overrides, module.RunMode.RUN)
                values = config.flat(sys.modules["omegaconf"].OmegaConf.to_container(composed, resolve=False))
                own = [k for k, v in values.items() if not k.startswith("hydra.") and "${" not in str(v)]
                if name := seed_among(own):
                    overrides, swept.has_given_seed = [*overrides, f"{name}={seed}"], True

        @functools.wraps(task_function)
        def record_and_call(composed: Any) -> Any:
            with guarded(_DOING):
                config.add(config.own_source(), lambda: composed)
                swept.take(swept.names())
                swept.follow_all(config.values_of(config.own_source()))
            return task_function(composed)

        job = run(self, config_name, record_and_call, overrides, *more, **rest)
        with guarded("keeping the value of Hydra's main"):
            if not is_helper() and (runtime := hooked_runtime()) and job.return_value is not None:
                runtime.report_script_result(job.return_value)
        return job

    module.Hydra.run = run_and_report
