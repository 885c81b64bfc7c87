"""The folder that a rerun works in: a snapshot's files, among links to what lay beside them.

Each file's whole path is repeated within it, so `../data` and a package outside the project are found as they were.
Since the code is really there, shell scripts and subprocesses read the snapshot too.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.store.files import ignore_in_git
from hostler._core.store.layout import WORKING_COPIES

if TYPE_CHECKING:
    from hostler._core.rerun.linking import Linker


@dataclass(frozen=True)
class WorkingCopy:
    path: Path

    @classmethod
    def create(cls, parent: Path) -> WorkingCopy:
        (parent / WORKING_COPIES).mkdir(exist_ok=True)
        ignore_in_git(parent / WORKING_COPIES)
        copy = cls(parent / WORKING_COPIES / os.urandom(4).hex())
        copy.path.mkdir()
        return copy

    @classmethod
    def around(cls, path: Path | str) -> WorkingCopy | None:
        """Return the working copy that a path lies in."""
        places = (Path(path), *Path(path).parents)
        return next((cls(each) for each in places if each.parent.name == WORKING_COPIES), None)

    def copy_of(self, original: Path | str) -> Path:
        return self.path / Path(original).relative_to("/")

    def fill(self, files: Mapping[Path, Path], top: Path, cwd: Path, project: Path, linker: Linker) -> None:
        """Copy the files, each by where it was, and link to what is beside them. `project` is where `top` is now."""
        folders = {top, cwd, *(folder for path in (*files, top, cwd) for folder in path.parents)}
        for folder in folders:
            self.copy_of(folder).mkdir(parents=True, exist_ok=True)
        for original, stored in files.items():
            shutil.copy(stored, self.copy_of(original))
        for folder in sorted(folders):
            if folder.is_relative_to(top):
                linker.link(project / folder.relative_to(top), self.copy_of(folder))
            else:
                is_above = folder != cwd and (top.is_relative_to(folder) or cwd.is_relative_to(folder))
                linker.link(folder, self.copy_of(folder), only_mentioned=is_above)

    def remove(self) -> None:
        """Delete it, with what the code wrote there. Links are not followed."""
        shutil.rmtree(self.path, ignore_errors=True)


def original_of(path: Path | str) -> Path:
    """Return the path that one within a working copy stands for, or else the path itself."""
    copy = WorkingCopy.around(path)
    return Path("/", Path(path).relative_to(copy.path)) if copy else Path(path)


def with_original_paths(text: str, cwd: str) -> str:
    """Return an argument of a job that works in `cwd`, with the paths that those of its working copy stand for."""
    copy = WorkingCopy.around(cwd) if WORKING_COPIES in cwd else None
    return text.replace(str(copy.path), "") if copy else text
