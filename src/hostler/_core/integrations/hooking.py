"""What all hooks share: finding the runtime to report to, and turning a hook's errors into warnings."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any

from hostler._core import boot

if TYPE_CHECKING:
    from hostler._core.protocol.messages import WorkerToLauncher
    from hostler._core.protocol.specs import RuntimeSpec
    from hostler._core.worker.connection import WorkerConnection
    from hostler._core.worker.managed import ManagedRuntime

# Programs that only start the training, by their scripts or modules. Their arguments are no parameters.
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "trl", "hostler")

_has_failed: set[str] = set()
_is_fork = False
_is_helper: bool | None = None


def _note_fork() -> None:
    global _is_fork
    _is_fork = _is_helper is not None


os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def runtime_spec() -> RuntimeSpec:
    """Return the worker's spec. Unlike its runtime, that does not depend on a rank that the program may set later."""
    global _is_helper
    spec: RuntimeSpec = json.loads(os.environ["HOSTLER_WORKER"])
    _is_helper = spec["pid"] != os.getpid() and bool(os.environ.get("HOSTLER_ONLY_FREEZES"))
    return spec


def is_helper() -> bool:
    """Tell whether the training's own process has started this one."""
    runtime_spec()
    return bool(_is_helper) or _is_fork


def is_first_rank() -> bool:
    is_first = os.environ.get("RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0"
    return is_first and runtime_spec()["rank_info"]["rank"] == 0


def is_chief_process() -> bool:
    return is_first_rank() and not is_helper()


def torch_group() -> Any:
    """Return `torch.distributed` if the process is in its default group, and else None."""
    distributed = getattr(sys.modules.get("torch"), "distributed", None)
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def program_name() -> str:
    """Return the name of this process's module, or of its script's file."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    is_module = spec is not None and spec.name != boot.STAND_IN
    return str(spec.name.removesuffix(".__main__")) if spec and is_module else os.path.basename(sys.argv[0])


def is_launcher() -> bool:
    name = program_name()
    return name in _LAUNCHERS or name.startswith(("torch.distributed.", "accelerate.", "deepspeed.launcher"))


def send(message: WorkerToLauncher) -> None:
    """Send a message from any process of the worker, without giving that a runtime."""
    from hostler._core.worker import api, managed

    if isinstance(runtime := api.installed(), managed.ManagedRuntime):
        runtime.send(message)
    elif connection := _own_connection():
        connection.send(message)


@functools.cache
def _own_connection() -> WorkerConnection | None:
    from hostler._core.worker.connection import WorkerConnection, connect

    if not (connected := connect(address := runtime_spec()["agent_address"])):
        return None
    os.close(connected[1].descriptor)
    return WorkerConnection(connected[0], address)


def say(text: str) -> None:
    print(f"hostler: {text}", file=sys.stderr, flush=True)


@contextmanager
def guarded(doing: str) -> Iterator[None]:
    """Turn an error in the block into a warning, which is given once for each `doing`."""
    try:
        yield
    except Exception as error:
        warn_once(doing, error)


def warn_once(doing: str, error: Exception) -> None:
    if doing not in _has_failed:
        _has_failed.add(doing)
        say(f"warning: {doing} failed, and your code goes on without it: {type(error).__name__}: {error}")


def calling_frames() -> Iterator[FrameType]:
    """Yield this thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_called_from(*prefixes: str) -> bool:
    """Tell whether this thread is inside a module whose name has one of these starts."""
    return any(str(frame.f_globals.get("__name__")).startswith(prefixes) for frame in calling_frames())


def hooked_runtime() -> ManagedRuntime | None:
    """Return the runtime to report to. It is None without a launcher, and in an Experiment, which reports itself."""
    from hostler._core.worker import api
    from hostler._core.worker.managed import ManagedRuntime

    runtime = api.current()
    if not isinstance(runtime, ManagedRuntime):
        return None
    is_in_experiment = "hostler._core.experiment" in sys.modules and is_called_from("hostler._core.experiment.")
    return None if is_in_experiment else runtime


def call_after(owner: Any, name: str, observer: Callable[..., None]) -> None:
    """Replace a function or method with one that also gives its arguments to `observer`, if it succeeds."""
    original, doing = getattr(owner, name), f"following {owner.__name__}.{name}"

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with guarded(doing):
            observer(*args, **kwargs)
        return result

    setattr(owner, name, observed)
