"""How messages are laid out on a stream: two lengths, a JSON header, and a block of bytes."""

from __future__ import annotations

import json
import os
import select
import struct
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import HasFileno

# Between hosts each end sends something at least this often, and takes a longer silence for the other's death.
PING_SECONDS, SILENCE_SECONDS = 2, 20

_LENGTHS = struct.Struct("!IQ")
_KEPT_BYTES = 3 * 1024 * 1024  # Of a decoder's buffer. New memory for each piece of a file costs more than its copies.
_ENCODER, _DECODER = json.JSONEncoder(separators=(",", ":")), json.JSONDecoder()


def frame(header: Mapping[str, Any], data: bytes = b"") -> bytes:
    text = _ENCODER.encode(header).encode()
    return b"".join((_LENGTHS.pack(len(text), len(data)), text, data))


class FrameDecoder:
    """Cuts a stream, which may arrive in any pieces, back into headers and their bytes."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._start = self._end = 0  # Of what is yet to be decoded.

    @property
    def is_mid_frame(self) -> bool:
        return self._start < self._end

    def feed(self, received: bytes) -> Iterator[tuple[dict[str, Any], bytes]]:
        buffer = self._buffer
        if self._start:
            self._end -= self._start
            buffer[: self._end], self._start = buffer[self._start : self._start + self._end], 0
            del buffer[max(self._end, _KEPT_BYTES) :]
        buffer[self._end : self._end + len(received)] = received
        self._end += len(received)
        while (text_start := self._start + _LENGTHS.size) <= self._end:
            text_length, data_length = _LENGTHS.unpack_from(buffer, self._start)
            data_start = text_start + text_length
            if self._end < (end := data_start + data_length):
                return
            self._start = end
            data = bytes(memoryview(buffer)[data_start:end]) if data_length else b""
            yield _DECODER.raw_decode(buffer[text_start:data_start].decode())[0], data


class Reader:
    """Reads a descriptor through one reused buffer.

    `os.read` allocates a large block and shrinks it each time, which fragments the heap of a long-lived thread.
    """

    def __init__(self, source: HasFileno) -> None:
        self._source = source
        self._buffer = memoryview(bytearray(64 * 1024))

    def read(self) -> bytes:
        return bytes(self._buffer[: os.readv(self._source.fileno(), [self._buffer])])

    def read_within(self, seconds: float) -> bytes | None:
        """Read, or return None if nothing came in time."""
        watch = select.poll()
        watch.register(self._source, select.POLLIN)
        return self.read() if watch.poll(seconds * 1000) else None
