"""Copy a run's outermost folder to the host of `--via`, and its changes back."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.store.folder import Folder
from hostler._core.store.layout import ON_HOST
from hostler._core.store.state import has_ended
from hostler._core.sync import trees
from hostler._core.sync.folders import SyncReceiver, list_files, superseded
from hostler._core.sync.trees import PIECE, Entries, read_entries, read_piece
from hostler._core.via import requests
from hostler._core.via.host_folder import large_unit
from hostler._core.via.link import Link
from hostler._core.via.record import OnHost, prefix_of

_MOST_UNANSWERED_BYTES, _MOST_UNANSWERED = 8 * PIECE, 256


def address(folder: Folder, copy: OnHost) -> dict[str, Any]:
    """Return the fields of a `RunRequest`."""
    return {"project": copy.project, "name": folder.name, "created": folder.outermost.record()["created"]}


def push(link: Link, folder: Folder, copy: OnHost, theirs: Entries) -> None:
    """Send the files that have been made or changed here since the last sync, or that the host lacks altogether."""
    receiver, top, where = _receiver(folder, copy), folder.outermost.path, address(folder, copy)
    known = receiver.known if theirs else {}
    ours = {
        name: entry
        for name, entry in list_files(folder.outermost).items()
        if entry not in (known.get(name), theirs.get(name)) and not (_is_record(name) and name in theirs)
    }
    unanswered: list[requests.PutFile] = []
    for name in sorted(ours, key=_is_record):  # Last, since that file makes a folder a run.
        for offset, data in trees.pieces_of(ours[name], partial(read_piece, top / name)):
            unanswered.append(requests.PutFile(**where, file=name, entry=ours[name], offset=offset, data=data))
            link.send(unanswered[-1])
            while len(unanswered) > _MOST_UNANSWERED or sum(len(e.data) for e in unanswered) > _MOST_UNANSWERED_BYTES:
                link.value(unanswered.pop(0), link.reply())
    for request in unanswered:
        link.value(request, link.reply())
    receiver.known = known | ours
    receiver.remember()


def pull(link: Link, folder: Folder, copy: OnHost, whole: bool = False) -> requests.Changes:
    """Bring the folder up to date, and note which files stay on the host."""
    receiver = _receiver(folder, copy)
    events = f"{prefix_of(folder)}{folder.events.name}"
    if events in receiver.known and receiver.length(events) < receiver.known[events].size:
        del receiver.known[events]  # A submission that failed has taken its line back.
    is_remembered = link.synced == (copy.path, receiver.known)
    request = requests.SyncRun(
        **address(folder, copy), host=copy.host, known=None if is_remembered else receiver.known, whole=whole
    )
    link.synced = None
    link.send(request)
    reply = link.reply()
    changes = link.value(request, reply)
    if changes["phase"] == "missing":
        return changes
    changed, inline, start = read_entries(changes["changed"]), {}, 0
    if folder.is_copy() and _has_gone_on(folder.outermost, changed):
        raise UsageError(
            f"{folder.name} is a copy, and its original has been resumed since, so {copy.host} has a later state "
            f"than this one's; copy the run again, or delete {ON_HOST} in it to go on with the files that are here"
        )
    for name, (offset, length) in changes["inline"].items():
        inline[name], start = (offset, [reply.data[start : start + length]]), start + length
    # Each end keeps its own record of a run, since that says where the code is.
    records = {name: changed[name] for name in changed if _is_record(name) and (folder.outermost.path / name).exists()}

    def read(name: str) -> tuple[int, Any]:
        offset = receiver.length(name) if receiver.length(name) <= changed[name].size else 0
        return inline.get(name) or (offset, _pieces(link, name, offset))

    if changes["left"] != copy.files:
        dataclasses.replace(copy, files=copy.files | changes["left"]).write(folder)
    if changed or changes["gone"]:
        gone = _deleted_by_the_job(folder, receiver.known, changed, changes["gone"])
        for name in set(changes["gone"]) - gone:  # It is this machine's file from now on, which a resume sends.
            receiver.known.pop(name, None)
        try:
            receiver.known |= records
            receiver.take({name: changed[name] for name in changed.keys() - records.keys()}, gone, read)
        finally:
            receiver.remember()
    if changes["left"] != copy.files:
        dataclasses.replace(copy, files=changes["left"]).write(folder)
    link.synced = copy.path, dict(receiver.known)
    return changes


def _has_gone_on(top: Folder, changed: Entries) -> bool:
    """Tell whether the host has more events of a run that had ended."""
    if top.record()["kind"] == "model":
        return any(f"{run.path.name}/{run.events.name}" in changed and has_ended(run) for run in top.children())
    return top.events.name in changed and has_ended(top)


def _deleted_by_the_job(folder: Folder, known: Entries, changed: Entries, gone: Sequence[str]) -> set[str]:
    """Return the files that have gone from the host and are to go here too. The rest are now their only copies.

    Somebody may have deleted a file there because it had been copied. So only small files of a run that was still
    going are taken for the job's own doing, and old checkpoints of which a later one is here.
    """
    top = folder.outermost
    if not folder.submission_file.exists():
        return set()

    @cache
    def is_running(part: str) -> bool:
        return not has_ended(top.child(part) if top.child(part).exists() else top)

    rotated = superseded([*known, *changed])
    return {
        name
        for name in known.keys() & set(gone)
        if is_running(name.partition("/")[0]) and (name in rotated or not large_unit(name, known[name]))
    }


def _pieces(link: Link, name: str, offset: int) -> Iterator[bytes]:
    while True:
        yield (data := link.ask(requests.ReadChangedFile(file=name, offset=offset)))
        if len(data) < PIECE:
            return
        offset += len(data)


def _receiver(folder: Folder, copy: OnHost) -> SyncReceiver:
    receiver, place = SyncReceiver(folder.outermost), [copy.host, copy.project]
    if receiver.position != place:  # It was last synced with some other place.
        receiver.known, receiver.position = {}, [*place]
    return receiver


def _is_record(name: str) -> bool:
    return os.path.basename(name) == "run.json" and name.count("/") < 2
