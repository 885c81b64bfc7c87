"""Which of today's files a rerun sees beside its snapshot.

It sees what was there when the first run began, and has not changed. So it neither resumes from that run's outputs nor
overwrites them, and imports nothing that was edited since. Only the times of files tell which is which.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hostler._core.project.snapshot import is_environment
from hostler._core.store.folder import Folder
from hostler._core.store.layout import WORKING_COPIES

_NEVER_LINKED = (WORKING_COPIES, "__pycache__")
_KEPT_BY_A_TOOL = re.compile(r"\.(git|hg|dvc|pixi)|(.*[._-])?cache", re.IGNORECASE)  # Linked whatever their times.
_MOST_ENTRIES = 10_000  # A folder with more is taken for data, and is linked whole.


class Linker:
    """Makes the links of one working copy, and notes what it leaves out."""

    def __init__(self, began: float, mentioned: Collection[str], wanted: Collection[Path], root: Path) -> None:
        """`mentioned` are the words of the code and the arguments. The `wanted` paths are linked in any case."""
        self._began, self._mentioned, self._wanted, self._root = began, mentioned, wanted, root
        self._entered: set[str] = set()
        self.left_out: list[Path] = []

    def link(self, source: Path, copy: Path, only_mentioned: bool = False) -> None:
        """Link to those of a folder's entries that the copy lacks."""
        self._entered.add(os.path.realpath(source))
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for name in sorted(os.listdir(source)):
                # The names in `/`, such as `sys`, are common words.
                is_named = f"../{name}" in self._mentioned if source == source.parent else self.is_mentioned(name)
                is_of_use = not only_mentioned or is_named or name in (".git", ".project-root")
                if is_of_use and name not in _NEVER_LINKED and not os.path.lexists(copy / name):
                    with suppress(FileNotFoundError, PermissionError):
                        self._link_entry(source / name, copy / name)

    def is_mentioned(self, name: str) -> bool:
        return name in self._mentioned or name.rpartition(".")[0] in self._mentioned

    def _link_entry(self, path: Path, copy: Path) -> None:
        if not os.path.exists(path):  # A link that leads nowhere, or in a circle.
            return
        is_new = path.stat().st_mtime > self._began
        if any(map(path.is_relative_to, self._wanted)):
            copy.symlink_to(path)
        elif path == self._root:  # Code may have an output folder of its own there, among thousands of runs.
            copy.mkdir()
            self.link(path, copy, only_mentioned=True)
        elif not path.is_dir():
            if is_new and not path.name.startswith(".env"):
                self.left_out.append(path)
            else:
                copy.symlink_to(path)
        elif os.path.realpath(path) in self._entered or _is_linked_whole(path) or not has_changed(path, self._began):
            copy.symlink_to(path)
        else:
            copy.mkdir()
            known = len(self.left_out)
            self.link(path, copy)
            if is_new and not os.listdir(copy):
                copy.rmdir()
                self.left_out[known:] = [path]


def _is_linked_whole(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        names = {entry.name for entry in islice(entries, _MOST_ENTRIES)}
    is_a_run = Folder(folder, folder.name).is_ours()
    return (
        is_a_run or is_environment(names) or len(names) == _MOST_ENTRIES or bool(_KEPT_BY_A_TOOL.fullmatch(folder.name))
    )


def has_changed(top: Path, since: float) -> bool:
    """Tell whether anything is new among a folder's first entries, nearest first."""
    folders, budget = [str(top)], _MOST_ENTRIES
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, budget):
                budget -= 1
                if entry.name not in _NEVER_LINKED:
                    if entry.stat(follow_symlinks=False).st_mtime > since:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
    return top.stat().st_mtime > since
