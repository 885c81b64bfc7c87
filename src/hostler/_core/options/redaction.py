"""What Hostler treats as a secret among its options, and how it records them without it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

# A variable in a sweep file's command. Records hold this text, and never the value.
VARIABLE_MACRO = re.compile(r"\$\{envvar:([^${}]+)\}")

_MAY_HOLD_TOKENS = ("notify", "on_end", "on-end")
_SECRET_PARAMETER = re.compile(r"(passw\w*|pwd|secret\w*|token|(_|api)key|credentials\w*)\s*=", re.IGNORECASE)
_SECRET_NAME = re.compile(r"secret|credential|token(?!i)|passw|key|auth|service.?account", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    """Tell whether the name of a file or a parameter suggests that it holds a secret."""
    return bool(_SECRET_NAME.search(name))


def has_password(url: str) -> bool:
    """Tell whether a database's URL may hold a password, before its host or among its parameters."""
    return "@" in url or has_secret_parameter(url)


def has_secret_parameter(url: str) -> bool:
    # Unquoted, since ODBC's whole connection string is one parameter.
    return bool(_SECRET_PARAMETER.search(unquote(url.partition("?")[2])))


def options_without_secrets(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a defaults file's options and presets without the values in `env`, `notify`, or a `storage`'s password."""
    kept: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() == "env":
            kept[key] = _variable_names(value)
        elif key == "preset" and isinstance(value, dict):
            kept[key] = {name: options_without_secrets(own) for name, own in value.items() if isinstance(own, dict)}
        elif key.lower() not in _MAY_HOLD_TOKENS and not (key.lower() == "storage" and has_password(str(value))):
            kept[key] = value
    return kept


def _variable_names(entries: Any) -> list[str]:
    if isinstance(entries, list | dict):
        return [name for entry in entries for name in _variable_names(entry)]
    return [str(entries).partition("=")[0]]


def stand_ins_for(arguments: Sequence[str], unexpanded: Sequence[str]) -> dict[str, str]:
    """Map each argument that holds a variable's value to its form with the macro, and likewise its part after `=`."""
    stand_ins = {}
    for argument, written in zip(arguments, unexpanded, strict=True):
        if argument != written:
            stand_ins[argument] = written
            flag, equals, value = written.partition("=")
            if equals and argument.startswith(flag + equals):
                stand_ins[argument.removeprefix(flag + equals)] = value
    return stand_ins


def redacted(value: Any, stand_ins: Mapping[str, str]) -> Any:
    """Return a JSON value in which each text that has a stand-in is replaced by that."""
    if not stand_ins:
        return value
    if isinstance(value, dict):
        return {key: redacted(item, stand_ins) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, stand_ins) for item in value]
    return stand_ins.get(value, value) if isinstance(value, str) else value
