"""Import libraries into the template, and keep a record of what each import depended on."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from hostler._core.job.variables import PER_WORKER
from hostler._core.warm.guard import Preloaded, calling_package
from hostler._core.warm.packages import SAFE_PACKAGES

_IMPORTED_BY_ANY_WORKER = frozenset(sys.modules)


def preload(record: Preloaded, steps: Sequence[Sequence[str]], load_adapters: Callable[[], object]) -> None:
    """Take the steps of a `TemplateSpec`, then import our adapters of the frameworks that they brought."""
    with _importing(record, load_adapters):
        for action, name, *value in steps:
            if action in ("import", "try"):
                record.has_tried |= action == "try"
                _import_step(record, name)
            elif action == "set" or name not in os.environ:
                os.environ[name] = record.replayed[name] = value[0]


def preload_more(record: Preloaded, modules: Sequence[str], load_adapters: Callable[[], object]) -> None:
    """Add what an earlier worker imported late."""
    with _importing(record, load_adapters):
        for name in modules:
            if name not in sys.modules:
                # Some entries of `sys.modules` are made by other modules, and cannot be imported by name.
                with suppress(Exception), _noting_packages(record, name):
                    importlib.import_module(name)


def _import_step(record: Preloaded, name: str) -> None:
    top, *parts = name.split(".")
    try:
        with _noting_packages(record, name):
            found: Any = importlib.import_module(top)
            for depth, part in enumerate(parts, 1):
                # `from a import b` may mean an attribute, which a submodule of that name must not replace.
                if hasattr(found, part):
                    found = getattr(found, part)
                else:
                    found = importlib.import_module(".".join([top, *parts[:depth]]))
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            record.cold_reason = f"importing {name} failed: {error}"
    except Exception as error:
        record.cold_reason = f"importing {name} failed: {error}"


def _do_libraries_later_work() -> None:
    """Do what each fork would repeat, and what can take a third of a short trial. None of it depends on a variable."""
    with suppress(ImportError):
        if "torch._dynamo" in sys.modules:  # Its exit handler imports this.
            importlib.import_module("tabulate")
    with suppress(Exception):  # Transformers 5 compiles a thousand patterns at its first load or save of a model.
        sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("")


@contextmanager
def _noting_packages(record: Preloaded, name: str) -> Iterator[None]:
    package = name.partition(".")[0]
    is_first = package not in sys.modules
    before = set(sys.modules) if is_first else None
    yield
    if before is not None:
        new = {each for each in sys.modules.keys() - before if "." not in each}
        record.replayed_by_package |= {each: dict(record.replayed) for each in new}
        record.brought_by_package[package] = new | {package}
    elif package in record.replayed_by_package:
        record.brought_by_package.setdefault(package, {package})


@contextmanager
def _importing(record: Preloaded, load_adapters: Callable[[], object]) -> Iterator[None]:
    """Record which variables the block's imports read, and whether they leave the template safe to fork."""
    environ_class: Any = type(os.environ)
    read, iterate = environ_class.__getitem__, environ_class.__iter__
    copying: deque[str] = deque()  # The names that a copy of the whole environment would read next.

    def value_of(name: str) -> str | None:
        with suppress(KeyError):
            return str(read(os.environ, name))
        return None

    def noting_iteration(self: Any) -> Iterator[str]:
        names = list(iterate(self))
        copying.clear()
        copying.extend(names)
        return iter(names)

    def noting_read(self: Any, name: Any) -> Any:
        # Copying the whole environment is no sign that any one variable matters.
        if copying and copying[0] == name:
            copying.popleft()
        elif sys._getframe(1).f_code.co_name != "__iter__":  # That of `items`, whose loop may copy too.
            record.read_variables.add(name)
            if name in PER_WORKER and (reader := calling_package()) not in SAFE_PACKAGES:
                if record.has_tried:  # Each worker checks that its own value is the same.
                    record.worker_reads.setdefault(name, value_of(name))
                else:
                    record.cold_reason = f"{reader} reads {name} as it is imported, and each worker has its own"
        return read(self, name)

    environ_class.__getitem__, environ_class.__iter__ = noting_read, noting_iteration
    try:
        yield
        load_adapters()
        _do_libraries_later_work()
    except Exception as error:
        record.cold_reason = record.cold_reason or f"a framework does not import completely: {error}"
    finally:
        environ_class.__getitem__, environ_class.__iter__ = read, iterate
    if threading.active_count() > 1:
        record.cold_reason = "an import started a thread, which a fork would lose"
    record.modules = set(sys.modules)
    for name in record.modules - _IMPORTED_BY_ANY_WORKER:
        if "." not in name:
            record.replayed_by_package.setdefault(name, dict(record.replayed))
    # The collector would else touch, and so copy, every page of the template in each worker.
    gc.freeze()
