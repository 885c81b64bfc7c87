"""What a run folder knows of its copy on the host of `--via`."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from hostler._core.errors import UsageError
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder
from hostler._core.store.layout import ON_HOST


@dataclass(frozen=True)
class OnHost:
    """How to reach the copy of an outermost folder, and which of its files have not been copied back."""

    host: str
    ssh_port: int | None
    python: str | None
    project: str  # The folder on the host that stands for this root.
    path: str  # Of the copy.
    files: dict[str, int] = field(default_factory=dict)  # Sizes, by their paths from the outermost folder.
    answers_within: int | None = None  # Seconds, as the last connection has found.

    def files_of(self, folder: Folder) -> dict[str, int]:
        """Return those of one trial or action, or all."""
        return {name: size for name, size in self.files.items() if is_file_of(folder, name)}

    def write(self, folder: Folder) -> None:
        replace_file(folder.outermost.path / ON_HOST, json.dumps(vars(self)).encode())


def prefix_of(folder: Folder) -> str:
    """Return how the paths of a folder's files begin, counted from the outermost folder."""
    inner = folder.name.partition("/")[2]
    return inner and f"{inner}/"


def is_file_of(folder: Folder, name: str) -> bool:
    """A trial also has the folder that it was given within its sweep's working folder, as in `out/tune/0003`."""
    return name.startswith(prefix_of(folder)) or f"/{folder.name}/" in name


def read_on_host(folder: Folder) -> OnHost | None:
    path = folder.outermost.path / ON_HOST
    try:
        return OnHost(**json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError):
        raise UsageError(f"{path} is damaged: copy the run back from its host yourself, and delete the file") from None
