"""Where a database goes that a program has made in a working copy.

SQLite keeps its journal beside the name that it has opened. A database with two names has two journals, and is
corrupted by whoever finds the stale one. So it leaves the copy only when no program runs there.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import stat
from contextlib import suppress

from hostler._core.files.isolated import IsolatedView
from hostler._core.files.paths import database_of
from hostler._core.files.view import View
from hostler._core.project.opening import SQLITE_HEADER, opened
from hostler._core.project.paths import name_in_copy
from hostler._core.store.layout import OWN_OUTPUTS

_SMALLEST_PAGE = 512


def is_sqlite(path: str) -> bool:
    """Tell whether a file of any name is SQLite's. The size rules out nearly all others without a read."""
    with suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size and not status.st_size % _SMALLEST_PAGE:
            with opened(path) as file:
                return file.read(len(SQLITE_HEADER)) == SQLITE_HEADER
    return False


def destination_of(view: View, path: str, copy: str, is_new: bool) -> str | None:
    """Return where to put such a file, which lies at `copy`: never over a database that another run may be using.

    None means that it is there already.
    """
    if database := database_of(path):
        if own := view.record.own_copy_of(database):
            view.record.add_own_copy(path, own + path[len(database) :])
    elif not (view.record.own_copy_of(path) or view.live.is_given(path)) and (is_new or isinstance(view, IsolatedView)):
        with suppress(OSError):
            os.link(copy, path)  # Of two runs that end together, only one can succeed.
        if os.path.lexists(path) and not (os.path.exists(path) and os.path.samefile(copy, path)):
            if _fill_if_empty(path, copy):
                view.for_writing(path, "replace")
                return None
            _keep_apart(view, path, is_new)
    return view.for_writing(path, "replace")


def _fill_if_empty(path: str, source: str) -> bool:
    """A query of a missing database leaves an empty file. It is not replaced, since that program may have it open."""
    with suppress(OSError):
        if not os.path.getsize(path):
            with open(path, "r+b") as file, opened(source) as content:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # SQLite's own locks are of this kind.
                if not os.fstat(file.fileno()).st_size:
                    shutil.copyfileobj(content, file)
                    return True
    return False


def _keep_apart(view: View, path: str, is_new: bool) -> None:
    if isinstance(view, IsolatedView):
        view.take(path, keeps_content=False)
    else:
        view.record.add_own_copy(path, f"{view.spec['run_dir']}/{OWN_OUTPUTS}/{name_in_copy(path, view.top)}")
    if is_new:  # Else the program has chosen to replace it.
        view.record.add("apart", path)
