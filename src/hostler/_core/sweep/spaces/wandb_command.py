"""The `command` of a W&B sweep file: check it, find the script in it, and expand its macros."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.options.redaction import VARIABLE_MACRO
from hostler._core.sweep.spaces.data import brief

DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")


def _without_boolean_values(name: str, value: Any, text: str) -> list[str]:
    if not isinstance(value, bool):
        return [f"--{name}={text}"]
    return [f"--{name}"] if value else []


# The arguments for one parameter, from its name, value and text.
_STYLES: dict[str, Callable[[str, Any, str], list[str]]] = {
    "${args}": lambda name, value, text: [f"--{name}={text}"],
    "${args_no_boolean_flags}": _without_boolean_values,
    "${args_no_hyphens}": lambda name, value, text: [f"{name}={text}"],
    "${args_no_equals}": lambda name, value, text: [f"--{name}", text],
    "${args_append_hydra}": lambda name, value, text: [f"+{name}={text}"],
    "${args_override_hydra}": lambda name, value, text: [f"++{name}={text}"],
}
_MACROS = (*_STYLES, "${env}", "${interpreter}", "${program}", "${args_json}", "${args_json_file}")
_PYTHON = re.compile(r"\$\{interpreter\}|python(3(\.\d+)?)?")


def check_command(command: Sequence[str]) -> None:
    """Refuse a macro that W&B does not have, or one that it would not expand."""
    for argument in command:
        if argument in _MACROS:
            continue
        if inside := next((macro for macro in _MACROS if macro in argument), None):
            raise UsageError(f"{inside} is part of a longer argument; give it an item of its own")
        if re.fullmatch(r"\$\{[^{}]*\}", argument) and not VARIABLE_MACRO.fullmatch(argument):
            hint = did_you_mean(argument, _MACROS) or "; for a variable, write ${envvar:NAME}"
            raise UsageError(f"{brief(argument)} is no macro{hint}")


def python_target(command: Sequence[str], program: str | None) -> tuple[str, tuple[str, ...]] | None:
    """Return the script or module that a command runs, and the arguments after it, with their macros.

    Return None for a command that is more than Python running a target, such as `bash` or `torchrun`.
    """
    arguments = [program if argument == "${program}" and program else argument for argument in command]
    if arguments and arguments[0] in ("${env}", "/usr/bin/env"):
        del arguments[0]
    if arguments and _PYTHON.fullmatch(arguments[0]):
        del arguments[0]
        # Workers' output is unbuffered as it is.
        if arguments[:1] == ["-u"]:
            del arguments[0]
        if len(arguments) > 1 and arguments[0] == "-m" and "${" not in arguments[1]:
            return arguments[1], tuple(arguments[2:])
    if arguments and arguments[0].endswith((".py", ".ipynb")) and "${" not in arguments[0]:
        return arguments[0], tuple(arguments[1:])
    return None


def expand_command(
    command: Sequence[str],
    params: Mapping[str, Any],
    texts: Mapping[str, str] | None = None,
    *,
    environ: Mapping[str, str] | None,
    program: str | None = None,
    interpreter: str = "python",
    json_file: PurePath | str | None = None,
) -> list[str]:
    """Return one trial's arguments. For `${args_json_file}`, the caller writes the parameters to `json_file`.

    Without `environ`, each `${envvar:NAME}` stays as it is.
    """
    single = {
        "${env}": "/usr/bin/env",
        "${interpreter}": interpreter,
        "${program}": program,
        "${args_json_file}": json_file,
    }

    def variable(macro: re.Match[str]) -> str:
        if environ is None:
            return macro[0]
        if macro[1] not in environ:
            raise UsageError(f"command: {macro[0]}: the variable is not set; export {macro[1]}")
        return environ[macro[1]]

    arguments: list[str] = []
    for argument in command:
        if argument in _STYLES:
            for name, value in params.items():
                arguments += _STYLES[argument](name, value, (texts or {}).get(name, str(value)))
        elif argument == "${args_json}":
            arguments.append(json.dumps(dict(params)))
        elif argument in single:
            if single[argument] is None:
                raise UsageError(f"command: {argument} has no value; give one, or remove the macro")
            arguments.append(str(single[argument]))
        else:
            arguments.append(VARIABLE_MACRO.sub(variable, argument))
    return arguments
