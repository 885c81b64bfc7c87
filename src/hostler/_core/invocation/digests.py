"""Digests of a Python caller's function and arguments, by which `--from` tells whether they have changed."""

from __future__ import annotations

import functools
import hashlib
import re
import types
from collections.abc import Mapping
from typing import Any

from hostler._core.job.target import is_users_code

_DEEPEST = 12


def digests_of_call(function: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    return {"code": _digest(function), "args": {name: _digest(value) for name, value in params.items()}}


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(_content(value, ())).encode(errors="replace")).hexdigest()[:16]


def _content(value: Any, within: tuple[int, ...]) -> Any:
    """Return what decides a value's effect. A pickle would not do, since it has line numbers and file names."""
    if id(value) in within or len(within) > _DEEPEST:
        return None
    inner = functools.partial(_content, within=(*within, id(value)))
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, [inner(each) for each in value.co_consts]
    if isinstance(value, types.FunctionType) and is_users_code(value.__code__.co_filename):
        names = [name for name in sorted(_names_in(value.__code__)) if name in value.__globals__]
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        used = {name: value.__globals__[name] for name in names}
        return inner([value.__code__, value.__defaults__, value.__kwdefaults__, cells, used])
    if isinstance(value, type) and value.__module__ == "__main__":
        return inner({name: each for name, each in vars(value).items() if name == "__init__" or name[0] != "_"})
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, Mapping):
        return [(str(key), inner(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(item)) for item in value)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if type(value).__name__ == "ndarray" and not value.dtype.hasobject:
        return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
