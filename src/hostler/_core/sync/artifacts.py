"""`--artifacts`: a run's folder as plain files in a bucket or on a volume, with an index of the complete ones.

The submitting command pushes the folder, the job's first container pulls it and pushes its changes from a thread, and
any command that polls the job pulls those. Every call blocks.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hostler._core.errors import UnavailableError, UsageError
from hostler._core.store.files import replacing
from hostler._core.store.folder import Folder
from hostler._core.store.layout import SECRETS
from hostler._core.store.secrets import SHORTEST_SOUGHT
from hostler._core.sync.folders import SyncReceiver, checkpoint_of, grows, superseded, sync_snapshot
from hostler._core.sync.trees import Entries, Entry, read_entries

INDEX, STOP, ARCHIVE = ".hostler/index.json", ".hostler/stop", ".hostler/parcel.zip"
FILE_SYSTEMS = {"gs": "gcsfs", "s3": "s3fs"}  # The package for each scheme.

_PIECE = 32 * 1024 * 1024
_MOST_CAUSES = 10
# The base classes for a failed connection in botocore, requests, aiohttp and google-auth.
_NETWORK_ERRORS = ("ConnectionError", "HTTPClientError", "Timeout", "ClientConnectionError", "TransportError")


@dataclass(frozen=True)
class Contents:
    """The index that is stored beside the files."""

    files: Entries = field(default_factory=dict)
    submission: str = ""  # Of the job that wrote them.
    status: int | None = None  # Its exit status, once it has ended for good.


class Artifacts:
    """One run's folder in the store. Only one machine writes at a time.

    The methods raise `UnavailableError` if the store cannot be reached, and `UsageError` if it refuses.
    """

    def __init__(self, url: str, secrets: Sequence[str] = ()) -> None:
        """A bucket has no modes, so it gets private files without the run's `secrets`, and `pull` puts those back."""
        self.url = url
        self._marks = {
            os.fsencode(secret): b"<hostler-left-out-%d>" % number
            for number, secret in enumerate(secrets, 1)
            if len(secret) >= SHORTEST_SOUGHT
        }
        self._files: Any = _Disk()
        scheme, is_remote, _ = url.partition("://")
        with self._explained():
            if is_remote:
                try:
                    import fsspec

                    self._files = fsspec.filesystem(scheme, use_listings_cache=False)
                except ImportError:
                    raise UsageError(f"{scheme}:// needs a package: pip install {FILE_SYSTEMS[scheme]}") from None

    def read(self, name: str) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self.url}/{name}"))
        return None

    def write(self, name: str, data: bytes) -> None:
        with self._explained():
            self._files.pipe_file(f"{self.url}/{name}", data)

    def remove(self, name: str) -> None:
        with self._explained(), suppress(FileNotFoundError):
            self._files.rm_file(f"{self.url}/{name}")

    def contents(self) -> Contents:
        with self._explained():
            data = json.loads(self.read(INDEX) or '{"files": {}}')
            return Contents(**{**data, "files": read_entries(data["files"])})

    def push(self, folder: Folder, before: Contents, label: Contents, *, only_latest: bool) -> Contents:
        """Upload what has changed since `before`, and return `label` with the new index.

        With `only_latest`, only the latest of the new checkpoints are sent.
        """
        from concurrent.futures import ThreadPoolExecutor

        def leave_out(index: Entries) -> set[str]:
            secrets = {name for name in index if os.path.basename(name) == SECRETS}
            return secrets | (superseded(index) - before.files.keys() if only_latest else set())

        def send(name: str) -> None:
            if self._may_hold_secrets(name, snapshot.index[name]):
                data = snapshot.changed[name].read_bytes()
                if (sent := self._without_secrets(name, data)) != data:
                    self.write(name, sent)
                    return
            self._files.put_file(str(snapshot.changed[name]), f"{self.url}/{name}")

        with (
            self._explained(),
            sync_snapshot(folder, before.files, leave_out) as snapshot,
            ThreadPoolExecutor(8) as pool,
        ):
            # Workers may be writing these, and a client must not see a file's length change under it.
            for name in [
                name for name in _files_in(snapshot.index) & snapshot.changed.keys() if not checkpoint_of(name)
            ]:
                snapshot.settle(name)
            files = _files_in(snapshot.index)
            gone = _files_in(before.files) - files
            # On a volume, a name cannot be a file and a folder at once.
            in_the_way = {
                name for name in gone if f"{name}/" in snapshot.index or files & {*map(str, Path(name).parents)}
            }
            list(pool.map(self.remove, in_the_way))
            list(pool.map(send, files & snapshot.changed.keys()))
            after = replace(label, files=snapshot.index)
            if after != before:
                self.write(INDEX, json.dumps(vars(after)).encode())
            list(pool.map(self.remove, gone - in_the_way))
        return after

    def pull(self, receiver: SyncReceiver, files: Entries, *, checkpoints: bool) -> None:
        """Download the files of this index that the receiver lacks."""

        def read(name: str) -> tuple[int, Iterator[bytes]]:
            size = files[name].size
            offset = receiver.length(name) if receiver.length(name) <= size else 0
            pieces = self._pieces(name, offset, size)
            return offset, map(self._with_secrets, pieces) if self._may_hold_secrets(name, files[name]) else pieces

        changed = {name: entry for name, entry in files.items() if receiver.known.get(name) != entry}
        gone = receiver.known.keys() - files.keys()
        if not checkpoints:
            changed = {name: entry for name, entry in changed.items() if not checkpoint_of(name)}
            gone = {name for name in gone if not checkpoint_of(name)}
        with self._explained():
            receiver.take(changed, gone, read)

    def _may_hold_secrets(self, name: str, entry: Entry) -> bool:
        return bool(self._marks) and not entry.mode & 0o077 and (grows(name) or entry.size <= _PIECE)

    def _without_secrets(self, name: str, data: bytes) -> bytes:
        for secret in sorted(self._marks, key=len, reverse=True):
            # A log is read by offsets, so it keeps its length.
            data = data.replace(secret, b"*" * len(secret) if grows(name) else self._marks[secret])
        return data

    def _with_secrets(self, data: bytes) -> bytes:
        for secret, mark in self._marks.items():
            data = data.replace(mark, secret)
        return data

    def _pieces(self, name: str, offset: int, size: int) -> Iterator[bytes]:
        if not grows(name) and size <= _PIECE:
            yield self._files.cat_file(f"{self.url}/{name}")  # All of it, even if it is newer than the index.
            return
        for start in range(offset, size, _PIECE):
            yield self._files.cat_file(f"{self.url}/{name}", start=start, end=min(start + _PIECE, size))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # Each client has errors of its own.
            said = " ".join(str(error).split())[:300] or type(error).__name__
            kind = UnavailableError if _is_outage(error) else UsageError
            raise kind(f"cannot use {self.url}: {said}; check --artifacts, and the credentials") from None


def _files_in(index: Entries) -> set[str]:
    """Return the names that have an object in the store. Links, folders and modes are kept by the index alone."""
    return {name for name, entry in index.items() if entry.is_file}


def is_transient_status(status: object) -> bool:
    """Tell whether an HTTP status means that the same request may work later."""
    return isinstance(status, int) and (status in (408, 429) or 500 <= status < 600)


def _is_outage(error: BaseException) -> bool:
    """Tell an outage from a refusal, by an error and its causes. The clients are extras, so none is imported."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        response = getattr(cause, "response", None)  # botocore's.
        metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        statuses = (getattr(cause, "code", None), getattr(cause, "status", None), metadata.get("HTTPStatusCode"))
        if isinstance(cause, ConnectionError | TimeoutError | socket.gaierror) or any(
            map(is_transient_status, statuses)
        ):
            return True
        if any(base.__name__ in _NETWORK_ERRORS for base in type(cause).__mro__):
            return True
        cause = cause.__cause__ or cause.__context__
    return False


class _Disk:
    """The part of an fsspec file system that we use, for a volume. The image then needs no fsspec."""

    def cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def pipe_file(self, path: str, data: bytes) -> None:
        with replacing(Path(path)) as draft:
            draft.write_bytes(data)

    def put_file(self, source: str, path: str) -> None:
        with replacing(Path(path)) as draft:
            shutil.copyfile(source, draft)
            with suppress(OSError):  # A mounted bucket has no modes.
                shutil.copymode(source, draft)

    def rm_file(self, path: str) -> None:
        os.unlink(path)
        with suppress(OSError):
            os.removedirs(os.path.dirname(path))
