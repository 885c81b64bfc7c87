"""Hooks into argparse and the parsers that are built on it.

It records a parser's options, so that `hostler rerun` knows how it reads arguments, and the values that it produces.
It spells the values that Hostler passes as that parser takes them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hostler._core.integrations.hooking import guarded, is_chief_process, program_name, send
from hostler._core.integrations.parameters import config, swept
from hostler._core.job.arguments import seed_among, typed
from hostler._core.job.text import brief
from hostler._core.protocol import messages

if TYPE_CHECKING:
    from hostler._core.protocol.events import ParserOption, ParserRecord

_MOST_PARSERS = 16  # Of one process. Some code builds a parser at every step.
_DOING = "following the program's parser"

_reported: list[ParserRecord] = []
_respelled: set[str] = set()  # Arguments that stand for some of the command line's.
_depth = _parses = 0


def hook(module: ModuleType) -> None:
    """Wrap the method that all ways to parse end in, and the outermost one. Subclasses replace only the latter."""
    parse, parse_known_args = module.ArgumentParser._parse_known_args, module.ArgumentParser.parse_known_args

    @functools.wraps(parse)
    def parse_and_report(parser: Any, arguments: list[str], *more: Any, **keywords: Any) -> Any:
        is_own, passed = _is_for_the_program(arguments), dict[str, Any]()
        if is_own:
            with guarded(_DOING):
                arguments, passed = as_it_takes_them(parser._actions, arguments)
        result = parse(parser, arguments, *more, **keywords)
        if is_own:
            with guarded(_DOING):
                _report(_describe(module, parser))
                _follow(parser, passed, arguments, *result)
        return result

    @functools.wraps(parse_known_args)
    def parse_and_record(parser: Any, args: Any = None, *more: Any, **keywords: Any) -> Any:
        global _depth, _parses
        _depth += 1
        try:
            namespace, rest = parse_known_args(parser, args, *more, **keywords)
        finally:
            _depth -= 1
        with guarded(_DOING):
            is_own = args is None or (isinstance(args, list | tuple) and _is_for_the_program(args))
            if is_own and not _depth and _parses < _MOST_PARSERS and not _is_a_librarys():
                _parses += 1
                config.add(config.own_source(), lambda: namespace)
                rest = _watched(rest)
        return namespace, rest

    module.ArgumentParser._parse_known_args = parse_and_report
    module.ArgumentParser.parse_known_args = parse_and_record


def hook_jsonargparse(module: ModuleType) -> None:
    """It merges defaults and config files only after argparse's part. LightningCLI is built on it."""
    parse_args, depth = module.ArgumentParser.parse_args, 0

    @functools.wraps(parse_args)
    def parse_and_record(*arguments: Any, **keywords: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            result = parse_args(*arguments, **keywords)
        finally:
            depth -= 1
        with guarded(_DOING):
            if not depth:
                values = result.as_dict()
                values |= values.pop(values.get("subcommand"), {})
                config.add(config.own_source(), lambda: values, may_change=False)
        return result

    module.ArgumentParser.parse_args = parse_and_record


def hook_transformers(module: ModuleType) -> None:
    """`HfArgumentParser` moves the values into dataclasses, and reads a JSON or YAML file without argparse."""

    def recording(parse: Any) -> Any:
        @functools.wraps(parse)
        def parse_and_record(*arguments: Any, **keywords: Any) -> Any:
            results = parse(*arguments, **keywords)
            with guarded(_DOING):
                for each in results:
                    config.add(config.own_source(), functools.partial(_values_in, each))
            return results

        return parse_and_record

    for name in ("parse_args_into_dataclasses", "parse_dict"):
        setattr(module.HfArgumentParser, name, recording(getattr(module.HfArgumentParser, name)))


def _values_in(arguments: Any) -> Any:
    return arguments.to_dict() if hasattr(arguments, "to_dict") else arguments


def as_it_takes_them(actions: Sequence[Any], arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the arguments with Hostler's `--name=value` respelled and the trial's seed added.

    Also return the action and the text of each such value, by its plain name.
    """
    if not swept.names() and swept.seed() is None:
        return list(arguments), {}
    options = [action for action in actions if action.option_strings]
    by_name = {swept.plain_name(str(action.dest)): action for action in reversed(options)}
    by_name |= {swept.plain_name(flag): action for action in options for flag in action.option_strings}
    result, passed = [], {}
    for argument in arguments:
        flag, equals, text = argument.partition("=")
        name = swept.plain_name(flag)
        if flag.startswith("--") and equals and name in swept.names() and (action := by_name.get(name)):
            passed[name] = action, text
            result += _spelled(action, options, name, text)
        else:
            result.append(argument)
    result = _with_seed(actions, result)
    _respelled.update(result)
    return result, passed


def _spelled(action: Any, options: Sequence[Any], name: str, text: str) -> list[str]:
    flags = action.option_strings
    flag = next((each for each in flags if swept.plain_name(each) == name), max(flags, key=len))
    wanted = typed(text)
    if action.nargs in ("+", "*") or (isinstance(action.nargs, int) and action.nargs > 0):
        if (items := _items_in(text)) is not None:
            return [flag, *items]
    elif action.nargs == 0 and isinstance(wanted, bool):
        if negative := [each for each in flags if each.replace("no-", "", 1).replace("no_", "", 1) == flag != each]:
            return [flag if wanted else negative[0]]
        if name != swept.plain_name(str(action.dest)) or not isinstance(action.const, bool):
            return [flag] if wanted else []  # As in `--no-cuda`, whose value goes elsewhere.
        return [each.option_strings[0] for each in options if each.dest == action.dest and each.const is wanted][:1]
    return [f"{flag}={text}"]


def _items_in(text: str) -> list[str] | None:
    import json

    try:
        items = json.loads(text)
    except ValueError:
        return None
    return list(map(str, items)) if isinstance(items, list) else None


def _with_seed(actions: Sequence[Any], arguments: list[str]) -> list[str]:
    flags = {flag.lstrip("-"): action for action in actions for flag in action.option_strings if action.nargs != 0}
    if (seed := swept.seed()) is None or (name := seed_among(flags)) is None:
        return arguments
    swept.has_given_seed, action = True, flags[name]
    if any(each.partition("=")[0] in action.option_strings for each in arguments):
        return arguments
    # Last, so that it overrules a config file; but not where another parser or program would get it.
    has_tail = "--" in arguments or any(each.nargs in ("A...", "...") for each in actions)
    new = f"{max(action.option_strings, key=len)}={seed}"
    return [new, *arguments] if has_tail else [*arguments, new]


def _follow(parser: Any, passed: Mapping[str, Any], arguments: Sequence[str], namespace: Any, rest: list[str]) -> None:
    for name, (action, text) in passed.items():
        key, wanted = action.dest, typed(text)
        is_named_so = name == swept.plain_name(key)
        if not hasattr(namespace, key):
            continue
        # `type=bool` makes "False" true, and so does a default of False without a type.
        is_truth = action.type is bool or (action.type is None and isinstance(action.default, bool))
        if isinstance(wanted, bool) and is_truth and action.nargs is None and type(parser).__module__ == "argparse":
            setattr(namespace, key, wanted)
        value = getattr(namespace, key)
        is_plain = action.type in (None, int, float) and type(action).__module__ == "argparse"
        if is_plain and (action.nargs is None or is_named_so) and _differs(value, wanted, text):
            swept.overrule(name, f"its parser made {brief(value)} of {text}")
        swept.follow(name, key, value)
        swept.watch_reads(namespace, key, name)
    for name, flag in _passed_in(arguments).items():
        if name in passed or name in _passed_in(rest):
            continue
        longer = [each for each in parser._option_string_actions if each.startswith(flag)]
        is_abbreviation = len(longer) == 1 and longer[0] != flag and parser.allow_abbrev
        if is_abbreviation and swept.plain_name(longer[0]) in swept.names():
            swept.overrule(name, f"its parser took {flag} for {longer[0]}")
        elif not any(each.nargs == "A..." for each in parser._actions):  # Else a subcommand's parser has said.
            swept.take([name])
    swept.take(set(swept.names()) - _passed_in(arguments).keys() if _has_all(arguments) else ())


def _has_all(arguments: Sequence[str]) -> bool:
    """Tell whether a parser got values in a form that cannot be followed, such as a file's path."""
    return not _passed_in(sys.argv[1:]) and bool(arguments) and bool(swept.names())


def _differs(value: Any, wanted: Any, text: str) -> bool:
    return value != text if isinstance(value, str) else not swept.is_same(value, wanted)


def _passed_in(arguments: Sequence[str]) -> dict[str, str]:
    """Return the flag of each value that Hostler has passed, by its plain name."""
    flags = (each.partition("=")[0] for each in arguments if each.startswith("--"))
    return {swept.plain_name(flag): flag for flag in flags if swept.plain_name(flag) in swept.names()}


class _Unknown(list[str]):
    """The arguments that a parser has left. Code that looks into them may well use them."""

    def _take(self) -> None:
        swept.take(_passed_in(list(list.__iter__(self))))

    def __iter__(self) -> Iterator[str]:
        if sys._getframe(1).f_globals.get("__name__") != "argparse":
            self._take()
        return super().__iter__()

    def __reduce_ex__(self, _: Any) -> Any:
        return list, (list(self),)


def _looking(name: str) -> Any:
    def look(self: _Unknown, *arguments: Any) -> Any:
        self._take()
        return [*arguments[0], *self] if name == "__radd__" else getattr(list, name)(self, *arguments)

    return look


for _name in ("__getitem__", "__contains__", "__add__", "__radd__", "__reversed__", "pop", "index", "copy"):
    setattr(_Unknown, _name, _looking(_name))


def _watched(rest: list[str]) -> list[str]:
    if not (left := _passed_in(rest)):
        return rest
    swept.leave(left, "its parser has no such option, and passed over it")
    return _Unknown(rest)


def _is_for_the_program(arguments: Sequence[str]) -> bool:
    return not arguments or any(each in sys.argv or each in _respelled for each in arguments)


def _is_a_librarys() -> bool:
    """Tell whether the parser is Hydra's, whose options are no parameters."""
    frame: Any = sys._getframe(1)
    while str(frame.f_globals.get("__name__")) in ("argparse", __name__):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(("hydra.", "tyro."))


def _describe(module: ModuleType, parser: Any) -> ParserRecord:
    keep_the_last = (module._StoreAction, module._StoreConstAction, module.BooleanOptionalAction)
    options: list[ParserOption] = [
        {
            "name": str(action.dest),
            "flags": list(action.option_strings),
            "takes": 1 if action.nargs is None else action.nargs,
            "repeats": not isinstance(action, keep_the_last),
        }
        for action in parser._actions
    ]
    return {"program": program_name(), "options": options, "abbreviates": bool(parser.allow_abbrev)}


def _report(parser: ParserRecord) -> None:
    if parser not in _reported and len(_reported) < _MOST_PARSERS and is_chief_process():
        _reported.append(parser)
        send(messages.ParserRan(parser=parser))
