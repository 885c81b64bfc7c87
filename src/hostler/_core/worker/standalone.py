"""The runtime of a process that no launcher started. It makes a run folder only once one is needed."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hostler._core.job.outside_cluster import given_rank
from hostler._core.project.provenance import provenance
from hostler._core.protocol.events import ErrorRecord, Event, PlannedWorker
from hostler._core.store.checkpoints import Checkpoints, Kind
from hostler._core.store.events import append_event, ended_event, pack_metrics
from hostler._core.store.files import make_root
from hostler._core.store.folder import Folder, create_folder
from hostler._core.store.integrity import ChecksummedFile
from hostler._core.sync.remote_files import RemoteFiles
from hostler._core.worker.runtime import RankInfo

_DEFAULT_HANDLERS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class StandaloneRuntime:
    """The `Runtime` that writes the run folder itself. `worker/api.py` calls it, on the user's threads."""

    def __init__(self, rank_info: RankInfo | None = None, root: str | None = None, name: str | None = None) -> None:
        """Set up a runtime, whose folder is made later. With a `name`, the chief gets the same one at every start."""
        given = given_rank(os.environ)
        self.rank_info = rank_info or (RankInfo(given.rank, given.local_rank, given.size) if given else RankInfo())
        self.remote_files: RemoteFiles | None = None
        self.strategy: Any = None
        self.keep_checkpoints = 5
        self._root = Path(root or os.environ.get("HOSTLER_ROOT") or "runs").absolute()
        self._name = name
        self._folder: Folder | None = None
        self._restored: Event | None = None  # Until the folder is opened.
        self._opening: dict[int, threading.RLock] = {}
        self._asked_to_stop = False
        self._pid = os.getpid()
        self.error: BaseException | None = None

    def run_dir(self) -> Path:
        return self._open().path

    def saved(self) -> Checkpoints | None:
        if self._name:
            return Folder(self._root / self._name, self._name).checkpoints
        return self._folder.checkpoints if self._folder else None

    def initial_checkpoint(self, kind: Kind | None) -> None:
        """Return None, since only a launcher has `--init-from`."""

    def state_to_restore(self) -> Path | None:
        saved = self.saved()
        if latest := saved and saved.latest_intact("state"):
            self.report_restored(latest.step)
        return latest.path if latest else None

    def note_checkpoint_call(self) -> None:
        if self.rank_info.is_chief:
            self._open()  # Now, so that a save in the background ends before the run does.

    def wait_for_all_ranks(self, digest: str) -> None:
        """Do nothing, since only a launcher can check the other ranks."""

    @contextmanager
    def save_state(self, step: int | None, is_best: bool) -> Iterator[ChecksummedFile]:
        with self._open().checkpoints.writing_state(step, is_best=is_best, keep=self.keep_checkpoints) as file:
            yield file
        self.report_checkpoint(step)

    @contextmanager
    def save_folder(self, step: int | None) -> Iterator[Path]:
        with self._open().checkpoints.writing("folder", step, keep=self.keep_checkpoints) as draft:
            yield draft
        self.report_checkpoint(step)

    def report_checkpoint(self, step: int | None) -> None:
        self._record({"event": "checkpoint", "step": step})

    def report_restored(self, step: int | None) -> None:
        if self._folder:
            self._record({"event": "restored", "file": None, "step": step})
        else:  # Reading alone is no attempt.
            self._restored = {"event": "restored", "file": None, "step": step}

    def report_background_save(self, has_ended: bool) -> None:
        """Do nothing: a process that exits during a save records no ending, and so never counts as successful."""

    def report_saving(self, seconds: float) -> None:
        """Do nothing, since only a launcher records where the time went."""

    def log(self, step: int | None, values: dict[str, Any]) -> None:
        self._record({"event": "metrics", "rank": 0, "step": step, "values": pack_metrics(values)})

    def should_stop(self) -> bool:
        if threading.current_thread() is threading.main_thread():
            for number, default in _DEFAULT_HANDLERS.items():
                if signal.getsignal(number) == default:
                    # A notebook puts the default back for each cell, which then starts afresh.
                    self._asked_to_stop = False
                    signal.signal(number, self._on_signal)
        return self._asked_to_stop

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._asked_to_stop or os.getpid() != self._pid:
            signal.signal(number, _DEFAULT_HANDLERS[signal.Signals(number)])
            signal.raise_signal(number)
        self._asked_to_stop = True

    def _record(self, event: Event) -> None:
        # The file is opened each time, since the code may close descriptors that it does not know.
        append_event(self._open().events, event)

    def _open(self) -> Folder:
        if self._folder is None:
            # One for each process: a forked child may inherit its parent's while that is held.
            with self._opening.setdefault(os.getpid(), threading.RLock()):
                if self._folder is None:
                    self._create()
        assert self._folder
        return self._folder

    def _create(self) -> None:
        if self._name:
            name = self._name if self.rank_info.is_chief else f"{self._name}-rank{self.rank_info.rank}"
            folder = Folder(self._root / name, name)
            make_root(self._root)
            folder.path.mkdir(parents=True, exist_ok=True)
        else:
            folder = create_folder(self._root, None, Path(sys.argv[0] if sys.argv else "").stem)
        self._lock = folder.take_lock()
        if not folder.exists():
            folder.write_record({"kind": "standalone", "argv": sys.argv, **provenance(os.getcwd())})
        append_event(folder.events, {"event": "launched", "host": os.uname().nodename, "pid": os.getpid()})
        worker: PlannedWorker = {"rank": 0, "role": self.rank_info.role, "index": 0}
        append_event(folder.events, {"event": "attempt", "workers": [worker]})
        if self._restored:
            append_event(folder.events, self._restored)
        self._folder = folder
        atexit.register(self._close)

    def _close(self) -> None:
        if os.getpid() != self._pid or not self._open().exists():
            return
        # At a prompt, the last error is an old one that the user went on from.
        error = self.error or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        if error is None or isinstance(error, KeyboardInterrupt):
            self._record(ended_event("stopped" if error or self._asked_to_stop else "succeeded"))
            return
        details: ErrorRecord = {
            "type": type(error).__name__,
            "message": str(error),
            "rank": 0,
            "host": os.uname().nodename,
            "traceback": "".join(traceback.format_exception(error)),
        }
        self._record(ended_event("failed", error=details))
