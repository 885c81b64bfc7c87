"""Reports a program's parameters, by their source: its own parser or config, or a library that it gave them to.

Programs often change their arguments after parsing them, as by a config file. So each source is read again when the
training begins, and no later, since a script may keep its decaying rate there.
"""

from __future__ import annotations

import atexit
import dataclasses
import enum
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hostler._core.files.paths import original_of
from hostler._core.integrations.hooking import (
    guarded,
    is_chief_process,
    is_first_rank,
    is_launcher,
    program_name,
    runtime_spec,
    send,
)
from hostler._core.job.secrets import HIDDEN, is_secret_parameter
from hostler._core.job.values import to_json
from hostler._core.options.redaction import has_secret_parameter
from hostler._core.protocol import messages
from hostler._core.worker import managed

Read = Callable[[], Any]  # Returns a mapping, a dataclass or a namespace.

_MOST_VALUES = 1000  # Of one source.
_MOST_ITEMS, _LONGEST_TEXT, _DEEPEST = 200, 1000, 8
_MOST_REPORTS = 50  # Of one source. Some code updates its config at every step.
_SHORTEST_HIDDEN = 8
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")

_readers: dict[str, list[Read]] = {}
_values: dict[str, dict[str, Any]] = {}
_reports: Counter[str] = Counter()
_has_settled = False
after_settling: list[Callable[[bool], None]] = []  # Each is told whether the program is still running.


def own_source() -> str:
    """Return the name of the source that is the program's own parser or config."""
    return program_name().removesuffix(".py")


def values_of(source: str) -> Mapping[str, Any]:
    return _values.get(source, {})


def add(source: str, read: Read, *, may_change: bool = True) -> None:
    """Report these values, over the earlier ones of their source."""
    # A rank that the program has spawned may be the only one to use a library.
    if not (is_chief_process() if source == own_source() else is_first_rank()) or is_launcher():
        return
    if may_change and not _has_settled and read not in _readers.get(source, ()):
        settle_in_time()
        _readers.setdefault(source, []).append(read)
    _report(source, [read])


@functools.cache
def settle_in_time() -> None:
    managed.at_first_progress.append(settle)
    atexit.register(settle, is_running=False)


def settle(is_running: bool = True) -> None:
    """Read the sources for the last time."""
    global _has_settled
    if _has_settled or not is_chief_process():
        return
    _has_settled = True
    with guarded("recording the program's parameters"):
        for source, readers in _readers.items():
            _report(source, readers)
        _readers.clear()
        for callback in after_settling:
            callback(is_running)


def _report(source: str, readers: Sequence[Read]) -> None:
    if _reports[source] >= _MOST_REPORTS:
        return
    values = dict(values_of(source))
    for read in readers:
        values |= flat(read())
    if values and values != _values.get(source):
        _values[source] = values
        _reports[source] += 1
        send(messages.ConfigSeen(source=source, values=dict([*values.items()][:_MOST_VALUES])))


def flat(config: Any) -> dict[str, Any]:
    """Return a config's values as JSON, by their dotted names."""
    return dict(_leaves(_entries(config) or {}, "", 0))


def _leaves(entries: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in list(entries.items()):
        if str(key).startswith("_") and key != "_target_":  # That is how Hydra names a class.
            continue
        inner = _entries(value)
        if inner and len(inner) <= _MOST_ITEMS and depth < _DEEPEST:
            yield from _leaves(inner, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", plain(value)


def _entries(value: Any) -> Mapping[Any, Any] | None:
    kinds = {kind.__name__ for kind in type(value).__mro__}
    if kinds & {"DictConfig"}:
        from hostler._core.integrations.parameters.omegaconf import resolved

        return dict(resolved(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if kinds & {"Namespace", "SimpleNamespace", "BaseModel"} else None


def plain(value: Any, depth: int = 0) -> Any:
    """Return a small JSON value. Of any other object it is the class's name, since a repr may be long or slow."""
    if isinstance(value, str | os.PathLike) and not isinstance(value, enum.Enum):
        return _without_secrets(original_of(str(value)))[:_LONGEST_TEXT]
    if isinstance(value, list | tuple | Mapping):
        if len(value) > _MOST_ITEMS or depth >= _DEEPEST:
            return f"<{len(value):,} items>"
        if isinstance(value, Mapping):
            return {str(key): plain(item, depth + 1) for key, item in value.items()}
        return [plain(item, depth + 1) for item in value]
    module = type(value).__module__
    if isinstance(value, int | float | enum.Enum | None) or (module == "numpy" and not getattr(value, "shape", ())):
        return to_json(value, exact=True)
    if type(value).__name__ in ("device", "dtype") or module in ("datetime", "decimal", "jsonargparse._util"):
        return str(value)
    return f"<{getattr(value, '__qualname__', None) or type(value).__qualname__}>"


def _without_secrets(text: str) -> str:
    """A default may come from a variable, whose value a record must not have."""
    if len(text) >= _SHORTEST_HIDDEN:
        for name, value in _secret_variables().items():
            text = text.replace(value, f"${{{name}}}")
    if "://" in text:
        text = _PASSWORD_IN_URL.sub(HIDDEN, text)
        return f"{text.partition('?')[0]}?{HIDDEN}" if has_secret_parameter(text) else text
    return text


@functools.cache
def _secret_variables() -> dict[str, str]:
    names = {*runtime_spec()["given_variables"], *filter(is_secret_parameter, os.environ)}
    return {name: value for name in names if len(value := os.environ.get(name, "")) >= _SHORTEST_HIDDEN}
