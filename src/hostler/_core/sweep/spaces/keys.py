"""The key of a search space: `lr`, the paired `width,depth`, or the conditional `momentum[opt=sgd]`.

A key is spelled the same on the command line, in a sweep file and in Python, and is Optuna's name for the parameter.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from hostler._core.job.values import to_json
from hostler._core.sweep.spaces.grammar import parse_values, split_outside_brackets
from hostler._core.sweep.spaces.kinds import Fixed

# Hydra's names too: `+new`, `++forced`, `db/engine`, `group@package`.
NAME = r"(?:\+\+?|~)?[\w$][\w$./@-]*"
KEY = rf"{NAME}(?:,{NAME})*(?:\[{NAME}=[^\]]+\])?"


@dataclass(frozen=True)
class Key:
    """The parameters that one space gives values to, and the condition under which it does."""

    names: tuple[str, ...]
    parent: str | None = None
    allowed: tuple[Fixed, ...] = ()  # The parent's values for which the condition holds.

    def holds(self, params: Mapping[str, Any]) -> bool:
        if self.parent is None:
            return True
        return self.parent in params and any(is_same(params[self.parent], each) for each in self.allowed)

    def spread(self, picked: Fixed) -> dict[str, Fixed]:
        """Return each name's part of a value of the space."""
        if len(self.names) == 1:
            return {self.names[0]: picked}
        cells = split_outside_brackets(picked.text or "", ":") or []
        if len(cells) == len(self.names):
            return dict(zip(self.names, parse_values(",".join(cells)), strict=True))
        return dict(zip(self.names, map(Fixed, picked.value), strict=True))


@lru_cache(maxsize=4096)
def read_key(key: str) -> Key:
    """Return what a key says. Text of any other form is one name."""
    if not re.fullmatch(KEY, key):
        return Key((key,))
    names, _, condition = key.removesuffix("]").partition("[")
    parent, _, allowed = condition.partition("=")
    return Key(tuple(names.split(",")), parent or None, parse_values(allowed) if parent else ())


def is_same(value: Any, given: Fixed) -> bool:
    """Tell whether a value is the given one. 1 is 1.0 and is not true, and text is also the number that spells it."""
    if isinstance(value, str) and value == given.text:
        return True
    is_equal = to_json(value, exact=True) == to_json(given.value, exact=True)
    return bool(is_equal) and isinstance(value, bool) == isinstance(given.value, bool)
