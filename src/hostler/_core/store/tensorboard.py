"""`tensorboard/`: metrics as TensorBoard's event files.

They are TFRecords of `Event` messages. The few fields that scalars and text need are encoded here, since every
library that writes them imports NumPy and protobuf, which a launcher has neither the time nor the memory for.
"""

from __future__ import annotations

import functools
import math
import os
import struct
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_LARGEST_FLOAT = 3.4028234e38
_STRING_TENSOR = b"\x08\x07"  # dtype = DT_STRING


class TensorBoardWriter:
    """Writes a run's metrics, on the loop: the chief's in the folder itself, and another rank's in `rank-N/`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: dict[int, str] = {}
        self._counts: defaultdict[int, dict[str, int]] = defaultdict(dict)  # By rank and name.
        self._unwritten: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add(self, rank: int, step: int | None, values: Mapping[str, Any]) -> None:
        """Take values for the next `flush`. Without a step, each takes the number of values that its name has had."""
        counts = self._counts[rank]
        by_step: dict[int, bytes] = {}
        for name, value in values.items():
            if value is not None:
                counts[name] = (count := counts.get(name, 0)) + 1
                own = count if step is None else step
                by_step[own] = by_step.get(own, b"") + _value(name, value)
        for own, fields in by_step.items():
            self._unwritten[rank] += _event(b"\x10" + _varint(own % 2**64) + _field_start(5, len(fields)) + fields)

    def flush(self) -> None:
        while self._unwritten:
            rank, records = self._unwritten.popitem()
            with suppress(OSError):  # These files are a copy, and the events' writer reports a full disk.
                if rank not in self._files:
                    self._files[rank] = self._create(self._path / f"rank-{rank}" if rank else self._path)
                # Opened each time, so that a thousand ranks hold no descriptors.
                descriptor = os.open(self._files[rank], os.O_WRONLY | os.O_APPEND)
                try:
                    os.write(descriptor, records)
                finally:
                    os.close(descriptor)

    def _create(self, folder: Path) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time():.6f}.hostler"
        path.write_bytes(_event(_field(3, b"brain.Event:2")))
        return str(path)


def _value(name: str, value: float | str) -> bytes:
    """Return one `value` field of a `Summary`."""
    if isinstance(value, str):
        tensor = _STRING_TENSOR + _field(8, value.encode(errors="replace"))
        return _field(1, _tag(name) + _field(8, tensor) + _field(9, _field(1, _field(1, b"text"))))
    if abs(value) > _LARGEST_FLOAT:
        value = math.inf if value > 0 else -math.inf
    return _scalar_start(name) + struct.pack("<f", value)


@functools.lru_cache(4096)
def _scalar_start(name: str) -> bytes:
    """Return all of a scalar's field but its four bytes."""
    return _field(1, _tag(name) + b"\x15" + bytes(4))[:-4]


def _tag(name: str) -> bytes:
    return _field(1, name.encode(errors="replace"))


def _event(fields: bytes) -> bytes:
    message = b"\x09" + struct.pack("<d", time.time()) + fields
    return _header(len(message)) + message + _checksum(message)


@functools.lru_cache(256)
def _header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


def _field(number: int, content: bytes) -> bytes:
    return _field_start(number, len(content)) + content


@functools.lru_cache(256)
def _field_start(number: int, length: int) -> bytes:
    return bytes([number << 3 | 2]) + _varint(length)


def _varint(number: int) -> bytes:
    digits = []
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecords have it."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (0x82F63B78 if entry & 1 else 0) for entry in table]
    return table
