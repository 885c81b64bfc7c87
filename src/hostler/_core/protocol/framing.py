"""How messages are laid out on a stream: two lengths, a JSON header, and a block of bytes."""

from __future__ import annotations

import fcntl
import json
import os
import select
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import HasFileno

# Between hosts each end sends something at least this often, and takes a longer silence for the other's death.
PING_SECONDS, SILENCE_SECONDS = 2, 20

_LENGTHS = struct.Struct("!IQ")
_KEPT_BYTES = 3 * 1024 * 1024  # Of a decoder's buffer. New memory for each piece of a file costs more than its copies.
_ENCODER, _DECODER = json.JSONEncoder(separators=(",", ":")), json.JSONDecoder()
_PIPE_BYTES, _LARGE_PIPE_BYTES = 64 * 1024, 1024 * 1024
_MOST_LARGE_PIPES = 8  # In one process. Once a user's pipes have 64 MiB together, Linux makes each new one tiny.

_large_pipes = 0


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


def enlarge_pipe(descriptor: int) -> bool:
    """Give a busy pipe more room, so that a file crosses it in fewer calls. Return whether that was possible."""
    global _large_pipes
    if sys.platform == "linux" and _large_pipes < _MOST_LARGE_PIPES:
        with suppress(OSError):  # It is a socket, or the limit is lower.
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)
            _large_pipes += 1
            return True
    return False


class Reader:
    """Reads a descriptor through one reused buffer.

    `os.read` allocates a large block and shrinks it each time, which fragments the heap of a long-lived thread.
    """

    def __init__(self, source: HasFileno) -> None:
        self._source = source
        self._buffer, self._was_full = memoryview(bytearray(_PIPE_BYTES)), False

    def read(self) -> bytes:
        data = bytes(self._buffer[: os.readv(self._source.fileno(), [self._buffer])])
        if len(data) == _PIPE_BYTES and not self._was_full:
            self._was_full = True
            if enlarge_pipe(self._source.fileno()):
                self._buffer = memoryview(bytearray(_LARGE_PIPE_BYTES))
        return data

    def read_within(self, seconds: float) -> bytes | None:
        """Read, or return None if nothing came in time."""
        watch = select.poll()
        watch.register(self._source, select.POLLIN)
        return self.read() if watch.poll(seconds * 1000) else None
