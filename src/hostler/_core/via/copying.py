"""Copy a run's outermost folder to the host of `--via`, and its changes back."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from hostler._core.store.folder import Folder
from hostler._core.sync.folders import Index, SyncReceiver, list_files, read_index
from hostler._core.sync.pieces import PIECE, read_piece
from hostler._core.via import requests
from hostler._core.via.link import Link
from hostler._core.via.record import OnHost, prefix_of

_MOST_UNANSWERED_BYTES, _MOST_UNANSWERED = 8 * PIECE, 256


def address(folder: Folder, copy: OnHost) -> dict[str, Any]:
    """Return the fields of a `RunRequest`."""
    return {"project": copy.project, "name": folder.name, "created": folder.outermost.record()["created"]}


def push(link: Link, folder: Folder, copy: OnHost, theirs: Index) -> None:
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
        (size, time), mode = ours[name], os.stat(top / name).st_mode & 0o777
        for offset in range(0, size or 1, PIECE):
            data = read_piece(top / name, offset)[: size - offset]
            unanswered.append(
                requests.PutFile(**where, file=name, offset=offset, size=size, time=time, mode=mode, data=data)
            )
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
    if events in receiver.known and receiver.length(events) < receiver.known[events][0]:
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
    changed, inline, start = read_index(changes["changed"]), {}, 0
    for name, (offset, length) in changes["inline"].items():
        inline[name], start = (offset, [reply.data[start : start + length]]), start + length
    # Each end keeps its own record of a run, since that says where the code is.
    records = {name: changed[name] for name in changed if _is_record(name) and (folder.outermost.path / name).exists()}

    def read(name: str) -> tuple[int, Any]:
        offset = receiver.length(name) if receiver.length(name) <= changed[name][0] else 0
        return inline.get(name) or (offset, _pieces(link, name, offset))

    if changes["left"] != copy.files:
        dataclasses.replace(copy, files=copy.files | changes["left"]).write(folder)
    if changed or changes["gone"]:
        try:
            receiver.known |= records
            receiver.take({name: changed[name] for name in changed.keys() - records.keys()}, changes["gone"], read)
        finally:
            receiver.remember()
    if changes["left"] != copy.files:
        dataclasses.replace(copy, files=changes["left"]).write(folder)
    link.synced = copy.path, dict(receiver.known)
    return changes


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
