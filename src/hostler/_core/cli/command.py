"""A command: its options, its help, and the reading of its arguments."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.errors import UsageError
from hostler._core.job.settings import RootOptions
from hostler._core.options.durations import format_duration, parse_duration
from hostler._core.options.fields import Option, boolean, options_of, read_flags, switch

if TYPE_CHECKING:
    from hostler._core.store.folder import Folder

MODULE = Option("module", False, boolean, "", "TARGET is a module, as for python -m", ("-m",))
HELP = Option("help", False, boolean, "", "show this help", ("-h",))


@dataclass(frozen=True)
class Report(RootOptions):
    json: bool = switch(False, "print JSON")


@dataclass(frozen=True)
class Command:
    """One command of `hostler`: its usage, its options, and the function that performs it on the main thread."""

    usage: str
    about: str | Callable[[list[str]], str]
    declared: Sequence[type] | Callable[[], list[Option]]  # Dataclasses of options, or a function that lists them.
    act: Callable[[dict[str, Any], list[str]], int]  # Takes the options given as flags, and the other arguments.
    least_arguments: int = 0
    most_arguments: int | None = None
    target_position: int | None = None  # Every argument after this positional one is the user's.
    takes_args: bool = False  # Any number of further arguments may follow `--`.
    common: Sequence[str] = ()  # The options that `--help` shows first. With these, it shows the rest in groups.

    @property
    def options(self) -> list[Option]:
        return [*(self.declared() if callable(self.declared) else options_of(*self.declared)), HELP]

    def narrow(self, arguments: Sequence[str]) -> tuple[Command, list[str]]:
        """Return the subcommand that the arguments name, if there are any, and the arguments without its name."""
        return self, list(arguments)

    def invoke(self, arguments: Sequence[str]) -> int:
        given, rest = read_flags(arguments, self.options, self.target_position)
        if given.pop("help", False):
            about = self.about if isinstance(self.about, str) else self.about(rest)
            print(f"usage: hostler {self.usage}\n\n{about}\n\n{options_help(self.options, self.common)}")
            return 0
        if len(rest) < self.least_arguments:
            raise UsageError(f"something is missing: hostler {self.usage}")
        passed_on = len(arguments) - arguments.index("--") - 1 if self.takes_args and "--" in arguments else 0
        if self.most_arguments is not None and len(rest) - passed_on > self.most_arguments:
            raise UsageError(f'"{rest[self.most_arguments]}" is one argument too many: hostler {self.usage}')
        return self.act(given, rest)


def options_help(options: Sequence[Option], common: Sequence[str] = ()) -> str:
    """Return the options' part of a help text: the common ones first, and the rest by their groups."""
    if not common:
        return f"options:\n{_option_lines(options)}"
    by_name = {option.name: option for option in options}
    groups = {"common options": [by_name.pop(name) for name in common]}
    for option in sorted(by_name.values(), key=lambda option: not option.group):
        groups.setdefault(option.group or "other options", []).append(option)
    return "\n\n".join(f"{heading}:\n{_option_lines(members)}" for heading, members in groups.items())


def _option_lines(options: Sequence[Option]) -> str:
    import textwrap

    lines = []
    for option in options:
        flag = f"--[no-]{option.flag[2:]}" if option.default is True else option.flag
        spelled = ", ".join([*(alias for alias in option.aliases if len(alias) == 2), f"{flag} {option.metavar}"])
        default = option.default
        if option.parse is parse_duration and default is not None:
            default = format_duration(default)
        note = f" (default: {default})" if default and option.metavar else ""
        lines += textwrap.wrap(
            f"{spelled:31} {option.help}{note}", 100, initial_indent="  ", subsequent_indent=" " * 34
        )
    return "\n".join(lines)


def root_of(given: dict[str, Any]) -> Path:
    from hostler._core.invocation.jobs import complete

    return Path(complete(given).get("root", RootOptions.root))


def find_run(given: dict[str, Any], name: str) -> Folder:
    """Return a run's folder, brought up to date if it is queued somewhere."""
    from hostler._core.views.names import find_named

    return refreshed(find_named(root_of(given), name))


def refreshed(folder: Folder) -> Folder:
    from hostler._core.follow.polling import refresh

    if problem := refresh(folder):
        warn_of(folder)(problem)
    return folder


def warn_of(folder: Folder) -> Callable[[str], None]:
    """Return the function that tells why a folder could not be brought up to date."""
    return lambda problem: say(f"warning: {folder.name} may be out of date: {problem}")


def say(text: str) -> None:
    with suppress(OSError):  # A closed terminal must not change the exit status.
        print(f"hostler: {text}", file=sys.stderr)
