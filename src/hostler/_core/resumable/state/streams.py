"""Open files in a program's state: how far each has been read or written."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hostler._core.files import hooks
from hostler._core.resumable.state.nodes import Parts, UnsavableError

_LONGEST_LINE = 1 << 24


class Output(NamedTuple):
    """A file that is open for writing."""

    path: str
    line: str  # The user's, which opened it.
    mode: str
    encoding: str | None
    position: int = 0


# The files that the code has opened for writing, also those that only a library holds, such as a logger's.
outputs: weakref.WeakKeyDictionary[Any, Output] = weakref.WeakKeyDictionary()


def open_outputs() -> list[Any]:
    found = []
    for file in list(outputs):
        with suppress(ValueError):  # Its buffer has been detached.
            found += [] if file.closed else [file]
    return found


def flushed_outputs() -> list[Output]:
    for file in (files := open_outputs()):
        file.flush()
    return [outputs[file]._replace(position=os.lseek(file.fileno(), 0, os.SEEK_CUR)) for file in files]


def disconnect_outputs() -> None:
    """Send what is written to the open files nowhere, until `connect_outputs`."""
    for file in open_outputs():
        file.flush()
        _point_at(file, os.open(os.devnull, os.O_RDWR))


def connect_outputs(saved: Sequence[Output], is_real: bool) -> list[Any]:
    """Return a file for each saved one, at its position: the one that the code has opened again, or else a new one.

    Unless it `is_real`, it writes nowhere.
    """
    unused, files = open_outputs(), []
    for output in saved:
        alike = [each for each in unused if outputs[each].mode == output.mode]
        same = [each for each in alike if outputs[each].path == output.path]
        same += [each for each in alike if outputs[each].line == output.line]  # Its name may differ in each attempt.
        flags = (os.O_RDWR if "+" in output.mode else os.O_WRONLY) | os.O_CREAT
        if "a" in output.mode:
            flags |= os.O_APPEND
        if same:
            unused.remove(file := same[0])
        else:
            file = open(output.path, output.mode, encoding=output.encoding, opener=_open_nothing)  # noqa: SIM115
            if hooks.observer and "a" in output.mode:
                hooks.observer.after_opening(file, output.path, output.mode)
        file.flush()
        _point_at(file, hooks.open_unobserved(output.path, flags) if is_real else _open_nothing())
        getattr(file, "buffer", file).seek(0, os.SEEK_END)  # A buffer goes by its own idea of the position.
        if "a" not in output.mode and is_real:
            file.seek(output.position)
        outputs[file] = output
        files.append(file)
    return files


def _open_nothing(*_: Any) -> int:
    return os.open(os.devnull, os.O_RDWR)


def _point_at(file: Any, descriptor: int) -> None:
    os.dup2(descriptor, file.fileno(), inheritable=False)
    os.close(descriptor)


def parts_of(file: Any) -> Parts:
    try:
        name, mode, is_closed = file.name, getattr(file, "mode", "r"), file.closed
    except (AttributeError, ValueError):
        return Parts("handle", "file")
    if is_closed:
        return Parts("closed", data=(name if isinstance(name, str) else os.devnull, mode))
    if file in outputs:
        return Parts("output", data=open_outputs().index(file))
    if file.writable():  # A terminal, a device or a cache, which is not put back as it was.
        return Parts("handle", "file")
    if isinstance(name, int) or not file.seekable():
        raise UnsavableError("a pipe, or a file without a name")
    coding = (file.encoding, file.errors) if isinstance(file, io.TextIOWrapper) else (None, None)
    position = _position(file)
    # Python does not tell whether it translates line ends, so we look at whether it does.
    keeps_returns = bool(coding[0]) and _keeps_returns(file, position)
    return Parts("input", data=(os.path.abspath(name), mode, *coding, "" if keeps_returns else None, position))


def new(node: Parts) -> Any:
    if node.kind == "closed":
        with open(node.data[0], node.data[1], opener=_open_nothing) as file:
            return file
    path, mode, encoding, errors, newline, position = node.data
    file = open(path, mode, encoding=encoding, errors=errors, newline=newline)  # noqa: SIM115
    file.seek(position)
    return file


def _keeps_returns(file: Any, position: int) -> bool:
    file.seek(0)
    line = file.readline(_LONGEST_LINE)
    file.seek(position)
    return bool("\r" in line)


def _position(file: Any) -> int:
    with suppress(OSError):
        return int(file.tell())
    # A text file that a `for` reads does not tell. It is at the start of a line, within the piece that it has buffered.
    end = file.buffer.tell()
    start = max(end - 2 * file._CHUNK_SIZE, 0)
    piece = os.pread(file.fileno(), end - start, start)
    if "\n".encode(file.encoding)[-1:] != b"\n" or b"\r" in piece.replace(b"\r\n", b"").rstrip(b"\r"):
        raise UnsavableError(f"a text file in {file.encoding} that is being read by lines")
    rest = ""
    while (character := file.read(1)) and file.buffer.tell() == end:
        rest += character
    position = end if not (rest or character) else start + len(piece.rsplit(b"\n", rest.count("\n") + 1)[0]) + 1
    file.seek(position)
    return int(position)
