"""Make a folder that has been moved or copied with its project ready for a launch."""

from __future__ import annotations

import os
from collections.abc import Callable

from hostler._core.errors import UsageError
from hostler._core.store.folder import Folder
from hostler._core.store.layout import MLFLOW_RUN, ON_HOST, SYNC_STATE_FILE
from hostler._core.via.record import read_on_host


def settle(folder: Folder, say: Callable[[str], None]) -> None:
    """Record where an outermost folder is now. A copy first gives up what is the original's, on any machine."""
    if not (folder.exists() and folder.is_ours()):
        return
    is_model = folder.record()["kind"] == "model"
    if folder.is_copy() and (on_host := read_on_host(folder)) and on_host.files:
        from hostler._core.via.relay import fetch

        fetch(folder, say)
    try:
        # The model comes last, so that all of this is done again if it is cut short.
        for run in (*(folder.children() if is_model else ()), folder):
            if run.is_copy():
                for part in (run, *(() if is_model else run.children())):
                    for name in (MLFLOW_RUN, ON_HOST, SYNC_STATE_FILE, run.submission_file.name):
                        (part.path / name).unlink(missing_ok=True)
                run.update_record({"copy": os.urandom(4).hex()})
            elif run.has_moved() and not run.is_locked():
                run.update_record({})
    except OSError as error:
        raise UsageError(f"cannot write in {folder.path}: {error.strerror}; check its permissions") from None
