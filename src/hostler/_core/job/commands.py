"""Targets that are not Python code by name: console scripts, other programs, `python ...`, and other launchers."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from hostler._core.errors import UsageError
from hostler._core.job.target import Target, module_files, parse_target, scripts_folder

# These start one process for each GPU themselves, so each host gets one of them.
_LAUNCHERS = (("torchrun",), ("accelerate", "launch"), ("deepspeed",), ("-m", "torch.distributed.run"))
# `python -m uv` only executes the program, which the hooks would then not reach.
_ALWAYS_PROGRAMS = ("uv",)
_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_PROCESS_COUNT = re.compile(r"(?<!\S)--(?:nproc[-_]per[-_]node|num[-_]processes|num[-_]gpus)[= ]([1-9]\d{0,5})(?!\S)")
_NODE_COUNT = re.compile(r"(?<!\S)--(?:nnodes|num[-_]machines)[= ]([1-9]\d{0,5})(?!\S)")
_HEAD_BYTES = 512


def read_command(
    arguments: Sequence[str], is_module: bool = False, is_elsewhere: bool = False
) -> tuple[Target, list[str]]:
    """Split TARGET and ARGS into a target and its arguments. Whatever Python can run by that name comes first.

    If the job's environment `is_elsewhere` than this one, a program or a module need not be installed here.
    """
    first, *rest = arguments
    if is_module:
        return parse_target(first, is_module=True, is_elsewhere=is_elsewhere), rest
    program = _find_program(first)
    if program is None:
        if not (is_elsewhere and re.fullmatch(r"[\w-]+", first)) or _is_runnable_module(first):
            return parse_target(first, is_elsewhere=is_elsewhere), rest
        program = first
    if _launcher_in([first, *rest]):
        return Target("command", first, is_launcher=True), rest
    if (_PYTHON.fullmatch(first) if is_elsewhere else _is_our_python(program)) and rest:
        if rest[0] == "-m" and len(rest) > 1:
            return parse_target(rest[1], is_module=True, is_elsewhere=is_elsewhere), rest[2:]
        if rest[0].endswith(".py"):
            return parse_target(rest[0]), rest[1:]
    if _is_our_console_script(program) and not is_elsewhere:
        return Target("console", os.path.basename(program)), rest
    return Target("command", first if os.sep in first or not os.path.isfile(first) else f"./{first}"), rest


def launcher_variables(nodes: int, node_rank: int, address: str, port: int) -> dict[str, str]:
    """Return the variables from which a torchrun takes the options that it is not given."""
    values = {"NNODES": nodes, "NODE_RANK": node_rank, "MASTER_ADDR": address, "MASTER_PORT": port}
    return {f"PET_{name}": str(value) for name, value in values.items()}


def check_launcher(command: Sequence[str], workers: int) -> None:
    if workers > 1 and _launcher_in(command) == ("deepspeed",):
        raise UsageError("several of deepspeed's launchers would not find each other: use torchrun in its place")


def processes_of_launcher(arguments: Sequence[str]) -> int | None:
    """Return how many processes another launcher's arguments tell it to start on a host, if they give a number."""
    found = _PROCESS_COUNT.search(" ".join(arguments))
    return int(found[1]) if found else None


def nodes_of_launcher(arguments: Sequence[str]) -> int | None:
    found = _NODE_COUNT.search(" ".join(arguments))
    return int(found[1]) if found else None


def command_line(command: Sequence[str], environment: Mapping[str, str], gpus: int) -> list[str]:
    """In a worker: return the arguments to execute.

    A script that may not be executed gets its interpreter. A launcher that reads no variables gets flags.
    """
    program, *rest = command
    if os.sep in program and os.path.isfile(program) and not _can_be_executed(program):
        return [*(_interpreter_of(program) or ["sh"]), program, *rest]
    launcher, port = _launcher_in(command), environment.get("PET_MASTER_PORT")
    if launcher == ("deepspeed",):
        return [program, *_missing({"master_port": port}, rest), *rest]
    if launcher == ("accelerate", "launch"):
        flags: dict[str, object] = {"main_process_port": port}
        if (nodes := int(environment.get("PET_NNODES", 1))) > 1:
            flags["num_machines"], flags["num_processes"] = nodes, nodes * max(gpus, 1)
            flags["machine_rank"] = environment["PET_NODE_RANK"]
            flags["main_process_ip"] = environment["PET_MASTER_ADDR"]
        return [program, rest[0], *_missing(flags, rest), *rest[1:]]
    return list(command)


def with_own_programs(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with this Python's programs on PATH. They come last, so the user's choice stands."""
    folders = environment.get("PATH", os.defpath).split(os.pathsep)
    return {**environment, "PATH": os.pathsep.join(dict.fromkeys([*folders, scripts_folder()]))}


def _missing(flags: Mapping[str, object], arguments: Sequence[str]) -> list[str]:
    given = {argument.lstrip("-").partition("=")[0].replace("-", "_") for argument in arguments}
    return [f"--{name}={value}" for name, value in flags.items() if name not in given and value is not None]


def _launcher_in(command: Sequence[str]) -> tuple[str, ...] | None:
    name = os.path.basename(command[0])
    start = tuple(command[1:]) if _PYTHON.fullmatch(name) else (name, *command[1:])
    return next((launcher for launcher in _LAUNCHERS if start[: len(launcher)] == launcher), None)


def _find_program(name: str) -> str | None:
    """Return the path of the program that a TARGET names, or None if it names Python code or nothing."""
    if name.lower().endswith((".py", ".ipynb")):
        return None
    if os.sep in name:
        is_program = os.path.isfile(name) and (_is_our_console_script(name) or _is_foreign(name))
        return name if is_program else None
    if _is_runnable_module(name):
        return None
    if os.path.isfile(name) and _is_foreign(name):
        return name
    return shutil.which(name) or shutil.which(name, path=scripts_folder())


def _is_runnable_module(name: str) -> bool:
    if not all(part.isidentifier() for part in name.split(".")):
        return False
    search_path = [os.getcwd(), *sys.path]
    found = module_files(name, search_path)
    if found is None:
        # An editable install can have a finder of its own.
        spec = find_spec(name) if "." not in name and name != "__main__" else None
        folders = spec.submodule_search_locations if spec else None
        if spec is None or spec.origin == "built-in":
            return False
        return folders is None or module_files("__main__", folders) is not None
    if name in _ALWAYS_PROGRAMS and module_files(name, [os.getcwd()]) is None:
        return False
    origin = found[-1][1]
    is_package = origin is None or os.path.basename(origin).startswith("__init__.")
    return not is_package or module_files(f"{name}.__main__", search_path) is not None


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def _interpreter_of(path: str) -> list[str]:
    """Return the command in a script's `#!` line, which may have been saved with a byte order mark or CRLF."""
    line = _head(path).removeprefix(b"\xef\xbb\xbf").partition(b"\n")[0]
    return os.fsdecode(line[2:]).strip().split(None, 1) if line.startswith(b"#!") else []


def _can_be_executed(path: str) -> bool:
    head = _head(path)
    has_clean_line = head.startswith(b"#!") and b"\r" not in head.partition(b"\n")[0]
    return os.access(path, os.X_OK) and (has_clean_line or b"\0" in head)


def _is_foreign(path: str) -> bool:
    """Tell whether a file is a program in another language than Python."""
    if interpreter := _interpreter_of(path):
        return "python" not in " ".join(interpreter)
    return path.lower().endswith((".sh", ".bash")) or b"\0" in _head(path)


def _is_in_our_environment(program: str) -> bool:
    return os.path.realpath(os.path.dirname(program)) == os.path.realpath(scripts_folder())


def _is_our_python(program: str) -> bool:
    is_python = _PYTHON.fullmatch(os.path.basename(program)) and _is_in_our_environment(program)
    return bool(is_python) and os.path.samefile(program, sys.executable)


def _is_our_console_script(program: str) -> bool:
    # With a long path to its interpreter, pip writes a shell line that starts Python on the same file.
    head = _head(program)
    return _is_in_our_environment(program) and head.startswith(b"#!") and b"python" in b"".join(head.split(b"\n")[:2])
