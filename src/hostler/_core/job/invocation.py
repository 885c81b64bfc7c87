"""The options of one launch. Unlike `Settings` they are not kept with its job, and no host needs them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, fields
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.options.fields import names, option, switch, text

_OUTPUT_GROUP = "output and folders"


def _one_text(value: Any) -> list[str]:
    """Take a text without splitting it at commas. An error does not show it, since it may be secret."""
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError(
            f"expected some text, not {'an empty one' if isinstance(value, str) else type(value).__name__}"
        )
    return [value.strip()]


def _command(value: Any) -> str:
    return _one_text(value)[0]


def _url(value: Any) -> list[str]:
    return [url for url in _one_text(value) if url.lower() != "none"]


def _path(value: Any) -> str:
    return os.path.expanduser(text(value))


def run_name(value: Any) -> str:
    name = text(value)
    if not re.fullmatch(r"\w[\w.,=+@ -]*", name) or len(name.encode()) > 200:
        raise UsageError(
            f'"{name}" cannot name a folder: use up to 200 letters, digits, spaces and . _ - + = , @, '
            "and begin with a letter or digit"
        )
    return name


def tag_names(value: Any) -> list[str]:
    """Parse one tag, or several with commas between them."""
    tags = [tag.strip() for tag in text(value).split(",")]
    for tag in tags:
        if not re.fullmatch(r"\w[\w.+@:-]*", tag) or len(tag.encode()) > 100:
            raise UsageError(
                f'"{tag[:100]}" cannot be a tag: use up to 100 letters, digits and . _ - + @ :, '
                "and begin with a letter or digit"
            )
    return tags


@dataclass(frozen=True)
class RunOptions:
    """The options of `run` alone. It takes no `init_from` from the defaults, where that name is for `do`."""

    help_group = "scripts that do not use Hostler"

    metric: tuple[str, ...] = option((), names, "NAME", "record this printed value as a metric")
    metric_regex: str | None = option(None, text, "REGEX", "read the metrics from the output with this")
    init_from: str | None = option(
        None, text, "RUN", "go on from the checkpoint of NAME, NAME:best or NAME:STEP", accepts="FilePath"
    )


@dataclass(frozen=True)
class RootOptions:
    """The options by which any command finds the runs and its defaults."""

    help_group = _OUTPUT_GROUP

    root: str = option("runs", _path, "DIR", "the folder that holds the runs", is_path=True)
    preset: str | None = option(None, text, "NAME", "take defaults from this [preset.NAME] table")


@dataclass(frozen=True)
class NoticeOptions:
    """The options that `notices/` acts on. A run folder never keeps them, since they may hold tokens."""

    help_group = "chains and messages"

    notify: tuple[str, ...] = option((), _url, "URL", "at the end, send a message by Apprise")
    on_end: str | None = option(None, _command, "COMMAND", "at the end, run this with the JSON summary as its input")

    @property
    def wants_notices(self) -> bool:
        return any(getattr(self, each.name) for each in fields(NoticeOptions))


@dataclass(frozen=True)
class ChainOptions(NoticeOptions):
    help_group = "chains and messages"

    after: tuple[str, ...] = option(
        (), _one_text, "NAME", "start when that run has succeeded", accepts="str | Handle | Sequence[str | Handle]"
    )


@dataclass(frozen=True)
class OutputOptions(ChainOptions, RootOptions):
    """The options of a command that launches something, `resume` included."""

    help_group = _OUTPUT_GROUP

    detach: bool = switch(False, "run in the background, and return at once")
    json: bool = switch(False, "print a summary as the only standard output")
    verbose: bool = switch(False, "say what the launcher does")


@dataclass(frozen=True)
class Invocation(OutputOptions):
    """The options of one launch, which are not kept with its job."""

    help_group = _OUTPUT_GROUP

    name: str | None = option(None, run_name, "NAME", "the run's folder is ROOT/NAME")
    tag: tuple[str, ...] = option((), tag_names, "TAG", "a tag to find it by, as in ls --where tag=TAG")
    config: str | None = option(None, _path, "FILE", "ARGS from a YAML, JSON or TOML file", is_path=True)
    dry_run: bool = switch(False, "print the plan, and start nothing")
