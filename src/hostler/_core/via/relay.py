"""The user's side of `--via`: send a run to the host, start its launcher there, and fetch its files."""

from __future__ import annotations

import dataclasses
import fcntl
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from hostler._core.agent import uv
from hostler._core.backends import bundle
from hostler._core.backends.base import JobHandle, JobStatus, interrupts
from hostler._core.backends.options import read_options
from hostler._core.backends.ssh import SshOptions
from hostler._core.backends.ssh.client import CONNECT_SECONDS
from hostler._core.backends.submissions import CUT_SHORT
from hostler._core.backends.transport import python_command
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.job.job import Job
from hostler._core.job.settings import Settings
from hostler._core.job.variables import forwarded_variables
from hostler._core.project.relocate import relative_to_snapshot
from hostler._core.store.events import append_event
from hostler._core.store.files import replace_file, shown_size
from hostler._core.store.folder import Folder, list_folders
from hostler._core.store.layout import ON_HOST, VIA_ID, VIA_LOCK, VIA_MARK
from hostler._core.store.places import is_copy_of, mark_of
from hostler._core.store.submission import read_submission
from hostler._core.sync.trees import read_entries
from hostler._core.via import requests
from hostler._core.via.copying import address, pull, push
from hostler._core.via.link import Link, kept_link
from hostler._core.via.record import OnHost, prefix_of, read_on_host


class Relay:
    """The `Submitter` of `--via`. The host has the run's real folder, and detaches or submits the launcher."""

    def __init__(self, settings: Settings, say: Callable[[str], None] = lambda _: None, notifies: bool = False) -> None:
        """With `notifies`, the host also gets the packages that `--notify` needs."""
        self._notifies = notifies
        self._host, self._options, self._say = str(settings.via), read_options(SshOptions, settings), say
        self._runs_workers = not (settings.on or self._options.hosts)

    def describe(self, folder: Folder, variables: Mapping[str, str]) -> dict[str, Any]:
        return {"via": self._host, "variables": dict(variables)}

    def submit(self, folder: Folder, variables: Mapping[str, str]) -> JobHandle:
        submission = read_submission(folder, with_secrets=True)
        assert submission
        job, is_sweep = Job.from_json(submission.job), folder.record()["kind"] == "sweep"
        copy = OnHost(self._host, self._options.ssh_port, self._options.python, _project_of(folder), "")
        if (earlier := read_on_host(folder)) and earlier.host == copy.host:
            copy = dataclasses.replace(copy, project=earlier.project, files=earlier.files)
        packages = [*(bundle.OF_A_SWEEP if is_sweep else ()), *(bundle.OF_NOTICES if self._notifies else ())]
        has_pickles = any((folder.path / name).exists() for name in ("call.pickle", "search.pickle"))
        start = requests.StartLauncher(
            **address(folder, copy),
            job=relative_to_snapshot(job, Path(folder.record()["top"])).with_settings(via=None).to_json(),
            host=copy.host,
            limits=submission.limits,
            variables={**forwarded_variables(os.environ), **variables},
            python=sys.version_info[:2] if has_pickles else None,
        )
        if earlier and earlier.host != copy.host:
            self._say(f"note: {earlier.path} stays on {earlier.host}, and `hostler rm` will not delete it")
        command = python_command(copy.python, may_be_missing=not self._runs_workers)
        with interrupts(allowed=True), closing(Link(copy.host, copy.ssh_port, command, packages)) as link:
            copy = self._send_folder(link, folder, copy, job.settings.install)
            try:
                link.ask(start, self._say)
            except KeyboardInterrupt:
                link.send(requests.AbandonStart())
                raise
            except UnavailableError as error:  # The host goes on by itself, so the folder must be kept.
                self._say(f"warning: it is not known yet whether {folder.name} has started: {error}")
        return {"id": copy.path + f"/{prefix_of(folder)}".rstrip("/")}

    def poll(self, handle: JobHandle, folder: Folder) -> JobStatus:
        if not (handle or self._has_been_sent(folder)):
            return CUT_SHORT
        with _syncing(folder) as (link, copy):
            changes = pull(link, folder, copy)
        if changes["phase"] in ("ended", "missing"):
            return JobStatus("ended", is_recorded=True)
        return JobStatus("pending" if changes["phase"] == "pending" else "running", changes["reason"])

    def stop(self, handle: JobHandle, folder: Folder) -> None:
        if not (handle or self._has_been_sent(folder)):
            return
        with _syncing(folder) as (link, copy):
            link.ask(requests.StopRun(**address(folder, copy), kills=False))

    def cancel(self, handle: JobHandle, folder: Folder) -> None:
        with _syncing(folder) as (link, copy):
            link.ask(requests.StopRun(**address(folder, copy), kills=True))

    def _has_been_sent(self, folder: Folder) -> bool:
        copy = read_on_host(folder)
        return copy is not None and copy.host == self._host

    def _send_folder(self, link: Link, folder: Folder, copy: OnHost, installs: bool) -> OnHost:
        prepared = link.ask(requests.PrepareRun(**address(folder, copy), installs=installs), self._say)
        if copy.files and not prepared["index"]:
            raise UsageError(f"{prepared['path']} is gone from {copy.host}, with the checkpoints that were only there")
        if prepared["needs_uv"] and (program := uv.uv_for(prepared["needs_uv"])):
            link.ask(requests.KeepUv(data=program))
        copy = dataclasses.replace(copy, path=prepared["path"], answers_within=link.answers_within)
        # Before the folder is sent, so that both ends have the same events.
        append_event(folder.events, {"event": "submitted", "backend": "via", "id": copy.host})
        with _locked(folder):
            push(link, folder, copy, read_entries(prepared["index"]))
            copy.write(folder)
        return copy


def connect(folder: Folder, is_hasty: bool = False) -> None:
    """Reach the folder's host before any lock is taken, so that commands do not wait for each other in an outage.

    A caller that `is_hasty` can show the last known state instead, and waits only as long as the host took last time.
    """
    if copy := read_on_host(folder):
        seconds = (copy.answers_within or CONNECT_SECONDS) if is_hasty else None
        with kept_link(copy.host, copy.ssh_port, copy.python, seconds):
            pass


def catch_up(folder: Folder) -> None:
    """Before a resume on the same host: take what has happened there since the run was last followed."""
    if (copy := read_on_host(folder)) and not (folder.is_alive() or folder.is_copy()):
        with _syncing(folder) as (link, copy):
            if pull(link, folder, copy)["phase"] in ("pending", "running"):
                raise UsageError(
                    f"{folder.name} is running on {copy.host}, in {copy.path}; `hostler stop` there ends it"
                )


def fetch(folder: Folder, say: Callable[[str], None]) -> None:
    """Copy back all files of a run, a trial or a sweep, however large."""
    with _syncing(folder) as (link, copy):
        if size := sum(copy.files_of(folder).values()):
            say(f"fetching {shown_size(size)} of {folder.name} from {copy.host}")
        if pull(link, folder, copy, whole=True)["phase"] == "missing":
            raise UsageError(
                f"{copy.path} is gone from {copy.host}, or has been renamed to make room for another run; "
                f"put it back there, or delete {ON_HOST} here"
            )


def read_queues_via(settings: Settings) -> dict[str, Any]:
    options = read_options(SshOptions, settings)
    with kept_link(str(settings.via), options.ssh_port, options.python) as link:
        return link.ask(requests.ReadQueues(settings=dataclasses.replace(settings, via=None).flat()))


def remove_on_host(folder: Folder) -> None:
    with _syncing(folder) as (link, copy):
        link.ask(requests.RemoveRun(**address(folder, copy)))


@contextmanager
def _syncing(folder: Folder) -> Iterator[tuple[Link, OnHost]]:
    connect(folder)
    with _locked(folder):
        if (copy := read_on_host(folder)) is None:
            raise UsageError(f"{folder.outermost.path / ON_HOST} is missing, which says where {folder.name} is")
        with kept_link(copy.host, copy.ssh_port, copy.python) as link:
            if link.answers_within != copy.answers_within:
                copy = dataclasses.replace(copy, answers_within=link.answers_within)
                copy.write(folder)
            yield link, copy


@contextmanager
def _locked(folder: Folder) -> Iterator[None]:
    """All actions of a model are synced together, so the lock is the outermost folder's."""
    with open(folder.outermost.path / VIA_LOCK, "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _project_of(folder: Folder) -> str:
    """Return the name of this root's folder on hosts. Its random part keeps projects, and copies of one, apart."""
    root = folder.outermost.path.parent
    stem = re.sub(r"[^\w-]+", "", root.parent.name, flags=re.ASCII)[:40] or "project"
    with _locked(Folder(root, "")):
        if _is_copied_root(root):
            (root / VIA_ID).unlink(missing_ok=True)
        with suppress(FileExistsError):
            (root / VIA_ID).symlink_to(f"{stem}-{os.urandom(4).hex()}")
        replace_file(root / VIA_MARK, json.dumps(mark_of(root)).encode())
        return os.readlink(root / VIA_ID)


def _is_copied_root(root: Path) -> bool:
    try:
        return is_copy_of(json.loads((root / VIA_MARK).read_bytes()), root)
    except (OSError, ValueError, KeyError, TypeError):  # An earlier release kept no mark, but its runs may tell.
        with suppress(UsageError):
            return any(run.is_copy() or "copy" in run.record() for run in list_folders(root) if run.is_ours())
        return True
