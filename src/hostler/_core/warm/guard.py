"""Notice when a warm worker's imports would have come out otherwise in a cold one."""

from __future__ import annotations

import builtins
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from hostler._core.job.target import is_users_code
from hostler._core.job.variables import matters_at_import
from hostler._core.warm.packages import SAFE_PACKAGES, TRIED_PACKAGES

# The variables that these set for themselves do not count. Hydra sets those of the user's config.
_OWN_WRITERS = SAFE_PACKAGES | TRIED_PACKAGES - {"hydra"}
_ON_THE_WAY = ("os", "collections.abc", "hostler._core.worker.given_gpus")  # From the code to a hook on variables.


@dataclass
class Preloaded:
    """What a template imported, and under which circumstances."""

    environment: dict[str, str]  # As the template was started.
    search_path: list[str] = field(default_factory=sys.path.copy)
    modules: set[str] = field(default_factory=set)
    read_variables: set[str] = field(default_factory=set)
    replayed: dict[str, str] = field(default_factory=dict)  # The user's own settings, made in their place.
    replayed_by_package: dict[str, dict[str, str]] = field(default_factory=dict)
    brought_by_package: dict[str, set[str]] = field(default_factory=dict)
    cold_reason: str | None = None
    has_tried: bool = False  # It has imported one of the `TRIED_PACKAGES`.
    worker_reads: dict[str, str | None] = field(default_factory=dict)  # Workers' own variables that those read.

    def read_otherwise(self, variables: Mapping[str, str]) -> str | None:
        """Return one of a worker's variables that had another value when a preloaded library read it."""
        return next((name for name, value in self.worker_reads.items() if variables.get(name, value) != value), None)

    def shadowed_in(self, folders: Iterable[str]) -> str | None:
        """Return a file of the user's that a cold worker would import in place of a preloaded module."""
        for folder in (each for each in folders if is_users_code(each) or each not in self.search_path):
            for name in self.replayed_by_package.keys() & _module_names(folder):
                stem = os.path.join(folder, name)
                for path in (f"{stem}.py", os.path.join(stem, "__init__.py")):
                    if os.path.isfile(path) and path != getattr(sys.modules.get(name), "__file__", None):
                        return path
        return None


class StalenessGuard:
    """Compares the environment with the template's at the code's first import of each preloaded package.

    A warm worker arms it before its code runs. It replaces `builtins.__import__` until each package has been
    imported, and `os.putenv` for good. `on_stale` is called on whichever thread imports.
    """

    def __init__(self, preloaded: Preloaded, on_stale: Callable[[str], None]) -> None:
        self._preloaded, self._on_stale = preloaded, on_stale
        self._waiting = set(preloaded.brought_by_package)
        self._written: set[str] = set()

    def arm(self) -> None:
        for name in self._preloaded.replayed:
            # The user's code is about to set these itself.
            os.environ.pop(name, None)
            if name in self._preloaded.environment:
                os.environ[name] = self._preloaded.environment[name]
        # Datasets names a cache at random if it cannot hash a transform. All forks would draw the same names.
        if generator := getattr(sys.modules.get("datasets.fingerprint"), "fingerprint_rng", None):
            generator.seed()
        self._watch_writes("putenv")
        self._watch_writes("unsetenv")
        if self._waiting:
            self._watch_imports()

    def forget_writes(self) -> None:
        """Take the variables that have been set so far for Hostler's own, and not the code's."""
        self._written.clear()

    def late_imports(self) -> list[str]:
        """Return the modules that the template could import too, for the workers to come."""
        if self._difference(self._preloaded.replayed):
            return []
        late = [name for name in list(sys.modules) if name not in self._preloaded.modules]
        packages = SAFE_PACKAGES | (TRIED_PACKAGES & self._preloaded.modules)
        return [name for name in late if name.partition(".")[0] in packages]

    def _difference(self, replayed: dict[str, str]) -> str | None:
        for name in sorted(self._written | replayed.keys()):
            expected = replayed.get(name, self._preloaded.environment.get(name))
            matters = matters_at_import(name, self._preloaded.read_variables) or name in self._preloaded.worker_reads
            if os.environ.get(name) != expected and matters:
                return name
        return None

    def _folders_put_first(self) -> list[str]:
        """Return the folders that the code has put before the installed packages. Only those can hide one."""
        folders = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
        installed = {folder for folder in self._preloaded.search_path if not is_users_code(folder)}
        return list(itertools.takewhile(lambda folder: folder not in installed, folders))

    def _watch_writes(self, function: str) -> None:
        write = getattr(os, function)

        def watched(name: Any, *value: Any) -> None:
            if calling_package() not in _OWN_WRITERS and not _is_library_importing():
                self._written.add(os.fsdecode(name))
            write(name, *value)

        setattr(os, function, watched)

    def _watch_imports(self) -> None:
        statement, function = builtins.__import__, importlib.import_module

        def check(name: str) -> None:
            package = name.partition(".")[0]
            if package not in self._waiting:
                return
            self._waiting -= self._preloaded.brought_by_package[package]
            if not self._waiting and builtins.__import__ is watched_statement:
                builtins.__import__, importlib.import_module = statement, function
            if variable := self._difference(self._preloaded.replayed_by_package[package]):
                self._on_stale(f"the code changed {variable} before it imported {package}")
            elif path := self._preloaded.shadowed_in(self._folders_put_first()):
                self._on_stale(f"{path} has the name of a preloaded module")

        def watched_statement(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if level == 0:
                check(name)
            return statement(name, globals, locals, fromlist, level)

        def watched_function(name: str, package: str | None = None) -> Any:
            check(name)
            return function(name, package)

        builtins.__import__, importlib.import_module = watched_statement, watched_function


def calling_package() -> str:
    """From inside a hook on the environment, return the package whose code touched it."""
    caller = sys._getframe(2)
    while caller.f_back and caller.f_globals.get("__name__") in _ON_THE_WAY:
        caller = caller.f_back
    return str(caller.f_globals.get("__name__")).partition(".")[0]


def _is_library_importing() -> bool:
    """From inside a hook on the environment, tell whether a known library is importing what it depends on."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        if code.co_name == "<module>" and package in _OWN_WRITERS:
            return True
        if is_users_code(code.co_filename) and not code.co_filename.startswith("<frozen"):
            return False
        frame = frame.f_back
    return False


def _module_names(folder: str) -> set[str]:
    try:
        return {name.removesuffix(".py") for name in os.listdir(folder)}
    except OSError:
        return set()
