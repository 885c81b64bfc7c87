"""A worker's end: exit without tearing down the template's objects."""

from __future__ import annotations

import atexit
import ctypes
import gc
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NoReturn

from hostler._core.job.target import is_users_code

_C_LIBRARY = ctypes.CDLL(None)
_PATIENCE = 2.0  # An idle thread pool ends well within this.


def exit_worker(status: int, inherited_modules: Collection[str]) -> NoReturn:
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        _keep_torch_operators()
        atexit._run_exitfuncs()
        _flush_files()
        _release_users_modules(inherited_modules)
        _close_files()
    finally:
        flush_streams()
        os._exit(status)


def _keep_torch_operators() -> None:
    """PyTorch would unregister its thousands of operators, which copies each page of the template that has one."""
    if "torch.library" in sys.modules:
        for finalizer, call in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
            if getattr(call.func, "__module__", None) == "torch.library":
                finalizer.atexit = False


def watch_remaining_threads(on_waiting: Callable[[], None]) -> None:
    """Name the threads that the exit is waiting for, if it still is after a moment."""

    def remaining() -> list[str]:
        return [each.name for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]

    def report() -> None:
        if names := remaining():
            on_waiting()
            print(f"hostler: note: the code has returned, but its thread {', '.join(names)} has not", file=sys.stderr)

    if remaining():
        timer = threading.Timer(_PATIENCE, report)
        timer.daemon = True
        timer.start()


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    _C_LIBRARY.fflush(None)


def _open_files() -> list[io.IOBase]:
    """Return the worker's own files, wrappers first. The template's are frozen, so the collector does not list them."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in type.mro(kind)}
    files = [each for each in objects if type(each) in kinds]
    inner = (io.BufferedWriter, io.BufferedRandom, io.BufferedReader)
    return sorted(
        files,
        key=lambda f: (isinstance(f, io.FileIO), isinstance(f, inner), not isinstance(f, io.TextIOWrapper)),
    )


def _flush_files() -> None:
    # First, since the collector may close a file before the buffer that writes to it.
    for file in _open_files():
        with suppress(Exception):
            file.flush()


def _close_files() -> None:
    for file in _open_files():
        with suppress(Exception):
            if file not in (sys.stdout, sys.stderr) and file.fileno() > 2:
                file.close()


def _release_users_modules(inherited: Collection[str]) -> None:
    names = [name for name in list(sys.modules) if name not in inherited and not name.startswith("hostler")]
    modules = []
    for name in reversed([*names, "__main__"]):
        path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if name in sys.modules and (name == "__main__" or (path and is_users_code(str(path)))):
            modules.append(weakref.ref(sys.modules.pop(name)))
    # As in Python's own exit: finalisers see their globals intact, unless something holds on to the module.
    gc.collect()
    for reference in modules:
        if (module := reference()) is not None:
            vars(module).clear()


def interrupt_behind(error: BaseException) -> KeyboardInterrupt | None:
    """Return the interrupt that caused an error, if one did.

    Python and native modules wrap an interrupt in an error of their own if it lands in a class or an import.
    """
    cause: BaseException | None = error
    seen = set()
    while cause is not None and id(cause) not in seen:
        if isinstance(cause, KeyboardInterrupt):
            return cause
        seen.add(id(cause))
        cause = cause.__cause__
    return None
