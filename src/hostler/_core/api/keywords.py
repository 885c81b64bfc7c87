"""The keywords of `hostler.run` and `hostler.sweep`, which are made from the declared options.

`help()` and notebooks see them through `__signature__`. Editors and type checkers run no code, so they read
`keyword_types.pyi`, which `tests/api/write_keyword_types.py` generates from those signatures.
"""

from __future__ import annotations

import datetime
import inspect
import keyword
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hostler._core.invocation.jobs import complete
from hostler._core.options.fields import Option, by_flag, read_mapping

F = TypeVar("F", bound=Callable[..., Any])

Duration = float | str | datetime.timedelta  # Seconds, or text such as "1h30m".
FilePath = str | os.PathLike[str]
Strings = str | Sequence[str]  # For an option that repeats.
Pairs = Strings | Mapping[str, object]  # NAME=VALUE entries, or the same as a mapping.

_FOR_COMMANDS_ONLY = {"json": False, "dry_run": False}


def with_keywords(options: Sequence[Option]) -> Callable[[F], F]:
    """Return a decorator that lists these options and their aliases in the signature of a function with `**options`."""

    def decorate(function: F) -> F:
        *own, others = (signature := inspect.signature(function)).parameters.values()
        for flag, option in by_flag(options).items():
            name = flag[2:].replace("-", "_")
            if (
                flag.startswith("--")
                and name.isidentifier()
                and name not in (*_FOR_COMMANDS_ONLY, *signature.parameters)
            ):
                name = f"{name}_" if keyword.iskeyword(name) else name
                kind, annotation = inspect.Parameter.KEYWORD_ONLY, f"{option.accepts} | None"
                own.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
        function.__signature__ = signature.replace(parameters=[*own, others.replace(annotation=others.empty)])  # type: ignore[attr-defined]
        return function

    return decorate


def read_keywords(
    keywords: Mapping[str, Any], options: Sequence[Option], caller: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parse the keywords. Return the values that they give, and those values with the defaults for the rest."""
    given = read_mapping(keywords, [option for option in options if option.name not in _FOR_COMMANDS_ONLY], caller)
    return given, complete(given) | _FOR_COMMANDS_ONLY
