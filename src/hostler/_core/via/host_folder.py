"""A run's folder on the host of `--via`, and which of its files go back to the user's machine.

~/hostler-runs/PROJECT/runs/NAME    the run's folder
~/hostler-runs/PROJECT/work/NAME    its code, and its working folder
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from hostler._core.errors import UsageError
from hostler._core.files.record import FileRecord
from hostler._core.job.job import Job
from hostler._core.project.paths import is_same, is_within, name_in_copy
from hostler._core.project.relocate import relocated, stand_in_for_git
from hostler._core.store.files import replacing
from hostler._core.store.folder import Folder
from hostler._core.store.layout import SENT_MARK
from hostler._core.store.submission import CONTAINERS_ROOT
from hostler._core.sync import trees
from hostler._core.sync.folders import checkpoint_of, grows
from hostler._core.sync.scratch import is_no_output
from hostler._core.sync.trees import Entries, Entry, within
from hostler._core.via.record import is_file_of

HOME_FOLDER = "hostler-runs"
MOST_BYTES = 32 * 1024 * 1024  # Of the checkpoints together, and of the other large files together.

_SMALL_BYTES = 64 * 1024
_ALWAYS_SENT = re.compile(r"([^/]+/)?(result-\d+\.pickle|earlier-trials\.json|run\.json)")
_IN_A_LIBRARYS_CHECKPOINT = re.compile(r"(.*/)?(library-checkpoints/[^/]+|checkpoint-\d+)(?=/)")
# The one package of a sweep's launcher that is compiled, and so cannot be sent.
_NUMPY = {"requirements.txt": "numpy\n"}


def folder_on_host(project: str, name: str) -> Folder:
    root = within(Path.home() / HOME_FOLDER, project).resolve() / CONTAINERS_ROOT
    return Folder(within(root, name), name)


def working_folder(folder: Folder) -> Path:
    return folder.outermost.path.parent.with_name("work") / folder.name


def job_on_host(folder: Folder, job: Job) -> Job:
    """Fill the working folder, and return the job with this host's paths.

    If a sweep's launcher lacks NumPy, this process starts again in an environment that has it.
    """
    if folder.record()["kind"] == "sweep" and not find_spec("numpy"):
        if not job.settings.install:
            raise UsageError(f"a sweep needs numpy, which {sys.executable} lacks: give --install, or --python")
        from hostler._core.agent.environments import build
        from hostler._core.project.environment_spec import Environment

        numpy = Environment.of_texts(_NUMPY)
        python = str(build(numpy.spec, numpy.archive, lambda text: print(text, file=sys.stderr)))
        os.execv(python, [python, *sys.argv])
    work = _fill_working_folder(folder)
    job = relocated(job, work, folder.outermost.path)
    folder.update_record({"top": str(work), "job": job.to_json()}, was_sent=True)
    os.makedirs(job.cwd, exist_ok=True)
    return job


def _fill_working_folder(folder: Folder) -> Path:
    """Apply the user's edits since the last launch. Other files stay as the job has left them."""
    work, latest = working_folder(folder), folder.snapshots()[-1]
    mark = work / SENT_MARK
    earlier = folder.path / mark.read_text() if mark.exists() else None
    entries = trees.list_entries(latest)
    for name, entry in trees.list_entries(earlier).items() if earlier else ():
        if earlier and name not in entries and not entry.is_folder and is_same(earlier / name, work / name):
            (work / name).unlink()
    work.mkdir(parents=True, exist_ok=True)
    for name, entry in entries.items():
        if not (earlier and os.path.lexists(work / name) and is_same(earlier / name, latest / name)):
            trees.write(work / name, entry, [(latest / name).read_bytes()] if entry.is_file else [], work)
    stand_in_for_git(work, (folder.record().get("git") or {}).get("commit"))
    mark.write_text(latest.name)
    return work


def keep_working_files(folder: Folder, host: str) -> None:
    """Link what a run has written in its working folder into `from-HOST` in its folder, as for any other host."""
    work, kept = working_folder(folder), folder.path / f"from-{host}"
    snapshots = folder.snapshots()
    entries, sources = trees.list_entries(work, is_no_output), dict[str, Path]()
    for run in (folder, *folder.children()):  # What the code has written to `../NAME`, beside other runs' folders.
        for path in FileRecord(str(run.path), str(work)).written:
            is_beside = is_within(path, str(work.parent)) and not is_within(path, str(work))
            if is_beside and (entry := trees.entry_of(work, path)) and entry.is_file:
                entries[name := name_in_copy(path, str(work))], sources[name] = entry, Path(path)
    for name, entry in entries.items():
        if (
            any(_is_copy(entry, trees.entry_of(each, name)) for each in snapshots)
            or trees.entry_of(kept, name) == entry
        ):
            continue
        with suppress(FileNotFoundError):
            if not entry.is_file:
                trees.write(kept / name, entry, (), kept)
                continue
            with replacing(kept / name) as draft:
                try:
                    os.link(sources.get(name, work / name), draft)
                except OSError:  # The file system has no hard links.
                    shutil.copy2(sources.get(name, work / name), draft)


def restore_working_files(folder: Folder, host: str) -> None:
    """Give a run that has no working folder here, such as a copy, the files that it wrote in its earlier one."""
    work, kept = working_folder(folder), folder.path / f"from-{host}"
    if kept.is_dir() and not work.exists():
        draft = work.with_name(f".draft-{os.urandom(6).hex()}")
        shutil.copytree(kept, draft, symlinks=True)
        draft.rename(work)


def large_unit(name: str, entry: Entry) -> str | None:
    """Return the checkpoint or the large file that an entry belongs to, or None if it is sent as soon as it changes."""
    if grows(name) or _ALWAYS_SENT.fullmatch(name):
        return None
    found = _IN_A_LIBRARYS_CHECKPOINT.match(name)
    return checkpoint_of(name) or (found and found[0]) or (name if entry.size > _SMALL_BYTES else None)


def stays_on_host(index: Entries, known: Entries, has_ended: bool, whole: Folder | None) -> Collection[str]:
    """Return the files that are not sent. The smallest go first, and a checkpoint goes complete or not at all.

    While a run goes on, only small files and those that grow are sent, since the others may be written over and over.
    """
    units: dict[str, list[str]] = {}
    for name, entry in index.items():
        is_asked_for = whole is not None and is_file_of(whole, name)
        if not (is_asked_for or known.get(name) == entry) and (unit := large_unit(name, entry)):
            units.setdefault(unit, []).append(name)
    # Only in the sync that finds the end, or each later one would take as much again.
    room = dict.fromkeys((True, False), MOST_BYTES if has_ended else -1)
    left: set[str] = set()
    for unit in sorted(sorted(units, reverse=True), key=lambda unit: sum(index[name].size for name in units[unit])):
        is_checkpoint = unit not in index
        room[is_checkpoint] -= sum(index[name].size for name in units[unit])
        if room[is_checkpoint] < 0:
            left.update(units[unit])
    return left


def _is_copy(entry: Entry, stored: Entry | None) -> bool:
    return stored is not None and (entry == stored or (entry.is_folder and stored.is_folder))
