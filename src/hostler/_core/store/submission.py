"""What a run folder holds of its job in a scheduler: `queue.json`, and the output of the submitted launcher."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from hostler._core.errors import UsageError
from hostler._core.protocol.events import ErrorRecord
from hostler._core.store.files import replace_file, size_of
from hostler._core.store.folder import Folder

CONTAINERS_ROOT = "runs"  # In the working folder of a launcher in a cloud.

_CHUNK = 1024 * 1024
# Format 1's keys in `queue.json`, where they differ from the fields' names.
_KEYS = {"limits": "budget", "handle": "receipt"}


@dataclass(frozen=True)
class Submission:
    """The content of `queue.json`: what was submitted, and what was last heard of it."""

    job: dict[str, Any]  # With the settings of this submission.
    limits: dict[str, Any] | None  # A sweep's.
    seconds_before: float  # That the run had lasted by then.
    handle: dict[str, Any] = field(default_factory=dict)  # By which the scheduler knows the job. Empty at first.
    phase: Literal["pending", "running", "ended"] = "pending"
    reason: str = ""

    @property
    def backend(self) -> str:
        return "via" if self.via else str(self.job["settings"]["on"])

    @property
    def via(self) -> str | None:
        """The host that has its launcher, if that is how it was submitted."""
        host: str | None = self.job["settings"].get("via")
        return host

    def describe(self) -> str:
        if self.via:
            return f"on {self.via}, in {self.handle.get('id')}"
        if self.handle.get("is_group"):
            return f"the {self.backend} jobs named {self.handle['id']}"
        return f"the {self.backend} job {self.handle.get('id')}"

    def write(self, folder: Folder) -> None:
        content = {_KEYS.get(name, name): value for name, value in vars(self).items()}
        replace_file(folder.submission_file, json.dumps(folder.secrets.hide(content)).encode())


def read_submission(folder: Folder, *, with_secrets: bool = False) -> Submission | None:
    names = {key: name for name, key in _KEYS.items()}
    try:
        content = json.loads(folder.submission_file.read_bytes())
        content = folder.secrets.reveal(content) if with_secrets else content
        return Submission(**{names.get(key, key): value for key, value in content.items()})
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, AttributeError):
        raise UsageError(
            f"{folder.submission_file} is damaged: end the job in its queue, and delete the file"
        ) from None


def with_own_log(folder: Folder, error: ErrorRecord | None) -> ErrorRecord | None:
    """Return an error with its log's path on this machine. A launcher elsewhere records its own path."""
    top = folder.outermost
    if not error or not (log := error.get("log")):
        return error
    _, found, rest = log.rpartition(f"/{CONTAINERS_ROOT}/{top.name}/")
    is_ours = found and ((top.path / rest).exists() or not os.path.exists(log))
    return {**error, "log": str(top.path / rest)} if is_ours else error


class LauncherLogTail:
    """Reads `launcher.out` and `launcher.err` as they grow, from where they ended when this was made."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._offsets = {stream: size_of(folder.launcher_log(stream)) for stream in (1, 2)}

    def new_output(self) -> Iterator[tuple[int, bytes]]:
        """Yield each piece with its stream's number."""
        for stream in self._offsets:
            with suppress(FileNotFoundError), self._folder.launcher_log(stream).open("rb") as file:
                file.seek(self._offsets[stream])
                while data := file.read(_CHUNK):
                    self._offsets[stream] += len(data)
                    yield stream, data
