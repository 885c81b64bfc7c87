"""The checkpoints that the code itself has a library save: whose they are, and moving them out of another's way.

A training that starts over would overwrite them, and a Trainer would delete the further ones as its oldest.
"""

from __future__ import annotations

import fnmatch
import glob
import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from hostler._core.files.paths import original_of
from hostler._core.integrations.digests import digest

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

_PREFIX, _EARLIER = "saves-", "earlier-checkpoints"

_taken: dict[str, str] = {}  # The training of this process that has last saved under each pattern.


def pattern_in(folder: str | os.PathLike[str], names: str) -> str:
    return f"{glob.escape(full_path(folder))}/{names}"


def full_path(path: str | os.PathLike[str]) -> str:
    return str(path).rstrip("/") if "://" in str(path) else original_of(os.path.abspath(path))


def earlier_owner(runtime: ManagedRuntime, path: str) -> str | None:
    """Return the training of an earlier attempt that saved to this place, unless one of this process has since."""
    for pattern, owner in _earlier_owners(runtime).items():
        if pattern not in _taken and fnmatch.fnmatchcase(full_path(path), pattern):
            return owner
    return None


def take(runtime: ManagedRuntime, patterns: Sequence[str], key: str, spared: Collection[str] = ()) -> list[str]:
    """Make these the places of one training's checkpoints. Return the folders to which others' have been moved.

    Its own that were moved away for another training come back.
    """
    earlier, moved_to = _earlier_owners(runtime), []
    for pattern in patterns:
        owner = _taken.get(pattern) or earlier.get(pattern)
        folder, names = os.path.split(pattern)
        returning = glob.glob(f"{folder}/{_EARLIER}/{key}/{names}")
        # Two trainings of one attempt overwrite each other's, as they would without Hostler.
        if owner and owner != key and (returning or pattern not in _taken):
            moved_to += [set_aside(each, owner) for each in glob.glob(pattern) if each not in spared]
        for each in returning:
            above, name = os.path.split(each)
            if not os.path.lexists(place := f"{os.path.dirname(os.path.dirname(above))}/{name}"):
                os.rename(each, place)
        if owner != key:
            note_place(runtime, pattern, key)
    return sorted(set(moved_to))


def note_place(runtime: ManagedRuntime, pattern: str, key: str) -> None:
    runtime.keep_state(_PREFIX + digest(pattern), {"pattern": pattern, "owner": key})


def note_taken(patterns: Sequence[str], key: str) -> None:
    """Call this in every rank, after the chief's `take`."""
    _taken.update(dict.fromkeys(patterns, key))


def set_aside(path: str, label: str) -> str:
    """Move a checkpoint to a folder beside it, where no library looks, and return that."""
    above, name = os.path.split(path)
    folder, number = f"{above}/{_EARLIER}/{label}", 1
    while os.path.lexists(f"{folder}/{name}"):
        number += 1
        folder = f"{above}/{_EARLIER}/{label}.{number}"
    os.makedirs(folder, exist_ok=True)
    os.rename(path, f"{folder}/{name}")
    return folder


def _earlier_owners(runtime: ManagedRuntime) -> dict[str, str]:
    states = runtime.earlier_states()
    # Format 1 has no such entries, but it has each training's last checkpoint.
    found = {
        pattern_in(os.path.dirname(saved["path"]), "checkpoint-*"): key
        for key, state in states.items()
        if isinstance(state, dict) and (saved := state.get("checkpoint")) and os.path.isabs(saved["path"])
    }
    return found | {state["pattern"]: state["owner"] for key, state in states.items() if key.startswith(_PREFIX)}
