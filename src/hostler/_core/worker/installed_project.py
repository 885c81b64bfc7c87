"""Under `--install`, import the project's editable packages from the run's own code.

uv has installed them from a copy of the project beside the environment, which runs with other code share. So paths into
that copy are changed to the run's. Only the modules that the build has made, such as extensions, come from the copy.

Each environment gets a copy of this file, so it imports only the standard library.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location

BUILT, COPY = "built.json", "project"  # Beside the environment.
SETUPTOOLS_FINDER = "__editable___"  # How the names of its modules begin.


def redirect(top: str) -> None:
    """Lead the imports to the project in `top`. It may be called again, with the same folder."""
    home = os.path.dirname(os.path.realpath(sys.prefix))
    try:
        with open(os.path.join(home, BUILT), "rb") as file:
            built = json.load(file)
    except FileNotFoundError:  # Another launcher has started this process, in a Python of its choice.
        return
    copy = os.path.join(home, COPY)

    def moved(path: str) -> str:
        return top + path[len(copy) :] if f"{path}/".startswith(f"{copy}/") else path

    sys.path[:] = map(moved, sys.path)
    mapped: list[str] = []
    for name, finder in list(sys.modules.items()):
        if name.startswith(SETUPTOOLS_FINDER):
            finder.MAPPING.update({package: moved(path) for package, path in finder.MAPPING.items()})
            finder.NAMESPACES.update({package: list(map(moved, paths)) for package, paths in finder.NAMESPACES.items()})
            mapped += map(os.path.dirname, finder.MAPPING.values())
    if built["modules"]:
        sys.meta_path.insert(0, _BuiltModules(top, copy, built["modules"], mapped))


class _BuiltModules:
    """Finds a module that the build has made, as if it lay at the same place in the run's code."""

    def __init__(self, top: str, copy: str, names: Sequence[str], mapped: Sequence[str]) -> None:
        """`mapped` are the folders that setuptools imports from besides `sys.path`."""
        self._mapped = mapped
        self._files: dict[str, dict[str, str]] = {}  # By the module's last name, and by its folder in the run's code.
        for name in names:
            folder, file = os.path.split(os.path.join(top, name))
            self._files.setdefault(file.partition(".")[0], {})[folder] = os.path.join(copy, name)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        files = self._files.get(name.rpartition(".")[2], {})
        folders = map(os.path.abspath, path or [*sys.path, *self._mapped]) if files else ()
        return next((spec_from_file_location(name, files[folder]) for folder in folders if folder in files), None)
