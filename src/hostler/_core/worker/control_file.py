"""The control file: a nameless file that an agent shares with one worker, or with one of its subprocesses.

It holds the worker's spec, the counters that make all ranks stop at the same call of `should_stop`, and
the worker's stack dumps. The agent can read it while the worker is busy, so the worker needs no thread
and `should_stop` no round trip. The worker counts its call and then looks for a hold; the agent sets the
hold and then reads the count. So at least one of them sees what the other did.
"""

from __future__ import annotations

import json
import os
import struct
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hostler._core.protocol.specs import WorkerSpec

_NUMBER = struct.Struct("q")
# Offsets in the file.
_CALLS, _STOP_AT, _IS_POLLING, _IS_FINAL, _IS_LAST, _SPEC = (index * _NUMBER.size for index in range(6))
_HOLD = -1  # At `_STOP_AT`, while the launcher collects every rank's count.


def write_payload(data: bytes, label: str = "hostler") -> int:
    """Return the descriptor of a new nameless file with this content. Unlike a pipe, it never fills up."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create(label)
    else:  # As on macOS, and in some of conda's Pythons.
        import tempfile

        descriptor, path = tempfile.mkstemp(f":{label}")  # In /proc, both kinds of name then end alike.
        os.unlink(path)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    return descriptor


def read_payload(descriptor: int, offset: int = 0) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, offset)


def identity_of(descriptor: int) -> tuple[int, int] | None:
    """Return what tells the file behind a descriptor from all others, or None if it is closed."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class ControlFile:
    """One worker's control file, as the agent or the worker has it open."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._identity = identity_of(descriptor)

    def is_open(self) -> bool:
        """Tell whether the descriptor is still ours. The user's code may close it, and get the number for a file."""
        return identity_of(self.descriptor) == self._identity

    @classmethod
    def create(cls, spec: WorkerSpec) -> ControlFile:
        return cls(write_payload(bytes(_SPEC) + json.dumps(spec).encode() + b"\n"))

    def for_subprocess(self) -> ControlFile:
        """Return a new one without a spec, which is at the same step of a stop as this one."""
        other = ControlFile(write_payload(bytes(_SPEC)))
        other.stop_at(self._read(_STOP_AT), self.is_final())
        return other

    def spec(self) -> WorkerSpec:
        spec: WorkerSpec = json.loads(read_payload(self.descriptor, _SPEC).partition(b"\n")[0])
        return spec

    def stacks(self) -> str:
        """Return what Python's fault handler has written after the spec."""
        return read_payload(self.descriptor, _SPEC).partition(b"\n")[2].decode(errors="replace")

    def calls(self) -> int:
        return self._read(_CALLS)

    def hold(self) -> int:
        """Make the worker's next call wait for `stop_at`, and return how many it has made."""
        self._write(_STOP_AT, _HOLD)
        return self.calls()

    def stop_at(self, call: int, is_final: bool) -> None:
        self._write(_IS_FINAL, is_final)
        self._write(_STOP_AT, call)

    def should_stop(self, call: int | None) -> bool:
        """Answer the worker's call with this number. None asks without counting."""
        if call is None:
            return self._read(_STOP_AT) > 0
        self._write(_CALLS, call)
        while (stop_at := self._read(_STOP_AT)) == _HOLD:
            time.sleep(0.001)
        return 0 < stop_at <= call

    def is_final(self) -> bool:
        """Tell whether the run is being stopped for good, so that there is no need to save."""
        return bool(self._read(_IS_FINAL))

    def is_polling(self) -> bool:
        """Tell whether the process calls `should_stop`. If not, a stop must interrupt it."""
        return bool(self._read(_IS_POLLING))

    def set_polling(self, is_polling: bool) -> None:
        self._write(_IS_POLLING, is_polling)

    def mark_last(self) -> None:
        self._write(_IS_LAST, 1)

    def is_last(self) -> bool:
        """Tell whether all other workers have ended."""
        return self.is_open() and bool(self._read(_IS_LAST))

    def _read(self, offset: int) -> int:
        return int(_NUMBER.unpack(os.pread(self.descriptor, _NUMBER.size, offset))[0])

    def _write(self, offset: int, value: int) -> None:
        os.pwrite(self.descriptor, _NUMBER.pack(value), offset)
