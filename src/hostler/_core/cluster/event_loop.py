"""The launcher's event loop, and the way to keep slow work off it.

All decisions are made in callbacks on the thread that calls `run_until`, called "the loop" throughout.
A callback must never wait for a host, a sync to disk or a sampler: Ctrl-C, time limits and the pruner's
answers would wait with it. Such work goes to a `TaskQueue`.

This is not asyncio, because `hostler.run` must work inside a notebook's running loop, and importing
asyncio would lengthen every start.
"""

from __future__ import annotations

import heapq
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn, Protocol, TypeVar

T = TypeVar("T")
Callback = Callable[[], object]

_LONGEST_WAIT = 1.0  # Python runs a signal's handler late if another thread received the signal.
_MOST_TIMERS_UNSWEPT = 256


@dataclass(order=True)
class Timer:
    due: float
    callback: Callback | None = field(compare=False)

    def cancel(self) -> None:
        self.callback = None

    def fire(self) -> None:
        if self.callback:
            self.callback()


class Clock(Protocol):
    """The part of a loop that a state machine needs, so that a test can turn the time itself."""

    def call_later(self, seconds: float, callback: Callback) -> Timer: ...


class EventLoop:
    """Runs callbacks and timers one at a time. Only `post` may be called from another thread."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        self._timers: list[Timer] = []

    def post(self, callback: Callback) -> None:
        """Have the loop call this. A signal's handler may use it too."""
        self._inbox.put(callback)

    def post_error(self, error: BaseException) -> None:
        """Have `run_until` raise another thread's unexpected error, which would else go unseen."""
        self.post(partial(_raise, error))

    def call_later(self, seconds: float, callback: Callback) -> Timer:
        if len(self._timers) > _MOST_TIMERS_UNSWEPT:
            self._timers = sorted(each for each in self._timers if each.callback)
        timer = Timer(time.monotonic() + seconds, callback)
        heapq.heappush(self._timers, timer)
        return timer

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            wait = self._timers[0].due - time.monotonic() if self._timers else _LONGEST_WAIT
            if wait <= 0:
                heapq.heappop(self._timers).fire()
                continue
            callback = None
            with suppress(queue.Empty):
                callback = self._inbox.get(timeout=min(wait, _LONGEST_WAIT))
            if callback:
                callback()


class TaskQueue:
    """Runs blocking work on a background thread, one task at a time and in order, and reports to the loop.

    The thread lives only while there is work. It is a daemon, unlike those of `concurrent.futures`, so
    that a launcher that is told to end need not wait for a task that hangs.
    """

    def __init__(self, loop: EventLoop, name: str) -> None:
        self._loop, self._name = loop, name
        self._tasks: deque[Callback] = deque()
        self._lock = threading.Lock()
        self._has_thread = False

    @property
    def is_idle(self) -> bool:
        return not self._has_thread

    def submit(
        self,
        work: Callable[[], T],
        then: Callable[[T], object] | None = None,
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        """Queue work, from any thread. `then` gets its result and `on_error` its exception, both on the loop."""

        def task() -> None:
            try:
                result = work()
            except BaseException as error:
                if on_error and isinstance(error, Exception):
                    self._loop.post(partial(on_error, error))
                else:
                    self._loop.post_error(error)
            else:
                if then:
                    self._loop.post(partial(then, result))

        with self._lock:
            self._tasks.append(task)
            needs_thread, self._has_thread = not self._has_thread, True
        if needs_thread:
            threading.Thread(target=self._work, name=f"hostler-{self._name}", daemon=True).start()

    def call_later(self, seconds: float, callback: Callback) -> Timer:
        """Queue a task after a delay. With this, a state machine can live on the queue's thread."""
        timer = Timer(time.monotonic() + seconds, callback)
        self._loop.post(partial(self._loop.call_later, seconds, partial(self.submit, timer.fire)))
        return timer

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._has_thread = False
                    return
                task = self._tasks.popleft()
            task()


def _raise(error: BaseException) -> NoReturn:
    raise error
