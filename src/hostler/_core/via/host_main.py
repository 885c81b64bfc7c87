"""The entry point of the process that a command starts, by ssh, on the host of `--via`. It ends with the connection.

It keeps nothing that a run depends on: the launcher is detached, and all else is in the run's folder.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hostler._core import boot
from hostler._core.agent import uv
from hostler._core.backends import submissions
from hostler._core.errors import UsageError
from hostler._core.job.settings import Settings
from hostler._core.protocol import messages
from hostler._core.protocol.framing import SILENCE_SECONDS
from hostler._core.protocol.specs import LauncherSpec
from hostler._core.store.folder import Folder
from hostler._core.store.state import has_been_launched, has_ended, read_status
from hostler._core.store.submission import read_submission
from hostler._core.sync import trees
from hostler._core.sync.folders import SyncSnapshot, grows, list_files, sync_snapshot
from hostler._core.sync.trees import PIECE, Entries, Entry, read_entries, read_piece
from hostler._core.via import host_folder, requests
from hostler._core.worker.control_file import write_payload

_PING_SECONDS = 1
_MOST_INLINE_BYTES = 8 * PIECE
_SCHEDULER_SECONDS = 3  # Between two polls of this host's own scheduler.


def main(_variables: Collection[str], has_installed: bool) -> None:
    _Host().serve()


class _Host:
    """Answers one command's requests, in order."""

    def __init__(self) -> None:
        self._reading, self._writing = os.dup(0), os.fdopen(os.dup(1), "wb")
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        self._sending = threading.Lock()
        self._decoder = messages.Decoder[requests.ToHost]()
        self._known: Entries = {}
        self._snapshot: SyncSnapshot | None = None
        self._holding = ExitStack()  # Keeps the files of the last sync, while they may be asked for.
        self._next_poll = 0.0

    def serve(self) -> None:
        threading.Thread(target=self._ping, daemon=True).start()
        with self._holding, suppress(EOFError):
            while True:
                for message in self._receive():
                    if not isinstance(message, messages.Ping | requests.AbandonStart):
                        self._send(self._reply_to(message))

    def _receive(self) -> Iterator[requests.ToHost]:
        if not select.select([self._reading], [], [], SILENCE_SECONDS)[0] or not (
            data := os.read(self._reading, PIECE)
        ):
            raise EOFError
        return self._decoder.feed(data)

    def _send(self, message: messages.Message) -> None:
        with self._sending, suppress(OSError):
            self._writing.write(messages.encode(message))
            self._writing.flush()

    def _ping(self) -> None:
        while True:
            self._send(messages.Ping())
            time.sleep(_PING_SECONDS)

    def _reply_to(self, request: requests.Asked) -> messages.Reply:
        try:
            match request:
                case requests.PrepareRun():
                    return request.reply(self._prepare(request))
                case requests.KeepUv():
                    uv.keep_uv(request.data)
                case requests.PutFile():
                    _put(request)
                case requests.StartLauncher():
                    self._start(request)
                case requests.SyncRun():
                    return self._sync(request)
                case requests.ReadChangedFile():
                    return request.reply(self._read(request.file, request.offset))
                case requests.StopRun():
                    _stop(request)
                case requests.RemoveRun():
                    _remove(request)
                case requests.ReadQueues():
                    from hostler._core.gpu_queue.client.listing import read_queues

                    return request.reply(read_queues(Settings.from_flat(request.settings)))
                case _:
                    messages.unhandled(request)
        except (OSError, UsageError) as error:
            return request.refuse(str(error))
        return request.reply(None)

    def _prepare(self, request: requests.PrepareRun) -> requests.Prepared:
        if not Path(boot.__file__).is_relative_to(uv.cache_folder()):
            raise UsageError(f"--via needs to write in {uv.cache_folder()}: set XDG_CACHE_HOME there")
        top = host_folder.folder_on_host(request.project, request.name).outermost
        if top.path.exists() and not _own_folder(request):
            self._set_aside(top)
        top.path.mkdir(parents=True, exist_ok=True)
        needs_uv = uv.platform() if request.installs and not uv.find_uv() else None
        return {"path": str(top.path), "index": list_files(top), "needs_uv": needs_uv}

    def _set_aside(self, top: Folder) -> None:
        """Make room for a new run, whose name an earlier one had that was deleted on the user's machine alone."""
        if _is_alive(top):
            raise UsageError(f"an earlier run of that name is still running in {top.path}: choose another --name")
        work = host_folder.working_folder(top)
        if any(map(has_been_launched, [top, *top.children()])):
            suffix = time.strftime(".replaced-%Y%m%d-%H%M%S-") + os.urandom(2).hex()
            for path in filter(Path.exists, (top.path, work)):
                path.rename(path.with_name(path.name + suffix))
            self._send(messages.Progress(text=f"note: an earlier run of that name is now {top.path}{suffix}"))
        for path in (top.path, work):
            shutil.rmtree(path, ignore_errors=True)

    def _start(self, request: requests.StartLauncher) -> None:
        """Have another process check and detach the job, since that must go on if the connection breaks."""
        if request.python and tuple(request.python) != sys.version_info[:2]:
            theirs, ours = (".".join(map(str, each[:2])) for each in (request.python, sys.version_info))
            raise UsageError(f"a function pickled by Python {theirs} cannot run in its {ours}: use --python")
        folder = host_folder.folder_on_host(request.project, request.name)
        submissions.refresh(folder)
        host_folder.restore_working_files(folder, request.host)
        spec: LauncherSpec = {"job": request.job, "limits": request.limits, "variables": request.variables}
        payload = write_payload(json.dumps(spec).encode())
        with folder.take_lock() as lock:
            process = subprocess.Popen(
                boot.command(boot.LAUNCHER, "via", folder.path, folder.name, payload, lock.descriptor),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[payload, lock.descriptor],
                start_new_session=True,
            )
        os.close(payload)
        assert process.stdout and process.stderr
        relay = threading.Thread(target=self._relay, args=[process.stderr], daemon=True)
        relay.start()
        while process.stdout.fileno() not in select.select([process.stdout.fileno(), self._reading], [], [])[0]:
            if any(isinstance(message, requests.AbandonStart) for message in self._receive()):
                os.killpg(process.pid, signal.SIGINT)
        problem = process.stdout.read().decode(errors="replace")
        relay.join(_PING_SECONDS)
        if process.wait():
            raise UsageError(problem or "the launcher could not be started")

    def _relay(self, said: Iterator[bytes]) -> None:
        for line in said:
            self._send(messages.Progress(text=line.decode(errors="replace").rstrip().removeprefix("hostler: ")))

    def _sync(self, request: requests.SyncRun) -> messages.Reply:
        self._holding.close()
        changes: requests.Changes = {
            "phase": "missing",
            "reason": "",
            "changed": {},
            "gone": [],
            "left": {},
            "inline": {},
        }
        if not (folder := _own_folder(request)):
            return request.reply(changes)
        # The phase is found first, so that the files of a run that has ended are its last.
        if time.monotonic() >= self._next_poll or has_ended(folder) or folder.stop_request.exists():
            self._next_poll, changes["reason"] = (
                time.monotonic() + _SCHEDULER_SECONDS,
                submissions.refresh(folder) or "",
            )
        is_over = not (folder.is_alive() or folder.outermost.is_alive())
        changes["phase"] = "ended" if is_over else "pending" if read_status(folder) == "pending" else "running"
        if submission := read_submission(folder):
            changes["reason"] = changes["reason"] or submission.reason
        if is_over:
            host_folder.keep_working_files(folder, request.host)
        known = self._known if request.known is None else read_entries(request.known)

        def leave_out(index: Entries) -> Collection[str]:
            left = host_folder.stays_on_host(
                index, known, is_over and not request.whole, folder if request.whole else None
            )
            changes["left"] = {name: index[name].size for name in left if index[name].is_file}
            return left

        snapshot = self._snapshot = self._holding.enter_context(sync_snapshot(folder.outermost, known, leave_out))
        pieces, room = [], _MOST_INLINE_BYTES
        for name in [name for name in snapshot.changed if snapshot.index[name].is_file]:
            size = snapshot.index[name].size
            offset = known[name].size if grows(name) and name in known and known[name].size <= size else 0
            if size - offset < min(PIECE, room):
                try:
                    pieces.append(self._read(name, offset))
                except FileNotFoundError:
                    del snapshot.changed[name], snapshot.index[name]
                    continue
                changes["inline"][name], room = (offset, len(pieces[-1])), room - len(pieces[-1])
        changes["changed"] = {name: snapshot.index[name] for name in snapshot.changed}
        # A file that stays here has not gone, so an earlier copy of it stays with the user.
        self._known = {name: known[name] for name in known.keys() & snapshot.left_out} | snapshot.index
        changes["gone"] = list(known.keys() - self._known.keys())
        return messages.Reply(id=request.id, value=changes, data=b"".join(pieces))

    def _read(self, name: str, offset: int) -> bytes:
        assert self._snapshot
        data = read_piece(self._snapshot.changed[name], offset)
        return data[: self._snapshot.index[name].size - offset] if grows(name) else data


def _own_folder(request: requests.RunRequest[Any]) -> Folder | None:
    """Return the folder that a request is about, unless that is gone or is another run of its name."""
    folder = host_folder.folder_on_host(request.project, request.name)
    return folder if folder.outermost.exists() and folder.outermost.record()["created"] == request.created else None


def _is_alive(top: Folder) -> bool:
    submissions.refresh(top)
    return any(each.is_alive() for each in (top, *top.children()))


def _put(request: requests.PutFile) -> None:
    top = host_folder.folder_on_host(request.project, request.name).outermost.path
    trees.put(top, request.file, Entry(*request.entry), request.offset, request.data, syncs=False)


def _stop(request: requests.StopRun) -> None:
    if (folder := _own_folder(request)) and folder.is_alive():
        folder.request_stop(request.kills)
        if request.kills:
            submissions.cancel(folder)


def _remove(request: requests.RemoveRun) -> None:
    if folder := _own_folder(request):
        if _is_alive(folder):
            raise UsageError(f"{folder.path} is running; `hostler stop` there ends it")
        with suppress(FileNotFoundError):  # First, so that the command can be repeated if this fails.
            shutil.rmtree(host_folder.working_folder(folder))
        folder.remove()
