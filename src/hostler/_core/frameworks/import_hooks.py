"""Callbacks on the import of a module, so that a cold worker loads only the frameworks that its code imports.

The adapters and the integrations register them in a worker. A callback runs on whichever thread does the import.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

ImportContext = Callable[[str], AbstractContextManager[object]]  # It gets the module's name.


class _ImportHook:
    """A finder on `sys.meta_path` that wraps the loaders of the modules that have a callback or a context."""

    def __init__(self) -> None:
        self.callbacks: dict[str, dict[str, Callable[[], None]]] = {}  # By module, and by owner.
        self.contexts: dict[str, ImportContext] = {}  # By package.
        self.busy_threads: set[int] = set()  # Those inside an import that has a context.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks and not self._context_for(name):
            return None
        others = (finder.find_spec(name, path, target) for finder in self._other_finders())
        spec = next(filter(None, others), None)
        if spec and spec.loader and (name in self.callbacks or isinstance(spec.loader, SourceFileLoader)):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)
        return spec

    def _other_finders(self) -> list[Any]:
        """Return the finders after this one. An earlier finder has been asked already, and may be our caller."""
        return [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]

    def _context_for(self, name: str) -> ImportContext | None:
        return None if threading.get_ident() in self.busy_threads else self.contexts.get(name.partition(".")[0])

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        name = module.__name__
        if context := self._context_for(name):
            self.busy_threads.add(threading.get_ident())
        try:
            with (context or nullcontext)(name):
                execute(module)
                for callback in self.callbacks.pop(name, {}).values():
                    callback()
        finally:
            if context:
                self.busy_threads.discard(threading.get_ident())


_hook = _ImportHook()


def when_imported(name: str, callback: Callable[[], None], owner: str = "adapters") -> None:
    """Call back once the module is imported, or now if it is already. This replaces the owner's earlier callback."""
    if sys.modules.get(name):
        callback()
    else:
        _installed().callbacks.setdefault(name, {})[owner] = callback


def around_imports(packages: Collection[str], context: ImportContext) -> None:
    """Run each outermost import of these packages' modules inside the context."""
    _installed().contexts |= dict.fromkeys(packages, context)


def is_within_import() -> bool:
    """Tell whether this thread is in an import that has a context of `around_imports`."""
    return threading.get_ident() in _hook.busy_threads


def _installed() -> _ImportHook:
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)
    return _hook
