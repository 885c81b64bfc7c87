"""Copy a project's source files, and notice later edits. It never copies data, environments or hidden files."""

from __future__ import annotations

import filecmp
import heapq
import itertools
import os
import re
import shutil
import stat
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hostler._core.job.arguments import is_json_config
from hostler._core.options.defaults import DEFAULTS_FILES, copy_without_secrets
from hostler._core.store.layout import OUTSIDE_CODE

MAX_FILES = 2000
MAX_FILE_BYTES = 1024 * 1024
MAX_ENTRIES = 50_000  # Names looked at, so that a folder of data does not delay the start.

_LARGE_FOLDER = 1000  # Names. Such a folder is read after all the smaller ones.
_SUFFIXES = (".py", ".pyi", ".ipynb", ".toml", ".yaml", ".yml", ".cfg", ".gin", ".sh", ".bash", ".sbatch", ".slurm")
_LOCK_FILE = re.compile(r"requirements.*\.(txt|lock)|(uv|poetry|pdm|pixi|pipfile)\.lock|pipfile")
_MAX_LOCK_FILE_BYTES = 4 * MAX_FILE_BYTES
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack")
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages", "dist-packages")


def project_top(cwd: str, imported: Sequence[str]) -> Path:
    """Return the folder to copy from: the working folder, unless the target lies outside it."""
    here = Path(cwd).resolve()
    if not imported or here in Path(imported[0]).resolve().parents:
        return here
    return Path(imported[0]).resolve().parent


def package_top(cwd: str, imported: Sequence[str]) -> Path:
    """Return the folder to copy from for a console script, whose code is a package that may lie anywhere."""
    top = project_top(cwd, imported)
    while top != Path(cwd).resolve() and (top / "__init__.py").exists():
        top = top.parent
    return top


def take_snapshot(top: Path, imported: Sequence[str], destination: Path) -> bool:
    """Copy the imported files, whatever ignores them, and the other sources. False if a limit cut it short."""
    paths = dict.fromkeys(Path(file).resolve() for file in imported)
    is_complete = True
    for source in source_files(top):
        if source is None or len(paths) >= MAX_FILES:
            is_complete = False
            break
        paths[source] = None
    destination.mkdir(exist_ok=True)
    for path in paths:
        add_file(path, top, destination)
    return is_complete


def add_file(path: Path, top: Path, snapshot: Path) -> None:
    """Copy a file, with its mode. One outside `top` goes by its path from there."""
    parts = Path(os.path.relpath(path, top)).parts
    ups = parts.count("..")
    copy = snapshot.joinpath(OUTSIDE_CODE, str(ups), *parts[ups:]) if ups else snapshot.joinpath(*parts)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.unlink(missing_ok=True)  # It may be a hard link into another snapshot.
    with suppress(FileNotFoundError, PermissionError):
        # Private from its first byte on, since its source may be.
        with path.open("rb") as source, open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            if path.name in DEFAULTS_FILES and (text := copy_without_secrets(path)) is not None:
                file.write(text.encode())
            else:
                shutil.copyfileobj(source, file)
        copy.chmod(path.stat().st_mode & 0o777 | stat.S_IRUSR)


def files_of(snapshot: Path, top: Path) -> dict[Path, Path]:
    """Return a snapshot's files, each by the path that it was copied from."""
    files: dict[Path, Path] = {}
    for folder, inner, names in os.walk(snapshot):
        inner[:] = [name for name in inner if name != "__pycache__"]
        parts = Path(folder).relative_to(snapshot).parts
        if parts[:1] == (OUTSIDE_CODE,) and parts[1:]:
            parts = ("..",) * int(parts[1]) + parts[2:]
        files |= {Path(os.path.normpath(top.joinpath(*parts, name))): Path(folder, name) for name in names}
    return files


def is_environment(names: Collection[str]) -> bool:
    """Tell by a folder's names whether it is a virtual or a conda environment."""
    return "pyvenv.cfg" in names or "conda-meta" in names


def is_source_name(name: str, any_json: bool = False) -> bool:
    name = name.lower()
    is_json = name.endswith(".json") and (any_json or is_json_config(name, ""))
    return is_json or name.endswith(_SUFFIXES) or bool(_LOCK_FILE.fullmatch(name))


class _Unread(NamedTuple):
    """A folder that is still to be read. The least is the most likely to hold source."""

    is_large: bool
    # The product of the numbers of folders beside it and beside each parent. Data sets have many.
    peers: int
    depth: int
    path: Path
    rules: list[tuple[Path, Any]]


def source_files(top: Path) -> Iterator[Path | None]:
    """Yield files, from the folders that look least like data first. End with None if a limit left any unread."""
    pending = [_Unread(False, 1, 0, top, [])]
    # Large folders have a budget of their own, so that neither kind can keep the other from being read.
    budgets = {False: MAX_ENTRIES, True: MAX_ENTRIES}
    is_complete = True
    while pending:
        unread = heapq.heappop(pending)
        if budgets[unread.is_large] <= 0:
            is_complete = False
            continue
        folder, rules = unread.path, unread.rules
        try:
            with os.scandir(folder) as listing:
                most = budgets[True] if unread.is_large else _LARGE_FOLDER
                entries = {entry.name: entry for entry in itertools.islice(listing, most)}
        except OSError:
            continue
        if folder != top and (is_environment(entries) or "run.json" in entries):
            continue
        budgets[unread.is_large] -= len(entries)
        if len(entries) == _LARGE_FOLDER and not unread.is_large:
            heapq.heappush(pending, unread._replace(is_large=True))
            continue
        # A listing that was cut short may lack it.
        if ".gitignore" in entries or (unread.is_large and os.path.isfile(folder / ".gitignore")):
            rules = [*rules, (folder, _ignore_rules(folder / ".gitignore"))]
        inner, holds_weights = [], folder != top and any(name.endswith(_WEIGHTS) for name in entries)
        for name, entry in sorted(entries.items()):
            if name.startswith(".") or name in _NOT_SOURCE:
                continue
            if entry.is_dir(follow_symlinks=False):
                if not _is_ignored(folder / name, "/", rules):
                    inner.append(folder / name)
            elif _is_source(entry, folder, holds_weights) and not _is_ignored(folder / name, "", rules):
                yield folder / name
        peers = unread.peers if "__init__.py" in entries else unread.peers * len(inner)
        for path in inner:
            heapq.heappush(pending, _Unread(False, peers, unread.depth + 1, path, rules))
    if not is_complete or budgets[True] <= 0:
        yield None


def _is_source(entry: os.DirEntry[str], folder: Path, holds_weights: bool) -> bool:
    name = entry.name.lower()
    if name.endswith(".json"):
        # A saved model has a `config.json` too.
        named_so = is_json_config(name, folder.name) and not holds_weights
    else:
        named_so = is_source_name(name) or ("." not in name and _is_script(entry))
    if not (named_so and entry.is_file()):
        return False
    return entry.stat().st_size <= (_MAX_LOCK_FILE_BYTES if _LOCK_FILE.fullmatch(name) else MAX_FILE_BYTES)


def _is_script(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        if entry.is_file() and entry.stat().st_mode & 0o100:
            with open(entry, "rb") as file:
                return file.read(2) == b"#!"
    return False


def _ignore_rules(path: Path) -> Any:
    from pathspec import GitIgnoreSpec

    rules = GitIgnoreSpec([])
    with suppress(OSError):
        for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            with suppress(ValueError):  # Git passes over a malformed line too.
                rules += GitIgnoreSpec.from_lines([line])
    return rules


def _is_ignored(path: Path, ending: str, rules: list[tuple[Path, Any]]) -> bool:
    for base, spec in reversed(rules):
        is_ignored = spec.check_file(f"{path.relative_to(base)}{ending}").include
        if is_ignored is not None:
            return bool(is_ignored)
    return False


class ChangeWatch:
    """Compares files with their copies. Several threads may call it; each call costs a `stat` for each file."""

    def __init__(self, top: Path, snapshot: Path, is_watched: Callable[[Path], bool]) -> None:
        self._top, self._snapshot, self._is_watched = top, snapshot, is_watched
        self._lock = threading.Lock()
        self._known: dict[Path, tuple[object, bool]] | None = None  # Each file's stamp, and whether it differed then.

    def changed(self) -> list[str]:
        """Return the names of the watched files that have been edited or deleted."""
        with self._lock:
            if self._known is None:
                names = (Path(folder, name) for folder, _, names in os.walk(self._snapshot) for name in names)
                names = (name.relative_to(self._snapshot) for name in names if "__pycache__" not in name.parts)
                self._known = {name: ((), False) for name in names if self._is_watched(name)}
            for name, (stamp, _) in self._known.items():
                if (new_stamp := _stamp(self._top / name)) != stamp:
                    self._known[name] = new_stamp, not _is_same(self._top / name, self._snapshot / name)
            return sorted(str(name) for name, (_, differs) in self._known.items() if differs)


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _is_same(first: Path, second: Path) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False
