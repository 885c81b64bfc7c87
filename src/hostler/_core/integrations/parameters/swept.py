"""A trial's own values within its program: the seed that it is to get, and evidence that a value was ignored.

A value is *taken* once a parser has accepted it, or any code that we cannot follow has had a look at it. It is
*unread* if nothing had by the end, and *overruled* if the program is seen to go on with another.
"""

from __future__ import annotations

import atexit
import functools
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hostler._core.files import hooks
from hostler._core.integrations.hooking import guarded, is_chief_process, is_launcher, runtime_spec, send
from hostler._core.integrations.parameters import config
from hostler._core.job.arguments import flag_params
from hostler._core.job.text import brief
from hostler._core.protocol import messages

# These read `sys.argv` only to record it or to pass it on. The hook of argparse says itself what a parser took.
_ONLY_PASS_ON = re.compile(
    r"(hostler|argparse|runpy|warnings|multiprocessing|joblib|torch|wandb|mlflow|sentry_sdk|codecarbon"
    r"|(lightning\.\w+|lightning_fabric|pytorch_lightning)\.strategies)(\.|$)"
)
_NO_READING = re.compile(r"argv\[0\]|hasattr\(\w*sys, .argv.\)|parse_known_args\((args=)?sys\.argv\[1:\]\)")

has_given_seed = False  # The program's own parser or config has a seed, so its libraries get theirs from that.
_taken: set[str] = set()
_unread: dict[str, str] = {}  # With what was seen instead.
_parsed: dict[str, tuple[str, Any]] = {}  # Each value's name in the program's own config, and what it was at first.


def plain_name(name: str) -> str:
    return name.lstrip("-+").replace("-", "_")


@functools.cache
def names() -> dict[str, str]:
    """Return the names of the values that Hostler has passed, by their plain spellings."""
    return {plain_name(name): name for name in runtime_spec()["passed"]}


def seed() -> int | None:
    """Return the seed that a parameter of that name is to get, if any."""
    return None if is_launcher() else runtime_spec()["seed_to_pass"]


def begin() -> None:
    """As a process starts: note whether any code reads its arguments. A class of ours could break such code."""
    if not (runtime_spec()["is_trial"] and names() and is_chief_process()):
        return
    config.after_settling.append(_compare)
    if hooks.files and hooks.files.view.spec["constants"]:
        _watch_constants(hooks.files.view.spec["constants"]["values"])
        return
    arguments = sys.argv
    # Of a command's processes, only some get the values.
    given = set(flag_params(arguments[1:])) if runtime_spec()["is_program"] else set(names())
    _unread.update(dict.fromkeys(given & names().keys(), "it never read its arguments"))

    def missing_attribute(name: str) -> Any:
        if name != "argv":
            raise AttributeError(f"module 'sys' has no attribute {name!r}")
        frame = sys._getframe(1)
        if not _ONLY_PASS_ON.match(str(frame.f_globals.get("__name__"))):
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if "argv" in _NO_READING.sub("", line) or "argv" not in line:
                sys.argv = arguments
                del vars(sys)["__getattr__"]
                take(names())
        return arguments

    vars(sys)["__getattr__"] = missing_attribute
    del sys.argv
    atexit.register(_report_unread)


def take(plain_names: Iterable[str]) -> None:
    new = [name for name in plain_names if name in names() and name not in _taken]
    if new and runtime_spec()["is_trial"] and not is_launcher():
        _taken.update(new)
        send(messages.SweptValuesSeen(taken=[names()[name] for name in new]))


def leave(plain_names: Iterable[str], why: str) -> None:
    _unread.update((name, why) for name in plain_names if name in _unread)


def overrule(name: str, why: str) -> None:
    if runtime_spec()["is_trial"] and is_chief_process() and not is_launcher():
        send(messages.SweptValuesSeen(overruled={names()[name]: why}))


def follow(name: str, key: str, value: Any) -> None:
    """Note that the program's own config has a passed value under this key."""
    take([name])
    _parsed[name] = key, config.plain(value)


def follow_all(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if plain_name(key) in names():
            follow(plain_name(key), key, value)


def is_same(one: Any, other: Any) -> bool:
    """Tell whether two values may be one, in other forms. A program may turn a text into anything."""
    one, other = config.plain(one), config.plain(other)
    if isinstance(one, int | float) and isinstance(other, int | float):
        return one == other
    return one == other or type(one) is not type(other) or not isinstance(one, str)


def watch_reads(namespace: Any, key: str, name: str) -> None:
    """Report a parsed value that is replaced before anything has read it. One that was read may have been scaled."""
    kind, first = type(namespace), getattr(namespace, key)
    if not runtime_spec()["is_trial"] or not is_chief_process() or hasattr(kind, key) or kind.__module__ != "argparse":
        return

    def on_first_read(_: bool = True) -> None:
        if isinstance(vars(kind).get(key), _FirstRead):
            delattr(kind, key)
            if key in vars(namespace) and not is_same(now := vars(namespace)[key], first):
                overrule(name, f"it replaced {brief(first)} by {brief(now)} before using it")

    setattr(kind, key, _FirstRead(key, namespace, on_first_read))
    config.after_settling.append(on_first_read)


class _FirstRead:
    """An attribute of a class that calls back when it is read from one instance, and is an ordinary one otherwise."""

    def __init__(self, key: str, watched: object, callback: Callable[[], None]) -> None:
        self._key, self._watched, self._callback = key, watched, callback

    def __get__(self, instance: object, _: type | None = None) -> Any:
        if instance is None or self._key not in vars(instance):
            raise AttributeError(f"'Namespace' object has no attribute {self._key!r}")
        if instance is self._watched and sys._getframe(1).f_globals.get("__name__") != "argparse":
            with guarded("following a swept value"):
                self._callback()
        return vars(instance)[self._key]

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self._key] = value

    def __delete__(self, instance: object) -> None:
        if self._key not in vars(instance):
            raise AttributeError(self._key)
        del vars(instance)[self._key]


def _watch_constants(values: Mapping[str, Any]) -> None:
    def read() -> dict[str, Any]:
        return {name: value for name, value in vars(sys.modules["__main__"]).items() if name in values}

    config.add(config.own_source(), read)
    follow_all(values)


def _compare(is_running: bool) -> None:
    """Report the values that have changed. The launcher can tell from two trials whether they still matter."""
    now = config.values_of(config.own_source())
    changed = {names()[name]: now[key] for name, (key, old) in _parsed.items() if not is_same(now.get(key, old), old)}
    if changed:
        send(messages.SweptValuesSeen(changed=changed, is_at_exit=not is_running))


def _report_unread() -> None:
    unread = {names()[name]: why for name, why in _unread.items() if name not in _taken}
    if unread and is_chief_process() and not is_launcher():
        send(messages.SweptValuesSeen(unread=unread))
