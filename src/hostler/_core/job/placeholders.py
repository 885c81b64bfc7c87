"""`{hostler.run_dir}`, `{hostler.name}` and `{hostler.seed}` in a job's arguments. Each worker fills them in."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

T = TypeVar("T")

RUN_DIR, NAME, SEED = "{hostler.run_dir}", "{hostler.name}", "{hostler.seed}"
PLACEHOLDER = re.compile("|".join(map(re.escape, (RUN_DIR, NAME, SEED))))


def filled(value: T, replacements: Mapping[str, str], then: Callable[[str], str] = lambda text: text) -> T:
    """Replace the placeholders in text, and within plain lists, tuples and dicts. What has none is returned itself.

    `then` may change each text further.
    """
    return cast("T", _filled(value, lambda text: then(PLACEHOLDER.sub(lambda found: replacements[found[0]], text))))


def _filled(value: Any, fill: Callable[[str], str], within: frozenset[int] = frozenset()) -> Any:
    if type(value) is str:
        return value if (text := fill(value)) == value else text
    if type(value) not in (list, tuple, dict) or id(value) in within:
        return value
    within |= {id(value)}
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_filled(item, fill, within) for item in old]
    if all(after is before for before, after in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
