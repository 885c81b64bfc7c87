"""Which files a snapshot takes: what git would commit, and what the code imports and its arguments name."""

from __future__ import annotations

import itertools
import os
import stat
import subprocess
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hostler._core.project.paths import files_below, is_environment, is_private_name, is_within, name_of
from hostler._core.store.layout import NEW_FOLDER_MARK

MOST_TRACKED_BYTES = 16 * 1024 * 1024  # Also of a path that an argument names, for another host.
MOST_UNTRACKED_BYTES = 1024 * 1024
MOST_FILES, MOST_BYTES = 20_000, 256 * 1024 * 1024
DATA_FILES = 1000  # An untracked folder with more is data.

_MOST_DATA_FOLDERS = 4  # Side by side. The rest of their parent is then not read, since data sets have thousands.
_MOST_FOLDERS = 10_000
_NEVER_TAKEN = ("__pycache__", "node_modules", "site-packages", "dist-packages")


@dataclass
class Selection:
    """The files and links for one snapshot, by real path. Those that are added first are the last to be left out."""

    root: str  # The folder of the runs.
    files: dict[str, os.stat_result] = field(default_factory=dict)
    private: set[str] = field(default_factory=set)  # Ignored by git, or named like credentials.
    over_limit: dict[str, os.stat_result] = field(default_factory=dict)
    _data: list[str] = field(default_factory=list)  # Files and folders that were passed over for their size.
    _size: int = 0
    _entered: set[str] = field(default_factory=set)
    _listed_paths: set[str] = field(default_factory=set)
    _folders_read: int = 0

    def add_project(self, top: str, cwd: str, wanted: Iterable[str]) -> None:
        """Take the `wanted` files whatever ignores them, then the working folder, and then the rest of the project."""
        found = self._listed(top)
        if not is_within(cwd, top):
            found |= self._listed(repository_of(cwd) or cwd)
        unlisted = [path for path in map(os.path.realpath, wanted) if self._add(path) and path not in found]
        self._hide(unlisted, top)
        inside = cwd.rstrip("/") + "/"
        for path in sorted(found, key=lambda path: not path.startswith(inside)):
            if not self._add(path, found[path]) and path not in self.files and os.path.isfile(path):
                self._data.append(path)

    def data_left_out(self, top: str) -> list[str]:
        """Return the project's files and folders that git does not ignore, and that were too large or too many."""
        paths = [path for path in dict.fromkeys(self._data) if path not in self.files and is_within(path, top)]
        folders = [path for path in paths if path not in self._listed_paths]
        ignored = (folders and _ignored_by_git(top, folders)) or ()
        return sorted(path for path in paths if path not in ignored and path != top and not self._is_in_a_run(path))

    def add_named(self, paths: Iterable[str], top: str, most_bytes: int) -> None:
        """Take the files that arguments name, unless they are large, hidden or named like credentials."""
        names = [path for path in paths if path not in self.files and not is_private_name(os.path.basename(path))]
        self._hide([path for path in names if self._add(path, most_bytes)], top)

    def add_included(self, path: str, top: str) -> None:
        """Take a file, or all of a folder, as `--include` does."""
        paths = [path, *(each for each in files_below(os.path.realpath(path)) if not is_within(each, self.root))]
        self._hide([each for each in paths if self._add(each)], top)

    def add_modules(self, folder: str) -> None:
        """Take the modules and packages in a folder of `sys.path`, since the code may compute their names."""
        for path in self._untracked_in(folder, _ignore_rules(folder)):
            package = f"{folder}/{name_of(path, folder).partition('/')[0]}"
            if path.endswith(".py") or os.path.isfile(f"{package}/__init__.py"):
                self._add(path, MOST_UNTRACKED_BYTES)

    def _add(self, path: str, most_bytes: int = MOST_BYTES) -> bool:
        """Return whether the file is new to the selection."""
        if path in self.files:
            return False
        try:
            status = os.lstat(path)
        except (OSError, ValueError):
            return False
        is_link = stat.S_ISLNK(status.st_mode)
        if not (is_link or stat.S_ISREG(status.st_mode)) or status.st_size > most_bytes:
            return False
        if len(self.files) >= MOST_FILES or self._size + status.st_size > MOST_BYTES:
            self.over_limit[path] = status
            return False
        self.files[path], self._size = status, self._size + status.st_size
        if is_link:
            self._follow(path)
        return True

    def _follow(self, link: str) -> None:
        """Take what a link leads to, as if it were untracked. That of a folder in the project is listed already."""
        step = os.path.join(os.path.dirname(link), os.readlink(link))
        target = os.path.join(os.path.realpath(os.path.dirname(step)), os.path.basename(step))
        if os.path.isdir(target) and not os.path.islink(target):
            target = os.path.realpath(target)
            if not any(is_within(target, each) or is_within(each, target) for each in self._entered):
                self._entered.add(target)
                for path in self._untracked_in(target, []):
                    self._add(path, MOST_UNTRACKED_BYTES)
        elif is_private_name(os.path.basename(target)) or is_within(target, self.root):
            return
        elif self._add(target, MOST_UNTRACKED_BYTES) and target not in self._listed_paths:
            self._hide([target], os.path.dirname(link))

    def _hide(self, paths: Sequence[str], top: str) -> None:
        inside = [path for path in paths if is_within(path, top)]
        self.private.update(path for path in paths if is_private_name(os.path.basename(path)))
        if inside and (ignored := _ignored_by_git(top, inside)) is not None:
            self.private.update(ignored)
        else:
            self.private.update(path for path in inside if _is_ignored_below(top, path))

    def _listed(self, top: str) -> dict[str, int]:
        """Return what git would commit from a folder, each file with the most bytes that it may have."""
        self._entered.add(top)
        found = self._in_repository(top) if os.path.lexists(f"{top}/.git") else None
        if found is None:
            found = dict.fromkeys(self._untracked_in(top, [], is_top=True), MOST_UNTRACKED_BYTES)
        self._listed_paths.update(found)
        return found

    def _in_repository(self, top: str) -> dict[str, int] | None:
        listed = _git(top, "ls-files", "-z", "-t", "--stage", "--others", "--exclude-standard", "--directory")
        if listed is None:
            return None
        found: dict[str, int] = {}
        beside: dict[str, list[str]] = {}  # Untracked files in folders that git knows.
        below: list[str] = []  # Git has not been asked about these.
        for line in listed:
            if line.startswith("? "):
                folder, _, name = (path := f"{top}/{line[2:].rstrip('/')}").rpartition("/")
                if is_private_name(name) or name in _NEVER_TAKEN:
                    continue
                if line.endswith("/"):
                    below += self._untracked_in(path, None)
                else:
                    beside.setdefault(folder, []).append(path)
            elif line.startswith("160000 ", 2):
                path = f"{top}/" + line.partition("\t")[2]
                found |= (os.path.lexists(f"{path}/.git") and self._in_repository(path)) or {}
            else:
                found[f"{top}/" + line.partition("\t")[2]] = MOST_TRACKED_BYTES
        ignored = (below and _ignored_by_git(top, below)) or ()
        untracked = [path for paths in beside.values() if len(paths) <= DATA_FILES for path in paths]
        self._data += [paths[0] for paths in beside.values() if len(paths) > DATA_FILES]
        untracked += [path for path in below if path not in ignored]
        return found | {path: MOST_UNTRACKED_BYTES for path in untracked if not self._is_in_a_run(path)}

    def _is_in_a_run(self, path: str) -> bool:
        return path.startswith(f"{self.root}/") and self.root not in self._entered

    def _untracked_in(self, folder: str, rules: list[Any] | None, is_top: bool = False) -> list[str]:
        """Return the files below a folder, but for those of data sets. With `rules`, each `.gitignore` is read."""
        if is_within(os.path.realpath(os.path.expanduser("~")), folder):
            return []
        if (files := self._walk(folder, rules, is_top)) is None:
            self._data.append(folder)
        return files or []

    def _walk(self, folder: str, rules: list[Any] | None, is_top: bool = False) -> list[str] | None:
        """Return None if the folder is data."""
        self._folders_read += 1
        try:
            with os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in itertools.islice(listing, 2 * DATA_FILES)}
        except OSError:
            return []
        if not is_top and (folder == self.root or is_environment(entries) or _is_a_run(entries)):
            return []
        if self._folders_read > _MOST_FOLDERS or len(entries) == 2 * DATA_FILES:
            return None
        if rules is not None and ".gitignore" in entries:
            rules = [*rules, *_ignore_rules(folder)]
        files, inner = list[str](), list[str]()
        for name, entry in sorted(entries.items()):
            is_folder = entry.is_dir(follow_symlinks=False)
            if not (is_private_name(name) or name in _NEVER_TAKEN or _is_ignored(entry.path, is_folder, rules or [])):
                (inner if is_folder else files).append(entry.path)
        if len(files) > DATA_FILES:
            if not is_top:
                return None
            files = []
        # A folder with modules of its own holds code, whatever lies below it.
        holds_code, data_folders = is_top or any(path.endswith(".py") for path in files), 0
        for path in inner:
            if (below := self._walk(path, rules)) is None:
                self._data.append(path)
            files += below or ()
            data_folders += below is None
            if not holds_code and (len(files) > DATA_FILES or data_folders > _MOST_DATA_FOLDERS):
                return None
        return files


def _is_a_run(names: Collection[str]) -> bool:
    return NEW_FOLDER_MARK in names or ("run.json" in names and ("lock" in names or "events.jsonl" in names))


def project_of(cwd: str, imported: Sequence[str], is_package: bool) -> str:
    """Return the working folder, unless the target lies outside it. A console script's code is a whole package."""
    here = os.path.realpath(cwd)
    if not imported or is_within(os.path.realpath(imported[0]), here):
        return here
    folder = os.path.dirname(os.path.realpath(imported[0]))
    while is_package and folder != here and os.path.exists(f"{folder}/__init__.py"):
        folder = os.path.dirname(folder)
    return folder


def repository_of(folder: str) -> str | None:
    """Return the top of the repository that a folder belongs to. One of a whole home folder does not count."""
    home, top = os.path.realpath(os.path.expanduser("~")), folder
    while not is_within(home, top):
        if os.path.lexists(f"{top}/.git"):
            return None if top != folder and _ignored_by_git(top, [folder]) else top
        top = os.path.dirname(top)
    return None


def _git(top: str, *arguments: str, paths: Collection[str] = ()) -> list[str] | None:
    """Return the entries that a command prints, or None if git is missing or refuses the repository."""
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    given = b"".join(os.fsencode(path) + b"\0" for path in paths)
    try:
        done = subprocess.run(["git", *arguments], cwd=top, env=environment, input=given, capture_output=True)
    except OSError:
        return None
    return os.fsdecode(done.stdout).split("\0")[:-1] if done.returncode in (0, 1) else None


def _ignored_by_git(top: str, paths: Collection[str]) -> set[str] | None:
    ignored = _git(top, "check-ignore", "-z", "--stdin", paths=paths) if os.path.lexists(f"{top}/.git") else None
    return None if ignored is None else set(ignored)


def _ignore_rules(folder: str) -> list[Any]:
    """Return a folder with the rules of its `.gitignore`, as the only item of a list, if it has one."""
    if not os.path.isfile(f"{folder}/.gitignore"):
        return []
    from pathspec import GitIgnoreSpec

    rules = GitIgnoreSpec([])
    with suppress(OSError), open(f"{folder}/.gitignore", encoding="utf-8-sig", errors="replace") as file:
        for line in file.read().splitlines():
            with suppress(ValueError):  # Git passes over a malformed line too.
                rules += GitIgnoreSpec.from_lines([line])
    return [(folder, rules)]


def _is_ignored(path: str, is_folder: bool, rules: Sequence[Any]) -> bool:
    for base, spec in reversed(rules):
        is_ignored = spec.check_file(path[len(base) + 1 :] + ("/" if is_folder else "")).include
        if is_ignored is not None:
            return bool(is_ignored)
    return False


def _is_ignored_below(top: str, path: str) -> bool:
    rules, folder = [], top
    for name in path[len(top) + 1 :].split("/"):
        rules += _ignore_rules(folder)
        folder = f"{folder}/{name}"
        if _is_ignored(folder, folder != path, rules):
            return True
    return False
