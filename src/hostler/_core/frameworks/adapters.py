"""The interface of a framework's adapter, and the functions that call the adapters.

A worker calls `configure`, `build_strategy` and `finish` in that order, on its main thread. The check of a template
calls each loaded adapter's `canary`. A framework is imported only if the user's code or the strategy needs it.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Protocol, cast

from hostler._core.errors import FatalRunError, UsageError
from hostler._core.frameworks.import_hooks import when_imported
from hostler._core.frameworks.seeding import seed_generators
from hostler._core.job.settings import Settings
from hostler._core.job.strategies import STRATEGIES
from hostler._core.warm.packages import SAFE_PACKAGES, TRIED_PACKAGES
from hostler._core.worker.runtime import RankInfo

_PACKAGES = ("tensorflow", "torch", "jax", "keras_tuner")


@dataclass(frozen=True)
class Setup:
    """What an adapter is told about its worker. The worker's main builds it before any user code runs."""

    settings: Settings
    rank_info: RankInfo
    gpu_memory: int | None = None
    # Wraps the wait for the other ranks, so that the launcher can name one that never joins.
    joining: Callable[[], AbstractContextManager[object]] = nullcontext
    # Returns whether all other workers have ended. None in a cluster that someone else started.
    is_alone: Callable[[], bool] | None = None
    address: str | None = None  # The address at which the other workers reach this one.
    frameworks: Sequence[str] = ()  # Those that the target's source imports.
    drawn_seed: int | None = None  # Stands in for `--seed`, without making anything else deterministic.

    @property
    def has_gpu(self) -> bool:
        return self.rank_info.device != "cpu"


class Adapter(Protocol):
    """The functions that each framework's module in this folder defines. It is imported only after its framework."""

    def configure(self, setup: Setup) -> None:
        """Apply the settings. This runs before the user's code can use the framework."""

    def build_strategy(self, setup: Setup) -> Any:
        """Connect to the other workers, and return what the user's function gets as `strategy`."""

    def finish(self, setup: Setup, ended_well: bool) -> None:
        """Clean up after the user's code, so that the process can exit."""

    def canary(self) -> None:
        """Run a tiny operation, to prove that the framework works in a forked process."""


def configure(setup: Setup) -> None:
    """Seed the generators, and arrange for each framework to be configured as soon as it is imported."""
    if setup.is_alone and setup.rank_info.world_size == 1 and "TF_CONFIG" in os.environ:
        # A lone worker keeps the TF_CONFIG that it inherits, and so is that task. If it is bad, TensorFlow will say.
        from hostler._core.job.outside_cluster import parse_tf_config, set_tuner_variables

        with suppress(UsageError):
            if task := parse_tf_config(os.environ.get("TF_CONFIG")):
                set_tuner_variables(task)
    for package in _PACKAGES:
        when_imported(package, partial(_configure, package, setup))
    # Not from TensorFlow's adapter: that may run in the middle of `import keras`, before there is a `Model`.
    when_imported("keras", partial(_patch_keras, setup))
    seed_generators(
        setup.drawn_seed if setup.settings.seed is None else setup.settings.seed,
        SAFE_PACKAGES | TRIED_PACKAGES | {name.partition(".")[0] for name in setup.settings.preload},
    )


def build_strategy(setup: Setup) -> Any:
    """Build the job's strategy with its framework's adapter. Return None for a strategy that has no object."""
    strategy = STRATEGIES[setup.settings.strategy]
    package = strategy.library or strategy.package
    if package is None:
        return None
    try:
        return _adapter(package).build_strategy(setup)
    except (UsageError, FatalRunError):
        raise
    except Exception as error:
        raise FatalRunError(f"cannot build the {strategy.name} strategy: {type(error).__name__}: {error}") from error


def scope(strategy: Any) -> AbstractContextManager[Any]:
    """Return the context of `--strategy-scope`: a TensorFlow strategy's scope, or a JAX mesh as the current one."""
    if hasattr(strategy, "scope"):
        return cast("AbstractContextManager[Any]", strategy.scope())
    if hasattr(strategy, "axis_names"):
        return cast("AbstractContextManager[Any]", _module("jax").mesh_scope(strategy))
    return nullcontext()


def serve() -> None:
    """Run a TensorFlow server for the chief. This never returns."""
    _module("tensorflow").serve()


def finish(setup: Setup, ended_well: bool) -> None:
    for adapter in loaded():
        adapter.finish(setup, ended_well)


def loaded() -> list[Adapter]:
    """Return the adapters of the frameworks that this process has imported."""
    return [_adapter(package) for package in _PACKAGES if sys.modules.get(package)]


def _configure(package: str, setup: Setup) -> None:
    _adapter(package).configure(setup)


def _patch_keras(setup: Setup) -> None:
    from hostler._core.frameworks.patches.keras import patch_fit

    patch_fit(setup.rank_info.world_size, setup.settings.strategy)


def _adapter(package: str) -> Adapter:
    return cast("Adapter", _module(package))


def _module(package: str) -> ModuleType:
    # The framework first: its import ends in a call to the adapter, which must not be half imported by then.
    if package not in sys.modules:
        importlib.import_module(package)
    return importlib.import_module(f"hostler._core.frameworks.{package}")
