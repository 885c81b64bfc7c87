"""A snapshot, as a run reads it: in place of each of the project's files that the user has edited since."""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.files.paths import database_of, is_database, is_lock
from hostler._core.files.record import RootWrites
from hostler._core.project.opening import opened
from hostler._core.project.paths import is_same, is_within, name_in_copy, name_of, path_of, suffix_of, with_parents
from hostler._core.store.layout import FILE_RECORDS, OUTSIDE_CODE

if TYPE_CHECKING:
    from hostler._core.project.snapshot import Manifest
    from hostler._core.protocol.specs import ConstantsSpec, FilesSpec

_SCRUBBED = ("/hostler.toml", "/pyproject.toml")  # Their copies may lack secrets.
_MOST_ADDED_BYTES = 1024 * 1024  # A larger file would not have been in the snapshot, and is data.
_MOST_LOCK_BYTES = 100  # Enough for a process id and a host. A larger file, such as `uv.lock`, lists packages.
# Whatever writes one of these is Python, or a library that the hooks know.
_SEEN_WHEN_WRITTEN = (".npy", ".npz", ".pkl", ".pickle", ".pt", ".pth", ".safetensors", ".h5", ".gz", ".zip")


class FrozenFiles:
    """Says which paths are to be read from the snapshot. A file that is as it was is read in its place."""

    def __init__(self, spec: FilesSpec) -> None:
        self._spec, self._top, self._snapshot = spec, spec["top"], spec["snapshot"]
        self.writes = RootWrites(spec["root"], spec["writes_before"])
        self._listings: dict[str, dict[str, str]] = {}
        self._compared: dict[str, tuple[object, bool]] = {}

    @cached_property
    def manifest(self) -> Manifest:
        from hostler._core.project.snapshot import Manifest

        return Manifest.read(Path(self._snapshot))

    def names_in(self, folder: str) -> dict[str, str]:
        """Return what the snapshot has in a folder: the path of each copy, by name."""
        if folder not in self._listings:
            self._listings[folder] = self._list(folder, self._top)
            # On another host, or after a move, the code may still name a file by the path that it had.
            if (origin := self._spec["origin"]) != self._top and not is_within(folder, self._top):
                if not (is_within(folder, origin) and os.path.lexists(origin)):
                    self._listings[folder] = self._list(folder, origin) | self._listings[folder]
                if is_within(origin, folder or "/") and origin != folder and not os.path.lexists(origin):
                    self._listings[folder].setdefault(name_of(origin, folder or "/").partition("/")[0], self._snapshot)
            if (constants := self._spec["constants"]) and os.path.dirname(constants["path"]) == folder:
                name = os.path.basename(constants["path"])
                self._listings[folder][name] = self._with_constants(self._listings[folder].get(name), constants)
        return self._listings[folder]

    def _with_constants(self, frozen: str | None, constants: ConstantsSpec) -> str:
        """Return the run's own copy of a script, having made it. To every reader it is the snapshot's."""
        from hostler._core.project.constants import with_constants
        from hostler._core.store.files import replace_file

        source = Path(frozen or constants["path"])
        copy = Path(self._spec["run_dir"], FILE_RECORDS, "constants", source.name)
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            replace_file(copy, with_constants(source, constants["values"], constants["texts"]), is_private=True)
            copy.chmod(source.stat().st_mode & 0o700)
        return str(copy)

    def _list(self, folder: str, top: str) -> dict[str, str]:
        copy = f"{self._snapshot}/{name_in_copy(folder or '/', top)}".rstrip("/")
        if copy == folder or not os.path.isdir(copy) or os.path.realpath(copy) != copy:
            return {}
        names = [name for name in os.listdir(copy) if name not in (OUTSIDE_CODE, "__pycache__")]
        if not self._spec["is_at_home"] and not is_within(folder, self._top):  # What the host has is the host's.
            hosts = [path for path in self._spec["named"] if os.path.lexists(path)]
            names = [name for name in names if not any(is_within(f"{folder}/{name}", each) for each in hosts)]
        return {name: f"{copy}/{name}" for name in names if not self._is_shared(f"{folder}/{name}", f"{copy}/{name}")}

    def _is_shared(self, path: str, copy: str) -> bool:
        """A database or a lock is used in its place. The snapshot's copy is only for a host that lacks it."""
        path = database_of(path) or path
        is_shared = is_database(path) or (
            is_lock(copy) and os.path.isfile(copy) and os.path.getsize(copy) <= _MOST_LOCK_BYTES
        )
        return is_shared and (self._spec["is_at_home"] or os.path.lexists(path))

    def copy_of(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        return self.names_in(folder).get(name)

    def replacement_for(self, path: str) -> str | None:
        """Return the copy to read, if the snapshot has the path and the user has changed or deleted it."""
        if (copy := self.copy_of(path)) is None or not self.differs(path, copy):
            return None
        if self._spec["mode"] == "rerun":
            return copy
        # An empty file without a suffix, such as `PAUSE`, is a signal to the run, and so is its removal.
        is_a_signal = not (suffix_of(os.path.basename(path)) or os.lstat(copy).st_size or os.path.isdir(copy))
        return copy if not is_a_signal and self.is_users_change(path) else None

    def equal_copy_of(self, path: str) -> str | None:
        """Return the copy of a file that is as it was, and that no run has written since."""
        if (copy := self.copy_of(path)) is None or path.endswith(_SCRUBBED) or not os.path.isfile(copy):
            return None
        return None if self.differs(path, copy) or self.writes.has_added(path) else copy

    def differs(self, path: str, copy: str) -> bool:
        try:
            status = os.lstat(path)
        except OSError:
            return True
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        if self._compared.get(path, (None,))[0] != stamp or status.st_ctime > self._spec["began"] - 1:
            is_folder = os.path.isdir(copy) and not os.path.islink(copy)
            is_kept = os.path.isdir(path) if is_folder else is_same(path, copy) or _lacks_only_secrets(path, copy)
            self._compared[path] = stamp, not is_kept
        return self._compared[path][1]

    def is_users_change(self, path: str) -> bool:
        return path not in self.writes and not is_unseen_output(path, self._spec["began"])

    def added_among(self, folder: str, names: Collection[str]) -> list[str]:
        """Return the files that the user has put beside others of their suffix since, and that a listing leaves out."""
        frozen = self.names_in(folder)
        if not (frozen and self._spec["taken"] and (new := [name for name in names if name not in frozen])):
            return []
        suffixes = set(map(suffix_of, frozen)) - {""}
        paths = [f"{folder}/{name}" for name in new if suffix_of(name) in suffixes]
        if not paths or not is_within(folder, self._top) or f"{name_of(folder, self._top)}/" in self._left_out:
            return []
        return [
            os.path.basename(path)
            for path in paths
            if name_of(path, self._top) not in self._left_out
            and os.path.isfile(path)
            and os.path.getsize(path) <= _MOST_ADDED_BYTES
            and self.is_users_change(path)
        ]

    @cached_property
    def _left_out(self) -> set[str]:
        return set(self.manifest.left_out)

    def problem_with(self, path: str) -> str | None:
        """Say why a path that is new or missing may not be read, if the snapshot should have had it."""
        name = name_of(path, self._top)
        if self._spec["has_limits"] and (stamp := self.manifest.over_limit.get(name)) and self.is_users_change(path):
            status = os.lstat(path) if os.path.lexists(path) else None
            if not status or stamp != [status.st_size, status.st_mtime_ns]:
                return (
                    f"{name} has changed or is missing, and the project was too large to take all of it: add what the "
                    "run does not need to .gitignore, name the file with --include, or in a cloud give --artifacts"
                )
        if lacking := self.lacking(path, self._spec["too_large"]):
            return (
                f"{name_of(lacking, self._top)} was not sent to this host, which gets up to 16 MiB of each path that a "
                "command for it names: put it on the host and give its absolute path, or send it with --include"
            )
        return None

    def lacking(self, path: str, names: Collection[str]) -> str | None:
        """Return the one of these named paths that a path lies in, unless the host has it by itself."""
        absent = {path_of(name, top) for name in names for top in (self._top, self._spec["origin"])}
        found = next((each for each in with_parents(path) if each in absent), None)
        return found if found and (is_within(found, self._top) or not os.path.lexists(found)) else None

    def add_module(self, path: str) -> None:
        """Freeze a module of the user's that nothing had shown the code to import."""
        if self._snapshot != self._top:
            from hostler._core.project.snapshot import add_file

            add_file(path, self._top, Path(self._snapshot), is_private=is_within(path, self._top))
            self._listings.clear()


def is_unseen_output(path: str, began: float) -> bool:
    """Tell whether a file is likely to have been written by native code of an attempt: it is new, and is no text."""
    try:
        if path.endswith(_SEEN_WHEN_WRITTEN) or os.stat(path).st_mtime < began or not os.path.isfile(path):
            return False
        with opened(path) as file:
            return b"\0" in file.read(8192)
    except OSError:
        return False


def _lacks_only_secrets(path: str, copy: str) -> bool:
    if not path.endswith(_SCRUBBED) or not os.path.isfile(path):
        return False
    from hostler._core.project.snapshot import content_to_keep

    with open(copy, "rb") as file:
        return file.read() == content_to_keep(path)
