"""Sees code save a file of its own and read it in a later attempt, so that curves know where that attempt goes on."""

from __future__ import annotations

import json
import os
import sys

from hostler._core.files import hooks
from hostler._core.files.paths import original_of
from hostler._core.integrations.hooking import hooked_runtime, is_called_from
from hostler._core.project.paths import is_within, name_of, with_parents
from hostler._core.store.layout import LIBRARY_CHECKPOINTS

_MOST_NEW_FILES = 20  # Between two metrics. Code may write thousands of samples.
_LONGEST_PATH = 300
_METRICS_BEFORE_RESTORING = 100  # After these, reads are no longer looked at, which spares a data loader the cost.
# Within these hooks a library trains. Its own step then tells where it goes on.
_IN_TRAINING = tuple(f"hostler._core.integrations.{name}" for name in ("transformers", "lightning", "keras"))


def install() -> None:
    if spec := os.environ.get("HOSTLER_WORKER"):
        runtime = json.loads(spec)
        if runtime["rank_info"]["rank"] == 0:
            observer = _Observer(runtime["run_dir"], runtime["saved_files"])
            hooks.on_replace, hooks.on_read = observer.on_replace, observer.on_read if runtime["saved_files"] else None
            os.register_at_fork(after_in_child=_uninstall)


def _uninstall() -> None:
    hooks.on_read = hooks.on_replace = None


class _Observer:
    """Reports the `saved` and `restored` events of one process. The file hooks call it, on any thread."""

    def __init__(self, run_dir: str, earlier: list[str]) -> None:
        self._ours = [os.path.join(run_dir, name) for name in ("checkpoints", LIBRARY_CHECKPOINTS)]
        self._unread = set(earlier)
        self._reported = dict.fromkeys(earlier, 0)  # How many metrics had been sent at each file's last event.
        self._metrics = self._new_files = 0

    def on_replace(self, path: str) -> None:
        metrics = _metrics_sent()
        if not (metrics and (name := self._name_of(path))) or self._reported.get(name) == metrics:
            return
        if self._metrics != metrics:
            self._metrics, self._new_files = metrics, 0
        self._new_files += name not in self._reported
        if (name in self._reported or self._new_files <= _MOST_NEW_FILES) and (runtime := hooked_runtime()):
            self._unread.discard(name)
            self._reported[name] = metrics
            runtime.mark_curves({"event": "saved", "file": name})

    def on_read(self, path: str) -> None:
        if _metrics_sent() > _METRICS_BEFORE_RESTORING:
            hooks.on_read = None
        elif name := self._name_of(path):
            # A folder counts too, since code may fill one under another name and then rename it.
            for saved in self._unread.intersection(with_parents(name)):
                if not is_called_from(*_IN_TRAINING) and (runtime := hooked_runtime()):
                    self._unread.discard(saved)
                    runtime.mark_curves({"event": "restored", "file": saved, "step": None})

    def _name_of(self, path: str) -> str | None:
        """Return a name that is the same in each attempt and on each host, or None if the file is no checkpoint."""
        try:
            path = original_of(os.path.abspath(path))
        except OSError:  # The working folder is gone.
            return None
        is_other = path.startswith(("/dev/", "/proc/")) or "/.cache/" in path or "/__pycache__/" in path
        if is_other or len(path) > _LONGEST_PATH or any(is_within(path, each) for each in self._ours):
            return None
        return name_of(path, hooks.files.view.top) if hooks.files else path


def _metrics_sent() -> int:
    """Importing the runtime to ask it would slow the start of every Python that a command runs."""
    installed = getattr(sys.modules.get("hostler._core.worker.api"), "installed", None)
    return int(getattr(installed and installed(), "metrics_sent", 0))
