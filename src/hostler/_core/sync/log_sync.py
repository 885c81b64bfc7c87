"""Sync a run's folder through a container's log, for a job that has no bucket.

The first container writes the lines with `LogSync`, and a command that polls the job reads them with `read_log_sync`. A
batch of changes is compressed, and cut into lines. A scheduler keeps only the end of a long log, so from time to time,
and at the end, a batch repeats everything. The last batch says that it is the last, so that its loss is noticed.
"""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from hostler._core.protocol.framing import FrameDecoder, frame
from hostler._core.store.folder import Folder
from hostler._core.sync.folders import SyncReceiver, checkpoint_of, grows, superseded, sync_snapshot
from hostler._core.sync.trees import Entries, read_entries

MARK = b"#hostler"
MOST_BYTES = 8 * 1024 * 1024  # Of the checkpoints together, and of the other files that do not grow.

_LINE = re.compile(MARK + rb" (\d+) (\d+)/(\d+) (\S+)$")
_WIDTH = 8000  # Container runtimes cut lines at 16 KiB.
_REPEAT_AFTER = 3 * 1024 * 1024  # A kubelet's default is to keep up to 10 MiB.


def too_large(index: Entries, most: int = MOST_BYTES) -> set[str]:
    """Return the files that do not fit. Small ones come first, and a checkpoint is sent complete or not at all."""
    left_out = superseded(index)
    units: dict[str, list[str]] = {}
    for name in sorted(index.keys() - left_out):
        if not grows(name):
            units.setdefault(checkpoint_of(name) or name, []).append(name)
    room = {True: most, False: most}
    for size, names in sorted((sum(index[name].size for name in names), names) for names in units.values()):
        is_checkpoint = bool(checkpoint_of(names[0]))
        room[is_checkpoint] -= size
        if room[is_checkpoint] < 0:
            left_out.update(names)
    return left_out


@dataclass(frozen=True)
class Batch:
    """A batch that has been read and applied."""

    number: int
    prefix: bytes  # Of its last line: the log's own timestamp.
    is_last: bool


class LogSync:
    """The sending end. It remembers what it has sent, and starts from the files that were submitted with the job."""

    def __init__(self, folder: Folder, submitted: Entries) -> None:
        self._folder, self._submitted, self._sent = folder, submitted, dict(submitted)
        self._number = 0
        self._ever_sent = set(submitted)
        self._next_repeat = _REPEAT_AFTER
        self.written = 0  # Bytes in the log. The caller adds its own.

    def too_large(self, index: Entries) -> set[str]:
        """Return the files that do not fit. Those that are as submitted are never sent, and so take no room."""
        return too_large({name: entry for name, entry in index.items() if self._submitted.get(name) != entry})

    def lines(self, is_last: bool) -> list[bytes]:
        """Return the log lines of the next batch, if anything has changed. Only the last batch has checkpoints."""

        def leave_out(index: Entries) -> set[str]:
            return self.too_large(index) | (set() if is_last else set(filter(checkpoint_of, index)))

        repeats = is_last or self.written > self._next_repeat
        known = self._submitted if repeats else self._sent
        with sync_snapshot(self._folder, known, leave_out) as snapshot:
            parts, changed = [], {}
            for name, path in snapshot.changed.items():
                if not snapshot.index[name].is_file:
                    changed[name] = snapshot.index[name]
                    continue
                size = snapshot.index[name].size
                offset = known[name].size if grows(name) and name in known and known[name].size <= size else 0
                with suppress(FileNotFoundError), path.open("rb") as file:
                    file.seek(offset)
                    data = file.read(size - offset if grows(name) else -1)
                    parts.append(frame({"name": name, "offset": offset}, data))
                    changed[name] = snapshot.index[name]
        # An old checkpoint stays in the user's folder until a newer one has arrived.
        replaced = superseded([*self._ever_sent, *changed])
        gone = [
            name
            for name in (self._ever_sent if repeats else self._sent.keys()) - snapshot.index.keys()
            if name not in snapshot.left_out and (name in replaced or not checkpoint_of(name))
        ]
        if not (changed or gone or is_last):
            return []
        self._sent |= changed
        for name in gone:
            self._sent.pop(name, None)
        self._ever_sent.update(changed)
        self._number += 1
        head = frame({"changed": changed, "gone": gone, "last": is_last})
        text = base64.b64encode(zlib.compress(head + b"".join(parts)))
        self.written += len(text)
        if repeats:
            self._next_repeat = self.written + max(_REPEAT_AFTER, 2 * len(text))
        cuts = range(0, len(text), _WIDTH)
        return [
            b"%s %d %d/%d %s\n" % (MARK, self._number, part, len(cuts), text[cut : cut + _WIDTH])
            for part, cut in enumerate(cuts, 1)
        ]


def read_log_sync(receiver: SyncReceiver, lines: Iterable[bytes], after: int) -> Iterator[Batch]:
    """Apply the complete batches after this number, and yield each."""
    pieces: list[bytes] = []
    for line in lines:
        found = _LINE.search(line.rstrip())
        if not found or (number := int(found[1])) <= after:
            continue
        pieces = [*pieces, found[4]] if found[2] != b"1" else [found[4]]
        if len(pieces) == int(found[2]) == int(found[3]):
            with suppress(ValueError, zlib.error):  # It was torn, and a repeat will replace it.
                is_last = _take(receiver, zlib.decompress(base64.b64decode(b"".join(pieces))))
                yield Batch(number, line[: found.start()], is_last)


def _take(receiver: SyncReceiver, batch: bytes) -> bool:
    """Apply a batch, and return whether it is the last."""
    (head, _), *files = FrameDecoder().feed(batch)
    # What follows a gap waits for a repeat.
    parts = {
        each["name"]: (each["offset"], [data])
        for each, data in files
        if each["offset"] <= receiver.length(each["name"])
    }
    changed = {
        name: entry for name, entry in read_entries(head["changed"]).items() if name in parts or not entry.is_file
    }
    receiver.take(changed, head["gone"], parts.__getitem__)
    return bool(head["last"])
