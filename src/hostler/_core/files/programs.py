"""Give the programs that a run's Python code starts the same view of the files.

Another Python gets the hooks. A program that is given a file of the snapshot works in a working copy, and so does a
shell of a trial or a rerun. Any other gets the actual paths among its arguments.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from hostler._core.files import hooks
from hostler._core.files.isolated import IsolatedView
from hostler._core.files.paths import original_of, working_copy_path
from hostler._core.files.view import View
from hostler._core.project.paths import is_within

if TYPE_CHECKING:
    from hostler._core.files.working_copy import WorkingCopy

FILES_VARIABLE = "HOSTLER_FILES"  # `integrations/startup/sitecustomize.py` looks for it too.

_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_ISOLATING_FLAG = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")
# These only find an environment, or start ranks, and pass on the variables.
_RUNNERS = ("uv", "poetry", "pixi", "pdm", "hatch", "conda", "mamba", "torchrun", "accelerate", "deepspeed")
_WRAPPERS = ("env", "nice", "nohup", "time", "timeout", "taskset", "numactl", "stdbuf")
_IN_A_WRAPPERS_OPTIONS = re.compile(r"-.*|\w+=.*|\d.*")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "make")
# Their work is to write or remove the files that they are given.
_FILE_TOOLS = ("cp", "mv", "rm", "ln", "mkdir", "touch", "sed", "tee", "tar", "unzip", "gzip", "gunzip", "rsync")
_RANK_SECONDS = 30
_MOST_NAMED = 1000
_WORD = re.compile(r"[^\s\"'`;|&<>()=,]+")

_copies: dict[int, WorkingCopy] = {}  # By process, since a fork has none of its parent's threads.


def runs_hooked_python(command: Sequence[str]) -> bool:
    """Tell whether all that a command reads of the project, it reads in Python processes that get the hooks."""
    name = os.path.basename(command[0])
    if name in _WRAPPERS and "-i" not in command[1:2]:
        rest = list(itertools.dropwhile(_IN_A_WRAPPERS_OPTIONS.fullmatch, command[1:]))
        return bool(rest) and not any(each.startswith("PYTHONPATH=") for each in command) and runs_hooked_python(rest)
    if _PYTHON.fullmatch(name) or command[0] == sys.executable:
        flags = [each for each in command[1:3] if each.startswith("-")]
        return not any(map(_ISOLATING_FLAG.fullmatch, flags))
    return name in _RUNNERS and not any(each in _SHELLS or each.endswith(".sh") for each in command[1:])


class _Start(NamedTuple):
    command: list[str]
    cwd: str | None = None
    environment: dict[str, str] | None = None
    copy: WorkingCopy | None = None


def _adapted(view: View, command: list[str], cwd: str, environment: Mapping[str, str], has_hooks: bool) -> _Start:
    if has_hooks and runs_hooked_python(command):
        return _Start(command)
    name, cwd = os.path.basename(command[0]), view.locate(original_of(cwd))
    is_shell = name in _SHELLS or bool(_PYTHON.fullmatch(name))
    words = [word for each in command for word in (_WORD.findall(each) if is_shell else [each.rpartition("=")[2]])]
    paths = {word: view.locate(os.path.join(cwd, word)) for word in words if 0 < len(word) < 1000 and word[0] != "-"}
    paths = {word: path for word, path in paths.items() if not view.is_live(path) and word != name}
    inside = {word: path for word, path in paths.items() if is_within(path, view.top)}
    names_code = any(view.frozen.copy_of(path) or (is_shell and "*" in word) for word, path in inside.items())
    needs_copy = name == "make" or names_code
    if isinstance(view, IsolatedView) and name in _FILE_TOOLS:
        needs_copy |= bool(inside)
    elif isinstance(view, IsolatedView) and is_shell:
        needs_copy |= any(re.search(r"[./]\D", word) or os.path.lexists(path) for word, path in paths.items())
        needs_copy |= bool(re.search(r">\s*[^\s&/]", " ".join(command)))
    if needs_copy and is_within(cwd, view.top):
        return _in_copy(view, command, cwd, environment)
    for word, path in paths.items():
        may_be_a_path = "/" in word or "." in word.strip(".") or os.path.lexists(path)
        if may_be_a_path and path not in view.record.named and len(view.record.named) < _MOST_NAMED:
            view.record.add("named", path)
    if is_shell:
        return _Start([view.with_actual_paths(each) for each in command])
    actual = {word: view.for_program(path) for word, path in paths.items()}
    changed = {word: path for word, path in actual.items() if path != paths[word]}
    return _Start([each.removesuffix(word := each.rpartition("=")[2]) + changed.get(word, word) for each in command])


def _in_copy(view: View, command: list[str], cwd: str, environment: Mapping[str, str]) -> _Start:
    from hostler._core.files.working_copy import WorkingCopy, variables_in, within_copy

    if copy := _copies.get(os.getpid()):
        copy.refresh(" ".join(command))
    else:
        copy = _copies[os.getpid()] = WorkingCopy(view, f"{working_copy_path(view.spec)}{os.urandom(4).hex()}")
        copy.fill([cwd], " ".join(command))
    os.makedirs(copy.path + cwd, exist_ok=True)
    variables = variables_in(copy.path, view.top, copy.path + cwd, dict(environment))
    variables[FILES_VARIABLE] = json.dumps({**view.spec, "copy": copy.path})
    command = [within_copy(view.with_actual_paths(each), view.spec, copy.path) for each in command]
    return _Start(command, copy.path + cwd, variables, copy)


def _start_for(command: Sequence[Any], cwd: Any, environment: Mapping[Any, Any] | None) -> _Start | None:
    if hooks.text_of(".") is None or not hooks.files or not command:
        return None
    if hooks.observer and hooks.observer.is_returning:
        hooks.observer.before_program()
    view, variables = hooks.files.view, os.environ if environment is None else environment
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
    arguments = list(map(os.fsdecode, command))
    if view.spec["copy"]:  # This process works in one already.
        from hostler._core.files.working_copy import within_copy

        actual = [hooks.unhooked(view.with_actual_paths, each) for each in arguments]
        return _Start([within_copy(each, view.spec, view.spec["copy"]) for each in actual])
    has_hooks = FILES_VARIABLE in variables and "startup" in variables.get("PYTHONPATH", "")
    folder = os.path.join(os.getcwd(), os.fsdecode(cwd or "."))
    return hooks.unhooked(_adapted, view, arguments, folder, variables, has_hooks)


def hook_subprocess() -> None:
    popen = sys.modules["subprocess"].Popen
    usual_init = popen.__init__

    @functools.wraps(usual_init)
    def init(self: Any, args: Any, *others: Any, **keywords: Any) -> None:
        is_text, shell = isinstance(args, str | bytes | os.PathLike), ["/bin/sh", "-c"] if keywords.get("shell") else []
        args = args if is_text else list(args)
        start = None
        if len(others) < 7:  # Else `shell`, `cwd` or `env` is among them.
            command = [*shell, *([args] if is_text else args)]
            start = _start_for(command, keywords.get("cwd"), keywords.get("env"))
            if start and start.command == list(map(os.fsdecode, command)) and not start.copy:
                start = None
        if start is None:
            if keywords.get("cwd"):
                keywords["cwd"] = hooks.for_entering(keywords["cwd"])
            usual_init(self, args, *others, **keywords)
            if _is_another_rank(args, keywords.get("env")):
                atexit.register(_wait_for_rank, self, os.getpid())
            return
        if start.copy:
            keywords.update(cwd=start.cwd, env=start.environment)
        usual_init(self, start.command[len(shell) :], *others, **keywords)
        self.args = args
        if start.copy:
            self._hostler_copy = start.copy
            start.copy.keep_updated(lambda: self.returncode is None, hooks.unhooked)

    popen.__init__ = init
    popen.wait, popen.poll = _then_updating(popen.wait), _then_updating(popen.poll)


def _is_another_rank(args: Any, environment: Mapping[str, str] | None) -> bool:
    """Tell whether a script starts itself again as a further rank, as Lightning has it do."""
    rank = (environment or {}).get("LOCAL_RANK", "0")
    names = [os.path.basename(each) for each in args if isinstance(each, str)] if isinstance(args, list) else []
    is_this_script = os.path.basename(sys.argv[0]) in names or "-m" in names
    return rank != "0" and os.environ.get("LOCAL_RANK") == "0" and is_this_script


def _wait_for_rank(process: Any, parent: int) -> None:
    """Such a rank ends a moment after this one, and must not count as a training that was left running."""
    if os.getpid() == parent:
        with suppress(sys.modules["subprocess"].TimeoutExpired):
            process.wait(_RANK_SECONDS)


def _then_updating(usual: Callable[..., int | None]) -> Callable[..., int | None]:
    @functools.wraps(usual)
    def wait(self: Any, *arguments: Any, **keywords: Any) -> int | None:
        status = usual(self, *arguments, **keywords)
        if status is not None and (copy := vars(self).pop("_hostler_copy", None)):
            hooks.unhooked(copy.update)
        return status

    return wait


def hook_system() -> None:
    usual = os.system

    def system(command: Any) -> int:
        if (start := _start_for(["/bin/sh", "-c", command], None, None)) is None:
            return usual(command)
        if not start.copy:
            return usual(start.command[2])
        import shlex

        new = {name: value for name, value in (start.environment or {}).items() if os.environ.get(name) != value}
        exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in new.items() if name.isidentifier())
        is_running = [True]
        start.copy.keep_updated(lambda: is_running[0], hooks.unhooked)
        try:
            return usual(f"cd {shlex.quote(str(start.cwd))} || exit; {exports}{start.command[2]}")
        finally:
            is_running[0] = False
            hooks.unhooked(start.copy.update)

    os.system = replacement = hooks.Replacement(system)
    vars(replacement).update(__module__="os", __qualname__="system")
