"""Secrets among a job's arguments and parameters: texts under a name such as `hf_token`.

Nothing but its name marks a text as secret. A text that is wrongly taken for one is only hidden from view: the
program gets it all the same. `store/secrets.py` keeps the values.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

HIDDEN = "<secret>"
STAND_IN = re.compile(r"<secret(?:-(\d+))?>")  # With a number if the run's folder keeps the value.

Replace = Callable[[str], str]

_ENDING = r"(?:token|keys?|passw(?:or)?ds?|passphrase|secrets?)"
_SECRET_NAME = re.compile(
    r"(token|passw(or)?ds?|passphrase|secrets?|(api|access|auth|secret|private|license|wandb|openai)_?keys?)$"
)
# The words before `token` that make it a piece of text for a model.
_MODELS_TOKEN = re.compile(
    r"(^|_)(pad|padding|bos|eos|eot|eod|unk|unknown|oov|sep|cls|mask|blank|start|end|begin|stop|special|image|video"
    r"|audio|placeholder|initializer|modifier|class|instance|delimiter|prefix|suffix|think|first|last|next|per|max|min"
    r")_?token$"
)
_NO_SECRET = re.compile(r"|none|null|true|false|\$\{.*\}|<[^<>]*>|\[[A-Z]*\]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAY_HOLD_ONE = re.compile(_ENDING, re.IGNORECASE)
_FLAG = re.compile(r"--?([^\W\d][\w.-]*)")
_ASSIGNMENT = re.compile(r"([-+]{0,2}([^\W\d][\w./@-]*)=)(.*)", re.DOTALL)
# A name and its value within a longer text: a shell's line, a URL, JSON or YAML. It is compiled at its first use.
_WITHIN_TEXT = rf"""(?imx)
    (?: (?<![\w.-]) --?(?P<flag>[\w.-]*{_ENDING}) (?:[ \t]|\\\n)+ (?!-)
      | (?<![\w.-]) (?P<assigned>[\w.-]*{_ENDING}) (?: = | [ ]*=[ ]*(?=["']) )
      | (?: ["'] | (?:^[-+]?|[{{,])[ \t]* ) (?P<key>[\w.-]*{_ENDING}) (?: ["']:[ ]* | :[ ]+ )
    )
    (?: "(?P<double>(?:[^"\\]|\\.)*)" | '(?P<single>[^']*)'
      | (?P<bare> (?: \\. | [^\s"',;&|)}}] | ,(?![\s"']|[\w.-]+[=:]|$) )+ ) )
"""


@lru_cache(maxsize=1024)
def is_secret_parameter(name: str) -> bool:
    """Tell whether a text under this name is a secret, as under `a.api_key` or `hfToken`, but not `pad_token`."""
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _MODELS_TOKEN.search(words)


def hidden(value: Any, name: str = "") -> Any:
    """Return a JSON value with `<secret>` in the place of each secret."""
    return with_secrets_replaced(value, lambda _: HIDDEN, name)


def secrets_in(value: Any, name: str = "") -> list[str]:
    found: dict[str, str] = {}
    with_secrets_replaced(value, lambda secret: found.setdefault(secret, secret), name)
    return list(found)


def with_secrets_replaced(value: Any, replace: Replace, name: str = "") -> Any:
    """Return a JSON value in which each secret has been replaced. `name` is the key that the value stands under."""
    if is_secret_parameter(name):
        return with_texts_changed(value, lambda text: text if _NO_SECRET.fullmatch(text) else replace(text))
    if isinstance(value, Mapping):
        if name in ("spellings", "texts"):  # Values as they were typed, so numbers are texts here.
            return {key: _replaced_if_secret(key, text, replace) for key, text in value.items()}
        # A search space has its name beside its values.
        space = str(value["name"]) if "kind" in value and "name" in value else None
        return {
            key: with_secrets_replaced(
                item, replace, space if space and key in ("value", "text", "options", "members") else str(key)
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return _in_arguments(value, replace)
    if not isinstance(value, str):
        return value
    if name == "resume_args":
        return with_line_changed(value, lambda arguments: _in_arguments(arguments, replace))
    return _in_text(value, replace)


def with_texts_changed(value: Any, change: Replace) -> Any:
    """Return a JSON value in which each text has been changed, but for the keys of mappings."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: with_texts_changed(item, change) for key, item in value.items()}
    return [with_texts_changed(item, change) for item in value] if isinstance(value, list | tuple) else value


def with_line_changed(line: str, change: Callable[[list[str]], list[str]]) -> str:
    """Change the arguments in a line that is quoted as for a shell, and quote them again."""
    changed = change(arguments := shlex.split(line))
    return line if changed == arguments else shlex.join(changed)


def _in_arguments(arguments: Sequence[Any], replace: Replace) -> list[Any]:
    result = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        flag = _FLAG.fullmatch(before) if isinstance(before, str) else None
        if not isinstance(argument, str):
            result.append(with_secrets_replaced(argument, replace))
        elif flag and is_secret_parameter(flag[1]) and not argument.startswith("--"):
            result.append(_replaced_if_secret(flag[1], argument, replace))
        elif flag and re.fullmatch(r"-[a-z]{0,4}c", before):  # As in `sh -c 'TOKEN=x python a.py'`.
            result.append(_in_text(argument, replace))
        elif (given := _ASSIGNMENT.fullmatch(argument)) and is_secret_parameter(given[2]):
            result.append(given[1] + _replaced_if_secret(given[2], given[3], replace))
        else:
            result.append(_in_text(argument, replace))
    return result


def _in_text(text: str, replace: Replace) -> str:
    def change(found: re.Match[str]) -> str:
        part = str(found.lastgroup)
        if part != "single" and found[part].startswith(("$", "`")):  # A shell will put the secret there.
            return found[0]
        new: str = _replaced_if_secret(found["flag"] or found["assigned"] or found["key"], found[part], replace)
        return text[found.start() : found.start(part)] + new + text[found.end(part) : found.end()]

    return re.sub(_WITHIN_TEXT, change, text) if _MAY_HOLD_ONE.search(text) else text


def _replaced_if_secret(name: str, text: Any, replace: Replace) -> Any:
    """Replace a value as it was typed, unless it spells a number or the like."""
    if not isinstance(text, str):
        return with_secrets_replaced(text, replace, name)
    if not is_secret_parameter(name):
        return _in_text(text, replace)
    return text if _NO_SECRET.fullmatch(text) or _NUMBER.fullmatch(text) else replace(text)
