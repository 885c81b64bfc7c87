"""The table that stands for a graph of objects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A variable: its scope, which is a module's name or a frame's place in the stack, and its own name.
Root = tuple[str | int, str]


class UnsavableError(Exception):
    """Something cannot be saved. The message says what it is."""


class MismatchError(Exception):
    """The saved state does not fit this process. The message names the variable."""


class Parts(NamedTuple):
    """What an object consists of.

    In a table, each child is either a value that cannot change, such as a number, or the 1-tuple of a node's index.
    """

    kind: str
    facts: Any = None  # Plain values, which tell an object that can take the node's state from one that cannot.
    children: Sequence[Any] = ()
    labels: Sequence[str] = ()  # The names of the first children. The others are a container's items.
    data: Any = None  # Plain values that are state.


MAPPINGS = frozenset({"dict", "OrderedDict", "defaultdict"})  # Their items are keys and values in turn.


@dataclass
class Graph:
    nodes: list[Parts] = field(default_factory=list)
    roots: dict[Root, Any] = field(default_factory=dict)
    # For each node: the variable, or the node and the child's position, through which it was found.
    origins: list[Root | list[int]] = field(default_factory=list)

    def name_of(self, index: int) -> str:
        """Return a Python expression for a node, such as `trainer.envs[0]`."""
        steps = []
        while isinstance(origin := self.origins[index], list):
            index, position = origin
            steps.append(self.step_to(index, position))
        return origin[1] + "".join(reversed(steps))

    def step_to(self, index: int, position: int) -> str:
        node, origin = self.nodes[index], self.origins[index]
        if position < len(node.labels):
            return "" if node.labels[position].startswith("__") else f".{node.labels[position]}"
        if node.kind not in MAPPINGS:
            return f"[{position - len(node.labels)}]"
        key = node.children[position - (position - len(node.labels)) % 2]
        holder = self.nodes[origin[0]].labels[origin[1] : origin[1] + 1] if isinstance(origin, list) else ()
        return f".{key}" if "__dict__" in holder else "[...]" if type(key) is tuple else f"[{key!r}]"
