"""Goes from a training's callbacks and the user's script to all the owners and variables that they lead to."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hostler._core.integrations.users_code import library_base, names_used_by
from hostler._core.integrations.variables import owners
from hostler._core.integrations.variables.owners import SCALARS, Address
from hostler._core.integrations.variables.signatures import signature
from hostler._core.integrations.variables.values import Values, has_state_dict

Root = tuple[str, Any, Collection[str]]  # A name, an owner, and its variables to leave alone.
Kinds = Mapping[Address, tuple[int, object]]  # Of owners, with their ids.

SCRIPT = "script "  # The start of the names of the roots that are the user's modules and running functions.
_MOST_DEPTH = 5


@dataclass(frozen=True)
class Library:
    """What a training's library knows of the user's objects."""

    roots: list[Root]  # Its model, its callbacks and their like.
    saved: list[Any]  # What its checkpoint has: of a PyTorch module the weights, and all of anything else.
    data: list[Any] = field(default_factory=list)  # What loads an example.
    is_stream: bool = False  # Loading the batches may advance any of the script's iterators.
    restores_groups: bool = False  # Those that the training adds to an optimizer.


class Walk:
    """All owners and their other variables, by address. An owner that has several is at the first.

    Given the `kinds` of the owners at the start, it takes an owner that the set-up would not make for a value.
    """

    def __init__(self, library: Library, script: list[Root], kinds: Kinds | None) -> None:
        self.library, self._kinds = library, kinds
        self.owners: dict[Address, Any] = {}
        self.variables: dict[Address, Any] = {}
        self.saved: dict[Address, Any] = {}
        self._signatures: dict[int, object] = {}
        self._with_saved_weights: set[int] = set()
        for number, each in enumerate(library.saved):
            if owners.is_module(each) and not owners.is_keras_object(each):
                self._with_saved_weights.update(map(id, each.modules()))
                self.saved |= {("saved", name): one for name, one in (*each.named_parameters(), *each.named_buffers())}
            else:
                self.saved["saved", str(number)] = each
        roots = [each for each in library.roots if each[1] is not None]
        # The ids of what is not saved as a value.
        self._apart = {*map(id, self.saved.values()), *(id(owner) for _, owner, _ in (*roots, *script))}
        self._visit(roots)
        self._visit(script)
        self.values = Values(self._apart)

    def _visit(self, roots: Iterable[Root]) -> None:
        queue = deque[tuple[Address, Any, Collection[str], int]](((name,), one, left, 0) for name, one, left in roots)
        while queue:
            address, owner, left_alone, depth = queue.popleft()
            self.owners[address] = owner
            for name, value in owners.variables_of(owner, id(owner) in self._with_saved_weights):
                is_followed = False
                for label, each in [(name, value)] if owners.is_owner(value) else owners.owners_within(name, value):
                    is_module = owners.is_module(each)
                    # What a library keeps for itself may still be the user's function, such as `compute_metrics`.
                    if name in left_alone and (is_module or not callable(each)):
                        continue
                    if (depth < _MOST_DEPTH or is_module) and self._is_to_follow((*address, label), each):
                        self._apart.add(id(each))
                        queue.append(((*address, label), each, _of_library(each), depth + (not is_module)))
                        is_followed = label == name
                if depth < _MOST_DEPTH and name not in left_alone and (beside := owners.beside_items(value)):
                    queue.append(((*address, f"{name}.__dict__"), beside, (), _MOST_DEPTH))
                if not is_followed and name not in left_alone:
                    self.variables[(*address, name)] = value

    def _is_to_follow(self, address: Address, owner: Any) -> bool:
        if id(owner) in self._apart or has_state_dict(owner):
            return False
        if self._kinds is None:
            return True
        identity, kind = self._kinds.get(address, (0, None))
        return identity == id(owner) or kind is owners.kind_of(owner)

    def signature(self, value: Any) -> object:
        if id(value) not in self._signatures:  # A data set often has several names.
            self._signatures[id(value)] = signature(value, self.values)
        return self._signatures[id(value)]

    def structure(self) -> dict[str, object]:
        """Return what no checkpoint has, by the words for a change of it."""
        optimizers = [each for each in self.saved.values() if hasattr(each, "param_groups")]
        groups = [] if self.library.restores_groups else [len(each.param_groups) for each in optimizers]
        modules = ((address, each) for address, each in self.owners.items() if owners.is_module(each))
        return {
            "has replaced an optimizer": list(map(id, optimizers)),
            "has added a group of parameters to an optimizer": groups,
            "has changed the model's hooks": {at: count for at, each in modules if (count := owners.count_hooks(each))},
        }

    def at(self, address: Address) -> Any:
        return next(each[address] for each in (self.variables, self.owners, self.saved) if address in each)

    def read_by_loading(self, addresses: Iterable[Address]) -> set[Address]:
        """Return those of the addresses that loading an example may read."""
        reached, read = owners.reached_from(self.library.data)
        named = {(SCRIPT + module, name) for module, name in read}
        return {each for each in addresses if each in named or id(self.owners.get(each[:-1])) in reached}


def numbered(callbacks: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Name each callback by its class, so that adding one of another class does not rename it."""
    counts: dict[str, int] = {}
    for each in callbacks:
        name = type(each).__name__
        counts[name] = counts.get(name, 0) + 1
        yield f"{name}-{counts[name]}", each


def settings_of(name: str, held: Any) -> Root:
    """Return a root for the numbers, texts and switches of a library's object, such as a config."""
    attributes = getattr(held, "__dict__", {})
    others = {key for key, each in attributes.items() if key.startswith("_") or type(each) not in SCALARS}
    return name, held if attributes else None, others


def with_inner_parts(optimizers_and_schedulers: Iterable[Any]) -> list[Any]:
    """Return them with those that they wrap or chain, which the code may know too."""
    found = [each for each in optimizers_and_schedulers if each is not None]
    for each in found:
        held = getattr(each, "__dict__", {})
        inner = (*map(held.get, ("optimizer", "_optimizer", "scheduler")), *held.get("_schedulers", ()))
        found += [one for one in inner if one is not None and all(one is not other for other in found)]
    return found


def _of_library(owner: Any) -> Collection[str]:
    """Return the attributes that the user's subclass of a library's class has from that."""
    base = library_base(owner)
    is_plain = base.__module__.partition(".")[0] in ("builtins", "torch", "torchmetrics", "argparse", "functools")
    return () if is_plain or owners.is_module(owner) else names_used_by(base)
