"""Have Python's import system read modules through the run's view."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from typing import Any

from hostler._core.files import hooks
from hostler._core.files.process import ProcessFiles


class _System:
    """Stands for the `posix` module within the import system, which keeps its own reference to that."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def stat(self, path: str) -> Any:
        if hooks.text_of(path) is None:
            return self._usual.stat(path)
        assert hooks.files
        if path in hooks.files.search_folders:  # Transformers searches for missing packages at every step.
            with suppress(OSError):
                return self._usual.stat(path)
        elif path in sys.path_importer_cache and _without_sightings(hooks.for_looking, path) is path:
            hooks.files.search_folders.add(path)
        return _without_sightings(os.stat, path)

    def listdir(self, path: str) -> Any:
        return self._usual.listdir(path) if hooks.text_of(path) is None else _without_sightings(os.listdir, path)


def _without_sightings(function: Any, path: str) -> Any:
    """A search for a module lists the project's folder, and tells the code nothing of the files there."""
    assert hooks.files
    return hooks.files.view.without_sightings(function, path)


def hook() -> None:
    external: Any = importlib._bootstrap_external
    external._os = _System(external._os)
    usual = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> Any:
        if hooks.text_of(self.path) is None:
            return usual(self, fullname)
        assert hooks.files
        if hooks.unhooked(_may_use_bytecode, hooks.files, self.path):
            code = usual(self, fullname)
            if hooks.for_looking(self.path) is self.path:  # Else it has been edited at this very moment.
                return code
        return self.source_to_code(self.get_data(self.path), self.path)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    for folder in [each for each in sys.path_importer_cache if hooks.text_of(each)]:
        del sys.path_importer_cache[folder]


def _may_use_bytecode(files: ProcessFiles, path: str) -> bool:
    """Also freeze the module, if it is the user's and the snapshot lacks it."""
    place = files.place(path)
    if files.view.is_live(place.path):
        return True
    files.view.note_use(place.path)
    if os.path.exists(place.path) and (not place.in_copy or os.path.isfile(place.in_copy)):
        files.view.check_module(place.path)
    if not files.is_as_given(place, files.for_looking(place)):
        return False
    # Python goes by the size and the whole second, and so takes old bytecode after a quick edit.
    with suppress(OSError, ValueError):
        if os.stat(bytecode := cache_from_source(path)).st_mtime_ns <= os.stat(path).st_ctime_ns:
            os.unlink(bytecode)
    return True
