"""Change a run's arguments, for a rerun or for `--from`: only those that are named, and never another in silence.

Where the run's own parsers were observed, they say which flags are one option and how many values it takes. The rest
goes by convention, and is refused if a value might be a positional argument as well.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.arguments import FLAG, SCRIPT_SUFFIXES, typed
from hostler._core.job.target import Target
from hostler._core.protocol.events import ParserOption, ParserRecord

_ASSIGNMENT = re.compile(r"(\+{0,2}|~)([^\W\d][\w./@-]*)=.*|(~)([^\W\d][\w./@-]*)", re.DOTALL)  # As Hydra takes them.
_SUBCOMMAND, _REST = "A...", "..."


@dataclass(eq=False)
class _Item:
    """A flag with its values, an assignment, a positional argument, or `--`."""

    key: str | None  # The same for all spellings of an option. A positional argument has none.
    flag: str = ""
    values: list[str] = field(default_factory=list)
    joint: str | None = None  # What joins a flag to its value within one argument.
    option: ParserOption | None = None

    def arguments(self) -> list[str]:
        if self.joint is not None and len(self.values) == 1:
            return [self.flag + self.joint + self.values[0]]
        return [self.flag, *self.values] if self.flag else self.values

    @property
    def takes_more(self) -> bool:
        """Tell whether it would take a positional argument that came after it for a value."""
        takes = self.option["takes"] if self.option else 0
        return self.joint is None and (takes in ("*", "+") or (takes == "?" and not self.values))


def overridden(
    target: Target, arguments: Sequence[str], changes: Sequence[str], parsers: Sequence[ParserRecord] = ()
) -> list[str]:
    """Return the arguments with each of the `changes` in the place of the option that it names, or else added."""
    if not changes:
        return list(arguments)
    start = _start_of_programs_own(target, arguments, parsers)
    name = os.path.basename(arguments[start - 1]) if start else None
    inner = [each for each in parsers if each["program"] == name]
    outer = [each for each in parsers if each["program"] != name]
    # A shell script has no parser, and may pass its arguments on to a program that has.
    is_passed_on = not start or str(name).endswith(".sh")
    program = _Line(arguments[start:], inner or (outer if is_passed_on else ()), target.binds_arguments)
    launcher = _Line(arguments[: max(start - 1, 0)], () if is_passed_on else outer)
    new = list(program.read(changes))
    for item in [each for each in new if start and each.flag and not (each.option or program.matches(each))]:
        [own, *rest] = launcher.read(item.arguments())
        # Without the program's parser, a flag that the launcher knows may be the program's too.
        if launcher.matches(own) or (inner and own.option):
            launcher.change([own])
            new[new.index(item) : new.index(item) + 1] = rest
    program.change(new)
    return [*launcher.arguments(), *arguments[start - 1 : start if start else 0], *program.arguments()]


def without_options(arguments: Sequence[str], names: Iterable[str], parsers: Sequence[ParserRecord] = ()) -> list[str]:
    """Return the arguments, but for the options of these names."""
    keys = set(map(_plain, names))
    items = (item for item in _Line((), parsers).read(arguments) if not {item.key, _plain(item.flag)} & keys)
    return [argument for item in items for argument in item.arguments()]


def overridden_config(
    config: Mapping[str, Any], changes: Sequence[str], parsers: Sequence[ParserRecord] = ()
) -> dict[str, Any]:
    """Return a trial's parameters with the values that the `changes` give them."""
    result = dict(config)
    for item in _Line((), parsers).read(changes):
        names = {item.key, _plain(item.flag), item.option and item.option["name"]}
        is_off = not item.values and _plain(item.flag).startswith("no_")
        texts = item.values if item.flag else [each.partition("=")[2] for each in item.values]
        result = _with_value(result, names, texts or [str(not is_off)], "")
    return result


def _with_value(config: Mapping[str, Any], names: set[Any], texts: list[str], prefix: str) -> dict[str, Any]:
    result = dict(config)
    for name, old in config.items():
        if (path := _plain(prefix + name)) in names and isinstance(old, list) and not texts[0].startswith("["):
            result[name] = list(map(typed, texts))
        elif path in names:
            result[name] = texts[0] if isinstance(old, str) else _value_of(texts[0])
        elif isinstance(old, Mapping):
            result[name] = _with_value(old, names, texts, f"{path}.")
    return result


def _value_of(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return typed(text)


def _start_of_programs_own(target: Target, arguments: Sequence[str], parsers: Sequence[ParserRecord]) -> int:
    """Return the position after the script in a command such as `torchrun --standalone t.py`, or else 0."""
    programs = {each["program"] for each in parsers}
    for position, argument in enumerate(arguments if target.kind == "command" else ()):
        may_be_a_value = position > 0 and arguments[position - 1].startswith("-") and not target.is_launcher
        is_script = argument.endswith(SCRIPT_SUFFIXES) and not target.location.endswith(SCRIPT_SUFFIXES)
        if os.path.basename(argument) in programs or (is_script and not may_be_a_value):
            return position + 1
    return 0


class _Line:
    """The arguments of one program, as items that can be changed."""

    def __init__(self, arguments: Sequence[str], parsers: Sequence[ParserRecord], is_function: bool = False) -> None:
        self._parsers = () if is_function else parsers
        self._is_function = is_function  # It has no positional arguments.
        self._options = {flag: one for each in self._parsers for one in each["options"] for flag in one["flags"]}
        self._items = list(self.read(arguments))

    def arguments(self) -> list[str]:
        return [argument for item in self._items for argument in item.arguments()]

    def matches(self, new: _Item) -> list[_Item]:
        return [item for item in self._items if item.key == new.key and new.key is not None]

    def read(self, arguments: Sequence[str]) -> Iterator[_Item]:
        rest, has_flags = list(arguments), True
        while rest:
            argument = rest.pop(0)
            if argument == "--" and has_flags:
                has_flags = not self._parsers  # By convention, what follows is for another program.
                yield _Item("--", "--")
            elif has_flags and self._is_flag(argument):
                yield self._read_flag(argument, rest)
            elif match := _ASSIGNMENT.fullmatch(argument):
                yield _Item(_plain(match[2] or match[4]), values=[argument])
            else:
                yield _Item(None, values=[argument])

    def change(self, changes: Sequence[_Item]) -> None:
        kept = list(self._items)  # A change never replaces another change.
        positionals = [item for item in changes if item.key is None]
        for new in changes:
            if new.key is None or new.key == "--":
                continue
            if old := [item for item in self.matches(new) if item in kept and _is_replaced(item, new)]:
                self._replace(old, new)
            else:
                self._add(new)
        self._add_positionals(positionals)
        self._separate_lists()

    def _is_flag(self, argument: str) -> bool:
        if self._is_function:
            return argument.startswith("--")
        return argument in self._options or (bool(FLAG.fullmatch(argument)) and " " not in argument.partition("=")[0])

    def _read_flag(self, argument: str, rest: list[str]) -> _Item:
        """Return the item that begins with a flag, having taken its values off the `rest`."""
        flag, equals, value = argument.partition("=")
        item = _Item(_plain(flag), flag, [value] if equals else [], equals or None)
        if spelling := self._spelling_of(flag):
            item.option = self._options[spelling]
            item.flag = flag if spelling.startswith(flag) else spelling
        elif short := self._options.get(argument[:2]):  # As in `-l0.1`, or `-vq` for `-v -q`.
            if short["takes"] == 0:
                rest.insert(0, f"-{argument[2:]}")
                item = _Item(None, argument[:2], option=short)
            else:
                item = _Item(None, argument[:2], [argument[2:]], "", short)
        takes = item.option["takes"] if item.option else "*"
        most = takes if isinstance(takes, int) else 1 if takes == "?" else len(rest)
        while rest and item.joint is None and len(item.values) < most:
            is_required = isinstance(takes, int) or takes == _REST
            if not is_required and (rest[0] == "--" or self._is_flag(rest[0])):
                break
            if not item.option and item.values and _is_assignment(rest[0]) and not _is_assignment(item.values[0]):
                break
            item.values.append(rest.pop(0))
        if item.option:
            # Switches that each add to one list are different options.
            is_own = item.option["repeats"] and takes == 0
            item.key = item.option["flags"][0] if is_own else _plain(item.option["name"])
        elif not item.values:
            item.key = re.sub(r"(^|\.)no_", r"\1", _plain(flag))
        return item

    def _spelling_of(self, flag: str) -> str | None:
        """Return the parsers' flag that this one is, abbreviates, or has `_` and `-` the other way."""
        if flag in self._options:
            return flag
        found = [each for each in self._options if each.replace("_", "-") == flag.replace("_", "-")]
        if not found and flag.startswith("--") and all(each["abbreviates"] for each in self._parsers):
            found = [each for each in self._options if each.startswith(flag)]
        return found[0] if len({self._options[each]["name"] for each in found}) == 1 else None

    def _replace(self, old: list[_Item], new: _Item) -> None:
        first = old[0]
        if not new.option and new.flag and _plain(first.flag) == _plain(new.flag):
            new.flag = first.flag  # The program is known to take that spelling.
        if first.flag and _is_list_of_assignments(first) and _is_list_of_assignments(new):
            values = {_key_of(each): each for each in (*first.values, *new.values)}
            new.values = list(values.values())
        elif not new.flag and not first.flag and first.values[0].startswith("+"):
            # Hydra's config lacks this key, so it is still to be added, or else just left out.
            if new.values[0].startswith("~"):
                new.values = []
            elif not new.values[0].startswith("+"):
                new.values = ["+" * first.values[0][:2].count("+") + new.values[0]]
        for item in old:
            extra = [] if new.option or self._is_function else _positionals_after(item, new)
            place = self._items.index(item)
            replacement = [new] if item is first else []
            self._items[place : place + 1] = [*replacement, *(_Item(None, values=[each]) for each in extra)]

    def _add(self, new: _Item) -> None:
        if same := self.matches(new):
            place = self._items.index(same[-1]) + 1
        elif not new.flag:
            place = self._place_for_positionals()
        elif any(new.option in each["options"] and _takes_the_rest(each) for each in self._parsers):
            place = 0
        else:
            place = next((index for index, item in enumerate(self._items) if item.key == "--"), len(self._items))
            if any(item.flag for item in self._items[place + 1 :]):
                place = len(self._items)
        self._items.insert(place, new)

    def _add_positionals(self, new: list[_Item]) -> None:
        """Add them after the others; or if the parser has no room for more, put them in the others' places."""
        slots = [one["takes"] for each in self._parsers for one in each["options"] if not one["flags"]]
        old = [item for item in self._items if item.key is None][slots.count(_SUBCOMMAND) :]
        counts = [1 if takes == "?" else takes for takes in slots if takes != _SUBCOMMAND]
        room = sum(each for each in counts if isinstance(each, int))
        if not (new and old and counts and all(isinstance(each, int) for each in counts) and len(old + new) > room):
            place = self._place_for_positionals()
            self._items[place:place] = new
        elif len(old) <= len(new):
            place = self._items.index(old[-1]) + 1
            self._items[place:place] = new[len(old) :]
            for before, after in zip(old, new, strict=False):
                before.values = after.values
        else:
            given = shlex.join(item.values[0] for item in old)
            raise UsageError(f"cannot tell which of `{given}` is to be {new[0].values[0]}: give all {len(old)} again")

    def _place_for_positionals(self) -> int:
        """Return the place after the last, since argparse takes a list of them only in one piece."""
        places = [index + 1 for index, item in enumerate(self._items) if not item.flag and (self._parsers or item.key)]
        return places[-1] if places else len(self._items)

    def _separate_lists(self) -> None:
        """Keep each list from taking the positional argument that now follows it."""
        for item, following in list(zip(self._items, self._items[1:], strict=False)):
            if item.takes_more and not following.flag:
                if len(item.values) == 1:
                    item.joint = "="
                else:
                    self._items.remove(item)
                    ends = (index for index, each in enumerate(self._items) if each.key == "--")
                    self._items.insert(next(ends, len(self._items)), item)


def _is_replaced(old: _Item, new: _Item) -> bool:
    """Tell whether a use of the same option gives way, or stays, as `--set a=1` does for `--set b=2`."""
    if old.option and not old.option["repeats"] and old.option["takes"] not in ("*", "+"):
        return True
    if old.flag and old.values and new.values and _is_assignment(old.values[0]) and _is_assignment(new.values[0]):
        named = {_key_of(each) for each in new.values} & {_key_of(each) for each in old.values}
        is_one_list = not old.option["repeats"] if old.option else False
        return bool(named) or is_one_list
    if old.option and old.option["repeats"] and old.option["takes"] == 2:  # As in `--set depth 50`.
        return old.values[:1] == new.values[:1]
    # `--no-cache` need not be about `--cache DIR`.
    return bool(old.option or new.values or not old.values or _plain(old.flag) == _plain(new.flag))


def _positionals_after(old: _Item, new: _Item) -> list[str]:
    """For a flag that no parser has described: return those of its old values that are positional arguments."""
    if old.joint is not None or not old.flag or _is_list_of_assignments(new):
        return []
    given = new.values if new.flag else [new.values[0].partition("=")[2]]
    count = min(len(given), 1)
    while count < min(len(old.values), len(given)) and _kind_of(old.values[count]) == _kind_of(given[count]):
        count += 1
    extra = old.values[count:]
    if count and extra and _kind_of(extra[0]) == _kind_of(old.values[count - 1]):
        raise UsageError(
            f"cannot tell whether {extra[0]} in `{shlex.join(old.arguments())}` is a value of {old.flag} or a "
            f"positional argument, since no argparse parser was seen to take it: give {old.flag} as many values, "
            "or use `hostler run`"
        )
    return extra


def _kind_of(text: str) -> str:
    """Return what the items of one list would have in common."""
    if not isinstance(typed(text), str):
        return "number"
    return os.path.splitext(text)[1] or ("path" if "/" in text else "word")


def _takes_the_rest(parser: ParserRecord) -> bool:
    return any(each["takes"] in (_SUBCOMMAND, _REST) and not each["flags"] for each in parser["options"])


def _is_assignment(text: str) -> bool:
    return bool(_ASSIGNMENT.fullmatch(text))


def _is_list_of_assignments(item: _Item) -> bool:
    takes_a_list = not item.option or item.option["takes"] in ("*", "+", _REST)
    return takes_a_list and bool(item.flag and item.values) and _is_assignment(item.values[0])


def _key_of(assignment: str) -> str:
    return assignment.partition("=")[0].lstrip("+~")


def _plain(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
