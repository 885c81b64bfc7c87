"""TensorBoard's event files. Native code may write them, so the journal learns of them from their writers."""

from __future__ import annotations

import datetime
import functools
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hostler._core.resumable import clocks
from hostler._core.worker import managed

MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")

_paths: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # By writer.


def hook(name: str, on_new_file: Callable[[str], None]) -> None:
    module = sys.modules[name]
    open_file, add_event, begin = module.FileWriter.__init__, module.FileWriter.add_event, module.SummaryWriter.__init__

    @functools.wraps(open_file)
    def open_and_note(self: Any, *arguments: Any, **keywords: Any) -> None:
        open_file(self, *arguments, **keywords)
        path = getattr(getattr(self.event_writer, "_ev_writer", self.event_writer), "_file_name", "://")
        if "://" not in path:
            _paths[self] = os.path.abspath(path)
            on_new_file(_paths[self])

    @functools.wraps(add_event)
    def add_unless_muted(*arguments: Any, **keywords: Any) -> None:
        if not managed.is_muted:
            add_event(*arguments, **keywords)

    @functools.wraps(begin)
    def begin_in_same_folder(self: Any, *arguments: Any, **keywords: Any) -> None:
        """Without a folder, it would name one after the time and the host."""
        if not (arguments or keywords.get("log_dir") or keywords.get("logdir")):
            own = f"runs/{datetime.datetime.now():%b%d_%H-%M-%S}_{os.uname().nodename}{keywords.get('comment', '')}"
            keywords["log_dir"] = clocks.read("SummaryWriter", lambda: own)
        begin(self, *arguments, **keywords)

    module.FileWriter.__init__, module.FileWriter.add_event = open_and_note, add_unless_muted
    module.SummaryWriter.__init__ = begin_in_same_folder


def flushed_paths() -> list[str]:
    found = []
    for writer, path in list(_paths.items()):
        with suppress(OSError, ValueError):  # It has been closed.
            writer.flush()
        found.append(path)
    return found
