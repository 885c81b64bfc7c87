"""A command: its options, its help, and the reading of its arguments."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.job.invocation import RootOptions
from hostler._core.options.durations import format_duration, parse_duration
from hostler._core.options.fields import Option, boolean, by_flag, options_of, read_flags, switch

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
    common: Sequence[str] = ()  # The options that `--help` shows. With these, the rest are shown by topic.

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
            print(help_text(f"hostler {self.usage}", about, self.options, self.common, arguments))
            return 0
        if len(rest) < self.least_arguments:
            raise UsageError(f"something is missing: hostler {self.usage}")
        passed_on = len(arguments) - arguments.index("--") - 1 if self.takes_args and "--" in arguments else 0
        if self.most_arguments is not None and len(rest) - passed_on > self.most_arguments:
            raise UsageError(f'"{rest[self.most_arguments]}" is one argument too many: hostler {self.usage}')
        return self.act(given, rest)


def help_text(
    usage: str, about: str, options: Sequence[Option], common: Sequence[str], arguments: Sequence[str]
) -> str:
    """Return what `--help` prints, or `--help TOPIC` if the arguments end so.

    It shows the `common` options and names the topics. Without common ones it shows all, and has no topics.
    """
    head, known = f"usage: {usage}\n\n{about}", topics(options) if common else {}
    topic = _topic_in(arguments, known)
    if topic in known:
        return _topic_text(known[topic])
    if topic not in ("", "all"):
        choices = f"; use one of {', '.join(known)}, or all" if known else "; give just --help"
        raise UsageError(f'there is no help topic "{topic}"{did_you_mean(topic, known) or choices}')
    if not common:
        return f"{head}\n\noptions:\n{_option_lines(options)}"
    if topic == "all":
        return "\n\n".join([head, *map(_topic_text, known.values())])
    by_name = {option.name: option for option in options}
    names = textwrap.fill(", ".join([*known, "all"]), 100, initial_indent="  ", subsequent_indent="  ")
    return (
        f"{head}\n\ncommon options:\n{_option_lines([by_name[name] for name in common])}\n\n"
        f"topics, whose options `--help TOPIC` shows:\n{names}"
    )


def topics(options: Sequence[Option]) -> dict[str, list[Option]]:
    """Return the options by topic, which is the first word of their heading."""
    found: dict[str, list[Option]] = {}
    for option in sorted(options, key=lambda option: not option.group):
        found.setdefault(re.split(r"[ ,]", option.group.lower())[0] or "other", []).append(option)
    return found


def _topic_in(arguments: Sequence[str], known: Collection[str]) -> str:
    """Return the one argument after `--help`, unless it is a path or a TARGET."""
    after = next((arguments[index + 1 :] for index, each in enumerate(arguments) if each in by_flag([HELP])), [])
    if len(after) > 1 and after[0].lower() in (*known, "all"):
        raise UsageError(f'"{after[1]}" is one argument too many: --help shows one topic, or all')
    return after[0].lower() if len(after) == 1 and re.fullmatch(r"\w[\w -]*", after[0]) else ""


def _topic_text(options: Sequence[Option]) -> str:
    return f"{options[0].group or 'other options'}:\n{_option_lines(options)}"


def _option_lines(options: Sequence[Option]) -> str:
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
