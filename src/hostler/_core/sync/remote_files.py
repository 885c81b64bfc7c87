"""How a worker reads and writes its run folder from a host that does not see it: the client and the server.

The worker asks through its connection, and the launcher does the work on the real folder.
"""

from __future__ import annotations

import fcntl
import io
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

from hostler._core.protocol import messages
from hostler._core.store.checkpoints import Checkpoint, Checkpoints, Kind
from hostler._core.store.integrity import ChecksummedFile, writing_state
from hostler._core.sync import trees
from hostler._core.sync.trees import read_piece, within

R = TypeVar("R")

_COPIES_KEPT = 2


class Connection(Protocol):
    def ask(self, request: messages.WorkerRequest[R]) -> R: ...

    def asking(
        self, on_value: Callable[[R], object]
    ) -> AbstractContextManager[Callable[[messages.WorkerRequest[R]], None]]: ...


def _ignore(_: None) -> None:
    """A write has no value. One that fails raises."""


class _Upload(io.RawIOBase):
    """A stream that passes on what is written to it, in pieces."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._send(piece := bytes(data[: trees.PIECE]))
        return len(piece)


class RemoteFiles:
    """The client, in a worker. Paths are given as this host has them, within its copy `top` of the run folder."""

    def __init__(self, connection: Connection, top: Path) -> None:
        self._ask, self._asking, self._top = connection.ask, connection.asking, top

    def fetch(self, path: Path) -> None:
        """Download a file or a folder, completely or not at all, unless it is here already."""
        if path.exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_name(f".fetching-lock-{path.name}"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # So that a host's ranks download it once between them.
            if path.exists():
                return
            draft = path.with_name(f".fetching-{os.urandom(6).hex()}")
            entries = trees.read_entries(self._ask(messages.ListFiles(path=self._name(path))))
            draft.mkdir()
            for name, entry in entries.items():
                for offset, data in trees.pieces_of(entry, partial(self._read, path / name)):
                    trees.put(draft, path.name if name == "." else name, entry, offset, data)
            if "." in entries:
                (draft / path.name).rename(path)
                draft.rmdir()
            else:
                draft.rename(path)

    def upload(self, source: Path, destination: Path) -> None:
        top = self._name(destination)
        with self._asking(_ignore) as send:
            for name, entry in trees.list_entries(source).items():
                for offset, data in trees.pieces_of(entry, partial(read_piece, source / name)):
                    send(messages.WriteFile(path=top, name=name, entry=entry, offset=offset, data=data))

    @contextmanager
    def creating(self, path: Path) -> Iterator[BinaryIO]:
        """Give a new file in a checkpoint's draft. What is written goes straight to the launcher."""
        with self._asking(_ignore) as send:
            upload = _Upload(lambda data: send(messages.AppendToFile(path=self._name(path), data=data)))
            file = io.BufferedWriter(upload, trees.PIECE)
            try:
                yield file
                file.flush()
            finally:
                upload.close()  # After an error, the rest of the buffer is not sent.

    def checkpoint_names(self, folder: Path) -> list[str]:
        return self._ask(messages.ListCheckpoints(path=self._name(folder)))

    def damage(self, checkpoint: Path) -> str | None:
        return self._ask(messages.FindDamage(path=self._name(checkpoint)))

    def commit(self, draft: Path, kind: Kind, step: int | None, is_best: bool, keep: int, spare: list[str]) -> None:
        path = self._name(draft)
        self._ask(
            messages.CommitCheckpoint(
                path=path, checkpoint_kind=kind, step=step, is_best=is_best, keep=keep, spare=spare
            )
        )

    def call_checkpoint_manager(self, model: Path, method: str, arguments: Sequence[Any]) -> Any:
        return self._ask(messages.CallCheckpointManager(path=self._name(model), method=method, arguments=arguments))

    def _read(self, path: Path, offset: int) -> bytes:
        return self._ask(messages.ReadFile(path=self._name(path), offset=offset))

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._top))


@dataclass(frozen=True)
class RemoteCheckpoints(Checkpoints):
    """A run's checkpoints through `RemoteFiles`. Each is uploaded as it is saved, and downloaded when it is wanted."""

    files: RemoteFiles

    def names(self) -> list[str]:
        return self.files.checkpoint_names(self.path)

    def latest_intact(self, kind: Kind | None = None, up_to: int | None = None) -> Checkpoint | None:
        if found := super().latest_intact(kind, up_to):
            self.files.fetch(found.path)
        return found

    def damage(self, checkpoint: Path) -> str | None:
        return self.files.damage(checkpoint)

    @contextmanager
    def writing(
        self, kind: Kind, step: int | None, *, is_best: bool = False, keep: int = 0, spare: Collection[Path] = ()
    ) -> Iterator[Path]:
        draft = self.draft_path(os.urandom(6).hex())
        with self.filling(draft) as own:
            yield own
        self._commit(draft, kind, step, is_best, keep, spare)

    @contextmanager
    def writing_state(
        self, step: int | None, *, is_best: bool = False, keep: int = 0, spare: Collection[Path] = ()
    ) -> Iterator[ChecksummedFile]:
        draft = self.draft_path(os.urandom(6).hex())
        with writing_state(draft, self.files.creating) as file:
            yield file
        self._commit(draft, "state", step, is_best, keep, spare)

    def _commit(
        self, draft: Path, kind: Kind, step: int | None, is_best: bool, keep: int, spare: Collection[Path]
    ) -> None:
        self.files.commit(draft, kind, step, is_best, keep, [path.name for path in spare])
        Checkpoints(self.path).rotate(kind, _COPIES_KEPT, spare)

    @contextmanager
    def filling(self, draft: Path) -> Iterator[Path]:
        """Give a folder of this process's own, whose files are then uploaded into the real draft."""
        own = self.draft(os.urandom(6).hex())
        try:
            yield own
            self.files.upload(own, draft)
        finally:
            shutil.rmtree(own, ignore_errors=True)


def serve(top: Path, request: messages.RunFolderRequest) -> messages.Reply:
    """The server: do what a worker asks within the real folder. The launcher calls it on a background thread."""
    path = within(top, request.path)
    match request:
        case messages.ListCheckpoints():
            return request.reply(Checkpoints(path).names())
        case messages.FindDamage():
            return request.reply(Checkpoints(path.parent).damage(path))
        case messages.ListFiles():
            path.stat()  # A missing path is an error, and not an empty folder.
            itself = None if path.is_dir() else trees.entry_of(path.resolve(), ".")
            return request.reply({".": itself} if itself else trees.list_entries(path))
        case messages.ReadFile():
            return request.reply(read_piece(path, request.offset))
        case messages.WriteFile():
            trees.put(path, request.name, trees.Entry(*request.entry), request.offset, request.data)
        case messages.AppendToFile():
            trees.append(path, request.data)
        case messages.CommitCheckpoint():
            path.mkdir(parents=True, exist_ok=True)
            spare = [path.with_name(name) for name in request.spare]
            Checkpoints(path.parent).commit(
                path, request.checkpoint_kind, request.step, is_best=request.is_best, keep=request.keep, spare=spare
            )
        case _:
            messages.unhandled(request)
    return request.reply(None)
