"""`View`: where each path leads for one run.

A plain run reads its snapshot in place of what the user has edited, and writes where Python would. `IsolatedView`
adds what a trial and a rerun need. Both record what is read and written.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from hostler._core.files.claims import Claims
from hostler._core.files.fingerprints import FILES_OF_A_FOLDER, FIRST_FILES, MOST_FILES, compare, fingerprint
from hostler._core.files.frozen import FrozenFiles
from hostler._core.files.paths import LivePaths, database_of, is_device, original_of
from hostler._core.files.record import FileRecord
from hostler._core.project.opening import copy_file
from hostler._core.project.paths import is_private_name, is_within, name_in_copy, name_of, path_of, with_parents
from hostler._core.store.layout import CLAIMS, FILE_RECORDS, OWN_OUTPUTS, WORKING_COPY

if TYPE_CHECKING:
    from hostler._core.protocol.specs import FilesSpec

T = TypeVar("T")

# `replace` needs nothing of the old content, as when a file is opened with "w", removed, or renamed over.
Writing = Literal["replace", "update", "append"]

_MOST_NEW_FILES_LISTED = 2000  # In the root's list, by one process. An unpacked data set would swell it.
_MOST_LINKS = 40
_ABSOLUTE_PATH = re.compile(r"""(>>?\s*["']?)?(?<![\w./~$})*:-])(/[\w.+@%/-]+)""")


class VoidAttempt(BaseException):
    """The attempt cannot give a right result, and its record says why."""


class View:
    """Maps the paths that a run's code names to those that it gets. Its methods take what `locate` returns."""

    def __init__(self, spec: FilesSpec) -> None:
        self.spec, self.top = spec, spec["top"]
        self.record = FileRecord(spec["run_dir"], self.top, spec["node"])
        self.frozen = FrozenFiles(spec)
        self.live = LivePaths(self.top, [*spec["links"], spec["own_folder"]])
        root = spec["root"]
        self.root_claims = Claims(f"{root}/{CLAIMS}", os.path.dirname(root), name_of(spec["run_dir"], root))
        self._rescued: set[str] = set()
        self.own_code = f"{spec['run_dir']}/code"  # A program may want that name for a folder of its own.
        # What lies in a run's folder, and still has to go through the view.
        self.not_live = (self.own_code, *(f"{spec['run_dir']}/{name}" for name in (WORKING_COPY, OWN_OUTPUTS)))
        self.has_diverged = False  # Some path has led elsewhere, so the system may resolve others differently too.
        self.generation = 0  # Grows whenever an earlier answer of `locate` or `names_that_matter` may be outdated.
        self.notes_sightings, self.may_be_preparing = True, spec["mode"] == "trial"
        self._folders: dict[str, str] = {"": "", "/": ""}
        self._reads: Counter[str] = Counter()  # By folder.
        self._noted: set[str] = set()

    def locate(self, path: str, follow: bool = True, depth: int = 0) -> str:
        """Return the real path for an absolute one, by the links that this run sees."""
        folder, _, name = path.rpartition("/")
        if folder not in self._folders:
            if len(self._folders) > 100_000:
                self.forget()
            self._folders[folder] = self.locate(folder, depth=depth).rstrip("/")
        folder = self._folders.get(folder, folder)
        if name in ("", ".", ".."):
            return (folder.rpartition("/")[0] if name == ".." else folder) or "/"
        path = f"{folder}/{name}"
        if not follow or depth > _MOST_LINKS or path.startswith("/proc/") or is_device(path):
            return path
        actual = self.find(path)
        self.has_diverged |= actual != path
        try:
            target = os.readlink(actual or "")
        except OSError:
            return path
        return self.locate(os.path.join(folder or "/", target), depth=depth + 1)

    def forget(self) -> None:
        self._folders = {"": "", "/": ""}
        self.generation += 1

    def is_live(self, path: str) -> bool:
        """A file of the snapshot is frozen even in a folder that is named like a cache."""
        if self.record.temporary and not self.record.temporary.isdisjoint((*with_parents(path), database_of(path))):
            return True
        return path in self.live and (self.live.is_given(path) or self.frozen.copy_of(path) is None)

    def find(self, path: str) -> str | None:
        """Return where the path's content is, or None if the run is not to see it."""
        if (own := self.record.own_copy_of(path)) or self.live.is_given(path) or path in self.record.temporary:
            return own or path
        return self.frozen.replacement_for(path) or path

    def for_reading(self, path: str) -> str:
        """Like `find`, for a file that is about to be opened."""
        actual = self.existing(path)
        if actual == path and not self.is_live(path):
            if copy := self.frozen.equal_copy_of(path):  # The user may edit the file while it is being read.
                return copy
            self.note_read(path, path)
        return actual

    def without_sightings(self, function: Callable[..., T], *arguments: Any) -> T:
        """Look for something in a way that tells the code nothing of the other trials' files."""
        before, self.notes_sightings = self.notes_sightings, False
        try:
            return function(*arguments)
        finally:
            self.notes_sightings = before

    def note_use(self, path: str) -> None:
        """A file is read or imported. A later sweep must know which files decided a trial's result."""
        if self.spec["mode"] == "trial" and path not in self.record.used and self.frozen.copy_of(path):
            self.record.add("used", path)

    def existing(self, path: str) -> str:
        if (actual := self.find(path)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return actual

    def names_that_matter(self, folder: str) -> Collection[str] | None:
        """Return the only names in a folder whose reads need a look from now on, or None if all still do."""
        if not (folder in self.record.data_folders or self.live.has_folder(folder)):
            return None
        return self.names_that_may_differ(folder)

    def names_that_may_differ(self, folder: str) -> Collection[str] | None:
        """Return the only names in a folder that may lead elsewhere, or None if any may."""
        return self.frozen.names_in(folder).keys()

    def names_in(self, folder: str) -> list[str] | None:
        """Return a folder's listing, or None if that is simply the system's."""
        self._check(folder)
        if not (frozen := self.frozen.names_in(folder)) or self.live.is_given(folder):
            return None
        names = os.listdir(folder) if os.path.isdir(folder) else []
        added = {name for name in self.frozen.added_among(folder, names) if not self.is_live(f"{folder}/{name}")}
        gone = [name for name in frozen.keys() - names if self.find(f"{folder}/{name}") != f"{folder}/{name}"]
        return [name for name in names if name not in added] + sorted(gone)

    def check_listing(self, folder: str) -> None:
        """Refuse to list a folder of which this host has only a part, since the code would take that for all of it.

        A folder that is missing altogether is allowed: the code may be about to download it. So are those in which
        libraries search for packages.
        """
        if not self.spec["unsent"] or folder in (self.top, self.spec["cwd"]):
            return
        name = name_of(folder, self.top)
        unsent = next((each for each in self.spec["unsent"] if os.path.dirname(each) == name), None)
        if not unsent or os.path.lexists(self.find(path := path_of(unsent, self.top)) or ""):
            return
        self.record.refresh()
        if self.record.has_written(path) or folder in (original_of(os.path.realpath(each)) for each in sys.path):
            return
        self.refuse(
            f"the code lists {name}, but {unsent} was too large to be sent to this host: give `--include {name}`, "
            "or put the folder on the host and give its absolute path; to run without that part, add it to .gitignore"
        )

    def for_writing(self, path: str, how: Writing) -> str:
        """Return the path to write, rename or remove."""
        if self.is_live(path) or self.record.own_copy_of(path):
            return self.beside_the_snapshot(path)
        self._restore_folder(path.rpartition("/")[0])
        if how != "append" and self.spec["mode"] == "run" and path not in self._rescued:
            self._rescued.add(path)
            self._rescue(path)
        self.note_write(path, how)
        return path

    def trial_that_wrote(self, path: str) -> str | None:
        """Return the folder of the trial, of any sweep in the root, whose output lies in this place."""
        name = self.root_claims.owner(path)
        return f"{self.spec['root']}/{name}" if name and os.path.isdir(f"{self.spec['root']}/{name}") else None

    def _rescue(self, path: str) -> None:
        """Give trials their outputs at or below a path that this run is about to write over or remove."""
        if not (os.path.lexists(path) and os.path.isdir(f"{self.spec['root']}/{CLAIMS}")):
            return
        if os.path.isdir(path) and not os.path.islink(path):
            for name in os.listdir(path):
                self._rescue(f"{path}/{name}")
        elif run_dir := self.trial_that_wrote(path):
            record, copy = FileRecord(run_dir, self.top), f"{run_dir}/{OWN_OUTPUTS}/{name_in_copy(path, self.top)}"
            if path in record.kept and not record.own_copy_of(path) and compare(path, record.kept[path]) == "same":
                os.makedirs(os.path.dirname(copy), exist_ok=True)
                copy_entry(path, copy)
                record.add_own_copy(path, copy)
            self.root_claims.release(path)

    def for_updating(self, path: str) -> str:
        """Return the path to open for reading and writing."""
        return self.for_writing(path, "update")

    def beside_the_snapshot(self, path: str) -> str:
        """Return where to write a live path: never in the snapshot, whose files other runs share."""
        if is_within(path, self.own_code) and self.own_code not in self.record.own_copies:
            self.record.add_own_copy(self.own_code, f"{self.own_code}.from-program")
            self.has_diverged = True
        if (own := self.record.own_copy_of(path)) and path != self.own_code:
            os.makedirs(os.path.dirname(own), exist_ok=True)
        return own or path

    def for_moving(self, path: str) -> str:
        """Return the path to rename to another."""
        if not os.path.lexists(path) and (copy := self.frozen.replacement_for(path)):
            self._restore_folder(path.rpartition("/")[0])
            copy_entry(copy, path)
        return self.for_writing(path, "update")

    def for_removing(self, path: str) -> str | None:
        """Return the path to remove, or None if the run is only to stop seeing it."""
        is_only_frozen = not os.path.lexists(path) and self.frozen.replacement_for(path)
        actual = self.for_writing(path, "replace")
        return None if is_only_frozen else actual

    def for_program(self, path: str) -> str:
        """Return the path to give a program that may read it or write it."""
        actual = self.find(path) or path
        if actual == path or os.path.isdir(actual):
            return path
        # Not the snapshot's own file, which other runs share.
        copy = f"{self.spec['run_dir']}/{FILE_RECORDS}/given/{name_in_copy(path, self.top)}"
        if not os.path.lexists(copy):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            copy_entry(actual, copy)
        return copy

    def with_actual_paths(self, text: str) -> str:
        """Return a shell's command or an argument with the absolute paths outside the project as the run has them."""

        def actual(found: re.Match[str]) -> str:
            path, redirection = self.locate(found[2].rstrip("/") or "/"), found[1] or ""
            variable = re.search(r"(\w+)=[\"']?$", text[max(found.start() - 80, 0) : found.start()])
            spelled = rf"[\"']?(\$\{{?{variable[1]}\b\}}?|{re.escape(found[2])})" if variable else re.escape(found[2])
            is_appended = ">>" in redirection or re.search(rf"(>>|tee -a)\s*{spelled}[\"']?(\s|;|$)", text)
            if is_within(path, self.top) or is_within(self.top, path) or self.is_live(path) or is_appended:
                return found[0]
            if path.count("/") < 2:  # Far more likely a part of a pattern than a path.
                return found[0]
            if re.search(rf"\bmkdir\b[^\n;&|]*\s{spelled}", text):
                self.expect_writes_in(path)
            if redirection and os.path.isdir(os.path.dirname(path)) and not text.startswith("$", found.end()):
                own = self.for_writing(path, "replace")
            elif (own := self.for_program(path)) == path and path not in self.record.named:
                self.record.add("named", path)
            return found[0] if own == path else redirection + own + "/" * found[2].endswith("/")

        return _ABSOLUTE_PATH.sub(actual, text)

    def expect_writes_in(self, folder: str) -> None:
        """A shell script is about to make this folder, or to use the one that is there."""

    def note_temporary(self, path: str) -> None:
        if self.spec["mode"] == "run":
            self.record.temporary.add(path)
        else:  # Its other processes must know too.
            self.record.add("temporary", path)

    def was_written_lately(self, path: str) -> bool:
        """Tell whether any run of the root has been seen to write the path since this attempt began."""
        return (self.frozen.writes.last_write(path) or 0) >= self.spec["began"]

    def note_moved(self, source: str | None, destination: str | None) -> None:
        """A path has been renamed, or with only one of the two, removed or linked."""
        self.forget()
        for path in (source, destination):
            self.record.temporary.discard(path or "")

    def make_folder(self, path: str, mode: int = 0o777) -> None:
        if self.is_live(path):
            return os.mkdir(self.beside_the_snapshot(path), mode)
        self._restore_folder(path.rpartition("/")[0])
        is_new = not os.path.lexists(path)
        try:
            os.mkdir(path, mode)
        finally:
            self.note_folder(path, is_new and os.path.isdir(path))

    def for_entering(self, folder: str) -> str:
        """Return the folder to work in. Never the snapshot's, since native code would write there."""
        self._restore_folder(folder)
        actual = self.existing(folder)
        return folder if is_within(actual, self.spec["snapshot"]) else actual

    def check_module(self, path: str) -> None:
        """Freeze a module of the user's that is about to be imported, if the snapshot lacks it."""
        if path in self.live or self.frozen.copy_of(path) or self.find(path) != path:
            return
        self._check(path)
        self.record.refresh()
        changed = os.stat(path).st_mtime
        if self.record.has_written(path) or changed >= self.spec["began"] or not self.spec["is_at_home"]:
            return
        if self.spec["taken"] and changed > self.spec["taken"] and path not in self.frozen.writes:
            self.refuse(
                f"{name_of(path, self.top)} has changed since the command, and is not in the snapshot, since nothing "
                "showed that the code imports it: name it with --include, or with --link for today's"
            )
        with suppress(OSError):
            self.frozen.add_module(path)

    def note_training(self) -> None:
        """The code has logged a metric or saved a model."""
        self.may_be_preparing = False

    def note_read(self, path: str, actual: str) -> None:
        """Fingerprint a file if it is data, as far as the bounds allow."""
        folder, _, name = path.rpartition("/")
        self._reads[folder] += 1
        if self._reads[folder] == FIRST_FILES * 2 and folder not in self.record.data_folders:
            self._note_data_folder(folder)
        if path in self._noted:
            return
        self._noted.add(path)
        if (copy := self.frozen.copy_of(path)) and not self.frozen.differs(actual, copy):
            return
        self._check(path)
        self.record.refresh()
        was_sent = self.spec["snapshot"] == self.top and is_within(path, self.top)  # A scratch folder's.
        if was_sent or self.record.has_written(path) or self.record.own_copy_of(path) or is_private_name(name):
            return
        with suppress(OSError):
            status, known = os.stat(actual), self.record.data.get(path)
            if not stat.S_ISREG(status.st_mode) or (known and known[:2] == (status.st_size, status.st_mtime_ns)):
                return
            count = len(self.record.data)
            if known or count < FIRST_FILES or (count < MOST_FILES and self._reads[folder] <= FILES_OF_A_FOLDER):
                self.record.add("read", path, *fingerprint(actual))
            elif folder not in self.record.data_folders:
                self._note_data_folder(folder)

    def note_write(self, path: str, how: Writing) -> None:
        """Record a write to a path in its own place."""
        if f"{how} {path}" in self._noted or not os.path.isdir(path.rpartition("/")[0] or "/"):
            return
        self._noted.add(f"{how} {path}")
        is_new = not os.path.lexists(path)
        if how == "append":
            self.record.add("appended", path, is_new)
        else:
            self.record.add("wrote", path, self.spec["began"])
        if not is_new or len(self.record.written) < _MOST_NEW_FILES_LISTED:
            self.frozen.writes.add(path, "appended" if how == "append" else "wrote")

    def note_folder(self, path: str, is_new: bool) -> None:
        if path not in self.record.folders or (is_new and not self.record.folders[path]):
            self.record.add("folder", path, is_new)
            if is_new and len(self.record.folders) < _MOST_NEW_FILES_LISTED:
                self.frozen.writes.add(path, "made")

    def refuse(self, message: str) -> None:
        self.record.add("refused", self.top, self.spec["began"], message)
        raise VoidAttempt(message)

    def _note_data_folder(self, folder: str) -> None:
        is_own = self.record.folders.get(folder) or self.record.has_written(folder)
        self.record.add("read-folder", folder, time.time_ns(), 0 if is_own else None)

    def _check(self, path: str) -> None:
        """Refuse to go on with a path that is not as it was, for lack of it in the snapshot."""
        spec = self.spec
        if not (spec["has_limits"] or spec["too_large"] or spec["earlier_outputs"]) or self.record.has_written(path):
            return
        if any(self.record.folders.get(each) for each in with_parents(path)):
            return
        if problem := self.frozen.problem_with(path):
            self.refuse(problem)
        if (folder := self.frozen.lacking(path, spec["earlier_outputs"])) and folder not in self.record.lacked:
            # A script may look there for a checkpoint before it saves its own, so only its end will tell.
            message = "holds an earlier run's outputs, which were not sent to this host: send them with --include"
            self.record.add("lacked", folder, f"{name_of(folder, self.top)} {message}")

    def _restore_folder(self, folder: str) -> None:
        """Make a folder again that the user has deleted, and that the run still sees."""
        if not os.path.isdir(folder or "/") and is_within(folder, self.top) and self.frozen.replacement_for(folder):
            os.makedirs(folder, exist_ok=True)


def copy_entry(source: str, copy: str) -> None:
    """Copy a file, a link or a folder, with its modes and times."""
    mode = os.lstat(source).st_mode
    if stat.S_ISDIR(mode):
        shutil.copytree(source, copy, symlinks=True, copy_function=copy_entry)
    elif stat.S_ISREG(mode):
        copy_file(source, copy)
    else:
        shutil.copy2(source, copy, follow_symlinks=False)
