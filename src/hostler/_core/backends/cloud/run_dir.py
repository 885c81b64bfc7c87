"""A run's folder in the first container of a cloud's job."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hostler._core.backends.cloud.archive import FOLDER, MANIFEST, SECRETS_KEY, SITE, JobManifest
from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.project.relocate import relocated, stand_in_for_git
from hostler._core.protocol.events import ErrorRecord
from hostler._core.store.events import append_event, ended_event, last_event
from hostler._core.store.folder import Folder
from hostler._core.store.layout import SENT_MARK
from hostler._core.store.submission import CONTAINERS_ROOT, LauncherLogTail, Submission
from hostler._core.sync import trees
from hostler._core.sync.artifacts import STOP, Artifacts, Contents
from hostler._core.sync.folders import SyncReceiver, list_files, superseded
from hostler._core.sync.log_sync import MOST_BYTES, LogSync
from hostler._core.sync.scratch import list_working_files, working_file
from hostler._core.sync.trees import Entries, read_entries, within

_QUICKEST, _SLOWEST = 0.5, 15.0  # Between two copies. A young job is the one that somebody watches.
_LAST_TRIES = 4


class ContainerRunDir:
    """Restores the run's folder in the container, and syncs it out for as long as the job runs.

    The container's main process calls `restore`, runs the launcher, and calls `final_sync` and `print_last_batch`.
    Meanwhile three threads copy the folder out, look for a stop request, and echo the launcher's output.
    """

    def __init__(self, home: Path, manifest: JobManifest, job: Job, host: str, bucket_mount: str | None) -> None:
        self._home, self._manifest, self._job, self._host = home, manifest, job, host
        self._work = home.resolve() / "work"
        self.folder = Folder(self._work / CONTAINERS_ROOT / manifest.name, manifest.name)
        url = manifest.artifacts
        if url and bucket_mount and os.path.isdir(bucket_mount):
            url = url.replace("gs://", bucket_mount)
        self._secrets = manifest.unsealed_secrets(os.environ.pop(SECRETS_KEY, ""))
        self._artifacts = Artifacts(url, self._secrets) if url else None
        self._contents = Contents()
        self._carried = read_entries(manifest.carried or {})
        self._log_sync = None if manifest.carried is None else LogSync(self.folder, self._carried)
        self._shipped: Entries = {}
        self._printing = threading.Lock()
        self._is_over = threading.Event()
        self._threads: list[threading.Thread] = []
        self._warning = ""
        self._has_told_of_losses = False
        self.is_asked_to_stop = False

    def restore(self) -> int | None:
        """Put the folder and the code in place, and start the threads.

        If the job has ended already and the scheduler has restarted it all the same, return its exit status instead.
        """
        self.folder.path.mkdir(parents=True)
        if self._artifacts:
            self._contents = self._artifacts.contents()
        is_again = self._contents.submission == self._manifest.submission
        status = self._contents.status if is_again else None
        if self._artifacts and (status is None or self._log_sync):
            self._artifacts.pull(SyncReceiver(self.folder), self._contents.files, checkpoints=True)
        if status is not None:
            return status
        top = self.folder.outermost.path
        for name, entry in () if is_again else self._carried.items():
            pieces = [(self._home / FOLDER / name).read_bytes()] if entry.is_file else []
            trees.write(within(top, name), entry, pieces, top)
        if self._secrets and not (secrets := self.folder.secrets).values:
            secrets.values += self._secrets
            secrets.store()
        shutil.copytree(self.folder.path / self._manifest.code, self._work, symlinks=True, dirs_exist_ok=True)
        (self._work / SENT_MARK).write_text(self._manifest.code)
        stand_in_for_git(self._work, (self.folder.record().get("git") or {}).get("commit"))
        self.folder.update_record({"top": str(self._work)}, was_sent=True)
        job = relocated(self._job, self._work, self.folder.outermost.path)
        os.makedirs(job.cwd, exist_ok=True)
        self._shipped = self._working_files()
        record = {**self._manifest.queue_record, "job": job.to_json(), "handle": {"id": self._manifest.submission}}
        Submission(**record).write(self.folder)
        for stream in (1, 2):
            self.folder.launcher_log(stream).touch(0o600 if self._secrets else 0o666)
        self._log_tail = LauncherLogTail(self.folder)  # Only now, to pass over the output that came with the folder.
        self._look_for_stop()
        self._repeat(self._copy_out, _SLOWEST)
        self._repeat(self._look_for_stop, 5)
        self._repeat(self._show_output, _QUICKEST)
        return None

    def final_sync(self, status: int | None) -> int | None:
        """Stop the threads, update the artifacts a last time, and return the job's status: None if it goes on."""
        self._is_over.set()
        for thread in self._threads:
            thread.join()
        if self.fail_if_files_are_lost():
            status = 1
        self._keep_working_files()
        self._show_output()
        for tries in range(1, _LAST_TRIES + 1):
            try:
                self._push(status)
                break
            except UsageError:
                if tries == _LAST_TRIES:
                    raise
                time.sleep(2**tries)
        return status

    def fail_if_files_are_lost(self) -> bool:
        """Say which files would end with the container, and return whether that has made a success a failure."""
        if self._has_told_of_losses or self._artifacts or not self._log_sync:
            return False
        # The working files are not moved yet, since the command of `--on-end` may be about to read them.
        kept = (self.folder.path / f"from-{self._host}").relative_to(self.folder.outermost.path)
        files = list_files(self.folder) | {f"{kept}/{name}": entry for name, entry in self._new_working_files().items()}
        names = sorted(name for name in self._log_sync.too_large(files) - superseded(files) if files[name].is_file)
        if not names:
            return False
        self._has_told_of_losses = True
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        text = f"without --artifacts only {MOST_BYTES >> 20} MiB are copied back, and not {names[0]}{more}"
        ending = last_event(self.folder.events)
        if not (ending and ending["event"] == "ended" and ending["status"] == "succeeded"):
            self._say(f"warning: {text}")
            return False
        error: ErrorRecord = {"rank": None, "host": self._host, "type": "FilesLost", "message": text, "log": None}
        append_event(self.folder.events, ended_event("failed", error=error))
        return True

    def print_last_batch(self) -> None:
        """Send the whole folder through the log, if that is its way back.

        Exit right afterwards. A kubelet empties a long log while its container runs, and never once that has ended.
        """
        if self._log_sync:
            self._print(b"".join(self._log_sync.lines(is_last=True)))

    def _repeat(self, act: Callable[[], None], slowest: float) -> None:
        def loop() -> None:
            began, took = time.monotonic(), 0.0
            while not self._is_over.wait(min(_QUICKEST + (time.monotonic() - began) / 30 + took, slowest)):
                before = time.monotonic()
                try:
                    act()
                except (UsageError, OSError) as error:
                    if self._warning != str(error):
                        self._warning = str(error)
                        self._say(f"warning: {error}; the run continues, and it is tried again")
                took = time.monotonic() - before

        self._threads.append(threading.Thread(target=loop, name="hostler-sync", daemon=True))
        self._threads[-1].start()

    def _look_for_stop(self) -> None:
        if not self.is_asked_to_stop:
            if self._manifest.stop_file:
                with suppress(FileNotFoundError):
                    self.is_asked_to_stop = bool(Path(self._manifest.stop_file).read_bytes())
            elif self._artifacts:
                self.is_asked_to_stop = self._artifacts.read(STOP) is not None
        if self.is_asked_to_stop:
            self.folder.stop_request.touch()

    def _copy_out(self) -> None:
        try:
            self._push(None)
        finally:
            if self._log_sync:
                self._print(b"".join(self._log_sync.lines(is_last=False)))

    def _push(self, status: int | None) -> None:
        if self._artifacts:
            label = Contents({}, self._manifest.submission, status)
            self._contents = self._artifacts.push(self.folder, self._contents, label, only_latest=status is None)

    def _show_output(self) -> None:
        """Copy the launcher's new output to the container's own log."""
        for _, data in self._log_tail.new_output():
            self._print(data)
            if self._log_sync:
                self._log_sync.written += len(data)

    def _print(self, data: bytes) -> None:
        """Write to the container's log. All goes to one stream, since a scheduler may interleave pieces of two."""
        with self._printing, open(1, "wb", closefd=False) as log:
            log.write(data)

    def _say(self, text: str) -> None:
        with suppress(OSError), self.folder.launcher_log(2).open("a") as errors:
            print(f"hostler: {text}", file=errors)

    def _working_files(self) -> Entries:
        ours = f"{self.folder.outermost.path.relative_to(self._work)}/", f"{CONTAINERS_ROOT}/."
        entries = list_working_files(self._work, (SITE, FOLDER, MANIFEST))
        return {name: entry for name, entry in entries.items() if not f"{name}/".startswith(ours)}

    def _new_working_files(self) -> Entries:
        return {name: entry for name, entry in self._working_files().items() if self._shipped.get(name) != entry}

    def _keep_working_files(self) -> None:
        """Move what is new in the working folder to the run's, as the launcher does for the other containers."""
        kept = self.folder.path / f"from-{self._host}"
        for name, entry in self._new_working_files().items():
            if entry.is_file:
                (kept / name).parent.mkdir(parents=True, exist_ok=True)
                Path(*working_file(self._work, name)).replace(kept / name)
            else:
                trees.write(kept / name, entry, (), kept)
