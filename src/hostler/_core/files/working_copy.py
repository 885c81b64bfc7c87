"""A working copy: a run's view of the project as real files, for shells and other programs that cannot be hooked.

Each path is repeated whole within it, so that `../data` is found. What the programs write there is then written
through the view, and so ends where the same write from Python would.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import stat
import sys
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core import boot
from hostler._core.files.claims import one_at_a_time
from hostler._core.files.databases import destination_of, is_sqlite
from hostler._core.files.isolated import IsolatedView, TrialView
from hostler._core.files.paths import database_of, is_database, is_lock, original_of
from hostler._core.files.record import RootWrites
from hostler._core.files.view import View, VoidAttempt
from hostler._core.project.opening import copy_file, keeps_access_time, opened
from hostler._core.project.paths import files_below, is_same, is_within, name_of, shell_script_in, with_parents
from hostler._core.store.files import ignore_in_git, replace_file, replacing
from hostler._core.store.layout import WORKING_COPY

if TYPE_CHECKING:
    from hostler._core.protocol.specs import FilesSpec

_QUICKEST, _PAUSE_PER_UPDATE = 0.05, 30  # So that updates take a thirtieth of the time at most.
_CLOCK_TICK = 20_000_000  # Nanoseconds.
_STATE, _PROGRAMS, _DRAFT = ".state.json", ".programs", ".draft-"
_MOST_CHECKED_BYTES = 64 * 1024
_LARGE_FOLDER = 1000  # Files below it. Such a folder is linked whole.
_MOST_BESIDE = 300  # Links in each folder above the project.
_EDITED_BY_HAND = (".py", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".ini")
_SMALL_BYTES, _MOST_OUTPUT_BYTES = 1024 * 1024, 2 * 1024**3
_BESIDE = re.compile(r"(?<![\w/.])(?:\.\./)+\w[\w.-]*")
_APPENDING = re.compile(r"""(?:>>|tee\s+(?:-a|--append))\s*["']?([^\s"';|&)]+)""")
# What `flock` may get: its first operand, the file of a numbered descriptor, or a variable's value.
_LOCKED = re.compile(r"""(?:\bflock(?:\s+-\S+|\s+[\d.]+)*\s+|\b\d+(?:>>?|<>)\s*|\w=)["']?([^\s"'`;|&()<>=]+)""")
# `find data` would list nothing of a large folder, which here is a link. From `.`, links would lead in a circle.
_FIND = """\
case "$1" in -[HLP]) ;; "" | . | ./ | -*) set -- -H "$@" ;; *) set -- {flag} "$@" ;; esac
exec {find} "$@"
"""

_Stamp = list[int]  # Inode, size and time. Empty for a folder.


def within_copy(text: str, spec: FilesSpec, copy: str) -> str:
    """Return a text in which absolute paths into the project, other than to the run's folder, lead into the copy."""
    if spec["mode"] == "trial" and "bin/flock" in text:
        text = re.sub(r"(?<![\w./-])(/usr)?/bin/flock(?= )", "flock", text)  # For the copy's own.
    if (top := spec["top"]) not in text:
        return text
    pattern = rf"(?<![\w./-])(?!{re.escape(spec['own_folder'])}){re.escape(top)}(?![\w.-])"
    return re.sub(pattern, lambda _: copy + top, text)


def variables_in(copy: str, top: str, cwd: str, environment: dict[str, str]) -> dict[str, str]:
    """Return the environment for a program that works in the copy."""
    moved = {name: copy + top for name, value in environment.items() if value.rstrip("/") == top and name != "HOME"}
    moved["PATH"] = f"{copy}/{_PROGRAMS}:{environment.get('PATH', os.defpath)}"
    if "PYTHONPATH" in environment:
        folders = environment["PYTHONPATH"].split(os.pathsep)
        inside = (copy + each if is_within(each, top) and os.path.isdir(copy + each) else each for each in folders)
        moved["PYTHONPATH"] = os.pathsep.join(inside)
    return environment | moved | {"PWD": cwd}


class WorkingCopy:
    """One copy on the disk, with what it held when it was last brought in line with the view."""

    def __init__(self, view: View, path: str) -> None:
        self._view, self.path = view, path
        self._is_isolated = isinstance(view, IsolatedView)
        self._known: dict[str, _Stamp] = {}  # By the path that an entry stands for.
        self._listed: dict[str, int] = {}  # The time of each folder when its entries were taken.
        self._has_inner_links = False  # A folder below one of the project's is linked whole.
        self._filled_at = time.time_ns() - _CLOCK_TICK
        self._has_command = False  # It is for a program other than Python.
        self._tops: list[str] = []  # Outside these folders, all that is not frozen is only linked.
        self._appended: set[str] = set()  # The names that shell scripts append to, as they spell them.
        self._locks: set[str] = set()  # Those that they give to `flock`, likewise.
        self._takes_locks = False
        self._lock, self._has_ended = threading.RLock(), False
        self._outputs: set[str] | None = None
        self._is_in_use = False
        self._programs: list[Callable[[], bool]] = []  # Each tells whether one is still running here.
        self._checksums: dict[str, int] = {}  # Of the small files that are linked.

    def fill(self, folders: Iterable[str], command: str = "") -> None:
        """Make the copy, with the project and these other folders."""
        os.makedirs(f"{self.path}/{_PROGRAMS}", mode=0o700)
        os.chmod(self.path, 0o700)  # It has the project's private files too.
        ignore_in_git(Path(self.path))
        self._read_script(command)
        self._has_command = bool(command)
        home = os.path.realpath(os.path.expanduser("~"))
        tops = list(dict.fromkeys([self._view.top, *folders]))
        self._tops = [top for top in tops if not is_within(home, top)]
        above = sorted({each for top in tops for each in with_parents(top)})
        for folder in above:
            os.mkdir(self.path + folder)
            self._known[folder] = []
        for folder in [*reversed(above), ""]:  # The scripts first, which say what lies beside the project.
            self._bring_tree(folder)
        if self._locks:
            self._make_locks()
            self._bring_changes()
        if find := shutil.which("find"):
            self._add_program(
                "find", _FIND.format(find=shlex.quote(find), flag="-L" if self._has_inner_links else "-H")
            )
        if isinstance(self._view, TrialView) and (flock := shutil.which("flock")):
            self._add_program("flock", f'exec {shlex.join(boot.command(boot.FLOCK, flock))} "$@"\n')
        self._is_in_use = True
        self._save()

    def update(self) -> None:
        """Pass on what has been written here, and take in what has been added to the project or removed from it."""
        with self._lock:
            if not self._has_ended:
                self._view.record.refresh()
                if self._send(is_last=False) | self._bring_changes():
                    self._save()

    def keep_updated(self, is_running: Callable[[], bool], call: Callable[[Callable[[], None]], Any]) -> None:
        """Update on a thread, by `call`, so that outputs show in the project while the program runs."""
        with self._lock:
            self._programs = [*(each for each in self._programs if each()), is_running]

        def loop() -> None:
            pause, began = _QUICKEST, time.monotonic()
            while True:
                time.sleep(pause)
                if self._has_ended or not is_running():
                    return
                before = time.monotonic()
                with suppress(OSError):  # The last update reports it.
                    call(self.update)
                took = time.monotonic() - before
                pause = max(min(_QUICKEST + (before - began) / 100, 2.0), _PAUSE_PER_UPDATE * took)

        threading.Thread(target=loop, name="hostler-files", daemon=True).start()

    def refresh(self, command: str) -> None:
        """Before another program: also take in what the run's Python code has changed since the last."""
        with self._lock:
            self._read_script(command)
            self._send(is_last=False)
            self._make_locks()
            for path in [path for path, stamp in self._known.items() if stamp]:
                is_written = self._view.record.has_written(path) or self._view.record.own_copy_of(path)
                if is_written and not is_same(self._view.find(path), self.path + path):
                    self._drop(path)
            self._listed = dict.fromkeys(self._listed, 0)
            self._bring_changes()
            self._save()

    def stop_updating(self) -> None:
        with self._lock:
            self._has_ended = True

    def finish(self) -> None:
        """Pass on all that has been written in a copy that nothing uses now, and delete it. On an error, it stays."""
        with suppress(FileNotFoundError):  # Then it was never complete, and nothing has run in it.
            state = json.loads(Path(self.path, _STATE).read_bytes())
            self._known, self._appended = state["known"], set(state["appended"])
            self._has_command, self._filled_at = state["has_command"], state["filled_at"]
            self._checksums, self._takes_locks = state["checksums"], state.get("takes_locks", False)
        if self._known:
            with suppress(VoidAttempt):
                self._send(is_last=True)
            self._repair_environments()
        for folder, _, _ in os.walk(self.path):
            if not os.access(folder, os.W_OK):
                os.chmod(folder, 0o700)
        shutil.rmtree(self.path, ignore_errors=True)

    # From the view to the copy.

    def _add_program(self, name: str, script: str) -> None:
        """Put a shell script first on the copy's PATH."""
        Path(self.path, _PROGRAMS, name).write_text(f"#!/bin/sh\n{script}")
        os.chmod(f"{self.path}/{_PROGRAMS}/{name}", 0o700)

    def _read_script(self, text: str) -> None:
        """Note the files that a shell's command or script shares with other runs."""
        self._appended.update(_APPENDING.findall(text))
        if "flock" in text:
            self._takes_locks = True
            self._locks.update(word for word in _LOCKED.findall(text) if is_lock(word) and "$" not in word)

    def _make_locks(self) -> None:
        """Create the lock files in the project. One that `flock` made in the copy would exclude no other run."""
        for word in self._locks:
            path = self._view.locate(os.path.join(self._view.spec["cwd"], word))
            if is_within(path, self._view.top) and self._view.is_live(path):
                with suppress(OSError):
                    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))

    def _bring_tree(self, top: str) -> None:
        pending = deque([top])
        while pending:
            folder = pending.popleft()
            links_only = not any(is_within(folder, each) for each in self._tops)
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                if folder:
                    self._listed[folder] = self._time_of(folder)
                for name in self._names_in(folder, _MOST_BESIDE if links_only else None):
                    path = f"{folder}/{name}"
                    if path not in self._known and not name.startswith(WORKING_COPY) and name != "__pycache__":
                        with suppress(FileNotFoundError, FileExistsError, PermissionError):
                            if self._bring(path, links_only):
                                pending.append(path)

    def _time_of(self, folder: str) -> int:
        """Return 0 for a folder that may change again within the same tick of the clock."""
        changed = os.stat(self._view.existing(folder)).st_mtime_ns
        return changed if time.time_ns() - changed > _CLOCK_TICK else 0

    def _names_in(self, folder: str, most: int | None = None) -> list[str]:
        if folder and (names := self._view.names_in(folder)) is not None:
            return names
        with os.scandir(folder or "/") as entries:
            return [entry.name for entry in islice(entries, most)]

    def _bring(self, path: str, links_only: bool) -> bool:
        """Make one entry. Return whether it is a folder whose entries are still to be made."""
        view, copy, database = self._view, self.path + path, database_of(path)
        if (actual := view.find(path)) is None or (database and self._has_own_database(database)):
            return False
        if not (self._is_isolated or links_only or view.is_live(path)) and is_sqlite(path):
            view.record.add("temporary", path)  # From now on it is used in its place, as one named `.db` is.
            actual = view.find(path) or path
        if database and (not self._is_isolated or self._is_own(database)) and is_sqlite(view.find(database) or ""):
            return False  # SQLite looks for its journal beside the target of the database's link.
        status, is_frozen = os.lstat(actual), view.frozen.copy_of(path) and not view.live.is_given(path)
        if stat.S_ISDIR(status.st_mode) and not self._is_linked_whole(path, actual, bool(is_frozen), links_only):
            os.mkdir(copy, status.st_mode & 0o777 | 0o700)
            self._known[path] = []
            return True
        if stat.S_ISLNK(status.st_mode) and not links_only:
            target = os.readlink(actual)
            is_inside = is_within(target, view.top) or (is_frozen and os.path.isabs(target) and actual != path)
            real = view.locate(path)
            if not (is_within(real, view.top) or view.is_live(real)) and os.path.isdir(real):
                is_inside, target = False, self._folder_for_programs(real) or target
            os.symlink(self.path + target if is_inside else target, copy)
        elif not stat.S_ISREG(status.st_mode) or view.is_live(path) or (links_only and not is_frozen):
            os.symlink(actual, copy)
            is_data = stat.S_ISDIR(status.st_mode) and not (
                links_only or view.is_live(path) or path == view.spec["root"]
            )
            self._has_inner_links |= is_data and os.path.dirname(path) != view.top
        elif self._is_own(path) and is_sqlite(actual):
            os.symlink(actual, copy)
        elif is_frozen and not view.record.has_written(path) and not view.record.own_copy_of(path):
            return self._bring_file(path, view.frozen.equal_copy_of(path) or actual, status, self._copy_frozen)
        elif self._needs_a_copy(path, status.st_size):
            return self._bring_file(path, actual, status, copy_file)
        else:
            try:
                os.link(actual, copy)
            except OSError:
                os.symlink(actual, copy)
            if not self._is_isolated and (checksum := _checksum(copy, status)) is not None:
                self._checksums[path] = checksum
        self._known[path] = _stamp(os.lstat(copy))
        return False

    def _is_own(self, path: str) -> bool:
        """Tell whether a trial or a rerun has made this file, or has a copy of it."""
        view = self._view
        return isinstance(view, IsolatedView) and (view.is_mine(path) or bool(view.record.own_copy_of(path)))

    def _has_own_database(self, path: str) -> bool:
        """Tell whether a program has made this one here. The project's journal of that name is then another's."""
        copy = self.path + path
        return self._is_database(path) and os.path.isfile(copy) and not os.path.islink(copy)

    def _is_database(self, path: str) -> bool:
        return is_database(path) or is_sqlite(self.path + path)

    def _bring_file(self, path: str, source: str, status: os.stat_result, copy: Callable[[str, str], object]) -> bool:
        """Copy a file, but never over one that the program has written meanwhile."""
        place = self.path + path
        draft = f"{self.path}/{_DRAFT}{os.path.basename(path)[-100:]}" if self._is_in_use else place
        copy(source, draft)
        os.utime(draft, ns=(0, status.st_mtime_ns))  # Our own read must not count as the program's.
        stamp = _stamp(os.lstat(draft))
        if draft != place:
            _move_unless_there(draft, place)
        self._known[path] = stamp
        return False

    def _folder_for_programs(self, folder: str) -> str | None:
        """A program may write in this folder outside the project. Return the run's own, if it must have one."""
        view = self._view
        if not self._has_command or is_within(view.top, folder):
            return None
        view.expect_writes_in(folder)
        if (actual := view.for_program(folder)) != folder:
            return actual
        if folder not in view.record.named:
            view.record.add("named", folder)
        return None

    def _is_linked_whole(self, path: str, actual: str, is_frozen: bool, links_only: bool) -> bool:
        view = self._view
        if is_frozen and actual == path and view.frozen.copy_of(path) == view.spec["snapshot"]:
            return True  # It only leads to where the project was.
        if is_frozen or actual != path:
            return False
        if path == view.spec["root"] or view.is_live(path) or view.live.has_folder(path):
            return True
        if view.names_in(path) is not None:
            return False
        return links_only or next(islice(files_below(path), _LARGE_FOLDER, None), None) is not None

    def _copy_frozen(self, actual: str, copy: str) -> None:
        copy_file(actual, copy)
        if (text := shell_script_in(copy)) is None:
            return
        self._read_script(text)
        for word in _BESIDE.findall(text):
            path = self._view.locate(f"{self._view.spec['cwd']}/{word}")
            if os.path.isdir(path) and not (is_within(path, self._view.top) or self._view.is_live(path)):
                self._folder_for_programs(path)
        if (moved := within_copy(self._view.with_actual_paths(text), self._view.spec, self.path)) != text and os.access(
            copy, os.W_OK
        ):
            Path(copy).write_bytes(os.fsencode(moved))

    def _needs_a_copy(self, path: str, size: int) -> bool:
        """Tell whether a link would let a program of a trial or a rerun overwrite what is not its own."""
        view = self._view
        # Through a link, the user's edit would pass for this run's write, which other runs do not freeze.
        if path.endswith(_EDITED_BY_HAND) and size <= _SMALL_BYTES and not view.record.has_written(path):
            return True
        if not isinstance(view, IsolatedView) or self._is_own(path):
            return False
        if size <= _SMALL_BYTES:
            return True
        return size <= _MOST_OUTPUT_BYTES and self._is_an_output(path) and not view.is_anothers(path)

    def _is_an_output(self, path: str) -> bool:
        """Tell whether some run of the root has written the file."""
        if self._outputs is None:
            self._outputs = {each for _, kind, each in RootWrites(self._view.spec["root"]).read_on() if kind == "wrote"}
        return path in self._outputs

    def _bring_changes(self) -> bool:
        has_changed = False
        for folder, listed_at in list(self._listed.items()):
            with suppress(OSError):
                if listed_at and self._time_of(folder) == listed_at:
                    continue
                has_changed = True
                for name in os.listdir(self.path + folder):
                    path, copy = f"{folder}/{name}", f"{self.path}{folder}/{name}"
                    if self._known.get(path) == _stamp(status := os.lstat(copy)) and self._known[path]:
                        is_replaced = status.st_nlink == 1 and not (self._is_isolated or os.path.islink(copy))
                        actual = self._view.find(path)
                        if not os.path.lexists(actual or "") or (is_replaced and not is_same(actual, copy)):
                            self._drop(path)
                self._bring_tree(folder)
        return has_changed

    def _drop(self, path: str) -> None:
        """Remove a file from the copy, unless the program has just begun to write it."""
        with suppress(FileNotFoundError, FileExistsError):
            os.rename(self.path + path, draft := f"{self.path}/{_DRAFT}")
            if _stamp(os.lstat(draft)) == self._known[path] or os.path.islink(draft):
                os.unlink(draft)
            else:
                _move_unless_there(draft, self.path + path)
        del self._known[path]

    # From the copy to the view.

    def _send(self, is_last: bool) -> bool:
        found: dict[str, os.stat_result] = {}
        pending = [""]
        for folder in pending:
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path + folder) as entries:
                for entry in entries:
                    if entry.name != "__pycache__" and (folder or not entry.name.startswith(".")):
                        with suppress(FileNotFoundError):
                            found[path := f"{folder}/{entry.name}"] = entry.stat(follow_symlinks=False)
                            if stat.S_ISDIR(found[path].st_mode):
                                pending.append(path)
        changed = {path: status for path, status in found.items() if self._known.get(path) != _stamp(status)}
        replaced = [path for path, status in changed.items() if bool(self._known.get(path)) != bool(_stamp(status))]
        gone = sorted({*(self._known.keys() - found.keys()), *(self._known.keys() & replaced)}, reverse=True)
        # A file that was renamed is placed under its new name first, so that it always has one.
        for path in (path for path in gone if path in found or path.rpartition("/")[0] in replaced):
            self._send_removal(path)
        may_be_open = any(is_running() for is_running in self._programs)
        for path in [path for path, status in changed.items() if is_last and path.endswith("-wal") and status.st_size]:
            if (database := database_of(path)) in found and is_sqlite(self.path + database):
                changed[database] = found[database]  # Its latest rows are only in the journal.
        for path, status in sorted(changed.items()):  # A database comes before its journal.
            try:
                if not (stat.S_ISREG(status.st_mode) and (database_of(path) in found or self._is_database(path))):
                    self._send_entry(path, status)
                    self._known[path] = _stamp(status)
                elif may_be_open:
                    self._hold_back(path)
                    del changed[path]
                else:
                    self._send_database(path, status, is_last)
            except FileNotFoundError:
                if is_last and os.path.lexists(self.path + path):
                    raise
        for path in (path for path in gone if path not in found and path in self._known):
            self._send_removal(path)
        if is_last and self._has_command:
            self._note_reads(found)
        if is_last and isinstance(self._view, TrialView):
            self._mark_inputs(self._view, found)
        return bool(changed or gone)

    def _send_entry(self, path: str, status: os.stat_result) -> None:
        view, copy = self._view, self.path + path
        self._send_parent(path)
        if stat.S_ISDIR(status.st_mode):
            with suppress(FileExistsError):
                view.make_folder(path, status.st_mode & 0o777 | 0o700)
        elif stat.S_ISLNK(status.st_mode):
            target = original_of(os.readlink(copy))
            view.record.refresh()  # A worker may just have pointed the link at its own copy, which it must not replace.
            if target not in (path, view.record.own_copy_of(path)) and not path.endswith(".part"):
                with replacing(Path(view.for_writing(path, "replace"))) as draft:
                    draft.symlink_to(target)
        elif self._is_only_touched(path, status):
            return
        elif stat.S_ISREG(status.st_mode) and not self._send_appended(path, status):
            if isinstance(view, IsolatedView) and not view.record.own_copy_of(path):
                self._check_overwriting(view, path, status)
            _place(copy, view.for_writing(path, "replace"))

    def _send_parent(self, path: str) -> None:
        if not os.path.isdir(self._view.find(parent := path.rpartition("/")[0] or "/") or ""):
            self._send_entry(parent, os.stat(self.path + parent))  # The user has deleted it.

    def _hold_back(self, path: str) -> None:
        """Take back the second name that a database got while it was still an empty file."""
        is_ours = (
            not self._is_isolated and self._known.get(path, [])[1:2] == [0] and self._view.record.has_written(path)
        )
        if is_ours and os.path.samefile(self.path + path, path):
            del self._known[path]
            self._save()  # Else a recovery would take the file for one that it may put over another run's.
            os.unlink(path)

    def _send_database(self, path: str, status: os.stat_result, is_last: bool) -> None:
        """Pass on a database or its journal. Later programs get a link, and so use the journal that all others do."""
        # To a trial or a rerun, one without a database's name is an output like any other.
        if self._view.is_live(path) or (not self._is_isolated and self._is_database(database_of(path) or path)):
            self._send_parent(path)
            if destination := destination_of(self._view, path, self.path + path, is_new=path not in self._known):
                _place(self.path + path, destination)
        else:
            self._send_entry(path, status)
        self._known[path] = _stamp(status)
        if not is_last:
            self._drop(path)
            self._bring(path, links_only=False)

    def _is_only_touched(self, path: str, status: os.stat_result) -> bool:
        """Tell a touch, perhaps by the user, from a write of the same bytes. After a read, both look alike."""
        if status.st_atime_ns < status.st_mtime_ns or path not in self._checksums:
            return False
        is_same_content = self._checksums[path] == _checksum(self.path + path, status)
        return is_same_content and (status.st_atime_ns == status.st_mtime_ns or not self._is_an_output(path))

    def _check_overwriting(self, view: IsolatedView, path: str, status: os.stat_result) -> None:
        known = self._known.get(path)
        is_linked = os.path.exists(path) and os.path.samestat(os.stat(path), status)
        if view.is_live(path):
            if not is_linked:
                self._check_locked_update(view, path)
            if not (known or is_linked) and os.path.lexists(path):  # Another run has made such a file meanwhile.
                view.take(path, keeps_content=False)
        elif known and is_linked and known[0] == status.st_ino and not view.is_mine(path):
            view.refuse(
                f"a program has written over {path}, which was too large to give it a copy of: "
                "have it write under {hostler.run_dir}, or share the file with --link"
            )
        elif known and isinstance(view, TrialView) and view.is_anothers(path):
            view.claims.mark_as_result(path)  # It was there, so the program may have gone by it.
            view.repeat(path)

    def _check_locked_update(self, view: IsolatedView, path: str) -> None:
        """A file that a program creates or replaces here reaches the other trials late, perhaps after its lock has."""
        is_shared = self._takes_locks and view.live.is_given(path)
        if is_shared and isinstance(view, TrialView) and view.claims.note_replacing(path) >= view.spec["began"]:
            view.refuse(
                f"a program has created or replaced {name_of(path, view.top)} while another trial did, so an update "
                "may be lost in spite of `flock`: put that file in a folder, and give the folder to --link"
            )

    def _send_appended(self, path: str, status: os.stat_result) -> bool:
        """Add what a shell has appended to the file that all trials share. Return False if that is not the case."""
        view, known = self._view, self._known.get(path) or [status.st_ino, 0, 0]
        if not self._appended or view.spec["mode"] == "rerun" or view.record.own_copy_of(path):
            return False
        if os.path.exists(path) and os.path.samestat(os.stat(path), status):
            return False
        is_named = os.path.basename(path) in map(os.path.basename, self._appended)
        may_be = known[1] and any("$" in name for name in self._appended) and os.path.isfile(path)
        if not (is_named or may_be) or known[0] != status.st_ino or status.st_size < known[1]:
            return False
        with opened(self.path + path) as file:
            old, new = file.read(known[1]), file.read(status.st_size - known[1])
        if old:
            with opened(view.existing(path)) as file:
                start = file.read(len(old))
            if path not in view.record.appended and (start != old or not new):
                return False
        if self._takes_locks and isinstance(view, TrialView) and not (old or path in view.record.appended):
            with one_at_a_time(view.claims.folder_of_locks(path, "append")):
                if _begins_alike(path, new):
                    view.repeat(path)  # Under its lock, it should have found the file, and not have begun it again.
                self._append(path, new)
        else:
            self._append(path, new)
        return True

    def _append(self, path: str, data: bytes) -> None:
        with opened(self._view.for_writing(path, "append"), "ab") as file:
            file.write(data)

    def _send_removal(self, path: str) -> None:
        view, stamp = self._view, self._known.pop(path)
        self._listed.pop(path, None)
        with suppress(OSError):
            actual = view.existing(path)
            is_folder = os.path.isdir(actual) and not os.path.islink(actual)
            if is_folder and (stamp or self._names_in(path)):
                return  # Only the link to it has gone, or somebody else has put a file there.
            if actual != path and not self._is_isolated:
                view.note_write(path, "replace")  # The user's edit stays.
                return
            if to_remove := view.for_removing(path):
                (os.rmdir if is_folder else os.unlink)(to_remove)
            view.note_moved(path, None)

    def _note_reads(self, found: dict[str, os.stat_result]) -> None:
        """Fingerprint the data that programs have read. A file's first read after its linking sets its access time."""
        view = self._view
        for path, status in found.items():
            was_read = stat.S_ISREG(status.st_mode) and status.st_atime_ns >= max(
                self._filled_at, status.st_mtime_ns + 1
            )
            is_data = was_read and not (view.frozen.copy_of(path) or view.record.has_written(path))
            if is_data and view.find(path) == path and not view.is_live(path):
                view.note_read(path, path)

    def _mark_inputs(self, view: TrialView, found: dict[str, os.stat_result]) -> None:
        """Let other trials see what a program other than Python has written and then read, as a download."""
        view.record.refresh()
        for path in view.record.written & found.keys():
            status = found[path]
            is_unseen = self._has_command and not any(each in view.record.seen for each in with_parents(path))
            was_read = is_unseen and status.st_size and status.st_atime_ns >= status.st_mtime_ns
            if stat.S_ISREG(status.st_mode) and (was_read or view.claims.is_input(path)):
                for each in with_parents(path):
                    if view.is_mine(each):
                        view.claims.mark(each, "input")

    def _repair_environments(self) -> None:
        """Take the copy's path out of environments that a script has made or installed the project in."""
        top = Path(self._view.top)
        for environment in {Path(sys.prefix), *(each.parent for each in top.glob("*/pyvenv.cfg"))}:
            patterns = ["lib/*/site-packages/*.pth", "lib/*/site-packages/__editable__*.py"]
            patterns += ["pyvenv.cfg", "bin/*"] if str(environment) in self._view.record.folders else []
            for file in (file for pattern in patterns for file in environment.glob(pattern)):
                with suppress(OSError):
                    if not file.is_symlink() and (own := os.fsencode(self.path)) in (data := file.read_bytes()):
                        file.write_bytes(data.replace(own, b""))

    def _save(self) -> None:
        state = {
            "known": self._known,
            "checksums": self._checksums,
            "appended": sorted(self._appended),
            "takes_locks": self._takes_locks,
            "has_command": self._has_command,
            "filled_at": self._filled_at,
        }
        replace_file(Path(self.path, _STATE), json.dumps(state).encode())


def _stamp(status: os.stat_result) -> _Stamp:
    return [] if stat.S_ISDIR(status.st_mode) else [status.st_ino, status.st_size, status.st_mtime_ns]


def _begins_alike(path: str, data: bytes) -> bool:
    with suppress(FileNotFoundError), opened(path) as file:
        return bool(start := file.read(len(data))) and data.startswith(start)
    return False


def _checksum(path: str, status: os.stat_result) -> int | None:
    """Return a small file's, if it can be read without setting its access time."""
    if status.st_size <= _MOST_CHECKED_BYTES and keeps_access_time(status):
        with suppress(OSError), opened(path) as file:
            return zlib.crc32(file.read())
    return None


def _move_unless_there(draft: str, place: str) -> None:
    try:
        os.link(draft, place)
    except FileExistsError:
        raise
    except OSError:  # The file system has no hard links.
        os.rename(draft, place)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _place(source: str, destination: str) -> None:
    """Give a file a second name, so that later writes show under both. Copy it where that is not possible."""
    if os.path.exists(destination) and os.path.samefile(source, destination):
        return
    with replacing(Path(destination)) as draft:
        try:
            os.link(source, draft)
        except OSError:
            copy_file(source, str(draft))
