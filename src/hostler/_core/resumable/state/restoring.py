"""Puts a saved `Graph` into this process.

Each node is first matched with the object that the same variables and attributes lead to here. Such an object is
changed in place, since native code and the stack may refer to it. The others are made anew.
"""

from __future__ import annotations

import collections
import importlib
import marshal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, FunctionType, GeneratorType
from typing import Any

from hostler._core.frameworks.patches import torch as patches
from hostler._core.integrations.hooking import calling_frames
from hostler._core.resumable.state import caches, generators, memory, pickled, sets, streams
from hostler._core.resumable.state.nodes import MAPPINGS, Graph, MismatchError, Parts, Root, UnsavableError
from hostler._core.resumable.state.parts import BASES, Describer, full_name, is_constant, look_up

_IN_PLACE = frozenset({*BASES, "cell", "class", "function", "tensor", "handle", "pickled"}) - {"tuple", "frozenset"}
_ABSENT: Any = object()

# A generator that is dropped runs its `finally` blocks, which would close what its successor uses.
_replaced_generators: list[Any] = []

# For further kinds of node: each gets the node and its children, and returns an object and what is left to do.
builders: dict[str, Callable[[Parts], tuple[Any, Callable[[Sequence[Any]], None]]]] = {}


@dataclass
class Contents:
    """What a graph's nodes hold besides their children."""

    views: dict[int, tuple[int, int]]  # Of each tensor and array: its block, and its offset there.
    block: Callable[[int], Any]  # Returns a tensor of bytes.
    pickles: tuple[bytes, ...]
    originals: dict[int, Any] = field(default_factory=dict)  # The `pickled` nodes that this process has as they were.
    outputs: Sequence[Any] = ()
    moved: Callable[[Any], Any] = lambda value: value  # For paths, if the project is now elsewhere.


class Lost:
    """Stands for an object that could not be saved, and that the loop was not seen to need."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") or any(each.f_code.co_name == "__del__" for each in calling_frames()):
            raise AttributeError(attribute)
        return self()

    def __call__(self, *_: Any, **__: Any) -> Any:
        pickled.on_lost(f"`{self.__name}`")

    __iter__ = __next__ = __len__ = __getitem__ = __setitem__ = __contains__ = __enter__ = __exit__ = __call__

    def __bool__(self) -> bool:
        return True


class Restoration:
    def __init__(self, graph: Graph, contents: Contents, is_edited: bool = False) -> None:
        self._graph, self._nodes, self._contents, self._is_edited = graph, graph.nodes, contents, is_edited
        self._describer = Describer()
        self._live: dict[int, Any] = {}  # What each node has been matched with.
        self._made: dict[int, Any] = dict(contents.originals)
        self._unfilled: dict[int, None] = {}
        self._blocks: dict[int, Any] = {}
        self._unpickled: dict[int, Any] | None = None
        self._last: list[tuple[int, Callable[[Sequence[Any]], None]]] = []

    def restore(self, live: Mapping[Root, Any], roots: Sequence[Root]) -> dict[Root, Any]:
        """Return the saved values of some variables, given those that they have now."""
        pairs = [(self._graph.roots[root], live[root]) for root in roots if root in live]
        protected = {key for each in self._contents.originals.values() for key in pickled.ids_within(each)}
        self._match(pairs, set(protected))
        # What native code holds must stay where it is, even if another variable has also led to it.
        holders = {index: each for index, each in self._live.items() if self._nodes[index].kind == "handle"}
        if holders := {index: each for index, each in holders.items() if self._nodes[index].children}:
            self._live = {}
            self._match([((index,), each) for index, each in holders.items()], protected)
            self._match(pairs, protected)
        for index, holder in holders.items():
            if order := (self._nodes[index].data or {}).get("order"):
                patches.set_bucket_order(holder, order)
        with sys.modules["torch"].no_grad():
            values = {root: self._value(self._graph.roots[root]) for root in roots}
            while self._unfilled:
                self._fill(next(reversed(self._unfilled)))
        self._check()
        return values

    def finish(self) -> None:
        """Start the processes that the state has, once the variables are set, since they inherit those."""
        for index, work in self._last:
            work([self._value(each) for each in self._nodes[index].children])

    def _match(self, pairs: Sequence[tuple[Any, Any]], taken: set[int]) -> None:
        waiting = deque(pairs)
        while waiting:
            reference, live = waiting.popleft()
            if type(reference) is not tuple or reference[0] in self._live or is_constant(live) or id(live) in taken:
                continue
            node = self._nodes[index := reference[0]]
            if type(live) is GeneratorType:
                _replaced_generators.append(live)
            try:
                parts = self._describer.parts_of(live)
            except UnsavableError:
                parts = Parts("handle", full_name(type(live)))
            if node.kind == "pickled" and parts.kind in BASES:  # It has grown long since.
                parts = Parts("pickled", type(live).__name__, data=getattr(live, "maxlen", None))
            elif parts.kind == "pickled" and node.kind in BASES and pickled.is_refilled(live):  # Or short.
                parts = Parts(node.kind, (type(live).__qualname__, getattr(live, "maxlen", None)))
            if (
                (node.kind, node.facts) != (parts.kind, parts.facts)
                or type(live) is Lost
                or not self._fits(node, parts)
            ):
                continue
            self._live[index] = live
            if node.kind in _IN_PLACE:
                taken.add(id(live))
            if node.kind == "function":  # A function's cells cannot be replaced.
                waiting.extendleft(_paired(node, parts))
            else:
                waiting.extend(_paired(node, parts))

    def _fits(self, node: Parts, parts: Parts) -> bool:
        if node.kind == "function":
            cells = [(own[0], cell) for own, cell in zip(node.children[3:], parts.children[3:], strict=True)]
            is_same = self._is_edited or marshal.loads(node.data) == marshal.loads(parts.data)
            return is_same and all(self._live.get(index, cell) is cell for index, cell in cells)
        if node.kind == "mapped" or (node.kind, node.facts) == ("pickled", "deque"):
            return bool(node.data == parts.data)
        return node.kind != "tensor" or node.data.shape == parts.data.shape

    def _value(self, reference: Any) -> Any:
        if type(reference) is not tuple:
            return self._contents.moved(reference)
        if (value := self._made.get(index := reference[0], _ABSENT)) is _ABSENT:
            try:
                made = self._make(index, self._nodes[index], self._live.get(index, _ABSENT))
                value = self._made.setdefault(index, made)  # In a cycle, making its parts may have made it too.
            except MismatchError:
                raise
            except Exception as error:
                name = self._graph.name_of(index)
                raise MismatchError(f"`{name}` cannot be made again ({type(error).__name__}: {error})") from error
        return value

    def _filled(self, reference: Any, depth: int = 3) -> Any:
        """Return a value that is about to be hashed or given to a constructor, and so needs its content now."""
        value = self._value(reference)
        if type(reference) is tuple and (node := self._nodes[reference[0]]).kind in BASES:
            if reference[0] in self._unfilled:
                self._fill(reference[0])
            for child in node.children if depth else ():
                self._filled(child, depth - 1)
        elif type(reference) is tuple and reference[0] in self._unfilled and node.kind in ("pickled", "tensor", "cell"):
            self._fill(reference[0])
        return value

    def _make(self, index: int, node: Parts, live: Any) -> Any:
        """Return the node's object. If that can change, `_fill` gives it its content later."""
        if node.kind in _IN_PLACE:
            self._unfilled[index] = None
            if live is not _ABSENT and (node.kind != "pickled" or pickled.is_refilled(live)):
                return live
        match node.kind:
            case "named" | "class":
                if node.facts[0] not in sys.modules:
                    with suppress(ImportError):
                        importlib.import_module(node.facts[0])
                if node.facts[1] == "__dict__":
                    return self._describer.globals_of(node.facts[0])
                return self._lost(index) if (found := look_up(*node.facts)) is None else found
            case "handle" if node.facts.__class__ is str and node.facts.startswith(("_thread.", "threading.")):
                kind = node.facts.rpartition(".")[2].strip("_")
                return getattr(sys.modules["threading"], "Lock" if kind == "lock" else kind)()
            case "handle" | "lost":
                return self._lost(index)
            case "id":
                return id(self._value(node.children[0]))
            case "cell":
                return CellType()
            case "function":
                space = self._describer.globals_of(node.facts[0]) or vars(importlib.import_module(node.facts[0]))
                cells = tuple(map(self._value, node.children[3:]))
                function = FunctionType(marshal.loads(node.data), space, closure=cells)
                function.__qualname__ = node.facts[1]
                return function
            case "pickled" if node.facts in ("list", "dict", "set"):
                return BASES[node.facts]()
            case "pickled" if node.facts == "deque":
                return deque(maxlen=node.data)
            case "pickled" if node.facts in ("OrderedDict", "defaultdict", "Counter"):
                return getattr(collections, node.facts)()
            case "pickled":
                del self._unfilled[index]
                return self._pickled(index)
            case "tensor" | "result" | "view" | "array" | "mapped":
                return self._make_view(index, node, live)
            case "call":
                function, *arguments = (
                    self._filled(each, 0) if node.facts in ("keys", "values", "items") else self._value(each)
                    for each in node.children
                )
                return function(*arguments)
            case "reduced":
                return self._make_reduced(index, node)
            case "generator":
                return generators.new(node, [self._value(each) for each in node.children])
            case "output":
                return self._contents.outputs[node.data]
            case "input" | "closed":
                return streams.new(node._replace(data=tuple(map(self._contents.moved, node.data))))
            case kind if kind in builders:
                if live is not _ABSENT:
                    live._shutdown_workers()
                value, work = builders[kind](node)
                self._last.append((index, work))
                self._unfilled[index] = None
                return value
        base = BASES[node.kind]
        kind = self._value(node.children[0]) if node.labels[:1] == ("__class__",) else base
        if type(kind) is Lost:
            self._unfilled.pop(index, None)
            return self._lost(index)
        if node.kind in ("tuple", "frozenset"):
            get = self._value if node.kind == "tuple" else self._filled
            items = [get(each) for each in node.children[len(node.labels) :]]
            self._unfilled[index] = None
            if type(live) is frozenset and all(map(is_constant, items)) and list(live) == items:
                return live  # A new one might have another order.
            return base.__new__(kind, items)
        value = base.__new__(kind)
        if node.kind == "deque":
            base.__init__(value, (), node.facts[1])
        return value

    def _lost(self, index: int) -> Lost:
        self._unfilled.pop(index, None)
        return Lost(self._graph.name_of(index))

    def _make_reduced(self, index: int, node: Parts) -> Any:
        function, state, items, pairs, *arguments = node.children
        made = self._value(function)(*(self._filled(each, 1) for each in arguments))
        if (value := self._made.setdefault(index, made)) is not made:
            return value
        for item in self._filled(items, 0) or ():
            value.append(item)
        for key, item in self._filled(pairs, 0) or ():
            value[key] = item
        if (state := self._filled(state)) is not None and hasattr(value, "__setstate__"):
            value.__setstate__(state)
        elif state is not None:
            for part in filter(None, state if isinstance(state, tuple) else [state]):
                for name, each in part.items():
                    object.__setattr__(value, name, each)
        return value

    def _pickled(self, index: int) -> Any:
        if self._unpickled is None:
            self._unpickled = {}
            for data in self._contents.pickles:
                self._unpickled |= pickled.loads(data, lambda node: self._value((node,)))
        return self._unpickled[index]

    def _memory(self, index: int) -> tuple[Any, int]:
        if (view := self._contents.views.get(index)) is None:
            return None, 0
        if view[0] not in self._blocks:
            self._blocks[view[0]] = self._contents.block(view[0])
        return self._blocks[view[0]], view[1]

    def _tensor(self, index: int) -> Any:
        node, (block, offset) = self._nodes[index], self._memory(index)
        if node.data.is_shared and block is not None and block.untyped_storage().resizable():
            block.share_memory_()
        return memory.new_tensor(block, offset, node.facts[1], node.facts[2], node.data.shape, node.data.strides)

    def _make_view(self, index: int, node: Parts, live: Any) -> Any:
        torch = sys.modules["torch"]
        if node.kind == "mapped":
            *layout, offset = node.facts
            mode = "r+" if layout[-1] else "r"
            if live is not _ABSENT:
                return live
            return memory.new_array(sys.modules["numpy"].memmap(self._value(node.data), mode=mode), offset, *layout)
        if node.kind == "array":
            block, offset = self._memory(index)
            if block is not None and live is not _ABSENT and live.ctypes.data == block.data_ptr() + offset:
                return live
            return memory.new_array(None if block is None else block.numpy(), offset, *node.facts)
        if node.kind == "view":
            base = self._filled(node.children[0])
            with torch.enable_grad():
                return base.as_strided(node.data.shape, node.data.strides, base.storage_offset() + node.data.offset)
        tensor = self._tensor(index)
        if node.kind == "tensor":
            kind = self._value(node.children[0])
            return tensor if kind is torch.Tensor else torch.Tensor._make_subclass(kind, tensor, False)
        if live is not _ABSENT and live.shape == tensor.shape and torch.equal(live, tensor):
            return live  # The code has computed it before the loop, and its graph is here.
        return pickled.without_history(tensor, f"`{self._graph.name_of(index)}`")

    def _fill(self, index: int) -> None:
        del self._unfilled[index]
        node, value = self._nodes[index], self._made[index]
        if node.kind == "pickled":
            content = self._pickled(index)
            if node.facts == "set":
                sets.refill(value, content, node.data)
                return
            value.clear()
            if node.facts == "defaultdict":
                value.default_factory = self._value(node.children[0])
            (getattr(value, "extend", None) or value.update)(dict(content) if isinstance(value, dict) else content)
            return
        if node.kind == "tensor":
            self._fill_tensor(index, node, value)
            return
        attributes = {label: self._value(each) for label, each in zip(node.labels, node.children, strict=False)}
        if node.kind == "cell" and attributes:
            value.cell_contents = attributes["__contents"]
        elif node.kind == "function":
            for label in ("__defaults__", "__kwdefaults__", "__dict__"):
                if attributes[label] is not None and not (self._is_edited and index in self._live):
                    setattr(value, label, attributes[label])
        elif node.kind == "class":
            for label, each in list(attributes.items())[1:]:
                if not (isinstance(each, FunctionType | Lost) or vars(value).get(label, _ABSENT) is each):
                    type.__setattr__(value, label, each)
        elif node.kind == "handle":
            for label, each in (node.data or {}).items():
                if label != "order":
                    setattr(value, label, each)
            if node.facts == "lru_cache":
                caches.refill(value, self._filled(node.children[1], 6))
        elif node.kind in BASES:
            self._fill_object(node, value, attributes)

    def _fill_object(self, node: Parts, value: Any, attributes: dict[str, Any]) -> None:
        attributes.pop("__class__", None)
        if node.kind == "SimpleNamespace" and attributes["__dict__"] is not vars(value):  # It cannot be given another.
            position = node.children[node.labels.index("__dict__")]
            space = dict(self._filled(position, 0))
            self._made[position[0]] = vars(value)
            vars(value).clear()
            vars(value).update(space)
            del attributes["__dict__"]
        for label, each in attributes.items():
            with suppress(AttributeError):
                if object.__getattribute__(value, label) is each:
                    continue
            object.__setattr__(value, label, each)
        base, items = BASES[node.kind], node.children[len(node.labels) :]
        if node.kind in MAPPINGS:
            pairs = [(self._filled(key), self._value(item)) for key, item in zip(items[::2], items[1::2], strict=True)]
            base.clear(value)
            for key, item in pairs:
                base.__setitem__(value, key, item)
        elif node.kind == "set":
            sets.refill(value, list(map(self._filled, items)), node.data)
        elif node.kind in ("list", "deque"):
            content = list(map(self._value, items))
            base.clear(value)
            base.extend(value, content)

    def _fill_tensor(self, index: int, node: Parts, tensor: Any) -> None:
        if index in self._live:
            tensor.grad = None
            with sys.modules["torch"].inference_mode(tensor.is_inference()):
                tensor.data = self._tensor(index)
        tensor.requires_grad_(node.data.requires_grad)
        for (name, method), saved in zip(memory.HOOKS.items(), node.children[3:], strict=True):
            hooks = self._filled(saved, 0) or []
            if own := getattr(tensor, name, None):
                own.clear()
            for hook in hooks:
                getattr(tensor, method)(hook)
        if node.children[1] is not None:
            tensor.__dict__ = self._value(node.children[1])
        tensor.grad = self._filled(node.children[2])

    def _check(self) -> None:
        """Describe each object that can change again, and compare that with its node."""
        for index, value in self._made.items():
            node = self._nodes[index]
            if node.kind not in BASES or node.kind in ("set", "frozenset") or type(value) is Lost:
                continue
            self._describer.walked.add(id(value))
            found = self._describer.parts_of(value).children
            if len(found) != len(node.children) or not all(map(self._is, node.children, found)):
                raise MismatchError(f"`{self._graph.name_of(index)}` is not as it was saved")

    def _is(self, reference: Any, value: Any) -> bool:
        return value is (expected := self._value(reference)) or (is_constant(value) and value == expected)


def _paired(node: Parts, parts: Parts) -> Iterator[tuple[Any, Any]]:
    """Yield each child of a node with the live object's child of the same name, key or position."""
    named = dict(zip(parts.labels, parts.children, strict=False))
    yield from ((own, named[label]) for label, own in zip(node.labels, node.children, strict=False) if label in named)
    saved, live = node.children[len(node.labels) :], parts.children[len(parts.labels) :]
    if node.kind not in MAPPINGS:
        yield from zip(saved, live, strict=False)
        return
    by_key = {key: item for key, item in zip(live[::2], live[1::2], strict=True) if is_constant(key)}
    for position in range(0, len(saved), 2):
        if type(key := saved[position]) is tuple:
            yield from zip(saved[position + 1 : position + 2], live[position + 1 : position + 2], strict=False)
        elif key in by_key:
            yield saved[position + 1], by_key[key]
