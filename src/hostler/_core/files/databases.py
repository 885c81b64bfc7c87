"""Where a database goes that a program has made in a working copy.

SQLite keeps its journal beside the name that it has opened. A database with two names has two journals, and is
corrupted by whoever finds the stale one. So it leaves the copy only when no program runs there.
"""

from __future__ import annotations

import os
from collections.abc import Container
from contextlib import suppress

from hostler._core.files.isolated import IsolatedView
from hostler._core.files.paths import database_of, is_database
from hostler._core.files.view import View
from hostler._core.project.paths import name_in_copy
from hostler._core.store.layout import OWN_OUTPUTS


def is_part_of_database(path: str, others: Container[str]) -> bool:
    """Tell whether a file is a database, or the journal of one of the other files."""
    return is_database(path) or bool((database := database_of(path)) and database in others)


def destination_of(view: View, path: str, copy: str, is_new: bool) -> str:
    """Return where to put such a file, which lies at `copy`: never over a database that another run may be using."""
    if database := database_of(path):
        if own := view.record.own_copy_of(database):
            view.record.add_own_copy(path, own + path[len(database) :])
    elif not (view.record.own_copy_of(path) or view.live.is_given(path)) and (is_new or isinstance(view, IsolatedView)):
        with suppress(OSError):
            os.link(copy, path)  # Of two runs that end together, only one can succeed.
        if os.path.lexists(path) and not (os.path.exists(path) and os.path.samefile(copy, path)):
            _keep_apart(view, path, is_new)
    return view.for_writing(path, "replace")


def _keep_apart(view: View, path: str, is_new: bool) -> None:
    if isinstance(view, IsolatedView):
        view.take(path, keeps_content=False)
    else:
        view.record.add_own_copy(path, f"{view.spec['run_dir']}/{OWN_OUTPUTS}/{name_in_copy(path, view.top)}")
    if is_new:  # Else the program has chosen to replace it.
        view.record.add("apart", path)
