"""Spaces as lists of values: the points of a grid and of an ablation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Group, Interval, Shaped, Space, Spaces, Steps, Swept
from hostler._core.sweep.spaces.relations import choose_point

CONTINUOUS = "a grid cannot hold a continuous range; give it a step, list its values, or use another sampler"

Indices = dict[str, int]  # The place of a point's value in each space, by the space's dotted key. The default is 0.


def on_grid(spaces: Spaces, prefix: str = "") -> dict[str, Space]:
    """Return the spaces as lists of distinct values. A space that cannot be listed is a `UsageError`."""
    return {name: _listed(space, prefix + name) for name, space in spaces.items()}


def _listed(space: Space, name: str) -> Space:
    match space:
        case Group(members):
            return Group(on_grid(members, name + "."))
        case Choice(options, None):
            return Choice(tuple({repr(option): option for option in options}.values()))
        case Choice():
            raise UsageError(f"{name}: a grid has no probabilities; remove them, or use another sampler")
        case Fixed() | Steps():
            return space
        case Interval() if steps := space.steps():
            return steps
        case Shaped("uniform", low, high, q) if q:
            return Steps.through(int(low) if isinstance(q, int) and low == int(low) else low, high, q)
    raise UsageError(f"{name}: {CONTINUOUS}")


def point_at(listed: Spaces, indices: Mapping[str, int]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a point's parameters, and the spelling of those that were typed."""
    return choose_point(listed, lambda key, _names, space: _value_at(space, indices.get(key, 0)))


def grid_points(listed: Spaces) -> Iterator[Indices]:
    """Yield every point, the last parameter changing fastest."""
    indices: Indices = {}
    while True:
        yield indices
        sizes = _sizes(listed, indices)
        keys = list(sizes)
        unfinished = [place for place, key in enumerate(keys) if indices.get(key, 0) + 1 < sizes[key]]
        if not unfinished:
            return
        indices = {key: indices.get(key, 0) for key in keys[: unfinished[-1] + 1]}
        indices[keys[unfinished[-1]]] += 1


def ablation_points(listed: Spaces) -> Iterator[Indices]:
    """Yield the baseline, which has the first values, and then the baseline with each other value.

    A parameter that applies only under another value is varied under that value, or it would never be.
    """

    def around(base: Indices, varied: set[str]) -> Iterator[Indices]:
        yield base
        sizes = _sizes(listed, base)
        for key in (key for key in sizes if key not in varied):
            for index in range(1, sizes[key]):
                yield from around(base | {key: index}, varied | set(sizes))

    return around({}, set())


def _sizes(listed: Spaces, indices: Mapping[str, int]) -> dict[str, int]:
    """Return the number of values of each space that applies to a point."""
    sizes = {}

    def choose(key: str, _names: tuple[str, ...], space: Fixed | Swept) -> Fixed:
        sizes[key] = len(space.options) if isinstance(space, Choice) else space.count if isinstance(space, Steps) else 1
        return _value_at(space, indices.get(key, 0))

    choose_point(listed, choose)
    return sizes


def _value_at(space: Fixed | Swept, index: int) -> Fixed:
    if isinstance(space, Steps):
        return Fixed(space.at(index))
    assert isinstance(space, Fixed | Choice)
    return space.options[index] if isinstance(space, Choice) else space
