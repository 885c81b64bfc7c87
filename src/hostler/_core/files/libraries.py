"""The functions of libraries that open files in native code. Each gets its path through the run's view."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from hostler._core.files import hooks
from hostler._core.files.isolated import TrialView
from hostler._core.files.process import Place, ProcessFiles

# `save` writes a model. With `h5py`, the next argument is a mode. `folder` is read and written as a whole.
_Use = Literal["read", "write", "save", "update", "h5py", "folder"]

_SAFETENSORS: list[tuple[str, int, str, _Use]] = [
    ("serialize_file", 1, "filename", "save"),
    ("safe_open", 0, "filename", "read"),
]
# By module: the function, and the position and the name of its path.
FUNCTIONS: dict[str, list[tuple[str, int, str, _Use]]] = {
    "torch": [
        ("save", 1, "f", "save"),
        ("serialization.save", 1, "f", "save"),
        ("load", 0, "f", "read"),
        ("from_file", 0, "filename", "read"),
        ("jit.load", 0, "f", "read"),
        ("jit.RecursiveScriptModule.save", 1, "f", "save"),
    ],
    **dict.fromkeys(("safetensors", "safetensors.torch", "safetensors.numpy", "safetensors.flax"), _SAFETENSORS),
    "transformers.modeling_utils": _SAFETENSORS,
    "tokenizers": [("Tokenizer.save", 1, "path", "write"), ("Tokenizer.from_file", 0, "path", "read")],
    "h5py": [("File.__init__", 1, "name", "h5py")],
    "sqlite3": [("connect", 0, "database", "update")],
    "pyarrow.parquet": [
        ("ParquetWriter.__init__", 1, "where", "write"),
        ("ParquetFile.__init__", 1, "source", "read"),
        ("read_table", 0, "source", "read"),
    ],
    "pandas": [  # It opens these by a class of PyArrow's, which cannot be replaced.
        ("DataFrame.to_parquet", 1, "path", "write"),
        ("DataFrame.to_feather", 1, "path", "write"),
        ("read_feather", 0, "path", "read"),
    ],
    "pyarrow.csv": [("read_csv", 0, "input_file", "read")],
    "cv2": [("imread", 0, "filename", "read"), ("imwrite", 0, "filename", "write")],
    "xgboost": [("Booster.save_model", 1, "fname", "save"), ("Booster.load_model", 1, "fname", "read")],
    "lightgbm": [("Booster.save_model", 1, "filename", "save")],
    "orbax.checkpoint": [
        ("CheckpointManager.__init__", 1, "directory", "folder"),
        ("Checkpointer.save", 1, "directory", "folder"),
        ("AsyncCheckpointer.save", 1, "directory", "folder"),
        ("Checkpointer.restore", 1, "directory", "read"),
    ],
}
# These write by far too many ways. Trials that import one work in a copy of the project.
UNOBSERVED = frozenset({"tensorflow", "tf_keras", "orbax", "tensorstore", "catboost"})


def hook(module: str) -> None:
    for name, position, keyword, use in FUNCTIONS[module]:
        *parents, attribute = name.split(".")
        with suppress(AttributeError, KeyError, TypeError):  # Another release, or a module of the user's.
            owner = functools.reduce(getattr, parents, sys.modules[module])
            usual = getattr(owner, attribute)
            wrapper: Any = _wrapped(usual, position, keyword, use)
            if isinstance(usual, type):
                wrapper = type(usual)(usual.__name__, (), {"__new__": lambda _, *a, _f=wrapper, **k: _f(*a, **k)})
            elif not isinstance(owner, type):  # So that pickle finds it by its name.
                wrapper.__module__, wrapper.__qualname__ = owner.__name__, attribute
            elif position == 0:
                wrapper = staticmethod(wrapper)
            setattr(owner, attribute, wrapper)


def _wrapped(usual: Callable[..., Any], position: int, keyword: str, use: _Use) -> Callable[..., Any]:
    @functools.wraps(usual, updated=() if isinstance(usual, type) else functools.WRAPPER_UPDATES)
    def call(*arguments: Any, **keywords: Any) -> Any:
        mode = arguments[position + 1] if use == "h5py" and len(arguments) > position + 1 else keywords.get("mode")
        if len(arguments) > position:
            arguments = (*arguments[:position], _path(arguments[position], use, mode), *arguments[position + 1 :])
        elif keyword in keywords:
            keywords[keyword] = _path(keywords[keyword], use, mode)
        return usual(*arguments, **keywords)

    return call


def _path(file: Any, use: _Use, mode: Any) -> Any:
    if use in ("save", "folder") and hooks.files:
        hooks.unhooked(hooks.files.view.note_training)
    if (text := hooks.text_of(file)) is None or ":" in text.partition("/")[0]:  # A URL, or sqlite's `:memory:`.
        return file
    if use == "folder":
        return hooks.through_view(file, _own_folder)
    if use == "read" or (use == "h5py" and mode in (None, "r")):
        return hooks.for_reading(file)
    if use == "update" and os.path.exists(file):
        return hooks.through_view(file, _existing_database)
    return hooks.for_writing(file, "replace" if use in ("write", "save") or mode == "w" else "update")


def _existing_database(files: ProcessFiles, place: Place) -> str:
    """It is shared whatever its name, unless that name has put it into the snapshot."""
    view, path = files.view, place.path
    if view.frozen.copy_of(path) and os.path.lexists(path):
        return files.for_writing(place, "update")
    actual = files.for_looking(place)
    if view.record.has_written(path) or not (os.path.exists(path) and os.path.samefile(actual, path)):
        return actual  # It is the run's own.
    if not view.is_live(path):
        view.note_temporary(path)  # So that its changes do not count as this run's output.
    return path  # Not a second name in a working copy, which would have a second journal.


def _own_folder(files: ProcessFiles, place: Place) -> str:
    view = files.view
    if place.in_copy or view.spec["mode"] == "run":
        view.note_folder(place.path, is_new=False)
        return place.in_copy or place.path
    if isinstance(view, TrialView) and not view.record.own_copy_of(place.path) and not view.is_live(place.path):
        if not os.path.lexists(place.path):
            view.claims.claim(place.path)
        if not view.is_mine(place.path):
            return view.take(place.path, keeps_content=True)
        view.record.add("wrote", place.path, view.spec["began"])
        return place.path
    return view.for_writing(place.path, "update")
