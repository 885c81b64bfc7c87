"""What a run's record says of its files, for `show`, `diff` and `rerun`."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.files.fingerprints import compare
from hostler._core.files.record import FileRecord
from hostler._core.project.paths import is_within, name_in_copy, with_parents
from hostler._core.store.layout import (
    FETCHED_CHECKPOINT,
    FILE_RECORDS,
    HOSTLERS_OWN,
    ON_HOST,
    OUTPUTS_ELSEWHERE,
    OWN_OUTPUTS,
)
from hostler._core.sync.trees import list_entries

if TYPE_CHECKING:
    from hostler._core.store.folder import Folder

_MOST_LISTED = 200  # Files of one folder. One with more is listed itself.
_NO_OUTPUTS = ("library-checkpoints", "args.json", "config.yaml")


@dataclass(frozen=True)
class Outputs:
    kept: list[str]  # Absolute paths.
    replaced: list[str]  # Those that have been written over or removed since.
    best_checkpoint: str | None


def record_of(folder: Folder) -> tuple[FileRecord, str]:
    """Return a run's record of files, and its project's folder."""
    owner = folder.outermost if folder.record()["kind"] == "trial" else folder
    top = str(owner.record().get("top", "/"))
    return FileRecord(str(folder.path), top), top


def outputs_of(folder: Folder) -> Outputs:
    if not folder.exists():  # It has been removed or renamed while it ran.
        return Outputs([], [], None)
    record, top = record_of(folder)
    kept, replaced = [f"{folder.path}/{name}" for name in programs_files(folder.path)], []
    for copy in record.own_copies.values():
        if not is_within(copy, str(folder.path)):
            kept += _files_below(copy)
    if not _ran_elsewhere(folder):
        for path in sorted({*record.written, *record.appended}):
            if record.own_copy_of(path):
                continue
            if path in record.kept and compare(path, record.kept[path]) == "changed" and not folder.is_alive():
                replaced.append(path)
            elif os.path.isfile(path) or os.path.islink(path):
                kept.append(path)
            elif folder.record()["kind"] != "trial" and path not in record.folders:
                kept += _files_below(path)
    elif folder.outermost != folder:  # The working folders of a sweep's hosts are copied back for all trials at once.
        copies = (host / name_in_copy(path, top) for host in _from_hosts(folder) for path in sorted(record.written))
        kept += [str(copy) for copy in copies if copy.is_file()]
    best = record.best and actual_path(folder, record.best)
    if best is None and (own := folder.checkpoints.best.latest()):
        best = str(own.path)
    return Outputs(_collapsed([path for path in dict.fromkeys(kept) if path not in replaced]), replaced, best)


def actual_path(folder: Folder, path: str) -> str:
    """Return where a run has what its code knew by this path."""
    record, top = record_of(folder)
    if own := record.own_copy_of(path):
        return own
    # A folder whose files are copies of its own, one by one.
    inner = next((each for each in record.own_copies if is_within(each, path)), None)
    if inner:
        return record.own_copies[inner].removesuffix(inner[len(path) :])
    copies = (place / name_in_copy(path, top) for place in (folder.path / OWN_OUTPUTS, *_from_hosts(folder)))
    return next((str(copy) for copy in copies if copy.exists()), path)


def outputs_elsewhere(folder: Folder) -> list[Path]:
    """Return the folders in which a trial or a rerun has its own copies on other file systems."""
    if not (folder.path / FILE_RECORDS).exists():
        return []
    parts = (copy.partition(f"/{OUTPUTS_ELSEWHERE}/") for copy in record_of(folder)[0].own_copies.values())
    return [Path(start + middle + rest.partition("/")[0]) for start, middle, rest in parts if middle]


def _from_hosts(folder: Folder) -> list[Path]:
    return sorted({*folder.path.glob("from-*"), *folder.outermost.path.glob("from-*")})


def _ran_elsewhere(folder: Folder) -> bool:
    return bool(_from_hosts(folder)) or (folder.outermost.path / ON_HOST).exists()


def programs_files(run_dir: Path) -> list[str]:
    """Return the names of the files in a run's folder that its code has made."""

    def is_ours(name: str) -> bool:
        if name.startswith("from-"):
            return False
        is_checkpoint = name.startswith("checkpoints/") and bool(FETCHED_CHECKPOINT.fullmatch(name))
        return name.startswith(".") or name in _NO_OUTPUTS or is_checkpoint or bool(HOSTLERS_OWN.fullmatch(name))

    entries = list_entries(run_dir, is_ours)
    return [name for name, entry in entries.items() if not entry.is_folder]


def _files_below(path: str) -> list[str]:
    if not os.path.isdir(path) or os.path.islink(path):
        return [path] if os.path.lexists(path) else []
    return [f"{path}/{name}" for name, entry in list_entries(Path(path)).items() if not entry.is_folder]


def _collapsed(paths: list[str]) -> list[str]:
    counts = Counter(os.path.dirname(path) for path in paths)
    large = {folder for folder, count in counts.items() if count > _MOST_LISTED}
    return sorted({([each for each in with_parents(path) if each in large] or [path])[-1] for path in paths})
