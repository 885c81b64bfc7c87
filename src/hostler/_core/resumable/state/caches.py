"""The entries of `functools.lru_cache` around a function of the user's, whose results may be random or change."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from types import CodeType
from typing import Any

_RESULT = "_hostler_result"


def entries_of(cached: Any) -> list[Any]:
    """Return the arguments, the keywords and the result of each call that is kept, the least recent first."""
    held = gc.get_referents(cached)
    table = next(each for each in reversed(held) if type(each) is dict and each is not vars(cached))
    if cached.cache_parameters()["maxsize"] is None:
        pairs = list(table.items())
    else:  # The results are in a native list, which shows each after its key.
        keys, pairs, position = set(map(id, table)), [], 0
        while len(pairs) < len(table):
            is_key = id(held[position]) in keys
            pairs += [(held[position], held[position + 1])] if is_key else []
            position += 1 + is_key
    return [(*_arguments(key, cached.cache_parameters()["typed"]), result) for key, result in pairs]


def _arguments(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parts = key if type(key) is tuple else (key,)
    mark = next((position for position, each in enumerate(parts) if type(each) is object), None)
    if mark is None:
        return parts[: len(parts) // 2] if is_typed else parts, {}
    count = (len(parts) - 2 * mark - 1) // 3 if is_typed else (len(parts) - mark - 1) // 2
    named = parts[mark + 1 : mark + 1 + 2 * count]
    return parts[:mark], dict(zip(named[::2], named[1::2], strict=True))


def refill(cached: Any, entries: Sequence[Any]) -> None:
    """The cache takes only what its function returns, so that gets other code meanwhile."""
    function = cached.__wrapped__
    code, names = function.__code__, ", ".join(function.__code__.co_freevars)
    stand_in = compile(f"lambda {names}: lambda *_, **__: [{names or 0}] and {_RESULT}", "<cache>", "eval")
    for _ in range(2):
        stand_in = next(each for each in stand_in.co_consts if isinstance(each, CodeType))
    cached.cache_clear()
    function.__code__ = stand_in
    try:
        for arguments, keywords, result in entries:
            function.__globals__[_RESULT] = result
            cached(*arguments, **keywords)
    finally:
        function.__code__ = code
        function.__globals__.pop(_RESULT, None)
