"""The paths that a view leaves alone, and those of working copies."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from hostler._core.project.paths import is_within, with_parents
from hostler._core.store.layout import WORKING_COPY

if TYPE_CHECKING:
    from hostler._core.protocol.specs import FilesSpec

_SYSTEM = ("/proc", "/sys", "/etc", "/run", "/var/run", "/var/lib", "/bin", "/sbin", "/lib", "/lib64", "/nix")
_OF_A_PREFIX = ("bin", "etc", "include", "lib", "lib64", "libexec", "sbin", "share", "cuda")
_CACHE_VARIABLES = re.compile(r"(HF|TORCH|KERAS|CUDA|MPLCONFIG|TFDS_DATA|NLTK)_?(HOME|DIR|DATA)|\w*CACHE\w*")
# Caches, databases, and the folders of tools that keep their own files in order.
_FOLDER = re.compile(
    r"(.*[._-])?caches?(_dir)?|__pycache__|(site|dist)-packages|node_modules|\.(git|hg|dvc|pixi|aim|hostler.*)"
    r"|wandb|mlruns|mlartifacts|torchinductor_.*|torchelastic_.*|tfhub_modules|tensorflow_datasets|pymp-.*",
    re.IGNORECASE,
)
_DATABASE = r".*\.(db|sqlite3?|duckdb)"
_DATABASE_NAME = re.compile(_DATABASE, re.IGNORECASE)
_JOURNAL_SUFFIXES = ("-journal", "-wal", "-shm", ".wal")
_LOCK = r".*\.(lock|lck|lockfile)|lock|lockfile"
_LOCK_NAME = re.compile(_LOCK, re.IGNORECASE)
_FILE = re.compile(rf"{_DATABASE}(-\w+|\.wal)?|{_LOCK}|.*\.(pyc|cache)|\.nfs.*", re.IGNORECASE)
_OUR_CODE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))


class LivePaths:
    """Caches, databases, locks, environments, system files, and the paths that it is given.

    They are never frozen, fingerprinted, listed as outputs, or kept apart between trials.
    """

    def __init__(self, top: str, given: Sequence[str]) -> None:
        prefixes = {sys.prefix, sys.base_prefix, "/usr", "/usr/local"}
        folders = [*_SYSTEM, *(f"{prefix}/{name}" for prefix in prefixes for name in _OF_A_PREFIX)]
        folders += [os.environ[name] for name in os.environ if _CACHE_VARIABLES.fullmatch(name)]
        # A project may lie anywhere, also in a folder that would else be live.
        folders = [each for each in folders if each.startswith("/") and not is_within(top, each.rstrip("/") or "/")]
        self.prefixes = tuple(f"{each.rstrip('/')}/" for each in (*folders, *given, _OUR_CODE))
        self._given = tuple(f"{each.rstrip('/')}/" for each in given)
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._known = dict.fromkeys(["", "/dev", "/dev/shm", *with_parents(top)], False)

    def add(self, path: str) -> None:
        self._known[path] = True

    def is_given(self, path: str) -> bool:
        return f"{path}/".startswith(self._given)

    def __contains__(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if f"{path}/".startswith(self.prefixes) or self.has_folder(folder):
            return True
        if is_device(path):
            return True
        if path in self._known:
            return self._known[path]
        return bool(_FILE.fullmatch(name) or _FOLDER.fullmatch(name)) or (folder == self._home and name.startswith("."))

    def has_folder(self, folder: str) -> bool:
        if folder not in self._known:
            is_environment = os.path.exists(f"{folder}/pyvenv.cfg") or os.path.exists(f"{folder}/conda-meta")
            self._known[folder] = is_environment or folder in self
        return self._known[folder]


def is_database(path: str) -> bool:
    return bool(_DATABASE_NAME.fullmatch(path))


def is_lock(path: str) -> bool:
    return bool(_LOCK_NAME.fullmatch(path.rpartition("/")[2]))


def database_of(journal: str) -> str:
    """Return the database that a file of this name would be the journal of, or else an empty text."""
    return next((journal.removesuffix(suffix) for suffix in _JOURNAL_SUFFIXES if journal.endswith(suffix)), "")


def is_device(path: str) -> bool:
    return path.startswith("/dev/") and not f"{path}/".startswith("/dev/shm/")


def working_copy_path(spec: FilesSpec) -> str:
    """Return where a run's working copy goes. It must be on the project's file system, for the sake of hard links."""
    with suppress(OSError):
        if os.stat(spec["top"]).st_dev != os.stat(spec["own_folder"]).st_dev and os.access(spec["top"], os.W_OK):
            return f"{spec['top']}/{WORKING_COPY}-" + re.sub(r"\W", "_", spec["id"]) + "_"
    return f"{spec['run_dir']}/{WORKING_COPY}-"


def original_of(path: str) -> str:
    """Return the path that one in any run's working copy stands for, or else the path itself."""
    _, found, rest = path.partition(f"/{WORKING_COPY}-")
    return "/" + rest.partition("/")[2] if found and not rest.partition("/")[2].startswith(".") else path
