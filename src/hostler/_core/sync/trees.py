"""Copy folders between machines with all that a program can see in them: files, links, empty folders, modes and times.

Every copy lists its source with `list_entries`, and makes its entries with `write` or `put`. What carries the bytes
differs: an agent's connection, that of `--via`, a bucket, or a container's log.
"""

from __future__ import annotations

import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hostler._core.store.files import replacing

PIECE = 2 * 1024 * 1024  # A larger one would hold up other messages.

_TOP = "\0"  # Stands for the top in the target of a link, since that is another path on another host.


class Entry(NamedTuple):
    """A file, a link or a folder. It differs from before if that has been changed. In JSON it is a list."""

    size: int = 0
    time: int = 0  # Of a file's last change, in nanoseconds.
    mode: int = stat.S_IFREG | 0o644  # With its kind. The indexes of format 1 have only the two fields above.
    target: str = ""  # A link's.

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


Entries = dict[str, Entry]  # By path from the top. A folder comes before its content.


def read_entries(data: Mapping[str, Sequence[Any]]) -> Entries:
    """Return the entries that JSON has carried."""
    return {name: Entry(*fields) for name, fields in data.items()}


def list_entries(top: Path, is_left_out: Callable[[str], bool] = lambda name: False, first: str = "") -> Entries:
    """Return what is below a folder, other than sockets, pipes and devices. Links are not followed.

    In each folder, the file named `first` is measured before the others.
    """
    entries: Entries = {}
    pending = [""]
    while pending:
        parent = pending.pop()
        with suppress(FileNotFoundError, NotADirectoryError):
            for own in sorted(os.listdir(top / parent), key=lambda own: (own != first, own)):
                if not is_left_out(name := parent + own) and (entry := entry_of(top, name)):
                    entries[name] = entry
                    if entry.is_folder:
                        pending.append(f"{name}/")
    return entries


def file_sizes(top: Path) -> dict[str, int]:
    return {name: entry.size for name, entry in list_entries(top).items() if entry.is_file}


def entry_of(top: Path, name: str) -> Entry | None:
    path = os.path.join(top, name.rstrip("/"))
    try:
        status = os.lstat(top if name == "." else path)
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(path)
            if Path(target).is_relative_to(top):
                target = _TOP + target.removeprefix(str(top))
            return Entry(mode=stat.S_IFLNK, target=target)
    except (FileNotFoundError, NotADirectoryError):
        return None
    mode = stat.S_IFMT(status.st_mode) | status.st_mode & 0o777
    if stat.S_ISDIR(mode):
        return Entry(mode=mode)
    return Entry(status.st_size, status.st_mtime_ns, mode) if stat.S_ISREG(mode) else None


def within(top: Path, relative: str) -> Path:
    """Join a path that another host gave, which must not lead out."""
    if os.path.isabs(relative) or ".." in Path(relative).parts:
        raise PermissionError(f"{relative} is outside {top}")
    return top / relative


def read_piece(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(PIECE)


def pieces_of(entry: Entry, read: Callable[[int], bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the offsets and data to give to `put`: at least one piece, and no more bytes than the entry says."""
    for offset in range(0, entry.size or 1, PIECE):
        wanted = min(entry.size - offset, PIECE)
        data = read(offset)[:wanted] if wanted else b""
        if len(data) < wanted:
            raise OSError("a file became shorter while it was copied")
        yield offset, data


def write(path: Path, entry: Entry, pieces: Iterable[bytes | memoryview], top: Path) -> None:
    """Make an entry, completely or not at all, in place of whatever had its name. `top` is what links count from."""
    if entry.is_folder:
        if path.is_symlink() or not path.is_dir():
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
            path.mkdir(parents=True, exist_ok=True)
        # Its owner must be able to write its content. A site's setgid bit stays.
        if (wanted := (had := stat.S_IMODE(path.stat().st_mode)) & ~0o777 | entry.mode & 0o777 | 0o700) != had:
            path.chmod(wanted)
        return
    with replacing(path) as draft:
        if entry.is_file:
            with open(draft, "wb", opener=_open_private) as file:
                file.writelines(pieces)
        else:
            draft.symlink_to(entry.target.replace(_TOP, str(top)))
        _finish(draft, path, entry)


def put(top: Path, name: str, entry: Entry, offset: int, data: bytes, *, syncs: bool = True) -> None:
    """Like `write`, for an entry whose pieces come one by one. With `syncs`, a file is on the disk when it appears."""
    path = within(top, name)
    if not entry.is_file:
        write(path, entry, (), top)
        return
    draft = _draft(path, entry)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not offset:
        draft.unlink(missing_ok=True)
    with open(draft, "r+b" if offset else "wb", opener=_open_private) as file:
        file.seek(offset)
        file.write(data)
        if offset + len(data) < entry.size:
            return
        if syncs:
            file.flush()
            os.fsync(file.fileno())
    _finish(draft, path, entry)
    draft.replace(path)


def append(path: Path, data: bytes) -> None:
    """Add a piece to a file that is about to be synced. The disk begins on it at once, so that the sync is short."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)
        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def set_mode_and_time(path: Path, entry: Entry) -> None:
    path.chmod(entry.mode & 0o777)
    os.utime(path, ns=(entry.time, entry.time))


def discard_draft(top: Path, name: str, entry: Entry) -> None:
    """Delete what `put` has written of an entry that will not be completed."""
    with suppress(OSError):
        _draft(within(top, name), entry).unlink()


def remove(top: Path, name: str, copied: Entry | None = None) -> bool:
    """Remove a file or a link, or a folder if it is empty. Return False if it has been left alone.

    With `copied`, only that very entry goes: one that has been changed since is the only copy of its content.
    """
    path = within(top, name)
    # If one of its folders has become a link, the name now leads to another file.
    if any((top / folder).is_symlink() for folder in Path(name).parents[:-1]):
        return False
    if (entry := entry_of(top, name)) and copied and entry != copied and not (entry.is_folder and copied.is_folder):
        return False
    with suppress(FileNotFoundError, NotADirectoryError):
        if not (entry and entry.is_folder):
            path.unlink()
        elif not os.listdir(path):
            path.rmdir()
    return True


def _finish(draft: Path, path: Path, entry: Entry) -> None:
    """Get a complete draft ready to take the path's place."""
    if entry.is_file:
        set_mode_and_time(draft, entry)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _draft(path: Path, entry: Entry) -> Path:
    # The entry is part of the name, since two ranks may send different files of one name.
    import hashlib

    return path.with_name(f".{hashlib.sha256(ascii((path.name, entry)).encode()).hexdigest()[:12]}.part")
