"""Helpers for files, above all for writing them so that a reader sees the old content or the new, never a part."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

_OURS = "# Made by Hostler.\n"
DRAFT_NAME = r"\.[0-9a-f]{12}\.part"  # What `replacing` leaves behind if its process is killed.

_REFRESH_SECONDS = 1.0  # On NFS each refresh is a request, and a sweep makes one for each running trial.


@contextmanager
def replacing(path: Path, *, make_folder: bool = True) -> Iterator[Path]:
    """Write a file atomically: yield the path of a draft, which takes the file's place if the block raises nothing."""
    draft = path.with_name(f".{os.urandom(6).hex()}.part")
    if make_folder:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def replace_file(path: Path, data: bytes, *, is_private: bool = False) -> None:
    """Write these bytes atomically. The folder must exist, so that a late write cannot bring back a removed run."""
    with replacing(path, make_folder=False) as draft:
        if is_private:
            draft.touch(0o600)
        draft.write_bytes(data)


def make_root(root: Path) -> None:
    """Make the folder that holds runs. One that we make is ignored by git, and one of the user's is left as it is."""
    if not root.is_dir():
        root.mkdir(parents=True, exist_ok=True)
        ignore_in_git(root)


def ignore_in_git(folder: Path, pattern: str = "*") -> None:
    (folder / ".gitignore").write_text(f"{_OURS}{pattern}\n")


def is_ignored_by_us(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / ".gitignore").read_bytes() == f"{_OURS}*\n".encode()
    return False


def size_of(path: Path) -> int:
    """Return a file's size, or 0 if it is missing."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def sync(path: Path | str) -> None:
    """Put a file's content, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(top: Path) -> None:
    for folder, _, names in os.walk(top):
        for name in names:
            path = os.path.join(folder, name)
            if os.path.isfile(path):
                sync(path)
        sync(folder)


def link_or_copy(file: Path | str, new: Path | str, copy: Callable[..., object] = shutil.copy2) -> None:
    """Make a hard link, or a copy where the file system allows none."""
    try:
        os.link(file, new)
    except OSError:
        copy(file, new)


def link_tree(source: Path, copy: Path) -> None:
    """Copy a folder as hard links, where the file system has them."""
    shutil.copytree(source, copy, copy_function=partial(link_or_copy, copy=shutil.copyfile), dirs_exist_ok=True)


def shown_path(path: Path | str) -> str:
    """Return the path from the working folder, if it lies within that."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def shown_size(size: int) -> str:
    power = min(max(len(str(size)) - 1, 0) // 3, 4)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


class RequestFile:
    """Notices the file promptly, also one that another machine has written over NFS.

    An NFS client remembers that a name was absent until it sees the folder change, which by default takes up to a
    minute. Opening the folder makes it ask the server.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._next_refresh = path, 0.0

    def exists(self) -> bool:
        if time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
            with suppress(OSError):
                os.close(os.open(self._path.parent, os.O_RDONLY | os.O_DIRECTORY))
        return self._path.exists()
