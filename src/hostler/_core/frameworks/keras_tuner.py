"""The adapter for KerasTuner. In the chief's process it starts and stops our version of the oracle's server."""

from __future__ import annotations

from hostler._core.frameworks.adapters import Setup
from hostler._core.frameworks.patches import keras_tuner as patches


def configure(setup: Setup) -> None:
    if setup.settings.strategy == "keras-tuner" and setup.rank_info.is_chief and setup.is_alone:
        patches.replace_oracle_server(setup.is_alone)


def build_strategy(setup: Setup) -> None:
    """Do nothing: KerasTuner reads its environment variables when the user's code creates a tuner."""


def finish(setup: Setup, ended_well: bool) -> None:
    # After a success, tuners may still ask the oracle for the best trial.
    patches.stop_oracle_server(once=setup.is_alone if ended_well else None)


def canary() -> None:
    """Do nothing: KerasTuner uses no device itself."""
