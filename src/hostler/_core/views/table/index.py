"""A cache of the rows of runs that have ended, in `.index/` of the root. It can be deleted at any time.

An entry counts only while the sizes and times of its run's files are the same. Each cache file is replaced atomically,
and needs no lock, so readers on several NFS clients cannot spoil it.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from hostler._core.protocol.events import EndStatus
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder, read_tags
from hostler._core.store.layout import INDEX
from hostler._core.views.table.rows import DAMAGE, Row, read_row

_VERSION = 3  # Raise it whenever `read_row` would give another row for the same folder.
_FEWEST_ROWS = 20  # Fewer are read quickly enough.
_ENDED = get_args(EndStatus)
_NOT_CACHED = ("name", "path", "tags", "is_superseded")

_Entry = list[Any]  # A stamp, and a row's fields.


def rows_within(root: Path, parent: Folder | None = None) -> list[Row]:
    """Return the rows of the runs in the root, or of those in a sweep or a model, by name."""
    top, prefix = (str(parent.path), f"{parent.name}/") if parent else (os.path.abspath(root), "")
    file = root / INDEX / (f"{parent.path.name}.json" if parent else ".json")
    cached, kept, rows = _load(file, top), {}, []
    for name in _names_in(top):
        path = f"{top}/{name}"
        # It is taken first, so that a change during the reading makes the entry stale.
        if (stamp := _stamp(path)) is None:
            continue
        try:
            old_stamp, fields = cached[name]
            row = Row(prefix + name, path, tags=read_tags(path), **fields) if old_stamp == stamp else None
        except (KeyError, ValueError, TypeError):
            row = None
        if row is None:
            row = read_row(_refreshed(Folder(Path(path), prefix + name)))
            fields = {key: value for key, value in vars(row).items() if key not in _NOT_CACHED}
        if row.status in _ENDED and row.kind not in ("model", "unreadable"):
            kept[name] = [stamp, fields]
        rows.append(row)
    is_same = len(kept) == len(cached) and all(cached.get(name) == entry for name, entry in kept.items())
    if not is_same and (len(kept) >= _FEWEST_ROWS or cached or any(row.kind == "sweep" for row in rows)):
        with suppress(OSError):  # The root may be read-only, or another user's.
            file.parent.mkdir(exist_ok=True)
            replace_file(file, json.dumps({"version": _VERSION, "top": top, "rows": kept}).encode())
    return rows


def forget_rows_within(root: Path, parent: Folder) -> None:
    with suppress(OSError):
        (root / INDEX / f"{parent.path.name}.json").unlink()


def _names_in(top: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(top) if not name.startswith("."))
    except OSError:
        return []


def _stamp(path: str) -> list[int] | None:
    """Return what changes whenever a run's row does, or None if the folder is no run."""
    stamp: list[int] = []
    with suppress(OSError):
        for name in ("run.json", "events.jsonl"):
            status = os.stat(f"{path}/{name}")
            stamp += [status.st_size, status.st_mtime_ns]
    return stamp or None


def _load(file: Path, top: str) -> dict[str, _Entry]:
    with suppress(*DAMAGE, RecursionError):
        index = json.loads(file.read_bytes())
        if index["version"] == _VERSION and index["top"] == top:  # Rows hold paths, which move with the project.
            return dict(index["rows"])
    return {}


def _refreshed(folder: Folder) -> Folder:
    """Bring a queued run up to date. That writes in its folder, so another tool's is left alone."""
    if folder.name.count("/") == 0 and (folder.submission_file.exists() or not folder.events.exists()):
        from hostler._core.follow.polling import refresh

        with suppress(*DAMAGE):
            if folder.is_ours() and (problem := refresh(folder)):
                print(f"hostler: warning: {folder.name} may be out of date: {problem}", file=sys.stderr)
    return folder
