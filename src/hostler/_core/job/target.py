"""A target: the code that a job runs, and where Python finds it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from hostler._core.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Target:
    """The user's code that a job runs."""

    # A `call` is a function pickled by a Python caller. A `console` script is one that a package of this environment
    # has installed, and is run as a Python file. A `command` is any other program.
    kind: Literal["file", "module", "notebook", "call", "console", "command"]
    location: str
    function: str | None = None
    calls_main: bool = False  # A script whose `hostler.main` binds the arguments.
    modules: tuple[str, ...] = ()  # What a `call` needs imported.
    words: tuple[str, ...] = ()  # The identifiers in its code. The field's name is a key of run.json.
    sys_path: tuple[str, ...] = ()  # Its caller's; in a rerun, the copies of what is installed as editable.
    is_launcher: bool = False  # A command such as torchrun, which starts a host's processes itself.

    def __str__(self) -> str:
        return f"{self.location}:{self.function}" if self.function else self.location

    @property
    def binds_arguments(self) -> bool:
        return bool(self.function) or self.calls_main or self.kind == "call"

    @property
    def stem(self) -> str:
        return self.location.rpartition(".")[2] if self.kind in ("module", "call") else Path(self.location).stem

    def first_paths(self, cwd: str) -> list[str]:
        """Return what goes first on `sys.path`, as `python FILE` and `python -m` would have it."""
        if self.kind in ("file", "notebook"):
            return [os.path.dirname(os.path.realpath(os.path.join(cwd, self.location))), *self.sys_path]
        if self.kind == "console":
            return [scripts_folder(), *self.sys_path]
        return list(self.sys_path) if self.kind == "call" else [cwd, *self.sys_path]

    @property
    def is_program(self) -> bool:
        """Tell whether it is run by its name, and so may well leave the training to a subprocess."""
        return self.kind in ("console", "command")


def scripts_folder() -> str:
    """Return where this environment's programs are."""
    return os.path.dirname(sys.executable)


def parse_target(text: str, is_module: bool = False, is_elsewhere: bool = False) -> Target:
    """Return the Python code that a TARGET argument names, having checked that it exists, and imported nothing.

    A module is not looked for if the job's environment `is_elsewhere`.
    """
    location, colon, function = text.rpartition(":")
    if not colon or os.path.exists(text):
        location, function = text, ""
    elif not all(part.isidentifier() for part in function.split(".")):
        raise UsageError(f'"{text}": write a function\'s name after the colon, as in train.py:fit')
    suffix = Path(location).suffix.lower()
    if not is_module and (suffix in (".py", ".ipynb") or os.sep in location):
        _check_file(Path(location))
        return Target("notebook" if suffix == ".ipynb" else "file", location, function or None)
    if not (is_elsewhere and all(part.isidentifier() for part in location.split("."))):
        _check_module(location)
    return Target("module", location, function or None)


def module_files(name: str, search_path: Sequence[str]) -> list[tuple[str, str | None]] | None:
    """Return the name and file of a module and of each package above it, or None if it is not there."""
    found, prefix = [], ""
    for part in name.split("."):
        # Looked up by its last part alone, since a namespace package's parent must else be imported.
        spec = PathFinder.find_spec(part, list(search_path))
        if spec is None:
            return None
        found.append((prefix + part, spec.origin))
        if spec.origin is None:
            search_path = [os.path.join(folder, part) for folder in search_path]
        else:
            search_path = spec.submodule_search_locations or []
        prefix += f"{part}."
    return found


def _check_file(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a script in it, such as {path / 'train.py'}")
    if not os.path.isfile(path):
        beside = [str(other) for other in path.parent.glob(f"*{path.suffix}")] if path.parent.is_dir() else []
        raise UsageError(f"there is no file {path}{did_you_mean(str(path), beside) or '; check the path'}")


def _check_module(name: str) -> None:
    top = name.partition(".")[0]
    if all(part.isidentifier() for part in name.split(".")):
        search_path = [os.getcwd(), *sys.path]
        if module_files(name, search_path):
            return
        # An editable install can have a finder of its own: the worker decides there.
        if not module_files(top, search_path) and top != "__main__" and find_spec(top):
            return
    hint = did_you_mean(f"{name}.py", [path.name for path in Path().glob("*.py")])
    raise UsageError(
        f'there is no module "{name}"{hint or "; a TARGET is train.py, pkg.train, train.py:fit, nb.ipynb or a program"}'
    )


def is_users_code(path: str) -> bool:
    return not path.startswith(os.path.dirname(os.__file__)) and "-packages/" not in f"{path}/"
