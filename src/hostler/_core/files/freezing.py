"""Take a job's snapshot."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from hostler._core.files.record import RootWrites
from hostler._core.job.job import Job
from hostler._core.job.target import Target, is_users_code
from hostler._core.job.text import some_of
from hostler._core.project import selection, snapshot
from hostler._core.project.paths import (
    files_below,
    is_private_name,
    is_within,
    name_of,
    paths_named_by,
    shell_script_in,
    with_parents,
)
from hostler._core.project.selection import MOST_TRACKED_BYTES, MOST_UNTRACKED_BYTES, Selection
from hostler._core.project.snapshot import FileStore, Manifest
from hostler._core.project.sources import Sources, editable_folders

_MOST_NAMED = 200
_OUR_FOLDER = str(Path(__file__).resolve().parents[3])


def take_snapshot(
    job: Job,
    top: str,
    imported: Sequence[str],
    values: Iterable[Any],
    root: Path,
    destination: Path,
    *,
    travels: bool,
    say: Callable[[str], None],
) -> Manifest:
    """Copy the project, and return the manifest for the caller to write.

    `values` may name paths, as the job's arguments do. If the job `travels`, it may run where those do not exist.
    """
    taken, writes = time.time(), RootWrites(os.path.realpath(root))
    size, cwd, chosen = writes.size(), os.path.realpath(job.cwd), Selection(os.path.realpath(root))
    program = job.target.location if job.target.kind in ("file", "notebook") or "/" in job.target.location else ""
    named = [
        path
        for path in dict.fromkeys(paths_named_by([job.args, job.params, *values], cwd))
        if not (is_within(cwd, path) or is_within(top, path)) and not path.startswith(("/dev/", "/proc/", "/sys/"))
    ]
    for path in job.settings.include:
        chosen.add_included(_real_folder(path), top)
    if program and not (job.target.kind == "command" and os.path.isabs(program) and not is_within(program, top)):
        chosen.add_included(_real_folder(os.path.join(cwd, program)), top)
    in_scripts = _named_by_scripts([os.path.join(cwd, program), *named], cwd) if job.target.is_program else []
    for script in (path for path in (*named, *in_scripts) if job.target.is_program and path.endswith(".py")):
        imported = [*imported, *Sources(Target("file", script), cwd).files]
    chosen.add_project(top, cwd, imported)
    chosen.add_named((path for path in in_scripts if is_within(path, top)), top, MOST_UNTRACKED_BYTES)
    chosen.add_named(map(_real_folder, named), top, MOST_UNTRACKED_BYTES)
    for folder in _module_folders(job, imported, top):
        chosen.add_modules(folder)
    too_large, earlier_outputs = _add_for_hosts(chosen, named, top, writes, travels)
    links = list(map(os.path.realpath, job.settings.link))
    files = {path: status for path, status in chosen.files.items() if not any(is_within(path, each) for each in links)}
    FileStore(root).fill(destination, files, chosen.private, top)
    if chosen.over_limit:
        say(
            f"note: {len(chosen.over_limit):,} files of {top} are beyond the snapshot's {selection.MOST_FILES:,} files "
            f"and {selection.MOST_BYTES >> 20} MiB; the run fails if it reads one that has changed"
        )
    unsent = _unsent(chosen, top, links, writes)
    if unsent and job.settings.via:
        say(
            f"note: {job.settings.via} does not get large data, such as {some_of(unsent)}: "
            "if the run needs it, give --include PATH, or an absolute path there"
        )
    return Manifest(
        taken,
        top,
        size,
        private=sorted(name_of(path, top) for path in chosen.private),
        left_out=snapshot.left_out_beside(files, top, selection.DATA_FILES),
        over_limit={name_of(path, top): [each.st_size, each.st_mtime_ns] for path, each in chosen.over_limit.items()},
        named=[path for path in named if not is_within(path, top)],
        too_large=too_large,
        earlier_outputs=earlier_outputs,
        unsent=unsent,
    )


def _unsent(chosen: Selection, top: str, links: Sequence[str], writes: RootWrites) -> list[str]:
    """Return the `unsent` of a manifest. Outputs of earlier runs are not among them."""
    if not (paths := chosen.data_left_out(top)):
        return []
    taken = {top, *(each for folder in set(map(os.path.dirname, chosen.files)) for each in with_parents(folder))}
    found: dict[str, str] = {}
    for path in paths:
        entry = next(each for each in with_parents(path) if os.path.dirname(each) in taken)
        key = entry if os.path.dirname(entry) == top else f"{os.path.dirname(entry)}/"
        if not (key in found or entry in taken or path in writes or any(is_within(path, each) for each in links)):
            found[key] = name_of(entry, top)
    return list(found.values())[:_MOST_NAMED]


def _named_by_scripts(paths: Sequence[str], cwd: str) -> list[str]:
    """Return the files that the shell scripts among these paths name, and those that they name in turn."""
    found = list(paths)
    for path in found:
        if len(found) < _MOST_NAMED and (text := shell_script_in(path)):
            words = [each for folder in (cwd, os.path.dirname(path)) for each in paths_named_by(text.split(), folder)]
            found += [
                each for each in dict.fromkeys(map(_real_folder, words)) if each not in found and os.path.isfile(each)
            ]
    return found[len(paths) :]


def _real_folder(path: str) -> str:
    """Resolve all but the last name, so that a link is taken as a link."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _module_folders(job: Job, imported: Sequence[str], top: str) -> list[str]:
    """Return the user's folders on `sys.path` outside the project: those of PYTHONPATH, and editable ones in use."""
    given = [os.path.realpath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    outside = [path for path in map(os.path.realpath, imported) if not is_within(path, top)]
    editable = [os.path.realpath(each) for each in editable_folders()] if outside else []
    given += [folder for folder in editable if any(is_within(path, folder) for path in outside)]
    return [
        folder
        for folder in dict.fromkeys(given)
        if is_users_code(folder) and not (is_within(folder, top) or is_within(folder, _OUR_FOLDER))
    ]


def _add_for_hosts(
    chosen: Selection, named: Sequence[str], top: str, writes: RootWrites, travels: bool
) -> tuple[list[str], list[str]]:
    """Take what the arguments name, if the job travels. Return the names of what another host would still lack."""
    too_large, earlier_outputs = [], []
    for path in map(_real_folder, named):
        if path in chosen.files and not os.path.isdir(path):
            continue
        if not travels:
            if next((each for each in files_below(path) if each not in chosen.files), None):
                too_large.append(name_of(path, top))
            continue
        files, room = [], MOST_TRACKED_BYTES
        for file in files_below(path):
            if file in chosen.files or is_private_name(os.path.basename(file)):
                continue
            if os.path.isdir(path) and (file in writes or is_within(file, chosen.root)):
                earlier_outputs.append(name_of(path, top))
                continue
            files.append(file)
            room -= max(os.lstat(file).st_size, 1024)
            if room < 0:
                too_large.append(name_of(path, top))
                break
        else:
            chosen.add_named([path, *map(_real_folder, files)], top, MOST_TRACKED_BYTES)
    return too_large, list(dict.fromkeys(earlier_outputs))
