"""`hostler rm`: delete runs that have ended."""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.cli.command import Command, refreshed, root_of, say
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.files.outputs import outputs_elsewhere
from hostler._core.job.invocation import RootOptions
from hostler._core.project.snapshot import FileStore
from hostler._core.store.files import shown_path
from hostler._core.store.folder import Folder
from hostler._core.store.layout import WORKING_COPY
from hostler._core.store.lock import Lock
from hostler._core.store.old_reruns import copy_around
from hostler._core.via.record import OnHost, read_on_host
from hostler._core.views.names import find_named
from hostler._core.views.table.index import forget_rows_within
from hostler._core.views.table.rows import DAMAGE


def _rm(given: dict[str, Any], arguments: list[str]) -> int:
    folders = list(dict.fromkeys(find_named(root_of(given), name) for name in arguments))
    if foreign := next((folder for folder in folders if not _is_removable(folder)), None):
        raise UsageError(f"nothing shows that Hostler made {foreign.path}; if it can go, delete it yourself")
    for folder in map(refreshed, folders):  # All are checked before any is deleted.
        if "/" in folder.name:
            raise UsageError(f"{folder.name} is a part of {folder.name.partition('/')[0]}; remove all of that")
        _lock(folder).release()  # Thousands of locks at once would need as many open files.
    for folder in folders:
        with _lock(folder):
            _remove(folder)
    for root in {folder.path.parent for folder in folders}:
        FileStore(root).remove_unused()
    return 0


def _lock(folder: Folder) -> Lock:
    if running := next((child for child in folder.children() if child.is_alive()), None):
        raise UsageError(f"{running.name} is running; `{folder.command('stop')}` ends it")
    return folder.take_lock()


def _remove(folder: Folder) -> None:
    is_link = folder.path.is_symlink()  # The run stays where the link leads, and so does all that it needs.
    copies, on_host = ([], None) if is_link else (_working_copies(folder), read_on_host(folder))
    done = f"the link {folder.name}; the run is still in {folder.path.resolve()}" if is_link else folder.name
    if on_host and folder.is_copy():
        say(f"note: {folder.name} is a copy, so {on_host.path} stays on {on_host.host} for the original")
    elif on_host:
        _remove_on_host(folder, on_host)
    try:
        if not (is_link or folder.is_copy()):
            _pass_on_working_files(folder)
        folder.remove()
    except OSError as error:
        raise UsageError(f"cannot remove {error.filename}: {error.strerror}") from None
    for copy in copies:
        shutil.rmtree(copy, ignore_errors=True)
    forget_rows_within(folder.path.parent, folder)
    left = [copy for copy in copies if copy.exists()]
    say(f"removed {done}" + "".join(f", and {shown_path(copy)}" for copy in copies if copy not in left))
    if left:
        raise UsageError(f"cannot remove all of {shown_path(left[0])}, where it worked; delete that yourself")


def _pass_on_working_files(folder: Folder) -> None:
    """A plain run whose launcher was killed may have outputs that are the project's, and only in its working copy."""
    if any(folder.path.glob(f"{WORKING_COPY}-*")):
        from hostler._core.files.attempts import finish_working_copies
        from hostler._core.files.isolated import view_of
        from hostler._core.job.job import Job
        from hostler._core.supervisor.files import SharedFiles

        with suppress(*DAMAGE):
            shared, job = SharedFiles(folder, folder.record()["top"]), Job.from_json(folder.record()["job"])
            finish_working_copies(view_of(shared.spec_for(folder, job, False, None, 0)))


def _remove_on_host(folder: Folder, on_host: OnHost) -> None:
    from hostler._core.via.relay import remove_on_host

    try:
        remove_on_host(folder)
    except UnavailableError as error:
        say(f"warning: {on_host.path} stays on its host: {error}")


def _working_copies(folder: Folder) -> list[Path]:
    """Return the run's own folders elsewhere: its outputs on other file systems, and an old rerun's copy."""
    copies: list[Path | None] = []
    for run in (folder, *folder.children()):
        with suppress(*DAMAGE):
            if not folder.is_copy():
                copies += outputs_elsewhere(run)
    for run in (folder, *(folder.children() if ModelFolder(folder.path).exists() else ())):
        with suppress(*DAMAGE):
            if "rerun" in (record := run.record()):
                cwd, is_copy = Path(record["job"]["cwd"]), run.is_copy() or "copy" in record
                # A run that was copied without its project still names the original's.
                if not is_copy or any(map(cwd.is_relative_to, run.moves()[-1]["paths"].values())):
                    copies.append(copy_around(cwd))
    return [copy for copy in dict.fromkeys(copies) if copy and copy.exists()]


def _is_removable(folder: Folder) -> bool:
    # A model has no events by which to know it once its `run.json` is damaged.
    return folder.is_ours() or ModelFolder(folder.path).exists()


COMMAND = Command("rm [OPTIONS] NAME...", "Delete runs that have ended, with their checkpoints.", [RootOptions], _rm, 1)
