"""Read a script's command line as named parameters. Only the script knows its flags, so this goes by convention."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hostler._core.options.redaction import is_secret_name

FLAG = re.compile(r"--?([^\W\d][^=]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"\+{0,2}([^\W\d][\w./@-]*)=(.*)", re.DOTALL)  # As Hydra takes them.
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
SCRIPT_SUFFIXES = (".py", ".sh")
_SEED_NAMES = ("seed", "random_seed", "seed_everything")  # The last is LightningCLI's.

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".gin", ".cfg", ".json")
_CONFIG_NAME = re.compile(r"conf|cfg|param|setting|args|recipe|deepspeed|^c$", re.IGNORECASE)
_OUTPUT_NAME = re.compile(r"(^|[_.-])(out|output|save|dest|write|dump|log|results?|metrics|report)", re.IGNORECASE)


class Value(NamedTuple):
    """One value on a command line, with the flag or Hydra key that it belongs to, if any."""

    position: int
    name: str  # As it was typed, without the dashes before it.
    prefix: str  # What stands before it in the same argument.
    text: str


@dataclass
class _Item:
    """A flag with its values, an assignment, or a positional argument, which has no name."""

    name: str | None
    values: list[Value]
    arguments: list[str]  # As they were typed.


def flag_params(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the values by name. A switch is True, several values are a list, and positional ones are `arg1` and on."""
    texts: dict[str, list[str]] = {}
    positionals = 0
    for item in _items(arguments):
        positionals += item.name is None
        texts.setdefault(item.name or f"arg{positionals}", []).extend(value.text for value in item.values)
    params: dict[str, Any] = {}
    for name, own in texts.items():
        values = list(map(typed, own))
        params[name] = values if len(values) > 1 else values[0] if values else True
    return params


def seed_among(names: Iterable[str]) -> str | None:
    """Return the parameter that is the seed: one at the top level, or else the only nested one."""
    found = [name for name in names if name.replace("-", "_").lower().rpartition(".")[2] in _SEED_NAMES]
    top = [name for name in found if "." not in name]
    return top[0] if top else found[0] if len(found) == 1 else None


def typed(text: str) -> Any:
    """Return the number or truth value that a text spells, or else the text. Leading zeros keep it text."""
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _items(arguments: Sequence[str]) -> list[_Item]:
    """Group the arguments. Everything else in this module goes by this one reading."""
    items: list[_Item] = []
    flag: _Item | None = None  # The one that takes the values that follow.
    for position, argument in enumerate(arguments):
        is_awaited = flag is not None and not flag.values
        if match := FLAG.fullmatch(argument) or (None if is_awaited else _ASSIGNMENT.fullmatch(argument)):
            values = [] if match[2] is None else [Value(position, match[1], argument[: match.start(2)], match[2])]
            items.append(_Item(match[1].replace("-", "_"), values, [argument]))
            flag = None if values else items[-1]
        elif flag and argument != "--" and (is_awaited or not argument.endswith(SCRIPT_SUFFIXES)):
            flag.values.append(Value(position, flag.arguments[0].lstrip("-"), "", argument))
            flag.arguments.append(argument)
        else:
            items.append(_Item(None, [Value(position, "", "", argument)], [argument]))
            flag = None
    return items


def values_in(arguments: Sequence[str]) -> Iterator[Value]:
    """Yield each value with the name that tells what it is for. In `--set work_dir=out` that is the inner one."""
    for item in _items(arguments):
        for index, value in enumerate(item.values):
            name, equals, text = value.text.partition("=")
            if equals and not value.prefix:
                yield Value(value.position, name.lstrip("+"), f"{name}=", text)
            else:  # What follows a flag's first value may be a positional argument.
                yield value._replace(name="") if index else value


def is_config(value: Value) -> bool:
    file = os.path.basename(value.text)
    if not file.lower().endswith(_CONFIG_SUFFIXES) or _OUTPUT_NAME.search(value.name):
        return False
    if not file.lower().endswith(".json"):
        return True
    # Most JSON files are data, and some are credentials.
    return bool(_CONFIG_NAME.search(value.name or file)) and not is_secret_name(f"{value.name} {file}")
