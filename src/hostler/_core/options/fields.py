"""Options, declared once as a dataclass's fields, and parsed from flags, variables, files and keywords alike.

Every command imports this, also for `--help`, so it must stay light.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hostler._core.errors import UsageError, did_you_mean, naming
from hostler._core.options.durations import parse_duration

T = TypeVar("T")
Parser = Callable[[Any], Any]

# Flags of torchrun, accelerate, deepspeed, horovodrun, mpirun and `wandb agent`, and ours for the same.
_PEERS_FLAGS = {
    **dict.fromkeys(("--nproc-per-node", "--nproc", "--num-processes", "-np", "--np", "--num-proc", "--ntasks"), "-n"),
    **dict.fromkeys(("--nnodes", "--num-machines", "--num-nodes", "-H", "--host", "--rdzv-endpoint"), "--hosts"),
    **dict.fromkeys(("--gpu-ids", "--include"), "--devices"),
    **dict.fromkeys(("--count", "--n-trials", "--num-samples"), "--trials"),
    "--max-restarts": "--restarts",
    "--n-jobs": "-j",
    "--log-dir": "--root",
    "-x": "--env",
}
_TRUE = ("true", "yes", "on", "1", "y", "t")
_FALSE = ("false", "no", "off", "0", "n", "f")


@dataclass(frozen=True)
class Option:
    """One option's declaration. `options_of` makes these from the fields that `option` and `switch` declare."""

    name: str
    default: Any
    parse: Parser
    metavar: str  # Empty for a switch.
    help: str
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    is_path: bool = False  # In a defaults file it counts from that file's folder.
    fallback_variable: str | None = None  # Another tool's variable, which beats a defaults file as ours do.
    # The type of its keyword in `hostler.run`, in the names of `api/keywords.py`. By default it follows the field's.
    accepts: str = "str"
    group: str = ""  # Its heading in `--help`. The first word names the topic.

    @property
    def flag(self) -> str:
        return as_flag(self.name)

    @property
    def repeats(self) -> bool:
        return isinstance(self.default, tuple)

    def read(self, value: Any, source: str) -> Any:
        """Parse a value. An error begins with `source`, which says where the value came from."""
        with naming(source):
            if not self.repeats:
                return self.parse(value)
            values = value if isinstance(value, list | tuple) else [value]
            return tuple(item for one in values for item in self.parse(one))


def option(
    default: T,
    parse: Parser,
    metavar: str,
    help: str,
    *aliases: str,
    choices: Iterable[str] = (),
    is_path: bool = False,
    fallback_variable: str | None = None,
    accepts: str = "",
) -> T:
    """Declare a field that is an option. With `()` as its default it repeats, and `parse` gives a list."""
    declared = Option("", default, parse, metavar, help, aliases, tuple(choices), is_path, fallback_variable, accepts)
    return dataclasses.field(default=default, metadata={"option": declared})


def switch(default: bool, help: str, *aliases: str) -> bool:
    return option(default, boolean, "", help, *aliases)


def options_of(*classes: Any, group: str = "") -> list[Option]:
    """Return the options of these dataclasses, each one's own before those that it inherits.

    An option's group is the `help_group` of the class that declares it, or else `group`.
    """
    options = []
    for cls in classes:
        fields = {field.name: field for field in dataclasses.fields(cls) if "option" in field.metadata}
        for base in cls.__mro__:
            heading = vars(base).get("help_group", group)
            for name in [name for name in fields if name in vars(base)]:
                field = fields.pop(name)
                declared = field.metadata["option"]
                accepts = declared.accepts or _keyword_type(declared, field.type)
                options.append(dataclasses.replace(declared, name=name, group=heading, accepts=accepts))
    return options


def _keyword_type(declared: Option, annotation: object) -> str:
    if declared.repeats:
        return "Strings"
    if declared.is_path:
        return "FilePath"
    if declared.parse is parse_duration:
        return "Duration"
    return str(getattr(annotation, "__name__", annotation)).removesuffix(" | None")


def pick(cls: Callable[..., T], values: Mapping[str, Any]) -> T:
    """Build a dataclass from those of the values that are its fields."""
    names = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    return cls(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items() if name in names})


def as_flag(name: str) -> str:
    return "--" + name.removesuffix("_").replace("_", "-")  # As `from_`, since `from` is a keyword of Python.


def by_flag(options: Iterable[Option]) -> dict[str, Option]:
    return {flag: option for option in options for flag in (option.flag, *option.aliases)}


def read_mapping(values: Mapping[str, Any], options: Sequence[Option], source: str) -> dict[str, Any]:
    """Read options given by name, as in a file or as Python's keywords. `None` is not given."""
    known = {flag[2:].replace("-", "_"): o for flag, o in by_flag(options).items() if flag.startswith("--")}
    found = {}
    for key, value in values.items():
        name = key.lower().replace("-", "_").removesuffix("_")
        if name not in known:
            raise UsageError(f'{source}: there is no option "{key}"{did_you_mean(name, known)}')
        if value is not None:
            found[known[name].name] = known[name].read(value, f"{source}: {key}")
    return found


class FlagReader:
    """Takes options off the front of a command line."""

    def __init__(self, options: Sequence[Option]) -> None:
        self.values: dict[str, Any] = {}
        self._flags = by_flag(options)

    def take(self, arguments: list[str]) -> bool:
        """Consume the first argument, and its value, if it is one of the options."""
        flag, equals, text = arguments[0].partition("=")
        flag = flag.replace("_", "-")
        if not flag.startswith("--") and len(flag) > 2 and flag[2:].isdigit():
            flag, equals, text = flag[:2], "=", flag[2:]
        negated = self._flags.get("--" + flag[5:]) if flag.startswith("--no-") else None
        if negated and not negated.metavar and not equals:
            found, value = negated, "false"
        elif flag not in self._flags:
            return False
        elif (found := self._flags[flag]).metavar and not equals:
            if len(arguments) < 2 or arguments[1].replace("_", "-") in self._flags:
                raise UsageError(f"{flag} needs a value: {flag} {found.metavar}")
            value = arguments.pop(1)
        else:
            value = text if equals else "true"
        del arguments[0]
        earlier = self.values.get(found.name, ()) if found.repeats else None
        parsed = found.read(value, flag)
        self.values[found.name] = parsed if earlier is None else earlier + parsed
        return True

    def unknown(self, argument: str) -> UsageError:
        flag = argument.partition("=")[0]
        name = flag.replace("_", "-")
        if _PEERS_FLAGS.get(name) in self._flags:
            return UsageError(f"there is no option {flag}; Hostler's is {_PEERS_FLAGS[name]}")
        hint = did_you_mean(name, self._flags) or "; --help lists the options"
        return UsageError(f"there is no option {flag}{hint}")


def read_flags(
    arguments: Sequence[str], options: Sequence[Option], last_positional: int | None = None
) -> tuple[dict[str, Any], list[str]]:
    """Return the options, and the other arguments. All arguments after the last positional one are left alone."""
    reader, rest = FlagReader(options), list(arguments)
    positionals: list[str] = []
    while rest and len(positionals) != last_positional:
        if rest[0] == "--":
            del rest[0]
            break
        if not rest[0].startswith("-"):
            positionals.append(rest.pop(0))
        elif not reader.take(rest):
            raise reader.unknown(rest[0])
    return reader.values, positionals + rest


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise UsageError(f'"{value}" is neither true nor false')
    return word in _TRUE


def text(value: Any) -> str:
    if isinstance(value, bool | dict | list) or not str(value) or "\0" in str(value):
        raise UsageError(f"expected some text, not {value!r}")
    return str(value)


def names(value: Any) -> list[str]:
    return [name.strip() for name in text(value).split(",") if name.strip()]


def whole_number(low: int, high: int = 10**9) -> Parser:
    def parse(value: Any) -> int:
        digits = str(value).strip().replace("_", "")
        if not (digits.isdecimal() and len(digits) < 20 and low <= int(digits) <= high):
            raise UsageError(f'"{value}" must be a whole number from {low} to {high:,}')
        return int(digits)

    return parse


def positive_number(high: float) -> Parser:
    def parse(value: Any) -> float:
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not 0 < number <= high:
            raise UsageError(f'"{value}" must be a number above 0 and at most {high:g}')
        return number

    return parse


def one_of(choices: Collection[str]) -> Parser:
    def parse(value: Any) -> str:
        word = str(value).strip().lower().replace("_", "-")
        if word not in choices:
            raise UsageError(f'"{value}" is not one of {", ".join(choices)}{did_you_mean(word, choices)}')
        return word

    return parse


def matching(pattern: str, advice: str) -> Parser:
    """Return a parser of text that must match a regular expression. `advice` says what to write instead."""

    def parse(value: Any) -> str:
        given = text(value).strip()
        if not re.fullmatch(pattern, given, re.ASCII):
            raise UsageError(f'"{given[:80]}" is not understood: write {advice}')
        return given

    return parse


def each_matching(pattern: str, advice: str) -> Parser:
    """Like `matching`, for an option that repeats. A file may give a table in place of NAME=VALUE entries."""

    def parse(value: Any) -> list[str]:
        entries = [f"{name}={item}" for name, item in value.items()] if isinstance(value, dict) else [value]
        return list(map(matching(pattern, advice), entries))

    return parse
