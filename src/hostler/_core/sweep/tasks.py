"""`--across`: the parameter that names a task. The sampler does not see it, and each point runs on all its values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hostler._core.errors import UsageError, did_you_mean, naming
from hostler._core.job.text import brief, pairs
from hostler._core.sweep.spaces import SpaceFunction, Spaces
from hostler._core.sweep.spaces.data import decode, encode
from hostler._core.sweep.spaces.kinds import Group, are_lists
from hostler._core.sweep.spaces.listing import grid_points, on_grid, point_at
from hostler._core.sweep.spaces.relations import count_points, read_key, top_names

_MOST_TASKS = 1000


@dataclass(frozen=True)
class Task:
    """One task's parameters, as a trial's record has them. Those that are paired with its name are among them."""

    params: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Tasks:
    """A sweep's tasks. Without `--across` it is false, and has one task without parameters."""

    name: str = ""
    key: str = ""  # Of its space, such as `env` or the paired `env,steps`.
    values: tuple[Task, ...] = (Task(),)

    @classmethod
    def of(cls, spaces: Spaces | SpaceFunction, across: str | None) -> Tasks:
        if not across:
            return cls()
        with naming("--across"):
            if callable(spaces):
                raise UsageError("a space function does not list the tasks: give the space as a mapping")
            name, key = _find(spaces, across)
        listed = on_grid({key: spaces[key]})
        points = (point_at(listed, indices) for indices in grid_points(listed))
        return cls(name, key, tuple(Task(encode(params), texts) for params, texts in points))

    def __bool__(self) -> bool:
        return bool(self.name)

    @property
    def names(self) -> list[str]:
        return list(self.values[0].params)

    def searched(self, spaces: Spaces) -> Spaces:
        """Return the spaces that are left to the sampler."""
        return {key: space for key, space in spaces.items() if key != self.key}

    def task_of(self, record: Mapping[str, Any]) -> Task:
        params, texts = record["params"], record.get("texts", {})
        return Task(*({name: own[name] for name in self.names if name in own} for own in (params, texts)))

    def without_task(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return a trial's record as that of its point."""
        if not self:
            return record
        parts = ("params", "texts")
        return record | {part: {k: v for k, v in record[part].items() if k not in self.names} for part in parts}

    def with_task(self, record: dict[str, Any], task: Task) -> dict[str, Any]:
        if not self:
            return record
        return record | {"params": record["params"] | task.params, "texts": record["texts"] | task.texts}

    def label(self, task: Task) -> str:
        """Return the task's name. If that would not tell it from one of the sweep's, return all its values."""
        params = decode(task.params)
        if self.name not in params:
            return "none"
        shown = task.texts.get(self.name)
        is_shared = any(
            each != task and (each.params[self.name], each.texts.get(self.name)) == (task.params[self.name], shown)
            for each in self.values
        )
        return pairs(params) if is_shared else shown or brief(params[self.name])

    def title(self, task: Task) -> str:
        """Return its label for a sentence or a heading, where a bare number would say nothing."""
        label = self.label(task)
        return label if isinstance(task.params.get(self.name), str) or "=" in label else f"{self.name}={label}"


def _find(spaces: Spaces, across: str) -> tuple[str, str]:
    """Return the parameter's own spelling, and the key of its space."""
    keys = {name.replace("-", "_").lstrip("+"): (name, key) for key in spaces for name in read_key(key).names}
    if (found := keys.get(across.replace("-", "_").lstrip("+"))) is None:
        hint = did_you_mean(across, top_names(spaces)) or f"; list its values after the target, as in {across}=a,b"
        raise UsageError(f'the sweep has no parameter "{across}"{hint}')
    name, key = found
    own = {key: spaces[key]}
    if read_key(key).parent or isinstance(spaces[key], Group) or not are_lists(own) or count_points(own) > _MOST_TASKS:
        raise UsageError(f"{name} must be a plain list of up to {_MOST_TASKS:,} values, as in {name}=a,b")
    if child := next((each for each in spaces if read_key(each).parent in read_key(key).names), None):
        other = read_key(child).names[0]
        raise UsageError(f"{child} would make a point differ by task: pair the values, as in {name},{other}=a:1,b:2")
    return name, key
