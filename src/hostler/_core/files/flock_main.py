"""The `flock` program of a trial's working copy. It waits for the other trials, and then becomes the system's."""

from __future__ import annotations

import fcntl
import getopt
import json
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from hostler._core.files.locks import Request, copies_of, wait_and_take
from hostler._core.files.process import ProcessFiles
from hostler._core.files.programs import FILES_VARIABLE

_LETTERS = {"shared": "s", "exclusive": "x", "unlock": "u", "nonblocking": "n", "nb": "n", "timeout": "w", "wait": "w"}
_LETTERS |= {"conflict-exit-code": "E", "close": "o", "no-fork": "F", "verbose": "v"}


def main(program: str, *arguments: str) -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    options: dict[str, str] = {}  # By their letters.
    with suppress(getopt.GetoptError, OSError, KeyError, ValueError):  # The system's program will say what is wrong.
        names = [name + "=" * (letter in "wE") for name, letter in _LETTERS.items()]
        given, operands = getopt.getopt(list(arguments), "sexnoFuw:E:", names)
        options = {_LETTERS.get(name[2:], name[1]): value for name, value in given}
        if operands and "u" not in options and not _wait(options, *operands):
            sys.exit(int(options.get("E", 1)))
    if "o" in options:  # The command is not to inherit the lock, so this process has to hold it.
        sys.exit(status if (status := os.spawnv(os.P_WAIT, program, ["flock", *arguments])) >= 0 else 128 - status)
    os.execv(program, ["flock", *arguments])


def _wait(options: Mapping[str, str], file: str, *command: str) -> bool:
    """Return whether no other copy has the lock. Without a command, `file` is the number of a descriptor."""
    flags = os.O_RDONLY if os.path.isdir(file) else os.O_RDONLY | os.O_CREAT
    descriptor = os.open(file, flags, 0o666) if command else int(file)
    if not (copies := copies_of(ProcessFiles(json.loads(os.environ[FILES_VARIABLE])), descriptor, "flock")):
        return True
    request = Request(fcntl.flock, fcntl.LOCK_SH if "s" in options else fcntl.LOCK_EX)
    take = partial(copies.add_and_lock, request, descriptor)
    if command:
        take = partial(copies.add_stand_in, request, "o" not in options)
    seconds = 0 if "n" in options else float(options.get("w", "inf"))
    return wait_and_take(copies, request, take, seconds, descriptor) is not None
