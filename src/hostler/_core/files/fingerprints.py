"""Fingerprints of data: enough to tell later whether the bytes that a run has read are still there."""

from __future__ import annotations

import itertools
import os
from contextlib import suppress
from typing import Literal, NamedTuple

from hostler._core.project.opening import opened

QUICK_BYTES = 256 * 1024  # What a worker reads of a file, at most.
# A run fingerprints its first files, and then a few of each folder. Of the rest it records only the folder.
FIRST_FILES, FILES_OF_A_FOLDER, MOST_FILES = 500, 4, 2000

_SAMPLES = 64
_TEXT_BYTES = 256  # With no control character among so many, a file counts as text.
_MOST_COUNTED = 200_000

Change = Literal["same", "appended", "changed"]


class Fingerprint(NamedTuple):
    size: int
    time: int  # In nanoseconds.
    digest: str  # `all:` or `samples:`, and a hash. Empty if the file has not been read.


class FolderPrint(NamedTuple):
    """For a folder of which a run has read too many files to fingerprint each."""

    time: int  # When the run first read there.
    files: int | None  # How many were no newer than that.


def fingerprint(path: str, most_bytes: int = QUICK_BYTES) -> Fingerprint:
    """Hash all of a file of up to `most_bytes`, and samples of a larger one."""
    status = os.stat(path)
    digest = _digest(path, status.st_size, is_whole=status.st_size <= most_bytes) if most_bytes else ""
    return Fingerprint(status.st_size, status.st_mtime_ns, digest)


def compare(path: str, earlier: Fingerprint) -> Change:
    try:
        status = os.stat(path)
        if (status.st_size, status.st_mtime_ns) == earlier[:2]:
            return "same"
        if status.st_size < earlier.size or not earlier.digest:
            return "changed"
        if _digest(path, earlier.size, is_whole=earlier.digest.startswith("all:")) != earlier.digest:
            return "changed"
        if status.st_size == earlier.size:
            return "same"
        return "changed" if _splits_a_number(path, earlier.size) else "appended"
    except OSError:
        return "changed"


def _splits_a_number(path: str, offset: int) -> bool:
    """Tell whether a number in a text goes on past an offset. If `5` has become `58`, a value has changed."""
    with opened(path) as file:
        file.seek(start := max(offset - _TEXT_BYTES, 0))
        around = file.read(offset - start + 1)
    is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in around)
    return offset > 0 and is_text and around[-2:].strip(b".").isdigit()


def split_by_time(folder: str, time: int) -> tuple[int, list[str]]:
    """Return how many of a folder's files are no newer than a time, and the paths of the others."""
    older, newer = 0, []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _MOST_COUNTED):
            with suppress(OSError):
                if entry.is_file() and entry.stat().st_mtime_ns > time:
                    newer.append(entry.path)
                elif entry.is_file():
                    older += 1
    return older, sorted(newer)


def _digest(path: str, size: int, is_whole: bool) -> str:
    """Hash a file's first `size` bytes, so that bytes which were appended make no difference."""
    import hashlib

    if is_whole:
        piece, offsets = 1 << 20, list(range(0, size, 1 << 20))
    else:
        piece = QUICK_BYTES // _SAMPLES
        offsets = [(size - piece) * index // (_SAMPLES - 1) for index in range(_SAMPLES)]
    hashed = hashlib.sha256()
    with opened(path) as file:
        for offset in offsets:
            hashed.update(os.pread(file.fileno(), min(piece, size - offset), offset))
    return ("all:" if is_whole else "samples:") + hashed.hexdigest()[:20]
