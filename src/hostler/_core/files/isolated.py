"""The views of trials and reruns, which must neither use nor overwrite what another run has made."""

from __future__ import annotations

import errno
import itertools
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.files.claims import EVERY_TRIAL, Claims
from hostler._core.files.paths import is_database
from hostler._core.files.record import RootWrites
from hostler._core.files.view import View, VoidAttempt, Writing, copy_entry
from hostler._core.project.paths import files_below, is_within, name_in_copy, name_of, path_of, with_parents
from hostler._core.store.files import ignore_in_git, replacing
from hostler._core.store.layout import FILE_RECORDS, OUTPUTS_ELSEWHERE, OWN_OUTPUTS, RERUN_INPUTS

if TYPE_CHECKING:
    from hostler._core.protocol.specs import FilesSpec

_MOST_CLAIMED = 2000  # In the root, by one trial.
_MOST_COPIED_FILES, _MOST_COPIED_BYTES = 1000, 256 * 1024 * 1024
_CHECKPOINT_FOLDER = re.compile(r"(step|epoch|iter|ckpt|checkpoint)?[-_=]?\d+", re.IGNORECASE)


def view_of(spec: FilesSpec) -> View:
    return {"run": View, "trial": TrialView, "rerun": RerunView}[spec["mode"]](spec)


class IsolatedView(View):
    """A view that hides some paths, and gives the run a copy of its own of any that it may not write in place.

    Such a copy stands for all that is below its path, and if it is missing, so is the path.
    """

    def is_hidden(self, path: str) -> bool:
        raise NotImplementedError

    def is_anothers(self, path: str) -> bool:
        """Tell whether the path is another trial's, and so is not to be copied."""
        return False

    def is_mine(self, path: str) -> bool:
        """Tell whether the run has made this path in its place."""
        return False

    def has_hidden_names(self, folder: str) -> bool:
        raise NotImplementedError

    def locate(self, path: str, follow: bool = True, depth: int = 0) -> str:
        if not depth:
            known = len(self.record.own_copies)
            self.record.refresh()
            if len(self.record.own_copies) != known:  # Another of its processes has taken one.
                self.forget()
            if OWN_OUTPUTS in path or OUTPUTS_ELSEWHERE in path:  # The code has entered one of its own folders.
                for original, copy in self.record.own_copies.items():
                    if f"{path}/".startswith(f"{copy}/"):
                        path, self.has_diverged = original + path[len(copy) :], True
                        break
        return super().locate(path, follow, depth or 1)

    def find(self, path: str) -> str | None:
        if self.is_live(path):
            return self.record.own_copy_of(path) or path
        return self.record.own_copy_of(path) or (None if self.is_hidden(path) else super().find(path))

    def names_that_may_differ(self, folder: str) -> Collection[str] | None:
        if self.find(folder) != folder or (self.has_hidden_names(folder) and not self.holds_only_inputs(folder)):
            return None
        return {*self.frozen.names_in(folder), *self._own_names(folder)}

    def holds_only_inputs(self, folder: str) -> bool:
        return False

    def names_in(self, folder: str) -> list[str] | None:
        if own := self.record.own_copy_of(folder):
            return os.listdir(own)
        self.existing(folder)
        names, own_names = super().names_in(folder), self._own_names(folder)
        if not (own_names or self.has_hidden_names(folder)):
            return names
        every = dict.fromkeys([*(os.listdir(folder) if names is None else names), *own_names])
        return [name for name in every if os.path.lexists(self.find(f"{folder}/{name}") or "")]

    def for_writing(self, path: str, how: Writing) -> str:
        if own := self.record.own_copy_of(path):
            return own
        if self.is_live(path):
            return self.beside_the_snapshot(path)
        if not os.path.isdir(self.find(path.rpartition("/")[0] or "/") or ""):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if self.may_write_in_place(path, how):
            return super().for_writing(path, how)
        return self.take(path, keeps_content=how != "replace")

    def for_updating(self, path: str) -> str:
        return self.for_reading(path) if self.is_large_data(path) else super().for_updating(path)

    def is_large_data(self, path: str) -> bool:
        """Such a file is not copied, but checked like other data, since `numpy.memmap` asks to write by default."""
        is_large = self.find(path) == path and os.path.isfile(path) and os.path.getsize(path) > _MOST_COPIED_BYTES
        return is_large and not self.is_mine(path) and path not in self._all_writes

    def may_write_in_place(self, path: str, how: Writing) -> bool:
        return False

    def for_program(self, path: str) -> str:
        if own := self.record.own_copy_of(path):
            return own
        if self.is_live(path):
            return path
        if os.path.isdir(path) and not self.is_hidden(path) and self._is_an_output_folder(path):
            return self.take(path, keeps_content=True)  # The program may empty it, or write there under any name.
        if os.path.isfile(path) and self._is_a_runs(path) and os.path.getsize(path) <= _MOST_COPIED_BYTES:
            return self.take(path, keeps_content=True)
        if not self.is_hidden(path):
            return super().for_program(path)
        if os.path.isdir(path):
            return self.take(path, keeps_content=False)
        if self.is_anothers(path):
            return self.for_writing(path, "replace")
        return self.take(path, keeps_content=False)

    @cached_property
    def _all_writes(self) -> RootWrites:
        return RootWrites(self.spec["root"])

    def _is_a_runs(self, path: str) -> bool:
        """Tell whether another run has written a file that this one sees, and that is no trial's download."""
        return not (self.is_mine(path) or self.is_anothers(path) or self.is_hidden(path)) and path in self._all_writes

    def _is_an_output_folder(self, folder: str) -> bool:
        """Tell whether a folder holds another run's outputs, and little enough else to be copied."""
        if is_within(self.top, folder) or is_within(self.spec["root"], folder):
            return False
        has_outputs, count, size = False, 0, 0
        for path in files_below(folder):
            has_outputs = has_outputs or self._is_a_runs(path)
            if self.is_hidden(path):
                has_outputs = True
            else:
                count, size = count + 1, size + os.lstat(path).st_size
            if count > _MOST_COPIED_FILES or size > _MOST_COPIED_BYTES:
                return False
        return has_outputs

    def mend_links(self) -> None:
        """Have the links among the run's outputs lead to its own copies, as they did within the view."""
        for original, copy in list(self.record.own_copies.items()):
            for link in filter(os.path.islink, [copy] if os.path.islink(copy) else files_below(copy)):
                self._mend_link(link, original + link[len(copy) :])
        for link in filter(os.path.islink, list(self.record.written)):
            if self.is_mine(link) and not self.record.own_copy_of(link):
                self._mend_link(link, link)

    def _mend_link(self, link: str, path: str) -> None:
        target = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(link)))
        actual = self.record.own_copy_of(target) or target
        if os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link))) != actual:
            is_near = is_within(actual, self.spec["run_dir"]) and is_within(link, self.spec["run_dir"])
            with replacing(Path(link)) as draft:
                draft.symlink_to(os.path.relpath(actual, os.path.dirname(link)) if is_near else actual)

    def for_moving(self, path: str) -> str:
        os.lstat(self.existing(path))
        return self.for_writing(path, "update")

    def for_removing(self, path: str) -> str | None:
        os.lstat(self.existing(path))
        if is_database(path) and not (self.live.is_given(path) or self.record.own_copy_of(path)):
            self.take(path, keeps_content=False)  # The run wants a new one, and the old one is another's.
        actual = self.for_writing(path, "replace")
        return actual if os.path.lexists(actual) else None

    def make_folder(self, path: str, mode: int = 0o777) -> None:
        if not self.is_live(path) and os.path.lexists(self.find(path) or ""):
            self.note_folder(path, is_new=False)
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        actual = self.for_writing(path, "replace")
        os.mkdir(actual, mode)

    def take(self, path: str, keeps_content: bool) -> str:
        """Give the run a copy of its own of a path, and return that. What the run has made there is moved."""
        copy = self.place_for(path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        self._gather(path, copy, keeps_content)
        self.record.add_own_copy(path, copy)
        self.has_diverged = True
        self.forget()
        return copy

    def _gather(self, path: str, copy: str, keeps_content: bool) -> None:
        actual = self.find(path)
        if actual is None or actual == copy or not os.path.lexists(actual):
            return
        if self.record.own_copy_of(path):
            shutil.move(actual, copy)
        elif os.path.isdir(actual) and not os.path.islink(actual):
            os.makedirs(copy, exist_ok=True)
            names = self.names_in(path)
            for name in os.listdir(actual) if names is None else names:
                is_own = (inner := f"{path}/{name}") in self.record.folders or self.record.own_copy_of(inner)
                self._gather(inner, f"{copy}/{name}", keeps_content)
                if self.is_anothers(inner) and not is_own:
                    with suppress(OSError):
                        os.rmdir(f"{copy}/{name}")
        elif self.is_mine(path):
            shutil.move(path, copy)
        elif keeps_content and not self.is_anothers(path) and not os.path.lexists(copy):
            _copy_once(actual, copy)

    def place_for(self, path: str) -> str:
        """Return the place for a copy: in the run's folder, or beside the path if that is on another file system."""
        above = with_parents(path.rpartition("/")[0])
        there = (each for each in above if os.path.isdir(each) and not (self.is_anothers(each) or self.is_mine(each)))
        anchor = next(there, "/")
        if os.stat(anchor).st_dev == os.stat(self.spec["run_dir"]).st_dev or not os.access(anchor, os.W_OK):
            return f"{self.spec['run_dir']}/{OWN_OUTPUTS}/{name_in_copy(path, self.top)}"
        os.makedirs(f"{anchor}/{OUTPUTS_ELSEWHERE}", exist_ok=True)
        ignore_in_git(Path(anchor, OUTPUTS_ELSEWHERE))
        return f"{anchor}/{OUTPUTS_ELSEWHERE}/{self.spec['id']}/{name_of(path, anchor)}"

    def _own_names(self, folder: str) -> list[str]:
        split = (path.rpartition("/") for path in self.record.own_copies)
        return [name for parent, _, name in split if parent == folder]


class RerunView(IsolatedView):
    """A rerun overwrites nothing, and does not see what runs have written since the first one began.

    It writes in place only to free paths that lie outside the project, or that its new arguments name.
    """

    def is_mine(self, path: str) -> bool:
        return path in self.record.written or any(self.record.folders.get(each) for each in with_parents(path))

    def may_write_in_place(self, path: str, how: Writing) -> bool:
        if self.is_mine(path) or self.record.appended.get(path):
            return True
        if os.path.lexists(path) or self.is_hidden(path) or self.frozen.copy_of(path):
            return False
        named = (path_of(name, self.top) for name in self._inputs["named"])
        return not is_within(path, self.top) or any(is_within(path, each) or is_within(each, path) for each in named)

    def make_folder(self, path: str, mode: int = 0o777) -> None:
        if not (self.record.own_copy_of(path) or os.path.lexists(path)) and self.may_write_in_place(path, "replace"):
            return View.make_folder(self, path, mode)
        return super().make_folder(path, mode)

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        with suppress(OSError, ValueError), open(f"{self.spec['run_dir']}/{FILE_RECORDS}/{RERUN_INPUTS}", "rb") as file:
            return dict(json.load(file))
        return {"hidden": [], "named": [], "data": {"files": {}}, "hidden_after": None}

    @cached_property
    def _hidden(self) -> set[str]:
        return {path_of(name, self.top) for name in self._inputs["hidden"]}

    @cached_property
    def _above_hidden(self) -> set[str]:
        return {each for path in self._hidden for each in with_parents(path.rpartition("/")[0])}

    def find(self, path: str) -> str | None:
        actual = super().find(path)
        # The first run read what another run had written over the snapshot's file.
        is_data = (
            actual and actual == self.frozen.copy_of(path) and name_of(path, self.top) in self._inputs["data"]["files"]
        )
        return path if is_data else actual

    def is_hidden(self, path: str) -> bool:
        if (
            self.frozen.copy_of(path)
            or self.is_mine(path)
            or any(link.startswith(f"{path}/") for link in self.spec["links"])
        ):
            return False
        if (since := self._inputs["hidden_after"]) and os.path.isfile(path):  # Its outputs were not recorded.
            return os.path.getmtime(path) > since and self.has_hidden_names(path.rpartition("/")[0])
        return any(each in self._hidden and not self.frozen.copy_of(each) for each in with_parents(path))

    def has_hidden_names(self, folder: str) -> bool:
        if self._inputs["hidden_after"]:
            return f"{folder}/".startswith(f"{self.top}/")
        return folder in self._above_hidden or any(each in self._hidden for each in with_parents(folder))


class TrialView(IsolatedView):
    """A trial writes in place what no other has claimed. It sees the others' files until one turns out to matter."""

    def __init__(self, spec: FilesSpec) -> None:
        super().__init__(spec)
        self.claims = Claims(spec["claims"], self.top, os.path.basename(spec["run_dir"]), not spec["is_first"])
        self._inputs_read: dict[str, str] = {}  # Other trials' files, by `pattern_of`.
        self._seen: dict[str, str] = {}  # Likewise their results, which the code has only found to be there.

    def is_anothers(self, path: str) -> bool:
        return self.claims.is_anothers(path)

    def is_mine(self, path: str) -> bool:
        return self.claims.owner(path) == self.claims.trial

    def is_hidden(self, path: str) -> bool:
        claims = self.claims
        if (owner := claims.owner(path)) is None:
            parent = path.rpartition("/")[0]
            return (claims.is_anothers(parent) and self.is_hidden(parent)) or self._is_of_another_sweep(path)
        if owner in (claims.trial, EVERY_TRIAL) or claims.is_input(path):
            return False
        if os.path.isdir(path) and (path in self.record.folders or self._holds_inputs(path)):
            return False
        if os.path.isdir(path) and claims.is_marked(path, "named"):  # Its files are hidden one by one.
            return False
        # A working copy's programs cannot be observed, and a trial that has work to lose must not have to run again.
        if self.spec["copy"] or not self.spec["is_first"] or claims.are_separate() or claims.is_result(path):
            return True
        if claims.is_marked(path, "contested") and not os.path.isdir(path):
            return True
        if self.notes_sightings and (not os.path.isdir(path) or _CHECKPOINT_FOLDER.fullmatch(os.path.basename(path))):
            self._seen[claims.pattern_of(path)] = path
        if self.notes_sightings and self.spec["began"] not in self.record.sightings:
            self.record.add("saw", path, self.spec["began"])
        return False

    def _is_of_another_sweep(self, path: str) -> bool:
        """Tell whether a trial of another sweep has written a file since this sweep's command."""
        if not self.trial_that_wrote(path) or self.frozen.copy_of(path) or not os.path.isfile(path):
            return False
        return 0 < self.spec["first_taken"] < os.path.getmtime(path)

    def note_write(self, path: str, how: Writing) -> None:
        is_new = path not in self.record.written and len(self.record.written) < _MOST_CLAIMED
        if how == "append":
            self.root_claims.release(path)
        elif is_new and self.spec["is_in_run_folder"]:
            with suppress(OSError):  # The root may be read-only but for this sweep.
                self.root_claims.release(path)
                self.root_claims.claim(path)
        super().note_write(path, how)

    def holds_only_inputs(self, folder: str) -> bool:
        """A folder of which the trial has read that many files is a data set that one has downloaded."""
        return folder in self.record.data_folders

    def _holds_inputs(self, folder: str) -> bool:
        return (
            self.claims.is_marked(folder, "input") and self.claims.shares_inputs() and not self.claims.is_result(folder)
        )

    def has_hidden_names(self, folder: str) -> bool:
        return bool(self.claims.names_in(folder) or self.root_claims.names_in(folder))

    def for_reading(self, path: str) -> str:
        actual = super().for_reading(path)
        if actual == path and self.is_anothers(path) and not os.path.isdir(path) and not self.claims.is_input(path):
            self.repeat(path)
        return actual

    def note_read(self, path: str, actual: str) -> None:
        if self.is_anothers(path) and os.path.isfile(path):
            self._inputs_read[self.claims.pattern_of(path)] = path
            if not self.record.borrowed and self.claims.is_input(path):
                self.record.add("borrowed", path)
        elif self.is_mine(path):
            with suppress(OSError):
                self.claims.note_reading_back(os.stat(actual).st_ctime)
        super().note_read(path, actual)

    def note_training(self) -> None:
        if self.may_be_preparing:
            self.claims.note_training()
        super().note_training()

    def locate(self, path: str, follow: bool = True, depth: int = 0) -> str:
        return self.without_sightings(super().locate, path, follow, depth)  # To find a path is not yet to look at it.

    def for_writing(self, path: str, how: Writing) -> str:
        if how != "append" and not self.is_mine(path) and not self.record.own_copy_of(path):
            self.check_against_inputs(path)
        return self.without_sightings(super().for_writing, path, how)

    def expect_writes_in(self, folder: str) -> None:
        """The first trial has the folder. One that begins while that is still running gets a copy."""
        self.claims.mark(folder, "named")
        if self.record.own_copy_of(folder) or self.claims.claim(folder):
            return
        is_small = next(itertools.islice(files_below(folder), _MOST_COPIED_FILES, None), None) is None
        if is_small and self.claims.owner(folder) in self.spec["running"]:
            self.take(folder, keeps_content=True)

    def names_in(self, folder: str) -> list[str] | None:
        before = self.notes_sightings
        # Libraries list these in search of packages.
        self.notes_sightings = before and folder != self.spec["cwd"] and folder not in sys.path
        try:
            return super().names_in(folder)
        finally:
            self.notes_sightings = before

    def adopt(self, path: str, transfer: Callable[[str, str], object]) -> None:
        """Move or copy a file that this trial's native code has written to a place of its own."""
        copy = self.place_for(path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        transfer(path, copy)
        self.record.add_own_copy(path, copy)

    def may_write_in_place(self, path: str, how: Writing) -> bool:
        claims = self.claims
        if how == "append" and not self.is_hidden(path):
            if claims.owner(path) != EVERY_TRIAL:
                claims.share(path)
            if path not in self.record.written and path not in self.record.appended:
                claims.mark(path, "joined")
            return True
        if claims.owner(path) == EVERY_TRIAL:
            # A logger rewrites the table that it has begun when it gets a new column.
            if path in self.record.written and not claims.is_marked(path, "joined"):
                return True
            if self.record.appended.get(path):
                return False
        is_free = self.is_mine(path) or not (os.path.lexists(path) or self.frozen.copy_of(path))
        if is_free and claims.claim(path) and not self._is_shared_folder(path):
            return True
        if self.is_anothers(path):
            if how == "update" and not self.is_hidden(path) and not os.path.isdir(path):
                claims.mark_as_result(path)
                self.repeat(path)
            # Two trials that download at once do not make the download a result.
            if claims.is_input(path) and not os.path.isdir(path) and os.lstat(path).st_ctime < self.spec["began"]:
                claims.mark_as_result(path)
            claims.mark(path, "contested")
        return False

    def check_against_inputs(self, path: str) -> None:
        """Have the trial run again if it writes what it has read of another's, or the next of a series of those."""
        if self._inputs_read and (read := self._inputs_read.get(self.claims.pattern_of(path))):
            self.claims.mark_as_result(read)
            self.repeat(read)
        if self._seen and (seen := self._seen.get(self.claims.pattern_of(path))):
            self.repeat(seen)

    def _is_shared_folder(self, path: str) -> bool:
        """Tell whether a folder of this trial's holds anything of another's, so that it may not go as a whole."""
        if not os.path.isdir(path) or os.path.islink(path):
            return False
        inner = (f"{path}/{name}" for name in self.claims.names_in(path))
        is_asked_for = self.claims.is_marked(path, "contested")
        return is_asked_for or any(not self.is_mine(each) or self._is_shared_folder(each) for each in inner)

    def make_folder(self, path: str, mode: int = 0o777) -> None:
        if self.is_live(path) or self.record.own_copy_of(path):
            return super().make_folder(path, mode)
        if not os.path.isdir(self.find(path.rpartition("/")[0] or "/") or ""):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if not (os.path.lexists(path) or self.frozen.copy_of(path)):
            self.check_against_inputs(path)
            self.claims.claim(path)
        if self.is_mine(path):
            return View.make_folder(self, path, mode)
        is_a_file = os.path.lexists(path) and not os.path.isdir(path)
        if not self.is_anothers(path) or path in self.record.folders or is_a_file:
            return super().make_folder(path, mode)
        # Alone, the trial would have made it. Its files in there are kept apart one by one.
        self.claims.mark(path, "contested")
        os.makedirs(path, mode, exist_ok=True)
        return self.note_folder(path, is_new=False)

    def note_moved(self, source: str | None, destination: str | None) -> None:
        super().note_moved(source, destination)
        if source and not os.path.lexists(source):
            self._release(source)
        if destination and self.is_mine(destination) and not os.path.islink(destination):
            for folder, inner, names in os.walk(destination):
                for name in (*inner, *names):
                    self.claims.claim(f"{folder}/{name}")

    def _release(self, path: str) -> None:
        if self.is_mine(path):
            self.claims.release(path)
            for name in self.claims.names_in(path):
                self._release(f"{path}/{name}")

    def repeat(self, path: str) -> None:
        """End this attempt, since it has met another trial's result. The trial then runs again, and sees none."""
        self.claims.separate()
        self.record.add("repeat", path, self.spec["began"])
        raise VoidAttempt(f"{name_of(path, self.top)} is another trial's")


def _copy_once(source: str, copy: str) -> None:
    """Copy a file unless another rank just has, which may be writing to that copy already."""
    copy_entry(source, draft := f"{copy}.{os.getpid()}.part")
    try:
        os.link(draft, copy, follow_symlinks=False)
    except FileExistsError:
        pass
    except PermissionError:  # The file system has no hard links.
        copy_entry(draft, copy)
    os.unlink(draft)
