"""A run's secrets: one file that only its owner can read, and the stand-ins that its other files have instead.

Records, events and submissions are written through `Secrets.hide`, and are read with their stand-ins. Only what is
about to run the job calls `reveal`. A file that the program reads needs the values, and `write` makes it private.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar, cast

from hostler._core.errors import UsageError
from hostler._core.job.secrets import (
    HIDDEN,
    STAND_IN,
    hidden,
    secrets_in,
    with_line_changed,
    with_secrets_replaced,
    with_texts_changed,
)
from hostler._core.store.files import ignore_in_git, replace_file
from hostler._core.store.layout import SECRETS, owner_of

Document = TypeVar("Document", bound=Mapping[str, Any])  # A record, an event or a submission.

SHORTEST_SOUGHT = 8  # A shorter secret is hidden only under its name, since it would be found in any text.

# The keys of a document that hold what the user gave, where names tell the secrets. True stands for all that is below.
_POINT = dict.fromkeys(("params", "texts", "enqueued"), True)
_GIVEN: dict[str, Any] = {
    "job": {
        **dict.fromkeys(("args", "params", "spellings", "pickled_secrets", "wandb_config", "constants"), True),
        "settings": dict.fromkeys(("resume_args", "docker_option", "sbatch"), True),
    },
    **dict.fromkeys(("words", "variables", "argv", "params", "defaults", "config", "resume_args"), True),
    "search": dict.fromkeys(("spaces", "command", "variables"), True),
    "budget": {"enqueue": True},
    "draw": _POINT,
    "record": _POINT,
}
# With those that may repeat a secret without its name.
_ALL = _GIVEN | dict.fromkeys(("draw", "record", "value", "error", "message", "traceback", "last_lines"), True)


class Secrets:
    """The secrets of the run in a folder. A trial's are its sweep's. Only the holder of the folder's lock adds any."""

    def __init__(self, run: Path) -> None:
        self.path = owner_of(run) / SECRETS

    @cached_property
    def values(self) -> list[str]:
        """What the stand-ins stand for, from `<secret-1>` on. For another user there are none."""
        try:
            return [str(each) for each in json.loads(self.path.read_bytes())]
        except (OSError, ValueError, TypeError):
            return []

    def hide(self, document: Document) -> Document:
        """Return a document with stand-ins for its secrets, having stored those that are new."""
        count = len(self.values)
        document = _with_parts(document, _GIVEN, lambda name, part: with_secrets_replaced(part, self._stand_in, name))
        if len(self.values) > count:
            self.store()
        if not self.values:
            return document
        change = partial(_without, values=self.values, stand_in=self._stand_in)
        return _with_parts(document, _ALL, partial(_with_texts, change))

    def reveal(self, document: Document) -> Document:
        """Undo `hide`."""
        return _with_parts(document, _ALL, partial(_with_texts, partial(STAND_IN.sub, self._value)))

    def store(self) -> None:
        ignore_in_git(self.path.parent)  # Git would add the private files too, in a root of the user's own.
        replace_file(self.path, json.dumps(self.values).encode(), is_private=True)

    def are_in(self, data: bytes) -> bool:
        return any(form in data for form in self._encoded)

    def write(self, path: Path, data: bytes, content: Any = None) -> None:
        """Write a file with its secrets, for its owner alone if it has any. `content` is what the data spells."""
        replace_file(path, data, is_private=self.are_in(data) or bool(secrets_in(content)))

    def protect(self, top: Path) -> None:
        """Make each file below a folder private if it holds a secret, as the copy of a config file may."""
        for folder, _, names in os.walk(top) if self.values else ():
            for path in (Path(folder, name) for name in names):
                if not path.is_symlink() and self.are_in(path.read_bytes()):
                    path.chmod(path.stat().st_mode & 0o700)

    @cached_property
    def _encoded(self) -> set[bytes]:
        """Each secret as it is, and as JSON and Python would quote it."""
        forms = (form for each in self.values for form in (each, json.dumps(each)[1:-1], repr(each)[1:-1]))
        return set(map(os.fsencode, forms))

    def _stand_in(self, secret: str) -> str:
        if STAND_IN.search(secret):  # A part of it has been hidden before.
            secret = STAND_IN.sub(self._value, secret)
        if secret not in self.values:
            self.values.append(secret)
        return f"<secret-{self.values.index(secret) + 1}>"

    def _value(self, stand_in: re.Match[str]) -> str:
        if stand_in[1] is None:
            return stand_in[0]
        if not 0 < int(stand_in[1]) <= len(self.values):
            raise UsageError(
                f"the job has a secret among its arguments, and {self.path}, which keeps it, is missing, damaged or "
                "another user's; restore that, or start a new run"
            )
        return self.values[int(stand_in[1]) - 1]


def for_view(document: Document) -> Document:
    """Return a document without the secrets that an earlier release has written into it."""
    return _with_parts(document, _GIVEN, lambda name, part: hidden(part, name))


def scrubber(*runs: Path) -> Callable[[Any], Any]:
    """Return a function that hides these runs' secrets wherever a JSON value has them, as in the lines of a log."""
    values: list[str] = []
    for secrets in map(Secrets, runs):
        values += secrets.values
        with suppress(OSError, ValueError):
            values += given_secrets(json.loads(secrets.path.with_name("run.json").read_bytes()))
    return partial(without, secrets=values)


def without(value: Any, secrets: Collection[str]) -> Any:
    """Return a JSON value with `<secret>` wherever it has one of these."""
    return with_texts_changed(value, partial(_without, values=secrets, stand_in=lambda _: HIDDEN)) if secrets else value


def given_secrets(document: Mapping[str, Any]) -> list[str]:
    found: list[str] = []
    _with_parts(document, _GIVEN, lambda name, part: found.extend(secrets_in(part, name)))
    return found


def refuse_stand_ins(document: Mapping[str, Any]) -> None:
    """Refuse a job that was copied from a view, since its program would get the stand-in."""

    def check(text: str) -> str:
        if found := STAND_IN.search(text):
            raise UsageError(f"{found[0]} stands for a value that is not shown: give that, or use `hostler rerun`")
        return text

    _with_parts(document, _GIVEN, partial(_with_texts, check))


def _without(text: str, values: Iterable[str], stand_in: Callable[[str], str]) -> str:
    found = sorted((each for each in values if len(each) >= SHORTEST_SOUGHT and each in text), key=len, reverse=True)
    if not found:
        return text
    # Stand-ins come first, so that nothing within one is replaced.
    pattern = "|".join([STAND_IN.pattern, *map(re.escape, found)])
    return re.sub(pattern, lambda match: stand_in(match[0]) if match[0] in found else match[0], text)


def _with_texts(change: Callable[[str], str], name: str, part: Any) -> Any:
    if name == "resume_args":
        return with_line_changed(part, lambda arguments: list(map(change, arguments)))
    return with_texts_changed(part, change)


def _with_parts(document: Document, keys: Mapping[str, Any], change: Callable[[str, Any], Any]) -> Document:
    if not isinstance(document, Mapping):
        return document
    changed = {
        key: change(key, part) if keys[key] is True else _with_parts(part, keys[key], change)
        for key, part in document.items()
        if part and key in keys
    }
    return cast("Document", {**document, **changed}) if changed else document
