"""The work behind `hostler.checkpoint` and `hostler.checkpoint_folder`, whichever the runtime."""

from __future__ import annotations

import functools
import io
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

from hostler._core.worker import background
from hostler._core.worker.runtime import Runtime
from hostler._core.worker.state import pickling

# The memory of the last background save. Filling it again is several times faster than getting new memory.
_spare_memory: list[io.BytesIO] = []

are_weights_ruined: Callable[[], bool] = bool  # The hooks into optimizers set it.


@contextmanager
def timed(runtime: Runtime) -> Iterator[None]:
    """Count the block's time as spent on saving."""
    began = time.monotonic()
    yield
    runtime.report_saving(time.monotonic() - began)


def save_state(runtime: Runtime, state: Any, step: int | None, in_background: bool, is_best: bool) -> None:
    background.finish()
    runtime.note_checkpoint_call()
    if shards := pickling.Shards(state):
        runtime.wait_for_all_ranks(shards.digest())
    if not runtime.rank_info.is_chief:
        shards.gather()
        return
    if are_weights_ruined() and _has_nan(state) and is_ruined():
        if shards:  # The other ranks wait to give theirs.
            pickling.dump(state, io.BytesIO())
        return
    if not in_background:
        with runtime.save_state(step, is_best) as file:
            pickling.dump(state, file)
        return
    memory = _take_memory()
    pickling.dump(state, memory)

    def write() -> None:
        with runtime.save_state(step, is_best) as file, memory.getbuffer() as view:
            file.write(view[: memory.tell()])
        _spare_memory[:] = [memory]

    start_in_background(runtime, write)


def is_ruined() -> bool:
    """Tell whether the weights are not finite, so that a checkpoint of them must not displace a good one."""
    if not are_weights_ruined():
        return False
    _say_once("hostler: warning: the weights are not finite, so no further checkpoint of them is kept")
    return True


@functools.cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _has_nan(value: Any, depth: int = 0) -> bool:
    """A state may hold the best weights so far, and not the ruined ones."""
    if hasattr(value, "is_floating_point"):
        return bool(value.is_floating_point()) and not getattr(value, "_local_tensor", value).isfinite().all()
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    items = value.parameters() if callable(getattr(value, "named_parameters", None)) else items
    return depth < 8 and any(_has_nan(each, depth + 1) for each in items)


def start_in_background(runtime: Runtime, work: Callable[[], object], needs_other_ranks: bool = False) -> None:
    def work_and_report() -> None:
        try:
            work()
        finally:
            runtime.report_background_save(has_ended=True)

    runtime.report_background_save(has_ended=False)
    background.start(work_and_report, needs_other_ranks)


def _take_memory() -> io.BytesIO:
    try:
        memory = _spare_memory.pop()
    except IndexError:
        return io.BytesIO()
    memory.seek(0)
    return memory


class FolderSave(AbstractContextManager[Path]):
    """What `hostler.checkpoint_folder` returns: a context manager that commits a folder when all ranks have left it.

    Example:
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> saving = hostler.checkpoint_folder(step=100)
        >>> with saving as folder:
        ...     saving.commit_after(ThreadPoolExecutor().submit((folder / "weights.txt").write_text, "1.5"))
        >>> (hostler.context().latest_checkpoint / "weights.txt").read_text()
        '1.5'
    """

    def __init__(self, runtime: Runtime, step: int | None) -> None:
        self._runtime, self._step = runtime, step
        self._futures: list[Any] | None = None  # None outside the block.

    def commit_after(self, future: Any) -> None:
        """Leave the block at once, and commit the folder only when every rank's `future.result()` has returned."""
        if self._futures is None:
            raise RuntimeError("call commit_after within the `with` block")
        if not callable(getattr(future, "result", None)):
            raise TypeError(f"commit_after takes a future, which has a result method, and not {type(future).__name__}")
        self._futures.append(future)

    def __enter__(self) -> Path:
        self._began = time.monotonic()
        background.finish()
        self._block = self._runtime.save_folder(self._step)
        path = self._block.__enter__()
        self._futures = []
        return path

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        block, futures, self._futures = self._block, self._futures, None
        if error or not futures:
            block.__exit__(kind, error, trace)
        else:
            start_in_background(self._runtime, partial(_leave_after, futures, block), needs_other_ranks=True)
        self._runtime.report_saving(time.monotonic() - self._began)


def _leave_after(futures: list[Any], block: AbstractContextManager[Path]) -> None:
    with ExitStack() as leaving:
        leaving.push(block)
        for future in futures:
            future.result()
