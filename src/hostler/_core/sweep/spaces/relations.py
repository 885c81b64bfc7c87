"""Spaces taken together: which of them apply to a trial, and the parameters that they then give.

A space's key says that: `lr`, the paired `width,depth`, or the conditional `momentum[opt=sgd]`. A key is spelled the
same on the command line, in a sweep file and in Python, and is Optuna's name for the parameter.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from hostler._core.errors import UsageError, did_you_mean, naming
from hostler._core.job.values import to_json
from hostler._core.sweep.spaces.data import MAX_CHOICES, brief, check_depth, plain
from hostler._core.sweep.spaces.grammar import parse_values, split_outside_brackets
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Group, Interval, Space, Spaces, Steps, Swept

# Gets a space's dotted key, the dotted names of its parameters and the space itself, and returns one of its values.
Chooser = Callable[[str, tuple[str, ...], Fixed | Swept], Fixed]

# Hydra's names too: `+new`, `++forced`, `db/engine`, `group@package`.
NAME = r"(?:\+\+?|~)?[\w$][\w$./@-]*"
KEY = rf"{NAME}(?:,{NAME})*(?:\[{NAME}=[^\]]+\])?"


def choose_point(spaces: Spaces, choose: Chooser, prefix: str = "") -> tuple[dict[str, Any], dict[str, str]]:
    """Return a trial's parameters, and the spelling of those that were typed. Only spaces that apply are asked for."""
    params: dict[str, Any] = {}
    texts: dict[str, str] = {}
    for text in parents_first(spaces):
        key, space = read_key(text), spaces[text]
        if not key.holds(params):
            continue
        if isinstance(space, Group):
            params[key.names[0]], _ = choose_point(space.members, choose, f"{prefix}{text}.")
            continue
        for name, picked in key.spread(choose(prefix + text, _dotted(prefix, key), space)).items():
            params[name] = plain(picked.value)
            if picked.text is not None:
                texts[name] = picked.text
    return params, texts


def named_leaves(spaces: Spaces, prefix: str = "") -> Iterator[tuple[str, tuple[str, ...], Fixed | Swept]]:
    """Yield what a `Chooser` gets, for every space that is not a group."""
    for text, space in spaces.items():
        if isinstance(space, Group):
            yield from named_leaves(space.members, f"{prefix}{text}.")
        else:
            yield prefix + text, _dotted(prefix, read_key(text)), space


def swept_names(spaces: Spaces) -> list[str]:
    """Return the dotted names of the parameters that differ between trials."""
    swept = (names for key, names, space in named_leaves(spaces) if "[" in key or not isinstance(space, Fixed))
    return list(dict.fromkeys(itertools.chain.from_iterable(swept)))


def top_names(spaces: Spaces) -> list[str]:
    """Return the names under which a target gets the parameters."""
    return [name for key in spaces for name in read_key(key).names]


def count_points(spaces: Spaces) -> int:
    """Return the number of points of spaces that are all lists."""
    children: dict[str | None, list[str]] = {}
    for text in spaces:
        children.setdefault(read_key(text).parent, []).append(text)

    def count(text: str) -> int:
        key, space = read_key(text), spaces[text]
        if isinstance(space, Group):
            return count_points(space.members)
        own_children = [child for name in key.names for child in children.get(name, ())]
        if not own_children:
            return len(space.options) if isinstance(space, Choice) else space.count if isinstance(space, Steps) else 1
        counts = {child: count(child) for child in own_children}
        rows = ({name: each.value for name, each in key.spread(option).items()} for option in _options(space))
        return sum(math.prod(counts[child] for child in counts if read_key(child).holds(row)) for row in rows)

    return math.prod(map(count, children.get(None, ())))


def check_relations(spaces: Spaces) -> None:
    """Refuse a pairing or a condition that cannot work."""
    by_name: dict[str, list[str]] = {}
    for text, space in spaces.items():
        with naming(brief(text)):
            if isinstance(space, Group):
                check_relations(space.members)
            _check_pairing(read_key(text), space)
        for name in read_key(text).names:
            by_name.setdefault(name, []).append(text)
    for name, texts in by_name.items():
        for first, second in itertools.combinations(map(read_key, texts), 2):
            is_apart = first.parent is not None and first.parent == second.parent
            if not is_apart or any(first.holds({str(first.parent): each.value}) for each in second.allowed):
                raise UsageError(
                    f"{name}: given twice; keep one, or give each its own condition, as in {name}[opt=sgd]"
                )
    for text in spaces:
        if (parent := read_key(text).parent) is not None:
            with naming(brief(text)):
                if parent not in by_name:
                    raise UsageError(f"there is no parameter {parent}{did_you_mean(parent, by_name) or '; add it'}")
                _check_condition(read_key(text), {each: spaces[each] for each in by_name[parent]})
    parents_first(spaces)


def check_point(spaces: Spaces, point: Mapping[str, Fixed]) -> None:
    """Refuse a given point that names an unknown parameter, or one whose condition it does not meet."""
    keys = {name: key for key, names, _ in named_leaves(spaces) for name in names}
    for name in point:
        if name not in keys:
            raise UsageError(f"the sweep has no parameter {name}{did_you_mean(name, keys) or '; leave it out'}")

    def choose(_key: str, names: tuple[str, ...], space: Fixed | Swept) -> Fixed:
        if isinstance(space, Fixed) and not point.keys() & set(names):
            return space
        values = [point[name].value if name in point else "whatever the sampler chooses" for name in names]
        return Fixed(values if names[1:] else values[0])

    if unused := point.keys() - by_dotted_name(choose_point(spaces, choose)[0]).keys():
        raise UsageError(f"{min(unused)} applies only as {keys[min(unused)]}; give a point that meets this condition")


def _check_pairing(key: Key, space: Space) -> None:
    if len(key.names) == 1:
        return
    rows = space.options if isinstance(space, Choice) else [space]
    for row in rows:
        if not (isinstance(row, Fixed) and isinstance(row.value, list | tuple) and len(row.value) == len(key.names)):
            raise UsageError(
                f"give {len(key.names)} values for each trial: width,depth=64:2,128:4 on the command line, "
                "and lists such as [[64, 2], [128, 4]] elsewhere"
            )


def _check_condition(key: Key, parents: Spaces) -> None:
    options = [(read_key(text), option) for text, space in parents.items() for option in _options(space)]
    values = [parent.spread(option)[str(key.parent)].value for parent, option in options]
    for allowed in key.allowed:
        if not any(is_same(value, allowed) for value in values):
            known = brief(", ".join(map(str, values)))
            raise UsageError(f"{key.parent} is never {allowed.text}; its values are {known}")


def _options(space: Space) -> tuple[Fixed, ...]:
    """Return the values of a space that a condition depends on."""
    if isinstance(space, Fixed | Choice):
        return space.options if isinstance(space, Choice) else (space,)
    steps = space.steps() if isinstance(space, Interval) else space
    if not isinstance(steps, Steps) or steps.count > MAX_CHOICES:
        raise UsageError("a condition needs a parameter with a list of values, such as opt=adam,sgd or layers=1..4")
    return tuple(Fixed(steps.at(index)) for index in range(steps.count))


def parents_first(spaces: Spaces) -> list[str]:
    """Return the keys in their own order, but each after those that its condition depends on."""
    ordered: list[str] = []
    left = list(spaces)
    for depth in itertools.count():
        undecided = set(top_names(dict.fromkeys(left, Fixed(None))))
        waiting = [text for text in left if read_key(text).parent in undecided]
        if left and waiting == left:
            raise UsageError(f"{brief(left[0])}: its condition depends on itself; remove one of the conditions")
        ordered += [text for text in left if read_key(text).parent not in undecided]
        if not (left := waiting):
            break
        check_depth(depth)
    return ordered


def _dotted(prefix: str, key: Key) -> tuple[str, ...]:
    """Return a key's names as a trial's parameters have them, which is without the conditions of their groups."""
    groups = "".join(part.partition("[")[0] for part in prefix.split("]"))
    return tuple(groups + name for name in key.names)


def by_dotted_name(params: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values at every level of a trial's parameters: each dict, and also each of its items."""
    found = {f"{prefix}{name}": value for name, value in params.items()}
    for name, value in list(found.items()):
        if isinstance(value, Mapping):
            found |= by_dotted_name(value, f"{name}.")
    return found


@dataclass(frozen=True)
class Key:
    """The parameters that one space gives values to, and the condition under which it does."""

    names: tuple[str, ...]
    parent: str | None = None
    allowed: tuple[Fixed, ...] = ()  # The parent's values for which the condition holds.

    def holds(self, params: Mapping[str, Any]) -> bool:
        if self.parent is None:
            return True
        return self.parent in params and any(is_same(params[self.parent], each) for each in self.allowed)

    def spread(self, picked: Fixed) -> dict[str, Fixed]:
        """Return each name's part of a value of the space."""
        if len(self.names) == 1:
            return {self.names[0]: picked}
        cells = split_outside_brackets(picked.text or "", ":") or []
        if len(cells) == len(self.names):
            return dict(zip(self.names, parse_values(",".join(cells)), strict=True))
        return dict(zip(self.names, map(Fixed, picked.value), strict=True))


@lru_cache(maxsize=4096)
def read_key(key: str) -> Key:
    """Return what a key says. Text of any other form is one name."""
    if not re.fullmatch(KEY, key):
        return Key((key,))
    names, _, condition = key.removesuffix("]").partition("[")
    parent, _, allowed = condition.partition("=")
    return Key(tuple(names.split(",")), parent or None, parse_values(allowed) if parent else ())


def is_same(value: Any, given: Fixed) -> bool:
    """Tell whether a value is the given one. 1 is 1.0 and is not true, and text is also the number that spells it."""
    if isinstance(value, str) and value == given.text:
        return True
    is_equal = to_json(value, exact=True) == to_json(given.value, exact=True)
    return bool(is_equal) and isinstance(value, bool) == isinstance(given.value, bool)
