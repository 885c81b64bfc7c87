"""Write a trial's parameters as a script's arguments."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from hostler._core.sweep.spaces.grammar import scalar

_BARE_IN_HYDRA = re.compile(r"[\w/+.%*@?|:-]+", re.ASCII)


def script_arguments(
    params: Mapping[str, Any],
    texts: Mapping[str, str] | None = None,
    style: Literal["flags", "switches", "negatable", "hydra"] = "flags",
) -> list[str]:
    """Return `--name=value` arguments, or Hydra's `name=value`. `texts` holds values as they were typed."""
    typed = texts or {}
    if style == "flags":
        return [f"--{name}={typed.get(name, _flag_value(value))}" for name, value in params.items()]
    if style == "hydra":
        return [f"{name}={_hydra_value(value, typed.get(name))}" for name, value in params.items()]
    arguments = []
    for name, value in params.items():
        if value is True:
            arguments.append(f"--{name}")
        elif value is False:
            arguments += [f"--no-{name}"] if style == "negatable" else []
        elif isinstance(value, list | tuple):
            arguments += [f"--{name}", *map(_flag_value, value)]
        else:
            arguments.append(f"--{name}={typed.get(name, _flag_value(value))}")
    return arguments


def _flag_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple | dict) else str(value)


def _hydra_value(value: Any, typed: str | None = None) -> str:
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_hydra_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_hydra_key(key)}:{_hydra_value(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return typed or (json.dumps(value) if value is None or isinstance(value, bool) else str(value))
    if _BARE_IN_HYDRA.fullmatch(value) and scalar(value) == value:
        return value
    # Hydra reads backslashes as escapes only before a quote, which includes the closing one.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda end: end[1] * 2 + ("\\'" if end[2] else ""), value) + "'"


def _hydra_key(key: Any) -> str:
    # Hydra's keys cannot be quoted.
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", key) if isinstance(key, str) else _hydra_value(key)
