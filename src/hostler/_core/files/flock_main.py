"""The `flock` program of a trial's working copy. It waits for the other trials, and then becomes the system's."""

from __future__ import annotations

import fcntl
import getopt
import json
import os
import signal
from contextlib import suppress
from functools import partial

from hostler._core.files.locks import Request, copies_of, wait_and_take
from hostler._core.files.process import ProcessFiles
from hostler._core.files.programs import FILES_VARIABLE

_SHORT_OPTIONS = "sexnoFuw:E:"
_LONG_OPTIONS = "shared exclusive unlock nonblocking nb timeout= wait= conflict-exit-code= close no-fork verbose"


def main(program: str, *arguments: str) -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    with suppress(getopt.GetoptError, OSError, KeyError):  # The system's program will say what is wrong.
        options, operands = getopt.getopt(list(arguments), _SHORT_OPTIONS, _LONG_OPTIONS.split())
        names = {name for name, _ in options}
        if operands and not names & {"-u", "--unlock"}:
            _wait(Request(fcntl.flock, fcntl.LOCK_SH if names & {"-s", "--shared"} else fcntl.LOCK_EX), *operands)
    os.execv(program, ["flock", *arguments])


def _wait(request: Request, file: str, *command: str) -> None:
    """Without a command, `file` is the number of a descriptor."""
    if command:
        descriptor = os.open(file, os.O_RDONLY if os.path.isdir(file) else os.O_RDONLY | os.O_CREAT, 0o666)
    elif file.isdecimal():
        descriptor = int(file)
    else:
        return
    if copies := copies_of(ProcessFiles(json.loads(os.environ[FILES_VARIABLE])), descriptor, "flock"):
        take = partial(copies.add_stand_in, request) if command else partial(copies.add_and_lock, request, descriptor)
        wait_and_take(copies, request, take)
