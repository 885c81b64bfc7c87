"""Read a W&B sweep file, find the script in its `command`, and expand the macros there."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Literal

from hostler._core.errors import UsageError, did_you_mean, naming
from hostler._core.options.documents import read_document, read_text
from hostler._core.options.redaction import VARIABLE_MACRO
from hostler._core.sweep.spaces.data import brief, plain
from hostler._core.sweep.spaces.grammar import scalar
from hostler._core.sweep.spaces.kinds import (
    MAX_EXPONENT,
    Choice,
    Fixed,
    Group,
    Interval,
    Shaped,
    Space,
    Spaces,
    check_spaces,
)

_KEYS = ("program", "command", "method", "metric", "parameters", "run_cap", "early_terminate")
# Keys of W&B's schema that change nothing about the search.
_LABELS = ("name", "description", "project", "entity", "apiVersion", "kind", "controller")
_OF_LAUNCH = ("job", "scheduler", "image_uri")
_YAML_1_1_BOOLEANS = ("yes", "no", "on", "off")
_SAMPLERS = {"grid": "grid", "random": "random", "bayes": "tpe"}
_MAX_CHECKS = 100

_BOUNDS = ("min", "max")
_ROUNDABLE = {
    "uniform": _BOUNDS,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
_DISTRIBUTIONS: dict[str, tuple[str, ...]] = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    **_ROUNDABLE,
    **{f"q_{name}": (*keys, "q") for name, keys in _ROUNDABLE.items()},
}

DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")


@dataclass(frozen=True)
class EarlyTerminate:
    """W&B's Hyperband. Its fields are JSON, and `EarlyTerminate(**stored)` reads them back."""

    min_iter: int | None = None
    max_iter: int | None = None
    s: int | None = None
    eta: float = 3
    strict: bool = False

    def __post_init__(self) -> None:
        if (self.min_iter is None) == (self.max_iter is None):
            raise UsageError("give either min_iter, or max_iter and s")
        if (self.s is None) != (self.max_iter is None):
            raise UsageError("max_iter and s go together; give both, or min_iter alone")
        if not 1 < self.eta <= 1000:
            raise UsageError(f"eta is {self.eta}; it must be above 1, and at most 1000")
        if not self.checks():
            raise UsageError("no iteration would be checked; raise max_iter or lower eta")

    def checks(self) -> frozenset[int]:
        """Return the counts of logged values at which a trial is compared with the others."""
        if self.max_iter is not None:
            powers = range(1, min(self.s or 0, _MAX_CHECKS) + 1)
            counts = [self.max_iter / self.eta**power for power in powers]
        else:
            counts = [(self.min_iter or 0) * self.eta**power for power in range(_MAX_CHECKS)]
        return frozenset(int(count) for count in counts if 1 <= count < 2**63)


@dataclass(frozen=True)
class SweepFile:
    spaces: Spaces
    method: str | None = None
    metric: str | None = None
    goal: str | None = None
    target: float | None = None
    run_cap: int | None = None
    early_terminate: EarlyTerminate | None = None
    program: str | None = None
    command: tuple[str, ...] = DEFAULT_COMMAND
    variables: Mapping[str, str] = field(default_factory=dict)  # By which the trials' runs reach the file's project.

    @property
    def sampler(self) -> str | None:
        """The name of the sampler that does the file's method."""
        return _SAMPLERS[self.method] if self.method else None


def read_sweep_file(path: Path) -> SweepFile:
    document = read_document(path)
    if text := _with_booleans(path):
        document = read_document(path, text)
    with naming(path):
        if key := next((key for key in _OF_LAUNCH if key in document), None):
            raise UsageError(f'the key "{key}" is for W&B Launch, which Hostler does not use; name a `program` instead')
        check_keys(document, (*_KEYS, *_LABELS))
        spaces = read_parameters(document.get("parameters"))
        check_spaces(spaces)
        with naming("metric"):
            metric, goal, target = _metric(document.get("metric"))
        with naming("early_terminate"):
            early_terminate = _early_terminate(document.get("early_terminate"))
            if early_terminate and metric is None:
                raise UsageError("there is no metric to compare; add `metric: {name: val_loss}`")
        with naming("command"):
            command = _command(document.get("command"))
        return SweepFile(
            spaces=spaces,
            method=_one_of(document.get("method"), "method", _SAMPLERS),
            metric=metric,
            goal=goal,
            target=target,
            run_cap=_count(document, "run_cap"),
            early_terminate=early_terminate,
            program=_text(document.get("program"), "program"),
            command=command,
            variables={
                f"WANDB_{key.upper()}": str(document[key]) for key in ("project", "entity") if document.get(key)
            },
        )


def _with_booleans(path: Path) -> str | None:
    """Return the text with `true` for each bare `yes` or the like. It is so in W&B's YAML 1.1, but not in our 1.2."""
    from ruamel.yaml import YAML
    from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

    def scalars(node: Any) -> Iterator[ScalarNode]:
        if isinstance(node, ScalarNode):
            yield node
        elif isinstance(node, SequenceNode | MappingNode):
            for item in node.value:
                yield from scalars(item[1] if isinstance(node, MappingNode) else item)

    if path.suffix.lower() not in (".yaml", ".yml") or not path.is_file():
        return None
    top = YAML(typ="safe", pure=True).compose(text := read_text(path))
    parameters = next((value for key, value in getattr(top, "value", ()) if key.value == "parameters"), None)
    words = {node.start_mark.index: node.value for node in scalars(parameters) if not node.style}
    for start, word in sorted(words.items(), reverse=True):
        if word.lower() in _YAML_1_1_BOOLEANS and text[start : start + len(word)] == word:
            text = text[:start] + str(word.lower() in ("yes", "on")).lower() + text[start + len(word) :]
    return text


def _metric(entry: object) -> tuple[str | None, str | None, float | None]:
    if not isinstance(entry, dict):
        return _text(entry, "name"), None, None
    check_keys(entry, ("name", "goal", "target"))
    if entry.get("name") is None:
        raise UsageError("name is missing; add it")
    goal = _one_of(entry.get("goal"), "goal", ("minimize", "maximize"))
    target = None if entry.get("target") is None else number(entry["target"], "target")
    return _text(entry["name"], "name"), goal, target


def _early_terminate(entry: object) -> EarlyTerminate | None:
    if entry is None:
        return None
    if not isinstance(entry, dict):
        raise UsageError("expected keys, such as `{type: hyperband, min_iter: 3}`")
    check_keys(entry, ("type", "min_iter", "max_iter", "s", "eta", "strict"))
    _one_of(entry.get("type"), "type", ["hyperband"])
    strict = entry.get("strict", False)
    if not isinstance(strict, bool):
        raise UsageError(f"strict is {brief(repr(strict))}; write true or false")
    eta = number(entry.get("eta", 3), "eta")
    return EarlyTerminate(_count(entry, "min_iter"), _count(entry, "max_iter"), _count(entry, "s"), eta, strict)


def _command(entry: object) -> tuple[str, ...]:
    if entry is None:
        return DEFAULT_COMMAND
    if not isinstance(entry, list) or not entry or any(isinstance(argument, list | dict) for argument in entry):
        raise UsageError("expected a list with one argument in each item; quote an argument that holds `: `")
    command = tuple(map(str, entry))
    check_command(command)
    return command


def _count(entry: dict[str, Any], key: str) -> int | None:
    if entry.get(key) is None:
        return None
    count = whole_number(entry[key], key)
    if not 1 <= count <= 10**8:
        raise UsageError(f"{key} is {brief(count)}; it must be from 1 to 100,000,000")
    return count


def _text(given: object, key: str) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str) or not given.strip():
        raise UsageError(f"{key} is {brief(repr(given))}; it must be text")
    return given.strip()


def _one_of(given: object, key: str, known: Collection[str]) -> str | None:
    if given is None:
        return None
    name = str(given).strip().lower()
    if name not in known:
        hint = did_you_mean(name, known) or f"; use {' or '.join(known)}"
        raise UsageError(f'the {key} "{brief(given)}" is not supported{hint}')
    return name


def read_parameters(parameters: object) -> dict[str, Space]:
    if not isinstance(parameters, dict) or not parameters:
        raise UsageError("expected `parameters:` with names under it, such as `lr: {min: 0.001, max: 0.1}`")
    spaces = {}
    for name, entry in parameters.items():
        with naming(brief(name)):
            spaces[str(name)] = _space(entry)
    return spaces


def check_keys(entry: Mapping[Any, Any], known: Collection[str]) -> None:
    for key in entry:
        if key not in known:
            hint = did_you_mean(str(key), known) or f"; remove it (the keys here are {', '.join(known)})"
            raise UsageError(f'the key "{brief(key)}" is not supported{hint}')


def number(given: object, key: str) -> float:
    """Return a number, also one in quotes: files from YAML 1.1 tools hold 1e-4 as text."""
    value = scalar(given.strip()) if isinstance(given, str) else given
    if given is None:
        raise UsageError(f"{key} is missing; add it")
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e305:
        raise UsageError(f"{key} is {brief(repr(given))}; it must be a finite number, such as 10 or 0.5")
    return value


def whole_number(given: object, key: str) -> int:
    value = number(given, key)
    if value != int(value):
        raise UsageError(f"{key} is {value}; it must be a whole number")
    return int(value)


def _space(entry: object) -> Space:
    if not isinstance(entry, dict) or not entry:
        raise UsageError("expected `value: X`, `values: [X, Y]`, or `min` and `max`")
    if "parameters" in entry:
        check_keys(entry, ["parameters"])
        return Group(read_parameters(entry["parameters"]))
    name = str(entry.get("distribution") or _implied_distribution(entry)).strip().lower()
    if name not in _DISTRIBUTIONS:
        hint = did_you_mean(name, _DISTRIBUTIONS) or f"; use one of {', '.join(_DISTRIBUTIONS)}"
        raise UsageError(f'"{brief(name)}" is no distribution{hint}')
    if "q" in entry and name in _ROUNDABLE:
        raise UsageError(f"{name} has no q; write `distribution: q_{name}`")
    check_keys(entry, ("distribution", *_DISTRIBUTIONS[name]))
    if name == "constant":
        if "value" not in entry:
            raise UsageError("value is missing; add it")
        return Fixed(plain(entry["value"]))
    if name.startswith("categorical"):
        return _choice(entry.get("values"), entry.get("probabilities"))
    if name == "int_uniform":
        return Interval(whole_number(entry.get("min"), "min"), whole_number(entry.get("max"), "max"))
    q = number(entry.get("q", 1), "q") if name.startswith("q_") else None
    return _continuous(name.removeprefix("q_"), entry, q)


def _implied_distribution(entry: dict[str, Any]) -> str:
    if "value" in entry:
        return "constant"
    if "values" in entry:
        return "categorical"
    if "min" in entry or "max" in entry:
        check_keys(entry, ("distribution", *_BOUNDS, "q"))
        is_integer = all(isinstance(number(entry.get(key), key), int) for key in _BOUNDS)
        return "int_uniform" if is_integer and "q" not in entry else "uniform"
    if not set(entry) <= {"distribution", "mu", "sigma", "a", "b", "q"}:
        check_keys(entry, ("value", "values", *_BOUNDS, "distribution", "parameters"))
    raise UsageError("distribution is missing; add it")


def _choice(values: object, probabilities: object) -> Choice:
    if not isinstance(values, list):
        raise UsageError("values must be a list, such as `values: [16, 32]`")
    options = tuple(map(Fixed, plain(values)))
    if probabilities is None:
        return Choice(options)
    if not isinstance(probabilities, list):
        raise UsageError("probabilities must be a list, such as `probabilities: [0.8, 0.2]`")
    return Choice(options, tuple(number(weight, "a probability") for weight in probabilities))


def _continuous(name: str, entry: dict[str, Any], q: float | None) -> Space:
    if name == "beta":
        return Shaped("beta", number(entry.get("a", 1), "a"), number(entry.get("b", 1), "b"), q)
    if name in ("normal", "log_normal"):
        shape: Literal["normal", "log_normal"] = "normal" if name == "normal" else "log_normal"
        return Shaped(shape, number(entry.get("mu", 0), "mu"), number(entry.get("sigma", 1), "sigma"), q)
    bounds = Interval(number(entry.get("min"), "min"), number(entry.get("max"), "max"))
    low, high = float(bounds.low), float(bounds.high)
    if name in ("log_uniform", "inv_log_uniform"):
        if max(-low, high) > MAX_EXPONENT:
            raise UsageError(f"the bounds of {name} are exponents, and these are too large; use {name}_values")
        exponents = (low, high) if name == "log_uniform" else (-high, -low)
        low, high = map(math.exp, exponents)
    if q is None:
        return Interval(low, high, log=name != "uniform")
    return Shaped("uniform" if name == "uniform" else "log_uniform", low, high, q)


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
