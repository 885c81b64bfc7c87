"""Walks from a program's variables to all that they reach, and makes a `Graph` of it."""

from __future__ import annotations

import bisect
import dis
import functools
from collections import deque
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal, cast

from hostler._core.resumable.state import memory, pickled
from hostler._core.resumable.state.nodes import Graph, Parts, Root, UnsavableError
from hostler._core.resumable.state.parts import BASES, Describer, full_name, is_constant
from hostler._core.resumable.state.variables import is_special

# Whether the loop reads a variable, leaves it alone, or assigns it before it reads it. That decides what becomes of an
# object that cannot be saved: an error, the new process's own object, or a stand-in that must not be used.
Use = Literal["read", "unused", "assigned"]

_NUMBERS = {int, float, bool, type(None)}
_MOST_FACTS = 50_000


class Capture:
    """The graph of the variables that are added. It holds the objects, whose memory has not been copied yet."""

    def __init__(self, describer: Describer) -> None:
        self.graph, self.describer = Graph(), describer
        self.objects: list[Any] = []  # By node.
        self.indices: dict[int, int] = {}  # By id.
        self._spans: dict[int, memory.Span] = {}
        self._waiting: deque[int] = deque()
        self._left_for_later: set[Root] = set()

    def add(self, variables: dict[Use, dict[Root, Any]]) -> Capture:
        """Also add the globals that functions among them name. An object counts by the first use that reaches it."""
        self._left_for_later = set(variables.get("assigned", ()))
        for use in ("read", "unused", "assigned"):
            for root, value in variables.get(use, {}).items():
                self._add_root(root, value)
            while self._waiting:
                self._describe(self._waiting.popleft(), use)
        self._replace_ids()
        self.blocks, self.views = memory.merged(self._spans)
        memory.wait_for(each.device for each in self.blocks)
        self.pickled = [index for index, node in enumerate(self.graph.nodes) if node.kind == "pickled"]
        return self

    def dumps(self, indices: list[int]) -> tuple[bytes, bytes]:
        """Pickle some of the `pickled` nodes: those that hold only numbers, which is faster, and the others."""
        values = {index: self.objects[index] for index in indices}
        whole = {index for index, each in values.items() if not pickled.is_refilled(each)}
        by_value = whole | {index for index, node in enumerate(self.graph.nodes) if node.kind in ("named", "tuple")}
        known = {key: index for key, index in self.indices.items() if index not in by_value}
        for index in values.keys() - whole:
            values[index] = list(each.items() if isinstance(each := values[index], dict) else each)
        sequences = {index: each for index, each in values.items() if type(each) in (list, tuple)}
        flat = {index: each for index, each in sequences.items() if set(map(type, each)) <= _NUMBERS}
        others = {index: each for index, each in values.items() if index not in flat}
        bounds = sorted((each.device, each.start, each.start + each.size) for each in self.blocks)

        def is_in_graph(view: Any) -> bool:
            if (span := memory.span_of(view)) is None:
                return False
            before = bisect.bisect(bounds, (span.device, span.start + span.size))
            return before > 0 and bounds[before - 1][0] == span.device and bounds[before - 1][2] > span.start

        try:
            return pickled.dumps(flat, {}), pickled.dumps(others, known, is_in_graph)
        except Exception:
            for index, value in others.items():
                try:
                    pickled.dumps(value, known, is_in_graph)
                except Exception as error:
                    if type(value := self.objects[index]).__module__ not in ("builtins", "collections"):
                        raise self._error(index, f"a {full_name(type(value))}") from error
                    self.describer.walked.add(id(value))
            raise

    def facts(self) -> dict[str, str]:
        """Return the small values and the tensors' shapes, by their names."""
        graph = self.graph
        found = {name: repr(value) for (_, name), value in graph.roots.items() if type(value) is not tuple}
        for index, node in enumerate(graph.nodes):
            if node.kind == "tensor":
                found[graph.name_of(index)] = f"a tensor of shape {node.data.shape}"
            elif len(node.children) <= 200 and len(found) < _MOST_FACTS and node.kind not in ("class", "generator"):
                name = graph.name_of(index)
                for position, child in enumerate(node.children):
                    if type(child) in (int, float, bool, str, type(None)):
                        found[name + graph.step_to(index, position)] = repr(child)[:100]
        return found

    def _replace_ids(self) -> None:
        """Code may keep `id(weight)`, as a key. Such a number is saved as the call that gives it again."""
        for index, node in enumerate(list(self.graph.nodes)):
            for position, child in enumerate(node.children) if node.kind in BASES else ():
                if type(child) is int and child >= pickled.LEAST_ID and child in self.indices:
                    cast("list[Any]", node.children)[position] = (len(self.objects),)
                    self.objects.append(child)
                    self.graph.origins.append([index, position])
                    self.graph.nodes.append(Parts("id", None, [(self.indices[child],)]))

    def _add_root(self, root: Root, value: Any) -> None:
        if root not in self.graph.roots:
            self.graph.roots[root] = self._reference(value, root)

    def _reference(self, value: Any, origin: Root | list[int]) -> Any:
        if is_constant(value):
            return value
        if (index := self.indices.get(id(value))) is None:
            index = self.indices[id(value)] = len(self.objects)
            self.objects.append(value)
            self.graph.origins.append(origin)
            self.graph.nodes.append(Parts("lost"))
            self._waiting.append(index)
        return (index,)

    def _describe(self, index: int, use: Use) -> None:
        value = self.objects[index]
        try:
            parts = self.describer.parts_of(value)
        except UnsavableError as error:
            if use == "read":
                raise self._error(index, str(error)) from error
            parts = Parts("handle" if use == "unused" else "lost", full_name(type(value)))
        if parts.kind in ("tensor", "result", "array") and (span := memory.span_of(value)):
            self._spans[index] = span
        if not set(map(type, parts.children)) <= _NUMBERS:
            children = [self._reference(each, [index, position]) for position, each in enumerate(parts.children)]
            parts = Parts(parts.kind, parts.facts, children, parts.labels, parts.data)
        self.graph.nodes[index] = parts
        if type(value) is FunctionType and parts.kind == "function":
            self._add_globals(parts.facts[0], _globals_in(value.__code__))
        elif type(value) is ModuleType and value.__name__ != "__main__":
            self._add_globals(value.__name__, [name for name in vars(value) if not is_special(name)])

    def _add_globals(self, module: str, names: Iterable[str]) -> None:
        space = self.describer.modules.get(module, {})
        for name in names:
            if name in space and (module, name) not in self._left_for_later:
                self._add_root((module, name), space[name])

    def _error(self, index: int, what: str) -> UnsavableError:
        return UnsavableError(f"`{self.graph.name_of(index)}` is {what}, which cannot be saved")


@functools.lru_cache(maxsize=10_000)
def _globals_in(code: CodeType) -> tuple[str, ...]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _globals_in(each)]
    return tuple(name for name in dict.fromkeys(own + inner) if not is_special(name))
