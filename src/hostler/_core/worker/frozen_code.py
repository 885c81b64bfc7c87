"""Read a project's modules and config files from a snapshot, while the code still names their original paths."""

from __future__ import annotations

import builtins
import functools
import io
import linecache
import os
import sys
from collections.abc import Collection
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from typing import Any

from hostler._core.worker.own_writes import OwnWrites


class FrozenCode:
    """An import hook, so that an edit changes no trial and no run that has waited."""

    def __init__(self, top: str, snapshot: str, written: str, until: float | None = None) -> None:
        """A file is read as it is if the run has written it, as `written` records, or if it is newer than `until`."""
        self._top, self._snapshot, self._until = top, snapshot, until
        self._own = OwnWrites(written, snapshot, lambda real: os.path.isfile(self._in_snapshot(real) or ""))

    def copy_of(self, path: str) -> str:
        """Return where a path's copy would be; the path itself if it is outside the project, or the run's own."""
        real = os.path.realpath(path)
        copy = self._in_snapshot(real)
        return path if copy is None or self.is_newer(real) else copy

    def is_newer(self, path: str) -> bool:
        if self._until is not None and os.path.isfile(path) and os.path.getmtime(path) > self._until:
            return True
        return os.path.realpath(path) in self._own

    def _in_snapshot(self, real: str) -> str | None:
        inside = real == self._top or real.startswith(self._top.rstrip(os.sep) + os.sep)
        return os.path.normpath(os.path.join(self._snapshot, os.path.relpath(real, self._top))) if inside else None

    def install(self) -> None:
        self._own.watch()
        usual_hooks = list(sys.path_hooks)

        def hook(folder: str) -> Any:
            if (copy := self.copy_of(folder)) == folder or not os.path.isdir(copy):
                raise ImportError
            return _Finder(self, folder, usual_hooks)

        sys.path_hooks.insert(0, hook)
        for folder in sys.path_importer_cache.keys() & {each for each in sys.path if isinstance(each, str)}:
            if (copy := self.copy_of(folder)) != folder and os.path.isdir(copy):
                del sys.path_importer_cache[folder]


def remember_source(path: str, source: str) -> None:
    """Make tracebacks and `inspect`, which AutoGraph compiles from, see this text and not the file's."""
    linecache.cache[path] = (len(source), None, io.StringIO(source).readlines(), path)


class _Finder:
    def __init__(self, code: FrozenCode, folder: str, usual_hooks: list[Any]) -> None:
        self._code, self._folder = code, folder
        self._copies = FileFinder(code.copy_of(folder), (SourceFileLoader, [".py"]))
        self._usual = usual_hooks[-1](folder) if os.path.isdir(folder) else None

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        copy = self._copies.find_spec(name)
        if copy is None or copy.origin is None:
            # Compiled extensions are not in the snapshot.
            return self._usual.find_spec(name, target) if self._usual else None
        path = os.path.join(self._folder, os.path.relpath(copy.origin, self._copies.path))
        stored = path if self._code.is_newer(path) else copy.origin
        return spec_from_file_location(name, path, loader=_Loader(name, path, stored))

    def iter_modules(self, prefix: str = "") -> Any:
        import pkgutil

        return ((each.name, each.ispkg) for each in pkgutil.iter_modules([self._copies.path], prefix))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, copy: str) -> None:
        super().__init__(name, path)
        self._copy = copy

    def get_code(self, fullname: str | None) -> Any:
        remember_source(self.path, decode_source(self.get_data(self.path)))
        # The copy's own loader keeps bytecode, so that each trial need not compile it again.
        return _renamed(SourceFileLoader(self.name, self._copy).get_code(self.name), self.path)

    def get_data(self, path: str) -> bytes:
        return super().get_data(self._copy if path == self.path else path)


def _renamed(code: Any, path: str) -> Any:
    constants = tuple(_renamed(each, path) if hasattr(each, "co_filename") else each for each in code.co_consts)
    return code.replace(co_filename=path, co_consts=constants)


def freeze_configs(code: FrozenCode, named: Collection[str], uses_hydra: bool) -> None:
    """Make `open` give the snapshot's copy of the named files, and of the YAML files that Hydra reads.

    Rewriting the arguments would not do, since scripts find their data or name their outputs by a config's path.
    """
    frozen = {os.path.realpath(path) for path in named}
    suffixes = (".yaml", *(os.path.splitext(path)[1] for path in named))
    usual_open = builtins.open

    @functools.wraps(usual_open)
    def open_frozen(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        if isinstance(file, str | os.PathLike) and os.fsdecode(file).endswith(suffixes):
            path = os.path.realpath(os.fsdecode(file))
            if not set(mode) & set("wax+") and (path in frozen or (uses_hydra and _is_hydra_reading())):
                copy = code.copy_of(path)
                file = copy if os.path.isfile(copy) else file
        return usual_open(file, mode, *arguments, **keywords)

    builtins.open = io.open = open_frozen


def _is_hydra_reading() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("hydra._internal.core_plugins."):
        frame = frame.f_back
    return frame is not None
