"""Tells the user's modules, classes and functions from the libraries'."""

from __future__ import annotations

import functools
import inspect
import sys
from types import FrameType
from typing import Any

from hostler._core.integrations.hooking import calling_frames
from hostler._core.job.target import is_users_code

_LIBRARIES = ("hostler", "torch", "transformers", "accelerate", "deepspeed", "lightning", "pytorch_lightning", "keras")
_PREFIXES = (f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/")


def is_users_class(kind: type) -> bool:
    return is_users_module(str(kind.__module__))


def is_a(value: Any, class_name: str) -> bool:
    """Like `isinstance`, for a library's class that a hook must not import."""
    return any(kind.__name__ == class_name for kind in type.mro(type(value)))


def users_globals() -> dict[str, dict[str, Any]]:
    """Return the variables of each of the user's modules."""
    modules = {name: sys.modules.get(name) for name in list(sys.modules) if not _is_installed(name.partition(".")[0])}
    return {name: vars(each) for name, each in modules.items() if type(each) is type(sys) and is_users_module(name)}


@functools.cache
def _is_installed(package: str) -> bool:
    """A quick way to rule out thousands of modules."""
    return str(getattr(sys.modules.get(package), "__dict__", {}).get("__file__")).startswith(_PREFIXES)


@functools.cache
def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    is_library = name.partition(".")[0] in _LIBRARIES  # Also if it is installed from a clone.
    return name == "__main__" or (bool(file) and is_users_code(str(file)) and not is_library)


def users_frames() -> list[FrameType]:
    """Return this thread's frames in the user's files, innermost first."""
    return [
        frame
        for frame in calling_frames()
        if is_users_code(frame.f_code.co_filename) and not str(frame.f_globals.get("__name__")).startswith("hostler.")
    ]


@functools.cache
def names_used_by(kind: type) -> frozenset[str]:
    """Return the names that a library's class and its bases use, among them all attributes that are its own."""
    names: set[str] = set()
    for member in (each for base in kind.__mro__ for each in vars(base).values()):
        function = inspect.unwrap(member) if inspect.isfunction(member) else getattr(member, "fset", None)
        names.update(getattr(getattr(function, "__code__", None), "co_names", ()))
    return frozenset(names)


def library_base(value: object) -> Any:
    """Return the nearest of an object's classes that is not the user's."""
    return next(each for each in type.mro(type(value)) if not is_users_class(each))
