"""Copy folders between hosts with all that a program can see in them: files, links, empty folders, modes and times."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.sync.pieces import PIECE, within

if TYPE_CHECKING:
    from hostler._core.protocol.specs import TreeEntry

Entries = dict[str, "TreeEntry"]  # By path from the top. A folder comes before its content.

_TOP = "\0"  # Stands for the top in the target of a link, since that is another path on another host.


def list_entries(top: Path, is_left_out: Callable[[str], bool] = lambda name: False) -> Entries:
    """Return what is below a folder, other than sockets, pipes and devices. Links are not followed."""
    entries: Entries = {}
    pending = [""]
    while pending:
        parent = pending.pop()
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in (parent + each for each in sorted(os.listdir(top / parent))):
                if not is_left_out(name) and (entry := entry_of(top, name)):
                    entries[name] = entry
                    pending += [f"{name}/"] if entry["kind"] == "folder" else []
    return entries


def entry_of(top: Path, name: str) -> TreeEntry | None:
    try:
        status = os.lstat(top / name)
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(top / name)
            if Path(target).is_relative_to(top):
                target = _TOP + target.removeprefix(str(top))
            return {"kind": "link", "target": target}
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return {"kind": "folder"}
    if not stat.S_ISREG(status.st_mode):
        return None
    return {"kind": "file", "size": status.st_size, "time": status.st_mtime_ns, "mode": stat.S_IMODE(status.st_mode)}


def pieces_of(entry: TreeEntry, read: Callable[[int], bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the offsets and data to give to `put`: at least one piece, and no more bytes than the entry says."""
    size = entry.get("size", 0)
    for offset in range(0, size or 1, PIECE):
        wanted = min(size - offset, PIECE)
        data = read(offset)[:wanted] if wanted else b""
        if len(data) < wanted:
            raise OSError("a file became shorter while it was copied")
        yield offset, data


def put(top: Path, name: str, entry: TreeEntry, offset: int, data: bytes) -> None:
    """Write one piece of an entry. With the last it takes the place of whatever had its name."""
    path = within(top, name)
    draft = _draft(path, entry)
    path.parent.mkdir(parents=True, exist_ok=True)
    if entry["kind"] == "folder":
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            path.mkdir(exist_ok=True)
        return
    if not offset:
        draft.unlink(missing_ok=True)
    if entry["kind"] == "link":
        draft.symlink_to(entry["target"].replace(_TOP, str(top)))
    else:
        with draft.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
            if offset + len(data) < entry["size"]:
                return
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(entry["mode"] & 0o777)
        os.utime(draft, ns=(entry["time"], entry["time"]))
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    draft.replace(path)


def discard_draft(top: Path, name: str, entry: TreeEntry) -> None:
    """Delete what `put` has written of an entry that will not be completed."""
    with suppress(OSError):
        _draft(within(top, name), entry).unlink()


def _draft(path: Path, entry: TreeEntry) -> Path:
    # The entry is part of the name, since two ranks may send different files of one name.
    import hashlib

    return path.with_name(f".{hashlib.sha256(ascii((path.name, entry)).encode()).hexdigest()[:12]}.part")


def remove(top: Path, name: str) -> None:
    """Remove a file or a link, or a folder if it is empty."""
    path = within(top, name)
    with suppress(FileNotFoundError, NotADirectoryError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            path.unlink()
        elif not os.listdir(path):
            path.rmdir()
