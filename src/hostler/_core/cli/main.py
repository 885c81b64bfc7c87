"""`hostler`: find the command, and turn errors into exit statuses."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from hostler import __version__
from hostler._core.errors import NEEDS_UNIX, FatalRunError, RunFailed, UsageError, did_you_mean

COMMANDS = {
    "run": "run a script, a module, a function or a notebook",
    "sweep": "search for the best arguments",
    "do": "train, evaluate, inspect, profile or test an Experiment",
    "ls": "list, filter, sort and group the runs",
    "show": "describe a run, or rank a sweep's trials",
    "diff": "name every difference between two runs, and judge an edit",
    "table": "compare groups of runs in a table, for a terminal or a paper",
    "plot": "draw groups of runs as a figure for a paper",
    "report": "draw runs or a sweep in one HTML file",
    "logs": "print a run's output",
    "stop": "stop a run gracefully",
    "wait": "wait until runs have ended",
    "queue": "show who holds each GPU, and who waits",
    "fetch": "copy a run's large files back from the host of --via",
    "resume": "continue a run or a sweep from its last checkpoint",
    "rerun": "run a run's own code again, with the same options",
    "tag": "tag a run",
    "rm": "delete runs",
    "tpu": "reach a TPU behind a gateway: reroute, exec or shell",
    "init": "write a small project to start from",
    "doctor": "report the frameworks, GPUs and back ends found, and what is missing",
    "completion": "print the completion script for bash, zsh or fish",
}


def main(*arguments: str) -> NoReturn:
    """Run the command that the arguments name, by default this process's own, and exit with its status."""
    if sys.platform == "win32":
        print(f"error: {NEEDS_UNIX}", file=sys.stderr)
        sys.exit(2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An argument need not be valid text.
    sys.exit(guarded(lambda: _dispatch(list(arguments or sys.argv[1:]))))


def guarded(command: Callable[[], int]) -> int:
    """Call a command, and return its exit status. Our own errors are printed without a traceback."""
    # If a standard stream is closed, one of our own files would get its number, and be lost to a child process.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    try:
        status = command()
        if sys.stdout:
            sys.stdout.flush()
        if status == 128 + signal.SIGINT:  # A second Ctrl-C may come as Python exits.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        return status
    except (UsageError, RunFailed, FatalRunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        return 128 + signal.SIGPIPE


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:2], "--help", *arguments[2:]]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview(), file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    if arguments[0] in ("-v", "-V", "--version"):
        print(f"hostler {__version__}")
        return 0
    if arguments[0].startswith("-"):
        # Options may stand anywhere before the target, and so before the command too.
        place = _place_of_command(arguments)
        arguments = [arguments[place], *arguments[:place], *arguments[place + 1 :]]
    name = arguments[0]
    try:
        os.getcwd()
    except FileNotFoundError:
        raise UsageError("the working folder has been deleted: change to another") from None
    if name not in COMMANDS:
        hint = f"; did you mean `hostler run {name}`?" if ".py" in name else did_you_mean(name, COMMANDS)
        raise UsageError(f'there is no command "{name}"{hint or "; `hostler --help` lists them"}')
    command, rest = importlib.import_module(f"hostler._core.cli.{name}").COMMAND.narrow(arguments[1:])
    status: int = command.invoke(rest)
    return status


def _place_of_command(arguments: list[str]) -> int:
    """Return the index of the command's name, skipping a value that is spelled like one, as in `-s tpu run`."""
    from hostler._core.invocation.options import every_option
    from hostler._core.options.fields import by_flag

    take_values = {flag for flag, option in by_flag(every_option()).items() if option.metavar}
    places = [index for index, argument in enumerate(arguments) if argument in COMMANDS]
    return next((index for index in places if arguments[index - 1].replace("_", "-") not in take_values), 0)


def _overview() -> str:
    lines = "\n".join(f"  {name:12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: hostler COMMAND [OPTIONS] ...\n\n"
        "Run, resume, sweep and queue the training code that you have, on the machines that you have.\n\n"
        f"commands:\n{lines}\n\n"
        "`hostler help COMMAND [TOPIC]` gives a command's options; `hostler --version` the version."
    )
