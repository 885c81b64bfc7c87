"""Load a target as `python` would: a script or module as `__main__`, or a function from either."""

from __future__ import annotations

import builtins
import importlib
import io
import linecache
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.job.target import Target, scripts_folder

# `--resumable` sets this. It gets a module's code and source, and returns the code to run.
rewritten: Callable[[CodeType, bytes], CodeType] = lambda code, _: code  # noqa: E731


def main(script: str, *arguments: str) -> None:
    """Run a script for a Python that was about to read it by itself, and so not through the run's view."""
    target = Target("file", script)
    prepare_interpreter(target, arguments)
    run_as_main(target)


def remember_source(path: str, source: str) -> None:
    """Make tracebacks and `inspect`, which AutoGraph compiles from, see this text and not the file's."""
    linecache.cache[path] = (len(source), None, io.StringIO(source).readlines(), path)


def prepare_interpreter(target: Target, argv: Sequence[str]) -> None:
    sys.path[:0] = target.first_paths(os.getcwd())
    sys.argv = [_path_of(target), *argv]


def new_main_module() -> ModuleType:
    """Replace `__main__`, since `multiprocessing` imports it again in the children that it spawns."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    return main


def run_as_main(target: Target) -> None:
    spec = sys.modules["__main__"].__spec__
    main = new_main_module()
    if target.kind == "notebook":  # Python cannot run its file again, as it does a script's for a new process.
        main.__spec__ = spec
    if target.kind == "module":
        import runpy

        # The public `run_module` puts the old `__main__` back, under threads and exit handlers that still run.
        runpy._run_module_as_main(target.location)  # type: ignore[attr-defined]
        return
    loader = _loader("__main__", target)
    main.__loader__ = loader
    if target.kind in ("file", "console"):
        main.__file__ = loader.path
    loader.exec_module(main)


def load_function(target: Target) -> Callable[..., Any]:
    found: Any = load_module(target)
    for name in str(target.function).split("."):
        if not hasattr(found, name):
            own = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            hint = did_you_mean(name, own) or f"; it has {', '.join(own[-8:]) or 'no function'}"
            raise UsageError(f'{target.location} has no function "{name}"{hint}')
        found = getattr(found, name)
    if not callable(found):
        raise UsageError(f"{target} is a {type(found).__name__}; name a function")
    function: Callable[..., Any] = found
    return function


def load_call(path: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the function and the arguments that a Python caller pickled.

    The caller's functions and classes are put in `__main__`, where plain pickle looks them up.
    """
    import pickle

    with open(path, "rb") as file:
        function, params, *from_main = pickle.load(file)  # A folder of format 1 has only the first two.
        for name, lines in pickle.load(file).items():
            remember_source(name, "".join(lines))
    main = vars(sys.modules["__main__"])
    if getattr(function, "__module__", None) == "__main__":
        main.update({k: v for k, v in getattr(function, "__globals__", {}).items() if not k.startswith("__")})
    main.update(*from_main)
    return function, params


def module_name(target: Target) -> str:
    """Return the name under which a file's or a notebook's function is about to be loaded."""
    name = target.stem.replace(".", "_")  # Pickle would look for a package.
    return name if name not in sys.modules else f"{name}_target"


def load_module(target: Target, name: str | None = None) -> ModuleType:
    if target.kind == "module":
        try:
            return importlib.import_module(target.location)
        except ModuleNotFoundError as error:
            if f"{target.location}.".startswith(f"{error.name}."):
                raise UsageError(f'there is no module "{error.name}"; check the name') from None
            raise
    name = name or module_name(target)
    loader = _loader(name, target)
    spec = spec_from_file_location(name, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module


def _path_of(target: Target) -> str:
    return os.path.join(scripts_folder(), target.location) if target.kind == "console" else target.location


def _loader(name: str, target: Target) -> _TextLoader:
    path = os.path.abspath(_path_of(target))
    stored = Path(path)
    if target.kind == "notebook":
        from hostler._core.project.notebooks import notebook_source

        return _TextLoader(name, path, notebook_source(stored).encode())
    try:
        return _TextLoader(name, path, stored.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {target.location}: {error.strerror}") from None


class _TextLoader(SourceFileLoader):
    """Compiles the text it is given. It keeps no bytecode, which can outlive a quick edit."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str | None) -> Any:
        code = self.source_to_code(self._source, self.path)
        remember_source(self.path, decode_source(self._source))
        return rewritten(code, self._source)
