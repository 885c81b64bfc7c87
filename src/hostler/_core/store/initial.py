"""The checkpoints that `--init-from` gives a run or a sweep to start from.

They are put in its own folder when that is made, so the other run may go on, or be deleted. A state is hard-linked. The
others are copied, since code may write to them.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

from hostler._core.errors import UsageError
from hostler._core.store.checkpoints import Checkpoint, Checkpoints, Kind
from hostler._core.store.files import link_tree, shown_path, sync_tree
from hostler._core.store.folder import Folder, find_in_any_root
from hostler._core.store.layout import EXPERIMENT_PROGRESS
from hostler._core.store.state import read_state

# Returns where a run has what its code knew by a path. A trial may have it in a place of its own.
Locate = Callable[[Folder, str], str]

_KINDS: tuple[Kind, ...] = ("state", "folder")


class _WithProgress(TypedDict, total=False):
    lacks: str  # Why a training that went on from it would not end as an unbroken one.
    progress: LibraryCheckpoint  # For one that the code has saved: our folder with what the library does not save.


class LibraryCheckpoint(_WithProgress):
    """A checkpoint of Trainer, Lightning or Keras that all ranks were seen to complete, as a run's events hold it."""

    path: str  # From the run folder if it is within it, since that may move.
    step: int
    fingerprint: str
    note: str  # What `--init-from` needs, and the library's own format lacks.


@dataclass(frozen=True)
class InitialCheckpoints:
    """What one `--init-from` names: at most a state, a folder, and a library's checkpoint."""

    checkpoints: list[Checkpoint]
    library: tuple[str, LibraryCheckpoint] | None = None  # With the library's name. Its path is absolute.

    def copy_into(self, folder: Folder) -> None:
        initial = folder.checkpoints.initial
        initial.path.mkdir(parents=True)
        for checkpoint in self.checkpoints:
            with initial.writing(cast("Kind", checkpoint.kind), checkpoint.step) as draft:
                if checkpoint.kind == "state":
                    link_tree(checkpoint.path, draft)
                else:
                    shutil.copytree(checkpoint.path, draft, symlinks=True, dirs_exist_ok=True)
                checkpoint.path.stat()  # Rotation renames before it deletes, so this shows that all files were there.
        if self.library:
            name, saved = self.library
            shutil.copytree(saved["path"], initial.path / name)
            (initial.path / f"{name}.json").write_text(json.dumps(saved))
            sync_tree(initial.path)


def is_of_an_experiment(root: Path, source: str) -> bool:
    """Tell whether an `--init-from` names an Experiment's model or checkpoint, which its action finds by itself."""
    name = source.partition(":")[0]
    return any(
        (path / EXPERIMENT_PROGRESS).is_file() or _has_experiments_checkpoints(path) or _is_in_a_model(path)
        for path in (root / name, Path(name), Path(source))
    )


def find_initial(root: Path, source: str, locate: Locate) -> InitialCheckpoints:
    """Return what an `--init-from` names: NAME, NAME:best, NAME:STEP, or the path of one checkpoint."""
    path = Path(os.path.abspath(source))
    store = Checkpoints(path.parent)
    if path.is_dir() and (named := [each for each in store.committed() if each.path == path]):
        return InitialCheckpoints([_checked(store, named[0])])
    if path.name == "best" and (best := Checkpoints(path).latest_intact()):
        return InitialCheckpoints([best])
    name, _, which = source.partition(":")
    try:
        folder = find_in_any_root(root, name)
    except UsageError as error:
        raise UsageError(f"--init-from: {error}") from None
    if folder.record()["kind"] == "sweep":
        raise UsageError(f"--init-from: {name} is a sweep; name one of its trials, such as {name}/0000")
    recent, libraries = folder.checkpoints, _library_checkpoints(folder, locate)
    if which in ("", "latest"):
        found = [each for kind in _KINDS if (each := recent.latest_intact(kind))]
    elif which == "best":
        found, libraries = [each for kind in _KINDS if (each := recent.best.latest_intact(kind))], []
    else:
        stores = (recent.best, recent)
        by_kind = {one.kind: (store, one) for store in stores for one in store.committed() if str(one.step) == which}
        found = [_checked(store, one) for store, one in by_kind.values()]
        libraries = [each for each in libraries if str(each[1]["step"]) == which]
    if len(libraries) > 1:
        raise UsageError(f"--init-from: {name} has trained several models; give your code the path of the one to use")
    if not found and not libraries:
        raise UsageError(f"--init-from: {_what_it_has(folder, name, which, locate)}")
    return InitialCheckpoints(found, libraries[0] if libraries else None)


def has_checkpoint(folder: Folder, locate: Locate) -> bool:
    """Tell whether `--init-from` would find something in a run, without reading it."""
    try:
        return bool(folder.checkpoints.latest() or _library_checkpoints(folder, locate))
    except UsageError:
        return False


def read_library_checkpoint(initial: Checkpoints, library: str) -> LibraryCheckpoint:
    """Return what `copy_into` has kept of a library's checkpoint. The caller must have both its files."""
    saved: LibraryCheckpoint = json.loads((initial.path / f"{library}.json").read_bytes())
    saved.pop("progress", None)  # It stays with the other run.
    return {**saved, "path": str(initial.path / library)}


def _checked(store: Checkpoints, checkpoint: Checkpoint) -> Checkpoint:
    if damage := store.damage(checkpoint.path):
        raise UsageError(f"--init-from: {checkpoint.path} is damaged ({damage}); name another")
    return checkpoint


def _library_checkpoints(folder: Folder, locate: Locate) -> list[tuple[str, LibraryCheckpoint]]:
    found: list[tuple[str, LibraryCheckpoint]] = []
    states: dict[str, Any] = read_state(folder).integration_states
    for key, state in states.items():
        if saved := isinstance(state, dict) and (state.get("last") or state.get("checkpoint")):
            if not (path := Path(locate(folder, str(folder.path / saved["path"])))).is_dir():
                raise UsageError(f"--init-from: {folder.name} saved in {shown_path(path)}, which is gone; put it back")
            found.append((key.partition("-")[0], cast("LibraryCheckpoint", {**saved, "path": str(path)})))
    return found


def _what_it_has(folder: Folder, name: str, which: str, locate: Locate) -> str:
    saved = folder.checkpoints.committed() + folder.checkpoints.best.committed()
    steps = {each.step for each in saved} | {each["step"] for _, each in _library_checkpoints(folder, locate)}
    if not steps:
        return f"{name} has no checkpoint; name a run that has saved one"
    if which == "best":
        return f"{name} has no best checkpoint; hostler.checkpoint(state, step, best=True) keeps one"
    known = ", ".join(map(str, sorted(step for step in steps if step is not None)))
    return f'{name} has no checkpoint "{which}"; ' + (
        f"it has those of steps {known}" if known else f"give just {name}"
    )


def _has_experiments_checkpoints(path: Path) -> bool:
    latest = Checkpoints(path / "checkpoints").latest("folder") if path.is_dir() else None
    return latest is not None and (latest.path / EXPERIMENT_PROGRESS).is_file()


def _is_in_a_model(path: Path) -> bool:
    """Tell whether this is a model's folder, or that of one of its actions."""
    folders = (Folder(each, each.name) for each in (path, path.parent))
    return any(folder.exists() and folder.is_ours() and folder.record()["kind"] == "model" for folder in folders)
