"""The requests of `--via`, from a command to the process that it starts on the host. `host_main.py` answers them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from hostler._core.protocol.messages import Message, Ping, Request

R = TypeVar("R")

WireIndex = Mapping[str, Sequence[Any]]  # Each `Entry`, by its path from the outermost folder.


class Prepared(TypedDict):
    path: str  # Of the outermost folder on the host.
    index: WireIndex
    needs_uv: str | None  # The host's platform, if it has no uv.


class Changes(TypedDict):
    """What has become of a folder. The reply's data has the bytes of the `inline` files, in their order."""

    phase: Literal["pending", "running", "ended", "missing"]
    reason: str
    changed: WireIndex
    gone: Sequence[str]
    left: dict[str, int]  # The sizes of the files that stay on the host.
    inline: dict[str, Sequence[int]]  # The offset in its file and the length of each piece.


class RunRequest(Request[R]):
    project: str
    name: str  # The run's.
    created: float  # The outermost folder's time, which tells it from an earlier one of its name.


class PrepareRun(RunRequest[Prepared]):
    """Make room for the folder, and say what of it is there."""

    installs: bool


class KeepUv(Request[None]):
    """`data` is the program."""


class PutFile(RunRequest[None]):
    """`data` is a piece of it. The file appears with its last piece."""

    file: str
    entry: Sequence[Any]
    offset: int


class StartLauncher(RunRequest[None]):
    """The host sends `Progress` until the job has been checked, and detached or submitted."""

    job: dict[str, Any]  # Its paths count from the top of the code.
    host: str  # As the user names it.
    limits: dict[str, Any] | None
    variables: dict[str, str]
    python: Sequence[int] | None  # The version that the launcher must have, to read what has been pickled.


class AbandonStart(Message):
    """The user has pressed Ctrl-C. A connection that merely breaks lets the start go on."""


class SyncRun(RunRequest[Changes]):
    known: WireIndex | None  # None if it is as the last sync on this connection has left it.
    whole: bool  # The run's files are sent however large they are.
    host: str  # As the user names it.


class ReadChangedFile(Request[bytes]):
    """A piece of a file of the last `SyncRun` that was not inline."""

    file: str
    offset: int


class StopRun(RunRequest[None]):
    kills: bool


class RemoveRun(RunRequest[None]):
    pass


class ReadQueues(Request[dict[str, Any]]):
    settings: dict[str, Any]


Asked = PrepareRun | KeepUv | PutFile | StartLauncher | SyncRun | ReadChangedFile | StopRun | RemoveRun | ReadQueues
ToHost = Ping | AbandonStart | Asked
