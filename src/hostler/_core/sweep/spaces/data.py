"""The plain data that a parameter may hold, the limits of its size, and its exact form in strict JSON."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping
from typing import Any

from hostler._core.errors import UsageError

MAX_TEXT = 64 * 1024
MAX_DEPTH = 16
MAX_CHOICES = 10_000
MAX_VALUES = 100_000
MAX_PARAMETERS = 1_000
# Optuna holds every number as a float, which is exact only up to here.
MAX_INTEGER = 2**53


def plain(value: Any) -> Any:
    """Return a copy made of None, bools, numbers, text, lists, tuples and dicts, or refuse the value."""
    seen = itertools.count()

    def copy(item: Any, depth: int) -> Any:
        check_depth(depth)
        if next(seen) > MAX_VALUES:
            raise UsageError(f"holds more than the limit of {MAX_VALUES:,} values; pass a file's path")
        if item is None or type(item) in (bool, int, float, str):
            return item
        if isinstance(item, os.PathLike):
            return os.fsdecode(item)
        if isinstance(item, Mapping):
            return {copy(key, depth + 1): copy(child, depth + 1) for key, child in item.items()}
        if isinstance(item, list | tuple):
            children = [copy(child, depth + 1) for child in item]
            return tuple(children) if isinstance(item, tuple) else children
        if hasattr(item, "tolist") and not isinstance(item, type):
            return copy(item.tolist(), depth + 1)
        raise UsageError(
            f"a value of type {type(item).__name__} cannot be saved with the sweep; "
            "pass its name, and look it up in your code"
        )

    return copy(value, 0)


def encode(value: Any) -> Any:
    """Return plain data as JSON. What JSON would change is wrapped in `$float`, `$tuple` or `$dict`."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, tuple):
        return {"$tuple": [encode(item) for item in value]}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    return value


def decode(stored: Any) -> Any:
    """Undo `encode`."""
    match stored:
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(item) for item in items)
        case {"$dict": pairs}:
            return {decode(key): decode(item) for key, item in pairs}
        case dict():
            return {key: decode(item) for key, item in stored.items()}
        case list():
            return [decode(item) for item in stored]
    return stored


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"nested deeper than the limit of {MAX_DEPTH} levels; flatten it")


def brief(value: object) -> str:
    """Return a value as text that is short enough for a message."""
    text = str(value)
    return text if len(text) <= 60 else text[:57] + "..."
