"""The functions that training code calls."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from hostler._core.job.values import as_number
from hostler._core.worker.background import finish as finish_saves
from hostler._core.worker.runtime import Context, Runtime

if TYPE_CHECKING:
    from hostler._core.worker.saving import FolderSave

_runtime: Runtime | None = None


def install(runtime: Runtime) -> None:
    global _runtime
    _runtime = runtime


def current() -> Runtime:
    global _runtime
    if _runtime is None:
        from hostler._core.worker.managed import WORKER_VARIABLE, ManagedRuntime
        from hostler._core.worker.standalone import StandaloneRuntime

        inherited = os.environ.get(WORKER_VARIABLE)
        _runtime = ManagedRuntime.in_subprocess(inherited) if inherited else StandaloneRuntime()
    return _runtime


def context() -> Context:
    """Return this process's rank, role, device, strategy and run folder."""
    runtime = current()
    return Context(**vars(runtime.rank_info), _runtime=runtime)


def log(metrics: Mapping[str, Any] | None = None, /, *, step: int | None = None, **more: Any) -> None:
    """Record metrics, given as a mapping or as keywords: numbers, scalar tensors or text."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError("hostler.log takes names with values, as in hostler.log(loss=0.3)")
    current().log(_as_step(step), dict(_metric_values({**(metrics or {}), **more})))


def checkpoint(state: Any, step: int | None = None, *, background: bool = False, best: bool = False) -> None:
    """Save the chief's state, completely or not at all. If it has sharded tensors, every rank must call this.

    With `background`, it copies the state, returns, and writes the copy meanwhile. With `best`, this checkpoint is
    also kept as the best, which is never rotated away.
    """
    from hostler._core.worker import saving

    with saving.timed(runtime := current()):
        saving.save_state(runtime, state, _as_step(step), background, best)


def restore() -> Any:
    """Return the state of the last committed `checkpoint` that is not damaged, or None if there is none."""
    from hostler._core.worker.state.pickling import load

    finish_saves()
    runtime = current()
    while (path := runtime.state_to_restore()) is not None:
        try:
            return load(path, runtime.rank_info)
        except FileNotFoundError:
            if path.exists():  # Else another process has rotated it away, for a newer one.
                raise
    return None


def checkpoint_folder(step: int | None = None) -> FolderSave:
    """Give the ranks one folder to fill, which becomes `context().latest_checkpoint` once all are done."""
    from hostler._core.worker import saving

    return saving.FolderSave(current(), _as_step(step))


def should_stop() -> bool:
    """Tell whether to save and return. Ranks that ask equally often get True at the same call."""
    return current().should_stop()


def _as_step(step: Any) -> int | None:
    if step is None:
        return None
    number = as_number(step)
    if number is None or number % 1:
        raise TypeError(f"step must be a whole number, not {step!r}")
    return int(number)


def _metric_values(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _metric_values(value, f"{prefix}{name}/")
        elif value is None or isinstance(value, str):
            yield f"{prefix}{name}", value
        elif (number := as_number(value)) is not None:
            yield f"{prefix}{name}", number
        else:
            if getattr(value, "shape", None) == () and hasattr(value, "item"):
                value.item()  # If its computation has failed, as after a peer's exit, that is the error to report.
            raise TypeError(f'the metric "{name}" is a {type(value).__name__}: log one number, such as its mean')
