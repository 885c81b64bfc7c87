"""Where a run's folder was when its files were written, and what their paths stand for now that it is elsewhere.

A record's `place` has the folder's path and inode, and the moves that it has been through. Paths are stored whole,
and not from the project's folder: arguments, variables and libraries' states hold them within other text.
"""

from __future__ import annotations

import filecmp
import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, TypedDict

from hostler._core.job.secrets import with_line_changed
from hostler._core.store.layout import OLD_RERUNS

# Keys of a record that are no paths of this machine, or are paths as they were.
_UNMOVED = ("place", "moves", "python", "artifacts")
_DEEPEST_ROOT = 3  # In a record without a place: how far below the project's folder its root is looked for.


class Mark(TypedDict):
    """What tells a folder from a copy of it."""

    path: str
    inode: int
    device: int


class Move(TypedDict):
    until: float  # What was written before this time has the old paths.
    paths: dict[str, str]  # Each folder's new path, by its old one.


def mark_of(folder: Path) -> Mark:
    status = folder.stat()
    return {"path": os.path.realpath(folder), "inode": status.st_ino, "device": status.st_dev}


def is_copy_of(mark: Mark, folder: Path) -> bool:
    """Tell whether a folder is a copy of the marked one, and not that one itself, moved or not."""
    now = mark_of(folder)
    if now["path"] == mark["path"] or now["inode"] == mark["inode"]:
        return False
    # Within one file system a move keeps the inode. Between two, it leaves nothing behind.
    return now["device"] == mark["device"] or os.path.exists(mark["path"])


def is_copy(record: Mapping[str, Any], folder: Path) -> bool:
    """Tell whether a run's folder is a copy of the one that its record was written in."""
    if "place" in record:
        return is_copy_of(record["place"], folder)
    return _is_twin(_earlier_path(record, folder), record, folder)


def moves_of(record: Mapping[str, Any], folder: Path) -> tuple[list[Move], list[Move]]:
    """Return the moves before the record was written, and the one since, if there is one."""
    place = record.get("place", {})
    if place.get("path") == str(folder):  # The usual case.
        return place.get("moves", []), []
    old, new = Path(place.get("path") or _earlier_path(record, folder)), folder.resolve()
    paths = _new_paths(record, old, new) if old != new else {}
    return place.get("moves", []), [{"until": time.time(), "paths": paths}] if paths else []


def moved(value: Any, moves: Iterable[Move], since: float = 0) -> Any:
    """Return a value that was written at the time `since` with the paths of today."""
    for move in moves:
        if move["until"] > since:
            folders = "|".join(map(re.escape, sorted(move["paths"], key=len, reverse=True)))
            pattern = re.compile(rf"""(?<![\w.~-])(?:{folders})(?=$|[/:,;&|)\]}}"'\\]|\s(?![^\s/]*/)|\s[./-])""")
            value = _moved(value, pattern, move["paths"])
    return value


def unmoved(value: Any, moves: Sequence[Move]) -> Any:
    """Undo `moved`."""
    back: list[Move] = [{**move, "paths": {new: old for old, new in move["paths"].items()}} for move in moves]
    return moved(value, reversed(back))


def moved_record(record: Mapping[str, Any], moves: list[Move]) -> dict[str, Any]:
    """Return a record with the paths of today."""
    new = {key: value if key in _UNMOVED else moved(value, moves) for key, value in record.items() if key != "job"}
    if job := record.get("job"):
        new["job"] = {key: value if key in _UNMOVED else moved(value, moves) for key, value in job.items()}
        settings = new["job"]["settings"]
        settings |= {key: job["settings"][key] for key in _UNMOVED if key in settings}
        if line := job["settings"].get("resume_args"):
            settings["resume_args"] = with_line_changed(line, lambda arguments: moved(arguments, moves))
        if job["target"]["kind"] == "call":
            new["job"]["moves"] = [*job.get("moves", ()), *moves]
    return new


def _moved(value: Any, pattern: re.Pattern[str], paths: Mapping[str, str]) -> Any:
    """What has no such path is returned itself, so that a caller's objects stay as they are."""
    if isinstance(value, str | PurePath):
        text, count = pattern.subn(lambda found: paths[found[0]], str(value))
        return type(value)(text) if count else value
    if type(value) not in (list, tuple, dict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_moved(item, pattern, paths) for item in old]
    if all(after is before for before, after in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def _new_paths(record: Mapping[str, Any], old: Path, new: Path) -> dict[str, str]:
    """Return the folders that have moved with a run's: its own or its model's, and the project if that is there too."""
    job = record.get("job") or {}
    is_action = record["kind"] == "run" and (job.get("action") or {}).get("model_dir")
    paths = {old.parent: new.parent} if is_action else {old: new}
    for folder in _project_folders(record):
        now = Path(os.path.normpath(new / os.path.relpath(folder, old)))
        if now != folder and _holds_project(record, new, folder, now):
            paths[folder] = now
    return {str(was): str(now) for was, now in paths.items() if was not in (now, was.parent)}


def _project_folders(record: Mapping[str, Any]) -> list[Path]:
    """Return the working folder and the top of the code; for a rerun, the folder that has its working copy."""
    given = filter(None, [record.get("job", {}).get("cwd"), record.get("top")])
    return list(dict.fromkeys(Path(each.partition(f"/{OLD_RERUNS}/")[0]) for each in given))


def _holds_project(record: Mapping[str, Any], run: Path, old: Path, new: Path) -> bool:
    """Tell whether `new` has the files that `old` had. It does not if only the root has been moved."""
    cwd = Path(record["job"]["cwd"])
    if OLD_RERUNS in cwd.parts:
        return cwd.is_relative_to(old) and (new / cwd.relative_to(old)).is_dir()
    if (script := _script(record)) and script.is_relative_to(old) and (new / script.relative_to(old)).is_file():
        return True
    top = Path(record.get("top", cwd))
    names = _names_in(run / "code" / old.relative_to(top)) if old.is_relative_to(top) else set()
    names = names or {name for name in _names_in(old) if not run.is_relative_to(new / name)}
    return new.is_dir() and 2 * len(names & _names_in(new)) >= len(names)


def _script(record: Mapping[str, Any]) -> Path | None:
    job = record["job"]
    return Path(job["cwd"], job["target"]["location"]) if job["target"]["kind"] in ("file", "notebook") else None


def _names_in(folder: Path) -> set[str]:
    with suppress(OSError):
        return {name for name in os.listdir(folder) if not name.startswith((".", "__"))}
    return set()


def _earlier_path(record: Mapping[str, Any], folder: Path) -> Path:
    """Work out where a folder was whose record has no place. If nothing shows a move, that is where it is."""
    here, projects = folder.resolve(), _project_folders(record)
    if any(map(here.is_relative_to, projects)):
        return here
    is_action = record["kind"] == "run" and (record["job"].get("action") or {}).get("model_dir")
    for project in projects:
        for now in list(here.parents)[1 + bool(is_action) :][:_DEEPEST_ROOT]:
            old = project / here.relative_to(now)
            # A root outside the project may lie in another one, with a script of the same name.
            is_another = project.exists() and not (_is_twin(old, record, here) or _has_script(record, here, now))
            if not is_another and _holds_project(record, here, project, now):
                return old
    return here


def _is_twin(other: Path, record: Mapping[str, Any], folder: Path) -> bool:
    """Tell whether another folder holds the same run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        theirs = json.loads((other / "run.json").read_bytes())
        return theirs["created"] == record["created"] and not other.samefile(folder)
    return False


def _has_script(record: Mapping[str, Any], run: Path, cwd: Path) -> bool:
    """Tell whether the run's script is in this working folder just as its snapshot has it."""
    with suppress(OSError, ValueError, KeyError):
        if (script := _script(record)) and not os.path.isabs(location := record["job"]["target"]["location"]):
            return filecmp.cmp(run / "code" / script.relative_to(record["top"]), cwd / location, shallow=False)
    return False
