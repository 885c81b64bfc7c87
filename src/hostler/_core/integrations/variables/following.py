"""Finds the variables that a training has changed, and writes them into what the next attempt's set-up has made.

Examples are the patience of early stopping, a global count of steps, and a layer that has been unfrozen. A variable
is kept only if it has changed since the training began: what the set-up made, such as a folder's name or the time of
the start, belongs to the attempt.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from hostler._core.integrations import generators
from hostler._core.integrations.users_code import users_frames, users_globals
from hostler._core.integrations.variables import owners, values
from hostler._core.integrations.variables.owners import SCALARS, Address
from hostler._core.integrations.variables.pickles import Reader, TooLargeError, Writer
from hostler._core.integrations.variables.walking import SCRIPT, Kinds, Library, Root, Walk

if TYPE_CHECKING:
    from hostler._core.integrations.training import Training

_MOST_BYTES = 1 << 30  # Of one variable of the script's, which may be a cache of all its data.


class Change(NamedTuple):
    """A saved variable. Checkpoints name this class."""

    pickled: bytes
    is_in_place: bool  # The variable has the object that it had at the start, and this is its content.
    is_whole: bool = True  # Else it has those items of a dict that could be pickled.
    lacks_data: bool = False  # One of the other items is a container or an array.


class Variables:
    """Follows the variables that one training's library leads to, and those of the user's script."""

    def __init__(self, training: Training, library: Callable[[], Library]) -> None:
        self._training, self._library = training, library
        self._script: list[Root] = []
        self._kinds: Kinds | None = None
        self._identities: dict[Address, tuple[int, type]] = {}  # These two as they were at the start.
        self._signatures: dict[Address, object] = {}
        self._structure: dict[str, object] = {}
        self._restored: set[Address] = set()

    def start(self) -> None:
        """Note the values as the training begins, after the code's own hooks for that."""
        modules = users_globals()
        modules.pop("__mp_main__", None)  # Multiprocessing's second name for the script.
        self._script = [(SCRIPT + name, sys.modules[name], ()) for name in sorted(modules)]
        frames = (each for each in reversed(users_frames()) if each.f_globals.get("__name__") in modules)
        functions = [each for each in frames if each.f_locals is not each.f_globals]
        for number, frame in enumerate(functions):
            # A copy will do: a nested function assigns to these through its closure, which is followed too.
            self._script.append((f"{SCRIPT}{frame.f_code.co_name}-{number}", SimpleNamespace(**frame.f_locals), ()))
        walk = Walk(self._library(), self._script, None)
        self._identities = {address: _identity(each) for address, each in walk.variables.items()}
        self._signatures = {address: walk.signature(each) for address, each in walk.variables.items()}
        self._kinds = {address: (id(each), owners.kind_of(each)) for address, each in walk.owners.items()}
        self._structure = walk.structure()

    def changes(self) -> dict[str, Any]:
        """Return what `restore` finds in the training's progress. Tell the training if that is not enough."""
        found, unsaved = dict[Address, Change](), dict[Address, Exception]()
        if self._kinds is None:
            return {}
        walk = Walk(self._library(), self._script, self._kinds)
        for change, now in walk.structure().items():
            if now != self._structure[change]:
                self._training.cannot_resume(f"the training {change}")
        same = {at: each for at, each in walk.variables.items() if self._identities.get(at) == _identity(each)}
        mutable = {at: each for at, each in same.items() if type(each) not in (*SCALARS, tuple)}
        writer = Writer(walk.owners | walk.saved | mutable)
        for address, value in walk.variables.items():
            may_be_unchanged = (address in same or type(value) in SCALARS) and address not in self._restored
            if not may_be_unchanged or self._signatures.get(address, self) != walk.signature(value):
                try:
                    found[address] = _pickled(walk, writer, address)
                except Exception as error:
                    unsaved[address] = error
        for address in _flags_of(unsaved, walk):
            found.pop(address, None)
        deleted = [at for at in self._identities if at not in walk.variables and _is_gone(walk, at)]
        lost = self._lost(walk, unsaved, same) + [_named(at) for at, each in found.items() if each.lacks_data]
        return {"changes": found, "deleted": deleted, "unsaved": [*unsaved], "lost": lost}

    def must_make_again(self, root: str, method: Any) -> bool:
        """Tell whether a method of a root names an attribute that could not be saved, such as a progress bar."""
        unsaved = (self._training.progress or {}).get("variables", {}).get("unsaved", ())
        names = method.__code__.co_names if hasattr(method, "__code__") else ()
        return any((root, name) in unsaved for name in names)

    def _lost(self, walk: Walk, unsaved: dict[Address, Exception], same: dict[Address, Any]) -> list[str]:
        """Return the names of the unsaved variables that the code may not make again, as it does a file or a logger."""
        lost, loading = [], walk.read_by_loading(unsaved) if unsaved else set()
        for address, error in unsaved.items():
            value = walk.variables[address]
            was_of_kind = address in self._identities and self._identities[address][1] is type(value)
            if values.is_iterator(value):
                if address not in loading and not walk.library.is_stream:
                    self._training.cannot_resume(f"{_named(address)} is an iterator, whose place cannot be saved")
                    lost.append(_named(address))  # For code that itself asks for the checkpoint.
            elif isinstance(error, TooLargeError) or address in same or (was_of_kind and values.is_data(value)):
                lost.append(_named(address))
                if isinstance(error, TooLargeError) and not owners.is_module(value):
                    self._training.cannot_resume(f"{_named(address)} has over {_MOST_BYTES >> 30} GiB")
        return lost

    def restore(self, only_loading: bool = False) -> None:
        """Restore all that was saved, or only what loading an example may read."""
        training = self._training
        saved = (training.progress or {}).get("variables")
        if not saved or not any(saved.values()):
            return
        changes: dict[Address, Change] = saved["changes"]
        walk, lost = Walk(self._library(), self._script, self._kinds), list(saved["lost"])
        reader = Reader({address: each.pickled for address, each in changes.items()}, walk.at)
        wanted = walk.read_by_loading(changes) if only_loading else changes
        for address, change in changes.items():
            # Another run's script may mean other things by its names.
            is_foreign = training.is_from_other_run and address[0].startswith(SCRIPT)
            # With other workers this is the chief's progress, and each rank is to draw other numbers.
            is_chiefs = not training.has_own_progress and generators.state_of(walk.variables.get(address)) is not None
            if address in wanted and address[:-1] in walk.owners and not is_foreign and not is_chiefs:
                try:
                    _put(walk, address, change, reader.load(address))
                except Exception:  # As after an edit that has removed a class.
                    lost.append(_named(address))
                else:
                    self._restored.add(address)
        for address in () if only_loading or training.is_from_other_run else saved["deleted"]:
            if address in walk.variables:
                owners.delete(walk.owners[address[:-1]], address[-1])
        if lost and not only_loading:
            training.warn(f"these could not be restored, and are as your set-up has made them: {', '.join(lost)}")


def _pickled(walk: Walk, writer: Writer, address: Address) -> Change:
    value, most_bytes = walk.variables[address], _MOST_BYTES if address[0].startswith(SCRIPT) else math.inf
    is_in_place = writer.is_first_address(address, value)
    content = values.plain_copy(walk.values.content(value)) if is_in_place else value
    try:
        return Change(writer.dumps(content, most_bytes, is_content=is_in_place, address=address), is_in_place)
    except Exception as error:
        if isinstance(error, TooLargeError) or not is_in_place or not isinstance(value, dict):
            raise
    # Some items are resources, such as open files, which the code will make again.
    items = {key: each for key, each in content.items() if writer.can_dump((key, each))}
    lacks_data = any(values.is_data(each) for key, each in content.items() if key not in items)
    return Change(writer.dumps(items, most_bytes, is_content=True, address=address), True, False, lacks_data)


def _put(walk: Walk, address: Address, change: Change, content: Any) -> None:
    current = walk.variables.get(address)
    if not change.is_whole and current is not None:
        current.update(content)
    elif not (change.is_in_place and walk.values.refill(current, content)):
        owners.assign(walk.owners[address[:-1]], address[-1], content)
        walk.variables[address] = content


def _is_gone(walk: Walk, address: Address) -> bool:
    """Tell whether a variable that the walk no longer has is deleted, and not merely left alone."""
    owner = walk.owners.get(address[:-1])
    return owner is not None and all(name != address[-1] for name, _ in owners.variables_of(owner))


def _flags_of(unsaved: dict[Address, Exception], walk: Walk) -> list[Address]:
    """Return the switches that may say that these exist, as in `if not is_open: log = open(...); is_open = True`."""
    functions = (each for each in walk.owners.values() if type(each) is FunctionType)
    names = owners.assigned_with({each[-1] for each in unsaved}, functions) if unsaved else ()
    beside = ((*address[:-1], name) for address in unsaved for name in names)
    return [each for each in beside if type(walk.variables.get(each)) is bool]


def _identity(value: Any) -> tuple[int, type]:
    """Holding the value itself would keep alive a tensor that the training has replaced."""
    return id(value), type(value)


def _named(address: Address) -> str:
    return ".".join(address[1:] if address[0].startswith(SCRIPT) else address)
