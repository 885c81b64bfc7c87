"""The order of a set's items, which code sees in `list(pool)` or `pool.pop()`.

It depends on all that was ever added and removed, so adding the items again does not bring it back. CPython's table of
slots is therefore saved and rebuilt.
"""

from __future__ import annotations

import ctypes
import sys
import zlib
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

_SMALLEST_TABLE = 8
_REMOVED_HASH = -1  # No object has it.


class _Header(ctypes.Structure):
    """The start of CPython's `PySetObject`. Each slot of its table is an item's address and that item's hash."""

    _fields_ = tuple((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger"))


_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_SIZE = object.__basicsize__ + ctypes.sizeof(_Header) + (2 * _SMALLEST_TABLE + 1) * _WORD
_IS_KNOWN = sys.implementation.name == "cpython" and set.__basicsize__ == _SIZE


class Layout(NamedTuple):
    is_filled: bytes  # For each slot.
    is_removed: bytes
    checksum: int  # Of the slots' hashes.
    finger: int  # The slot at which `pop` goes on.


def layout_of(value: Any) -> Layout | None:
    if not (_IS_KNOWN and issubclass(type(value), set)):  # Not `isinstance`, which a proxy can pass.
        return None
    table = _table_of(value)
    is_removed = bytes(map(_REMOVED_HASH.__eq__, hashes := table[1::2]))
    return Layout(bytes(map(bool, table[::2])), is_removed, zlib.crc32(hashes), _header_of(value).finger)


def refill(value: set[Any], items: Sequence[Any], layout: Layout | None) -> None:
    """Give a set these items, in this order. Items that now have other hashes, as texts may, get the order of those."""
    set.clear(value)
    if layout and sum(layout.is_filled) - sum(layout.is_removed) == len(items):
        table, left = array("l", bytes(2 * _WORD * len(layout.is_filled))), iter(items)
        removed = _removed_address()
        for slot, (is_filled, is_removed) in enumerate(zip(layout.is_filled, layout.is_removed, strict=True)):
            if is_removed:
                table[2 * slot], table[2 * slot + 1] = removed, _REMOVED_HASH
            elif is_filled:
                table[2 * slot], table[2 * slot + 1] = id(item := next(left)), hash(item)
        if zlib.crc32(table[1::2]) == layout.checksum and _resize_empty(value, len(layout.is_filled)):
            for item in items:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
            header = _header_of(value)
            ctypes.memmove(header.table, table.tobytes(), len(table) * _WORD)
            header.fill, header.used, header.finger = sum(layout.is_filled), len(items), layout.finger
            return
    set.update(value, items)


def _resize_empty(value: set[Any], slots: int) -> bool:
    """Adding a set makes room for twice its items, and removing them leaves that room."""
    numbers = set(range(slots // 2 - 1))
    set.update(value, numbers)
    for number in numbers:
        set.discard(value, number)
    return bool(_header_of(value).mask + 1 == slots)


def _removed_address() -> int:
    """Return the address that marks the slot of a removed item."""
    (example := {0}).discard(0)
    return _table_of(example)[0]


def _header_of(value: set[Any]) -> _Header:
    return _Header.from_address(id(value) + object.__basicsize__)


def _table_of(value: set[Any]) -> array[int]:
    header = _header_of(value)
    return array("l", ctypes.string_at(header.table, 2 * _WORD * (header.mask + 1)))
