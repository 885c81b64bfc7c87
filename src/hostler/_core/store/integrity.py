"""Tell whether a checkpoint is complete before it is committed, and whether it is still intact when it is read.

`damage` checks a checkpoint against all that was recorded when it was saved, which depends on who wrote it:

- A state, and each file of an Experiment's checkpoint, has a checksum.
- A `checkpoint_folder` has only its files' sizes. Many ranks fill it, and reading it all again would take the launcher
  longer than the saving took.
- A library's checkpoint has a fingerprint in the run's events, since its folder is the library's.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from hostler._core.errors import UsageError
from hostler._core.store.files import replace_file, size_of

STATE_FILE = "state.pickle"

_CHECKSUM_FILE = "state.crc32"
_CHECKSUMS_FILE = "crc32.json"
SIZES = ".sizes"  # Beside the checkpoints, so that a folder holds only what its user put there.
_BLOCK = 1024 * 1024
_SAMPLED_BYTES = 64 * 1024
_PICKLE_END = b"."


class UnfinishedSaveError(UsageError):
    """A `checkpoint_folder` block has ended before its saver has."""


class ChecksummedFile:
    """Passes writes on to a file, and keeps their checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else data  # A `PickleBuffer` may be in Fortran's order.
        self.checksum = zlib.crc32(view, self.checksum)
        self._file.write(view)


@contextmanager
def writing_state(
    draft: Path, create: Callable[[Path], AbstractContextManager[BinaryIO]] = lambda path: path.open("wb")
) -> Iterator[ChecksummedFile]:
    with create(draft / STATE_FILE) as file:
        yield (summed := ChecksummedFile(file))
    with create(draft / _CHECKSUM_FILE) as file:
        file.write(b"%08x\n" % summed.checksum)


def record_checksums(draft: Path) -> None:
    checksums = {str(path.relative_to(draft)): _checksum_of(path)[0] for path in _files_in(draft)}
    (draft / _CHECKSUMS_FILE).write_text(json.dumps(checksums))


def record_sizes(draft: Path, checkpoint: Path) -> None:
    """Record the sizes of a draft's files, for the checkpoint that it is about to become."""
    sizes = {str(path.relative_to(draft)): size_of(path) for path in _files_in(draft) if not path.is_symlink()}
    _sizes_file(checkpoint).parent.mkdir(exist_ok=True)
    replace_file(_sizes_file(checkpoint), json.dumps(sizes).encode())


def forget_sizes(checkpoint: Path) -> None:
    _sizes_file(checkpoint).unlink(missing_ok=True)


def fingerprint_of(folder: Path) -> str:
    """Return a digest of each file's name, size, start and end.

    It shows a folder that another run has overwritten, or that is half deleted. Times would not survive a copy, and
    reading everything would take as long as saving.
    """
    import hashlib

    digest = hashlib.sha256()
    for path in sorted(each for each in folder.rglob("*") if each.is_file()):
        size = path.stat().st_size
        digest.update(f"{path.relative_to(folder)} {size}\n".encode())
        with path.open("rb") as file:
            digest.update(file.read(_SAMPLED_BYTES))
            file.seek(max(size - _SAMPLED_BYTES, 0))
            digest.update(file.read())
    return digest.hexdigest()[:16]


def damage(checkpoint: Path, fingerprint: str | None = None) -> str | None:
    """Return what is wrong with a checkpoint, or None if it is intact. Give a library's with its `fingerprint`."""
    if fingerprint is not None:
        return (
            None if checkpoint.is_dir() and fingerprint_of(checkpoint) == fingerprint else "it is gone or has changed"
        )
    is_state = "-state" in checkpoint.name
    for name, size in _recorded(_sizes_file(checkpoint)).items():
        if not (checkpoint / name).exists():
            return f"{name} is missing"
        if size_of(checkpoint / name) < size:  # Its user may add to a file.
            return f"{name} is cut short"
    checksums = {STATE_FILE: _state_checksum(checkpoint)} if is_state else _recorded(checkpoint / _CHECKSUMS_FILE)
    for name, recorded in checksums.items():
        try:
            checksum, last = _checksum_of(checkpoint / name)
        except FileNotFoundError:
            return f"{name} is missing"
        if is_state and last != _PICKLE_END:
            return f"{name} is cut short"
        if recorded is not None and checksum != recorded:
            return f"{name} does not match its checksum"
    return None


def check_finished(draft: Path) -> None:
    """Refuse a folder whose saver is plainly still at work."""
    if not os.listdir(draft):
        sign = "it is empty"
    elif any(not (shard.parent / ".metadata").exists() for shard in draft.rglob("*.distcp")):
        sign = "PyTorch has not written its .metadata"
    elif any(draft.rglob("*.orbax-checkpoint-tmp*")):
        sign = "Orbax has not finished it"
    else:
        return
    raise UnfinishedSaveError(
        f"the checkpoint's folder is not committed, since {sign} at the end of the block. If its saver goes on in the "
        "background, write `saving = hostler.checkpoint_folder(step)`, and call `saving.commit_after(future)` "
        "within `with saving as path:`"
    )


def _recorded(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def _state_checksum(checkpoint: Path) -> int | None:
    try:
        return int((checkpoint / _CHECKSUM_FILE).read_bytes(), 16)
    except FileNotFoundError:
        return None  # Some run folders of format 1 have none.
    except ValueError:
        return -1  # No checksum matches.


def _checksum_of(path: Path) -> tuple[int, bytes]:
    """Return a file's checksum, and its last byte."""
    checksum, last = 0, b""
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum, last = zlib.crc32(block, checksum), block[-1:]
    return checksum, last


def _sizes_file(checkpoint: Path) -> Path:
    return checkpoint.parent / SIZES / f"{checkpoint.name}.json"


def _files_in(top: Path) -> Iterator[Path]:
    return (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
