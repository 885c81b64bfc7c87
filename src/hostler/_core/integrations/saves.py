"""Shows the agent when this process is in a library's function that saves a file, so that a stop waits for its end.

Holding back the signals in here would not do: a shell that dies of the stop takes its children with it, and a handler
that native code has installed cannot be put back. So the process keeps a nameless file, which `agent/saves.py` finds
through /proc, and the agent sends no signal until the save has ended.
"""

from __future__ import annotations

import functools
import io
import os
import signal
import struct
import sys
import time
from _thread import get_ident
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from hostler._core.files.installing import note_training
from hostler._core.frameworks.import_hooks import when_imported
from hostler._core.worker.control_file import identity_of, write_payload

STATUS_NAME = "hostler-saves-"  # The process's id follows, since a fork inherits the file.
NUMBER = struct.Struct("d")
# Offsets in the file: how many threads are saving; and the time of `time.monotonic` until which a stop is expected.
SAVING, STOP_EXPECTED = 0, NUMBER.size

_POLL_SECONDS = 0.005

# By module. One that other libraries import by name, before we can wrap it, also has the function that it calls here.
_SAVERS = {
    "json": ("dump",),
    "pickle": ("dump",),
    "cloudpickle": ("dump",),
    "dill": ("dump",),
    "joblib": ("dump",),
    "yaml": ("dump", "safe_dump"),
    "numpy": ("save", "savez", "savez_compressed", "savetxt"),
    "pandas": ("DataFrame.to_csv", "DataFrame.to_parquet", "DataFrame.to_pickle"),
    "torch": ("save", "jit.save"),
    "safetensors.torch": ("save_file", "save_model", "serialize_file"),
    "safetensors.numpy": ("save_file",),
    "safetensors.flax": ("save_file",),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "keras": ("Model.save", "Model.save_weights", "saving.save_model", "models.save_model"),
    "tf_keras": ("Model.save", "Model.save_weights", "models.save_model"),
    "xgboost": ("Booster.save_model",),
}
# What these save has been computed, perhaps from the parameters, and so is no download for other trials to use.
_OF_MODELS = ("pickle", "cloudpickle", "dill", "joblib", "keras", "tf_keras")


class _Status:
    """One process's nameless file."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.threads: set[int] = set()  # Those that are saving.
        self._descriptor = write_payload(bytes(2 * NUMBER.size), f"{STATUS_NAME}{self.pid}")
        self._identity = identity_of(self._descriptor)

    def is_open(self) -> bool:
        """Tell whether the descriptor is still ours. The user's code may close it, and get the number for a file."""
        return identity_of(self._descriptor) == self._identity

    def publish(self) -> None:
        count = -1
        while count != len(self.threads) and self.is_open():  # Another thread may have published meanwhile.
            count = len(self.threads)
            os.pwrite(self._descriptor, NUMBER.pack(count), SAVING)

    def expects_stop(self) -> bool:
        until = NUMBER.unpack(os.pread(self._descriptor, NUMBER.size, STOP_EXPECTED))[0] if self.is_open() else 0
        return time.monotonic() < until


_status: _Status | None = None


def install() -> None:
    """Arrange for each library's functions to be wrapped once the code imports it."""
    if sys.platform == "linux":
        for name in _SAVERS:
            when_imported(name, functools.partial(_wrap_library, name), owner=__name__)


def _wrap_library(name: str) -> None:
    for path in _SAVERS[name]:
        *parents, attribute = path.split(".")
        with suppress(AttributeError, KeyError):  # Another release, or a module of the user's with this name.
            owner = functools.reduce(getattr, parents, sys.modules[name])
            if not hasattr(function := getattr(owner, attribute), "_shows_saves"):
                wrapper = _wrapped(function, saves_a_model=name in _OF_MODELS)
                if not isinstance(owner, type):  # So that pickle finds it by its name.
                    wrapper.__module__, wrapper.__qualname__ = owner.__name__, attribute
                setattr(owner, attribute, wrapper)


def _wrapped(function: Callable[..., Any], saves_a_model: bool) -> Any:
    @functools.wraps(function)
    def save(*arguments: Any, **keywords: Any) -> Any:
        if saves_a_model:
            note_training()
        status, thread = _own_status(), get_ident()
        if status is None or thread in status.threads:
            return function(*arguments, **keywords)
        try:
            status.threads.add(thread)
            status.publish()
            result = function(*arguments, **keywords)
            if is_stopping := status.expects_stop():
                has_open_file = _flush((*arguments, *keywords.values()))
        finally:
            status.threads.discard(thread)
            status.publish()
        if is_stopping:
            _wait_for_stop(status, has_open_file)
        return result

    vars(save)["_shows_saves"] = True
    return save


def _own_status() -> _Status | None:
    global _status
    if _status is None or _status.pid != os.getpid() or not _status.is_open():
        try:
            _status = _Status()
        except OSError:  # The save must go on, even with no room for the file.
            return None
    return _status


def _flush(arguments: Iterable[Any]) -> bool:
    """Flush the open files among a function's arguments, and tell whether there were any."""
    files = [each for each in arguments if isinstance(each, io.IOBase)]
    for file in files:
        with suppress(OSError, ValueError):
            file.flush()
    return bool(files)


def _wait_for_stop(status: _Status, has_open_file: bool) -> None:
    """Wait for the signal here, or else it might land in the next save."""
    handles_sigterm = False
    if has_open_file and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread may.
            # An exception has the caller's `with` close the file, which a compressed one needs.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            handles_sigterm = True
    try:
        while status.expects_stop():
            time.sleep(_POLL_SECONDS)
    finally:
        if handles_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
