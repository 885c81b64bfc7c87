"""The two ends of copying files between hosts, in pieces that hold up no other message for long."""

from __future__ import annotations

import os
from pathlib import Path

PIECE = 2 * 1024 * 1024
MOST_STRAY_BYTES = 1024**3  # More than this in a working folder is likely a downloaded data set.


def list_tree(top: Path) -> dict[str, int]:
    """Return the size of each file at or below a path, by its path from there."""
    if top.is_file():
        return {".": top.stat().st_size}
    files = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
    return {str(path.relative_to(top)): path.stat().st_size for path in files if path.is_file()}


def read_piece(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(PIECE)


def within(top: Path, relative: str) -> Path:
    """Join a path that another host gave, which must not lead out."""
    if os.path.isabs(relative) or ".." in Path(relative).parts:
        raise PermissionError(f"{relative} is outside {top}")
    return top / relative
