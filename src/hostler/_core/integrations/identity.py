"""Tells the trainings of one run apart, so that after a restart none is given another's checkpoint.

Counting them would not do: a script that skips the folds that it has finished gives the same number to another.
A training has a key, from its place in the code and its model's form, and facts: its parameters, its starting weights
and its data. Run folders hold the keys, so what goes into them must not change.
"""

from __future__ import annotations

import ast
import dataclasses
import hashlib
import inspect
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from hostler._core.files import hooks
from hostler._core.integrations.digests import digest
from hostler._core.integrations.users_code import is_users_class, users_frames
from hostler._core.job.target import is_users_code
from hostler._core.store.places import Move, unmoved

# By a name for the user, such as "learning_rate". A number is kept as it is, and all else as a digest.
Facts = dict[str, Any]

WEIGHTS, DATA, ORIGIN = "the starting weights", "the data", "the checkpoint that the code names"
VALIDATION = "the validation data"
_MOST_NAMED = 4


def training_key(description: object, moves: Sequence[Move], *, by_command_line: bool) -> int:
    """Return a number for the training that is about to begin, which is the same in each attempt.

    It covers the description, the user's lines that led here, and the variables of the `for` loops around those.
    """
    calls = [(_current_line(frame), _loop_variables(frame)) for frame in users_frames()]
    return _digest((description, calls, sys.argv[1:] if by_command_line else None), moves)


def place_key(moves: Sequence[Move]) -> int:
    """Return a number for the user's lines that led here, by which a training is recognised when it has changed."""
    return _digest([(_current_line(frame), _loop_variables(frame)) for frame in users_frames()], moves)


def variables_digest(moves: Sequence[Move], ignored: object) -> int:
    """Return a number for the whole numbers and texts that the user's frames hold, such as `fold = 3`."""

    def variables(frame: FrameType) -> list[tuple[str, Any]]:
        found = ((k, v) for k, v in frame.f_locals.items() if type(v) in (int, str) and not k.startswith("_"))
        return sorted((name, value) for name, value in found if value != ignored)

    return _digest([variables(frame) for frame in users_frames()], moves)


def as_facts(values: Mapping[str, Any], prefix: str = "", with_texts: bool = False) -> Facts:
    """Return the public entries that are numbers, switches or short lists of those.

    Texts often hold the time or a folder. They count only `with_texts`, and if they are single words.
    """
    facts: Facts = {}
    for name, value in values.items():
        if str(name).startswith("_"):
            continue
        value = getattr(value, "value", value) if isinstance(value, str) else value  # Of an enumeration.
        if type(value) is bool or (isinstance(value, int | float) and abs(value) < float("inf")):
            facts[f"{prefix}{name}"] = value if type(value) in (bool, int) else float(value)
        elif value is None and with_texts:
            facts[f"{prefix}{name}"] = None
        elif isinstance(value, str):
            if with_texts and re.fullmatch(r"[A-Za-z][A-Za-z_-]*[0-9]{0,3}[A-Za-z_-]*", value):
                facts[f"{prefix}{name}"] = digest(value)
        elif isinstance(value, Mapping) and len(value) <= 64 and prefix.count(".") < 3:
            facts |= as_facts(value, f"{prefix}{name}.", with_texts)
        elif isinstance(value, list | tuple) and 0 < len(value) <= 16 and all(type(v) in (int, float) for v in value):
            facts[f"{prefix}{name}"] = digest(list(value))
    return facts


def settings_read_by(*owners: Any) -> Facts:
    """Return the script's settings that the methods of these objects read, such as `args.alpha` or `ALPHA`."""
    facts: Facts = {}
    for function in _users_functions(owners):
        try:
            code, found = function.__code__, inspect.getclosurevars(function)
        except ValueError:  # A variable around it has no value yet.
            continue
        source = "".join(linecache.getlines(code.co_filename))
        for name, value in {**found.globals, **found.nonlocals}.items():
            if type(value).__name__.endswith("Namespace") or dataclasses.is_dataclass(type(value)):
                facts |= as_facts(
                    {k: v for k, v in getattr(value, "__dict__", {}).items() if k in code.co_names}, f"{name}.", True
                )
            elif name.isupper() and re.search(rf"^{name}\s*=\s*[-+.\de_]+\s*(#|$)", source, re.MULTILINE):
                facts |= as_facts({name: value})
    return facts


def optimizer_facts(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> Facts:
    """Return the kinds and settings of PyTorch's optimizers and schedulers."""
    facts: Facts = {}
    for number, optimizer in enumerate(each for each in optimizers if each is not None):
        name = f"optimizer{number or ''}"
        facts[name] = digest(type(optimizer).__name__)
        for index, group in enumerate(getattr(optimizer, "param_groups", ())[:8]):
            facts |= as_facts({**group, "lr": group.get("initial_lr", group.get("lr"))}, f"{name}.{index or ''}")
    for number, scheduler in enumerate(each for each in schedulers if each is not None):
        name = f"scheduler{number or ''}"
        facts |= {name: digest(type(scheduler).__name__), **as_facts(vars(scheduler), f"{name}.")}
    return facts


def torch_weights(models: Iterable[Any]) -> str:
    """Return a digest of this rank's parameters. `state_dict` would gather a sharded model's."""
    return digest("".join(digest(each) for model in models for each in model.parameters()))


def changes(earlier: Facts, now: Facts) -> list[str]:
    """Return the names of the facts that differ. One that either attempt could not observe does not."""
    return [name for name in now if name in earlier and earlier[name] != now[name]]


def describe_changes(earlier: Facts, now: Facts) -> str:
    def described(name: str) -> str:
        is_shown = not isinstance(earlier[name], str) and not isinstance(now[name], str)
        return f"{name} (from {earlier[name]} to {now[name]})" if is_shown else name

    names = changes(earlier, now)
    texts = [described(name) for name in names[:_MOST_NAMED]] or ["the model or its settings"]
    if len(names) > _MOST_NAMED:
        texts.append(f"{len(names) - _MOST_NAMED} more")
    return " and ".join(filter(None, [", ".join(texts[:-1]), texts[-1]])) + " changed"


def numbers_in(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the public entries that are numbers. Texts are left out, since they often hold the time."""
    numbers = {str(name): value for name, value in values.items() if type(value) in (int, float)}
    return sorted(item for item in numbers.items() if not item[0].startswith("_"))


def torch_layers(model: Any) -> object:
    """Return the names, kinds and settings of a PyTorch model's layers, and the shapes of their parameters."""
    layers = sorted((name, type(module).__name__, module.extra_repr()) for name, module in model.named_modules())
    lazy = sys.modules["torch"].nn.parameter.is_lazy
    return layers, sorted((name, list(each.shape)) for name, each in model.named_parameters() if not lazy(each))


def _digest(value: object, moves: Sequence[Move]) -> int:
    """Paths count as they were before the project's moves, and outside any working copy."""
    text = re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    if copy := hooks.files and hooks.files.view.spec["copy"]:
        text = text.replace(copy, "")
    text = unmoved(text, moves)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big")


def _users_functions(owners: Iterable[Any]) -> Iterator[Any]:
    for owner in owners:
        members = [each for kind in type(owner).__mro__ if is_users_class(kind) for each in vars(kind).values()]
        for each in filter(inspect.isfunction, [owner, *members]):
            if inspect.isfunction(function := inspect.unwrap(each)) and is_users_code(function.__code__.co_filename):
                yield function


def _current_line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


def _loop_variables(frame: FrameType) -> list[tuple[str, Any]]:
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # The file has been edited, and is not Python now.
        line = frame.f_lineno
        around: list[ast.AST] = [ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))]
        for node in around:
            children = ast.iter_child_nodes(node)
            around += [
                each for each in children if getattr(each, "lineno", 0) <= line <= getattr(each, "end_lineno", line)
            ]
            if isinstance(node, ast.For):
                names += [each.id for each in ast.walk(node.target) if isinstance(each, ast.Name)]
    values = frame.f_locals
    return [(name, values[name]) for name in names if isinstance(values.get(name), int | float | str)]


def call_site(arguments: Sequence[str]) -> tuple[str, str]:
    """Return digests of the user's calls that led here, and of the loops' variables with a command's `arguments`.

    Unlike `training_key`, the first outlasts an edit of the calls' own arguments, and of other lines.
    """
    calls, frames = [], users_frames()
    for frame in frames:
        lines = linecache.getlines(frame.f_code.co_filename)[: frame.f_lineno]
        starts = [line.partition("(")[0].strip() for line in lines] or [""]
        calls.append((frame.f_code.co_name, starts[-1], starts.count(starts[-1])))
    return f"{_digest(calls, ()):012x}", f"{_digest((list(map(_loop_variables, frames)), arguments), ()):012x}"
