"""Pickle a caller's function, and note the modules that it will import."""

from __future__ import annotations

import dis
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import cloudpickle

from hostler._core.errors import UsageError
from hostler._core.job.target import Target, module_files


def pickle_call(function: Callable[..., Any], params: Mapping[str, Any]) -> tuple[Target, bytes]:
    inner = getattr(function, "func", function)
    name = str(getattr(inner, "__name__", type(inner).__name__))
    call = (function, dict(params), _FromMain())
    data, modules, identifiers = pickle_for_workers(call, inner, f"{name} or its arguments")
    search_path = tuple(os.path.abspath(folder) for folder in sys.path)
    return Target("call", name, modules=tuple(modules), words=tuple(sorted(identifiers)), sys_path=search_path), data


def pickle_for_workers(value: Any, owner: Any, description: str) -> tuple[bytes, list[str], set[str]]:
    """Return the pickle (one of source text follows it), the modules that it needs, and the names in its code."""
    buffer = io.BytesIO()
    pickler = _NotingPickler(buffer)
    try:
        with _by_value_unless_importable(getattr(owner, "__module__", None)):
            pickler.dump(value)
            pickle.dump(pickler.sources, buffer)
    except Exception as error:
        raise UsageError(
            f"cannot send {description} to another process: {error}; "
            "make that object inside the function, not outside it"
        ) from None
    return buffer.getvalue(), list(pickler.modules), pickler.identifiers


class _FromMain:
    """Is unpickled as a dict of the functions and classes of the caller's `__main__` that were pickled before it."""


class _NotingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that also collects the modules, identifiers and source text of the code that it pickles."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: dict[str, None] = {}
        self.identifiers: set[str] = set()
        self.from_main: dict[str, Any] = {}
        # A notebook's cells are in no file, and a file may be edited; tracebacks and AutoGraph need the text.
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _FromMain):
            return dict, (dict(self.from_main),)
        if isinstance(value, types.CodeType):
            self._note_code(value)
            # Newer cloudpickles drop the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            name = value.__qualname__.partition(".")[0]
            if getattr(sys.modules["__main__"], name, None) is value:
                self.from_main[name] = value
        reduced = super().reducer_override(value)
        if isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
        elif reduced is NotImplemented and isinstance(value, type | types.FunctionType):
            self.modules[value.__module__] = None
            self.identifiers.add(value.__name__)
        return reduced

    def _note_code(self, code: types.CodeType) -> None:
        self.sources[code.co_filename] = linecache.getlines(code.co_filename)
        self.identifiers.update(code.co_names)
        self.modules |= {each.argval: None for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"}
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._note_code(constant)


@contextmanager
def _by_value_unless_importable(name: str | None) -> Iterator[None]:
    """Pickle a module by value if workers could not import it by name, as when a test runner loaded it by path."""
    module = sys.modules.get(name or "")
    if module is None or name == "__main__" or _is_importable(module):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _is_importable(module: types.ModuleType) -> bool:
    if found := module_files(module.__name__, sys.path):
        return found[-1][1] == getattr(module, "__file__", None)
    return "." not in module.__name__ and module.__name__ in sys.builtin_module_names
