"""Hooks into tyro, which has a parser of its own."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from hostler._core.integrations.hooking import guarded
from hostler._core.integrations.parameters import config, swept
from hostler._core.integrations.parameters.argparse import as_it_takes_them

_DOING = "following tyro's parser"


def hook(module: ModuleType) -> None:
    """Wrap what `tyro.cli` calls. It returns a function that builds the result, or in old releases that result."""
    parse = module._cli_impl

    @functools.wraps(parse)
    def parse_and_record(target: Any, **keywords: Any) -> Any:
        if keywords.get("return_parser"):
            return parse(target, **keywords)
        with guarded(_DOING):
            if swept.names() or swept.seed() is not None:
                given = list(sys.argv[1:] if keywords.get("args") is None else keywords["args"])
                parser = parse(target, **{**keywords, "return_parser": True, "args": []})
                keywords["args"], _ = as_it_takes_them(list(_actions(parser, given)), given)
                swept.take(swept.names())
        result = parse(target, **keywords)
        if keywords.get("return_unknown_args"):
            return _recording(result[0]), result[1]
        return _recording(result)

    vars(module)["_cli_impl"] = parse_and_record


def _actions(parser: Any, arguments: Sequence[str]) -> Iterator[Any]:
    """Yield a parser's options, with those of the subcommands that are given."""
    for action in parser._actions:
        if action.nargs != "A...":
            yield action
        elif chosen := next((each for each in arguments if each in action.choices), None):
            yield from _actions(action.choices[chosen], arguments)


def _recording(build: Any) -> Any:
    if isinstance(build, functools.partial) and not inspect.isclass(build.func):
        # The function is the whole training, so its arguments must be recorded first.
        _record(lambda: inspect.signature(build.func).bind_partial(*build.args, **build.keywords).arguments)
        return build
    if not (inspect.isfunction(build) or isinstance(build, functools.partial)):
        _record(lambda: build)
        return build

    def build_and_record() -> Any:
        result = build()
        _record(lambda: result)
        return result

    return build_and_record


def _record(read: Callable[[], Any]) -> None:
    with guarded(_DOING):
        config.add(config.own_source(), read)
        swept.follow_all(config.flat(read()))
