"""The functions that training code calls."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from hostler._core.job.values import as_number
from hostler._core.worker.background import finish as finish_saves
from hostler._core.worker.runtime import Context, Runtime

if TYPE_CHECKING:
    from hostler._core.worker.saving import FolderSave

_runtime: Runtime | None = None
_is_loaded, _loading = False, threading.RLock()
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def install(runtime: Runtime) -> None:
    global _runtime
    _runtime = runtime


def installed() -> Runtime | None:
    """Return the runtime if this process has one already."""
    return _runtime


def current() -> Runtime:
    if not _is_loaded:
        _load()
    assert _runtime
    return _runtime


def _load() -> None:
    """At the first call, import all that the later ones need.

    A process that is forked while another thread imports would wait for that import for ever.
    """
    global _runtime, _is_loaded
    with _loading:
        from hostler._core.worker import saving  # noqa: F401

        if _runtime is None:
            from hostler._core.worker.managed import WORKER_VARIABLE, ManagedRuntime
            from hostler._core.worker.standalone import StandaloneRuntime

            inherited = os.environ.get(WORKER_VARIABLE)
            _runtime = ManagedRuntime.in_subprocess(inherited) if inherited else StandaloneRuntime()
        _is_loaded = True


def context() -> Context:
    """Describe this process's place in its run.

    Returns:
        A `Context`. Without a launcher, it is that of a single worker.

    Example:
        >>> context = hostler.context()
        >>> context.rank, context.world_size, context.is_chief
        (0, 1, True)
    """
    runtime = current()
    return Context(**vars(runtime.rank_info), _runtime=runtime)


def log(metrics: Mapping[str, Any] | None = None, /, *, step: int | None = None, **more: Any) -> None:
    """Record metrics. The chief's values are the run's, which `hostler show`, reports and sweeps read.

    Args:
        metrics: Numbers, scalar tensors or text by name. The names of nested mappings are joined by "/".
        step: The step or epoch that they belong to.
        **more: Further metrics, as keywords.

    Example:
        >>> hostler.log(loss=0.31, step=100)
        >>> hostler.log({"eval": {"accuracy": 0.9}}, step=100)
    """
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError("hostler.log takes names with values, as in hostler.log(loss=0.3)")
    current().log(_as_step(step), dict(_metric_values({**(metrics or {}), **more})))


def checkpoint(state: Any, step: int | None = None, *, background: bool = False, best: bool = False) -> None:
    """Save the chief's state, completely or not at all. If it has sharded tensors, every rank must call this.

    Args:
        state: Anything that can be pickled, such as a dict of a model's and an optimizer's state.
        step: The step, which becomes part of the checkpoint's name.
        background: Copy the state, return, and write the copy meanwhile.
        best: Also keep this checkpoint as the best, which newer ones do not push out.

    Example:
        >>> hostler.checkpoint({"step": 100, "weights": [0.5, 1.5]}, step=100)
    """
    runtime = current()
    from hostler._core.worker import saving

    with saving.timed(runtime):
        saving.save_state(runtime, state, _as_step(step), background, best)


def restore() -> Any:
    """Load the state that `checkpoint` saved last, on any rank. A damaged checkpoint is skipped, with a warning.

    Returns:
        The state, or None if nothing has been saved and `--init-from` was not given.

    Example:
        >>> state = hostler.restore() or {"step": 0}
        >>> hostler.checkpoint({"step": 1})
        >>> hostler.restore()
        {'step': 1}
    """
    runtime = current()
    from hostler._core.worker.state.pickling import load

    finish_saves()
    while (path := runtime.state_to_restore()) is not None:
        try:
            return load(path, runtime.rank_info)
        except FileNotFoundError:
            if path.exists():  # Else another process has rotated it away, for a newer one.
                raise
    return None


def checkpoint_folder(step: int | None = None) -> FolderSave:
    """Give the ranks one folder to fill, for a sharded checkpoint or one in a framework's own format.

    Args:
        step: The step, which becomes part of the checkpoint's name.

    Returns:
        A context manager that gives the folder's path. When all ranks have left the block, the folder is renamed and
        becomes `context().latest_checkpoint`. For a saver that goes on after the block, call its `commit_after`.

    Example:
        >>> with hostler.checkpoint_folder(step=100) as folder:
        ...     _ = (folder / "weights.txt").write_text("0.5")
        >>> (hostler.context().latest_checkpoint / "weights.txt").read_text()
        '0.5'
    """
    runtime = current()
    from hostler._core.worker import saving

    return saving.FolderSave(runtime, _as_step(step))


def should_stop() -> bool:
    """Tell whether to save and return: after Ctrl-C, SIGTERM, a time limit or a pruner's decision.

    Returns:
        True once the run is to stop. Ranks that ask equally often get True at the same call. Asking is cheap.

    Example:
        >>> for step in range(100):
        ...     if hostler.should_stop():
        ...         hostler.checkpoint({"step": step}, step)
        ...         break
    """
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
