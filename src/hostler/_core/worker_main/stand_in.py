"""Stands in for the script of a target that has none: a function, a pickled call or a notebook.

`multiprocessing` imports its parent's `__main__` in each process that it spawns, and Lightning runs it again for each
further rank. Both go by `__main__.__spec__`, which `offer` points to `stand_in_main.py`.

Pointing it to the caller's own script would not do: there may be none, and it would start another run.
"""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hostler._core import boot
from hostler._core.errors import UsageError
from hostler._core.integrations.hooking import runtime_spec
from hostler._core.job import placeholders
from hostler._core.job.job import Job
from hostler._core.job.target import Target, module_files
from hostler._core.worker import loading
from hostler._core.worker_main.execution import bind

_VARIABLE = "HOSTLER_CALL"
_MOST_BYTES = 32 * 1024  # Linux starts no program that has a variable of more than 128 KiB.


def offer(job: Job, call_file: str, replacements: Mapping[str, str]) -> None:
    """In a worker, before it loads its target: tell the processes that the code may start what the target is."""
    target = dataclasses.replace(job.target, modules=(), words=())
    call = {
        "target": dataclasses.asdict(target),
        "module": loading.module_name(target),
        "file": call_file,
        "local_rank": os.environ.get("LOCAL_RANK", "0"),
        "cwd": os.getcwd(),
        "replacements": dict(replacements),
    }
    with_arguments = json.dumps(call | {"arguments": [job.args, job.params, job.spellings]}, default=str)
    os.environ[_VARIABLE] = with_arguments if len(with_arguments) <= _MOST_BYTES else json.dumps(call)
    if not target.calls_main:  # That is a script, whose `hostler.main` asks `is_started_rank`.
        sys.modules["__main__"].__spec__ = ModuleSpec(boot.STAND_IN, None)


def is_started_rank() -> bool:
    """Tell whether a library has started this process as a further rank of a worker whose script calls `main`."""
    if _VARIABLE not in os.environ:
        return False
    call, target = _offered()
    return target.calls_main and os.environ.get("LOCAL_RANK", call["local_rank"]) != call["local_rank"]


def call_as_worker(function: Callable[..., Any], pickled: Mapping[str, Any] | None = None) -> None:
    """In a rank that a library has started: call the function with the worker's arguments."""
    call, target = _offered()
    if "arguments" not in call:
        raise UsageError(f"the arguments of {target} are too long for the ranks that it starts; start them with -n")
    args, params, spellings = call["arguments"]
    params = {**placeholders.filled(pickled or {}, call["replacements"]), **params}
    bind(function, args, params, spellings, runtime_spec()["seed_to_pass"]).call(function, None)


def run_again() -> None:
    """In a rank that a library has started: do what the worker does."""
    call, target = _offered()
    os.chdir(call["cwd"])
    del sys.path[0]  # The working folder, which `python -m` has put there.
    loading.prepare_interpreter(target, sys.argv[1:])
    loading.new_main_module().__spec__ = ModuleSpec(boot.STAND_IN, None)
    if target.kind == "call":
        call_as_worker(*loading.load_call(call["file"]))
    elif target.function:
        call_as_worker(loading.load_function(target))
    else:
        loading.run_as_main(target)


def attribute_loader() -> Callable[[str], Any]:
    """In a spawned process: return the `__getattr__` of its `__main__`.

    The target is loaded only once a pickle names something in it, since most such processes need none of it.
    """
    call, target = _offered()
    if target.kind in ("file", "notebook") and target.function and not _is_importable(call["module"], target):
        in_place = dataclasses.replace(target, location=os.path.join(call["cwd"], target.location))
        module = sys.modules[call["module"]] = ModuleType(call["module"])
        vars(module)["__getattr__"] = _on_first_use(lambda: loading.load_module(in_place, call["module"]))

    def load() -> ModuleType:
        if target.kind == "call":
            loading.load_call(call["file"])
        return sys.modules["__main__"]

    return _on_first_use(load)


def _on_first_use(load: Callable[[], ModuleType]) -> Callable[[str], Any]:
    loaded: list[ModuleType | None] = []

    def attribute(name: str) -> Any:
        if not (loaded or name.startswith("__")):
            loaded.append(None)  # Loading may ask for a name too.
            loaded[0] = load()
        if loaded and loaded[0] and name in vars(loaded[0]):
            return vars(loaded[0])[name]
        raise AttributeError(name)

    return attribute


def _is_importable(name: str, target: Target) -> bool:
    return target.kind == "file" and name == target.stem and bool(module_files(name, sys.path))


def _offered() -> tuple[dict[str, Any], Target]:
    call = json.loads(os.environ[_VARIABLE])
    return call, Target(**call["target"])
