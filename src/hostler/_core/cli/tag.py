"""`hostler tag`: add tags to a run, or remove them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hostler._core.cli.command import Command, find_run, say
from hostler._core.errors import UsageError, did_you_mean
from hostler._core.job.invocation import RootOptions, tag_names
from hostler._core.options.fields import switch
from hostler._core.store.folder import add_tags, read_tags, remove_tags


@dataclass(frozen=True)
class _Options(RootOptions):
    remove: bool = switch(False, "take the tags off")


def _tag(given: dict[str, Any], arguments: list[str]) -> int:
    folder, tags = find_run(given, arguments[0]), [tag for text in arguments[1:] for tag in tag_names(text)]
    folder.record()  # Another tool's folder is refused.
    before = read_tags(folder.path)
    if given.get("remove") and (unknown := [tag for tag in tags if tag not in before]):
        hint = did_you_mean(unknown[0], before) or f"; it has {', '.join(before) or 'none'}"
        raise UsageError(f'{folder.name} has no tag "{unknown[0]}"{hint}')
    try:
        (remove_tags if given.get("remove") else add_tags)(folder.path, tags)
    except OSError as error:
        raise UsageError(f"cannot write in {folder.path}: {error.strerror}; check its permissions") from None
    now = read_tags(folder.path)
    say(f"{folder.name} is tagged {', '.join(now)}" if now else f"{folder.name} has no tags")
    return 0


COMMAND = Command("tag [OPTIONS] NAME TAG...", "Tag a run, for `hostler ls --where tag=TAG`.", [_Options], _tag, 2)
