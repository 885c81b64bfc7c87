"""The size limits of search spaces, and helpers for errors that name the parameter at fault."""

from __future__ import annotations

from hostler._core.errors import UsageError

MAX_TEXT = 64 * 1024
MAX_DEPTH = 16
MAX_CHOICES = 10_000
MAX_VALUES = 100_000
MAX_PARAMETERS = 1_000
# Optuna holds every number as a float, which is exact only up to here.
MAX_INTEGER = 2**53


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"nested deeper than the limit of {MAX_DEPTH} levels; flatten it")


def brief(value: object) -> str:
    """Return a value as text that is short enough for a message."""
    text = str(value)
    return text if len(text) <= 60 else text[:57] + "..."
