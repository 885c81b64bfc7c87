"""A run's view, as one Python process has it: in the project itself, or within a working copy."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from hostler._core.files.isolated import IsolatedView, TrialView, view_of
from hostler._core.files.paths import original_of
from hostler._core.files.view import Writing
from hostler._core.project.opening import copy_file, opened
from hostler._core.project.paths import is_within, with_parents
from hostler._core.store.layout import WORKING_COPY

if TYPE_CHECKING:
    from hostler._core.protocol.specs import FilesSpec

_COPY_OF_PROJECT = re.compile(rf"code(-\d+)?|{re.escape(WORKING_COPY)}.*")
_MOST_STATS = 50  # In one folder, before the hooks learn to pass over it.
_COMPARED_BYTES = 64 * 1024
_MOST_LOOKS = 1000  # At reads in one folder of a working copy.


class Place(NamedTuple):
    """Where a path that the code has named lies."""

    given: str  # Made absolute.
    path: str  # As the view knows it.
    in_copy: str | None = None  # The real path, if it lies in the working copy, which then stands for the view.


class ProcessFiles:
    """Turns the paths that the code names into those to give the system. The hooks call it, on any thread."""

    def __init__(self, spec: FilesSpec) -> None:
        self.view, self._copy = view_of(spec), spec["copy"]
        # By a folder as the code spells it: the only names in it that need a look when they are read.
        self.shortcuts: dict[str, Collection[str]] = {}
        self.shortcuts_for_looking: dict[str, Collection[str]] = {}  # The same for `stat` and its like.
        self.search_folders: set[str] = set()  # Those of the import system that are what their paths say.
        # `realpath` looks at each of these for every module, which PyTorch has it do when it is imported.
        self.above_libraries = frozenset(
            folder
            for prefix in (sys.prefix, sys.base_prefix)
            for folder in with_parents(f"{prefix}/lib")
            if _real(folder, True) == folder and not (self._copy and is_within(folder, self.view.top))
        )
        self._generation = self.view.generation
        self._stats: Counter[str] = Counter()  # By folder.
        self._looks: dict[str, int] = {}

    def check_generation(self) -> None:
        """Forget the shortcuts if a path has come to lead elsewhere."""
        if self._generation != self.view.generation:
            self._generation = self.view.generation
            self.forget_shortcuts()

    def place(self, path: str, follow: bool = True) -> Place:
        given = path if path.startswith("/") else f"{os.getcwd().rstrip('/')}/{path}"
        path = given.rstrip("/") or "/"
        follow, path = follow or path != given, original_of(path) if not is_within(path, self._copy or "\0") else path
        if self._copy is None:
            return Place(given, self.view.locate(path, follow))
        if not is_within(path, self._copy):
            real = _real(path, follow)
            if not is_within(real, self.view.top) or is_within(real, self.view.spec["own_folder"]):
                return Place(given, self.view.locate(path, follow))
            path = self._copy + real
        real = _real(path, follow)
        if not is_within(real, self._copy):
            return Place(given, self.view.locate(real, follow))
        path = real[len(self._copy) :] or "/"
        if not follow and os.path.islink(real) and os.readlink(real) in (path, self.view.record.own_copy_of(path)):
            return Place(given, path)  # The link only stands for it, and a walk must go on into it.
        if not (is_within(path, self.view.top) or os.path.lexists(real)):
            # Not all that lies beside the project has a link in the copy.
            first_missing = [each for each in with_parents(path) if not os.path.lexists(self._copy + each)][-1]
            if os.path.lexists(self.view.find(first_missing) or ""):
                return Place(given, self.view.locate(path, follow))
        return Place(given, path, real)

    def forget_shortcuts(self) -> None:
        self.shortcuts.clear()
        self.shortcuts_for_looking.clear()
        self.search_folders.clear()

    def is_as_given(self, place: Place, actual: str) -> bool:
        """Tell whether the path as the code spelled it leads there too. Then names and errors stay as they would be."""
        if self._copy and not place.in_copy and os.path.islink(self._copy + place.path):
            return place.given == actual
        if self._copy is None and not self.view.has_diverged and place.given == original_of(place.given):
            return actual == place.path
        return actual in (_real(place.given, False), _real(place.given, True))

    def for_looking(self, place: Place, spelled: str | None = None) -> str:
        actual, folder = place.in_copy or self.view.existing(place.path), place.path.rpartition("/")[0]
        self._stats[folder] += 1
        if spelled and self._stats[folder] > _MOST_STATS and self.is_as_given(place, actual):
            names = () if place.in_copy else self.view.names_that_may_differ(folder)
            if names is not None and not os.path.islink(place.given) and not os.path.isdir(place.given):
                self.shortcuts_for_looking[spelled.rpartition("/")[0]] = names
        return actual

    def for_reading(self, place: Place, spelled: str) -> str:
        view, folder = self.view, place.path.rpartition("/")[0]
        actual = place.in_copy or view.for_reading(place.path)
        view.note_use(place.path)
        if place.in_copy:
            self._note_read_in_copy(place.path, actual)
        names = view.names_that_matter(folder)
        if place.in_copy and self._looks.get(folder, 0) > _MOST_LOOKS:
            names = ()
        if names is not None and self.is_as_given(place, actual) and not os.path.islink(place.given):
            self.shortcuts[spelled.rpartition("/")[0]] = names
        return actual

    def for_writing(self, place: Place, how: Writing) -> str:
        view = self.view
        if not place.in_copy:
            actual = view.for_updating(place.path) if how == "update" else view.for_writing(place.path, how)
            self.mend_link(place.path)
            return actual
        if shared := self._shared(place, how):
            return shared
        if isinstance(view, TrialView):
            view.check_against_inputs(place.path)
        if place.path not in view.record.seen:
            view.record.add("seen", place.path)
        if isinstance(view, IsolatedView) and self._is_anothers_link(view, place.path, place.in_copy):
            if how == "update" and view.is_large_data(place.path):
                return place.in_copy
            draft = f"{place.in_copy}.{os.getpid()}.part"
            if how == "replace":
                open(draft, "wb").close()
                shutil.copymode(place.in_copy, draft)
            else:
                copy_file(place.in_copy, draft)
            os.replace(draft, place.in_copy)
        return place.in_copy

    def for_renaming_to(self, place: Place) -> str:
        if not place.in_copy:
            return self.for_writing(place, "replace")
        if self.view.live.is_given(place.path) and (shared := self._shared(place, "replace")):
            return shared
        if isinstance(self.view, TrialView):
            self.view.check_against_inputs(place.path)
        if place.path not in self.view.record.seen:
            self.view.record.add("seen", place.path)
        return place.in_copy

    def mend_link(self, path: str) -> None:
        """Have the working copy's link to a path follow what has been done to that through the view."""
        if self._copy and os.path.islink(link := self._copy + path) and os.readlink(link) == path:
            if (actual := self.view.find(path)) and actual != path:
                _link(link, actual)
            elif not os.path.lexists(path) and path in self.view.record.written:
                os.unlink(link)

    def make_folder(self, place: Place, mode: int) -> None:
        if not place.in_copy:
            self.view.make_folder(place.path, mode)
        elif not os.path.lexists(place.in_copy) and (shared := self._shared(place, "replace")):
            os.makedirs(shared, mode, exist_ok=True)
        else:
            os.mkdir(place.in_copy, mode)

    def names_in(self, place: Place) -> list[str] | None:
        self.view.check_listing(place.path)
        return None if place.in_copy else self.without_copies(place.path, self.view.names_in(place.path))

    def without_copies(self, folder: str, names: list[str] | None) -> list[str] | None:
        """A search of the project, as by `glob("**/*.csv")`, must not find its files again in the runs' copies."""
        if not (is_within(folder, self.view.spec["root"]) and os.path.exists(f"{folder}/run.json")):
            return names
        shown = "code" if f"{folder}/code" in self.view.record.own_copies else None  # The program's own folder.
        return [name for name in names or os.listdir(folder) if name == shown or not _COPY_OF_PROJECT.fullmatch(name)]

    def _shared(self, place: Place, how: Writing) -> str | None:
        """Link a cache, a database or a file that trials append to into the copy, and return where it really is."""
        view, path, copy = self.view, place.path, str(place.in_copy)
        is_appended = how == "append" and isinstance(view, TrialView) and not view.is_hidden(path)
        if not (view.is_live(path) or is_appended) or view.record.own_copy_of(path):
            return None
        is_new_here = os.path.lexists(copy) and not _is_copy(copy, view.find(path))
        if is_new_here and is_appended and path not in view.record.seen:
            is_new_here = not _is_start_of(copy, path)  # Else other trials have only appended since it was copied.
        if not os.path.isdir(os.path.dirname(copy)) or (is_new_here and not is_appended):
            return None
        for folder in reversed(list(with_parents(path))[1:]):
            if not os.path.isdir(view.find(folder) or ""):
                with suppress(FileExistsError):
                    view.make_folder(folder)
        if is_new_here:  # As a table whose first line the trial has written.
            if view.for_writing(path, "replace") != path:
                return None
            if not os.path.exists(path):
                copy_file(copy, path)
        actual = view.for_writing(path, how)
        _link(copy, actual)
        return actual

    def _note_read_in_copy(self, path: str, actual: str) -> None:
        view, folder = self.view, path.rpartition("/")[0]
        self._looks[folder] = self._looks.get(folder, 0) + 1
        if view.is_live(path):
            return
        if _is_copy(actual, view.find(path)):
            view.note_read(path, actual)
        elif isinstance(view, TrialView):
            with suppress(OSError):
                view.claims.note_reading_back(os.stat(actual).st_ctime)

    def _is_anothers_link(self, view: IsolatedView, path: str, copy: str) -> bool:
        try:
            return os.path.isfile(copy) and os.path.samefile(path, copy) and not view.is_mine(path)
        except OSError:
            return False


def _real(path: str, follow: bool) -> str:
    folder, name = os.path.split(path)
    if follow or name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def _is_copy(copy: str, original: str | None) -> bool:
    try:
        first, second = os.stat(copy), os.stat(original or "")
    except OSError:
        return False
    return (first.st_size, first.st_mtime_ns) == (second.st_size, second.st_mtime_ns)


def _is_start_of(copy: str, original: str) -> bool:
    """Tell whether a file holds what the other begins with, as far as its last bytes show."""
    with suppress(OSError), opened(copy) as first, opened(original) as second:
        second.seek(first.seek(max(os.path.getsize(copy) - _COMPARED_BYTES, 0)))
        end = first.read()
        return second.read(len(end)) == end
    return False


def _link(path: str, target: str) -> None:
    os.symlink(target, draft := f"{path}.{os.getpid()}.part")
    os.replace(draft, path)
