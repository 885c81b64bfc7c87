"""The agent's event loop, and a framed connection on it that never blocks."""

from __future__ import annotations

import math
import os
import selectors
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Generic, TypeVar

from hostler._core.protocol.framing import enlarge_pipe
from hostler._core.protocol.messages import Decoder, Message, encode

CHUNK = 256 * 1024

_MOST_AT_ONCE = 512  # Messages in one write. The system's limit is 1,024.

Callback = Callable[[], object]
Received = TypeVar("Received")
Sent = TypeVar("Sent", bound=Message)


class Loop:
    """Calls back when a descriptor is ready or a period is over. It runs on the agent's only thread."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._pausable: set[int] = set()
        self._paused = False
        self._repeats: dict[Callback, tuple[float, float]] = {}  # Its period, and when it is due.

    def read(self, descriptor: int, callback: Callback, pausable: bool = False) -> None:
        os.set_blocking(descriptor, False)
        self._readers[descriptor] = callback
        if pausable:
            self._pausable.add(descriptor)
        self._update(descriptor)

    def write(self, descriptor: int, callback: Callback | None) -> None:
        was_watched = self._writers.pop(descriptor, None) is not None
        if callback:
            self._writers[descriptor] = callback
        if was_watched != bool(callback):
            self._update(descriptor)

    def forget(self, descriptor: int) -> None:
        self._readers.pop(descriptor, None)
        self._writers.pop(descriptor, None)
        self._pausable.discard(descriptor)
        self._update(descriptor)

    def every(self, seconds: float, callback: Callback) -> None:
        self._repeats[callback] = seconds, time.monotonic() + seconds

    def cancel(self, callback: Callback) -> None:
        """Undo `every`."""
        self._repeats.pop(callback, None)

    def pause(self, paused: bool) -> None:
        """Stop reading from workers, which then wait on their full pipes."""
        if paused != self._paused:
            self._paused = paused
            for descriptor in self._pausable:
                self._update(descriptor)

    def turn(self) -> None:
        due = min((due for _, due in self._repeats.values() if due < math.inf), default=None)
        for key, ready in self._selector.select(due and due - time.monotonic()):
            # An earlier callback of this turn may have closed the descriptor.
            if ready & selectors.EVENT_WRITE and key.fd in self._writers:
                self._writers[key.fd]()
            if ready & selectors.EVENT_READ and key.fd in self._readers:
                self._readers[key.fd]()
        for callback, (seconds, due) in list(self._repeats.items()):
            if due <= time.monotonic() and callback in self._repeats:
                self.every(seconds, callback)
                callback()

    def _update(self, descriptor: int) -> None:
        reads = descriptor in self._readers and not (self._paused and descriptor in self._pausable)
        events = selectors.EVENT_READ if reads else 0
        if descriptor in self._writers:
            events |= selectors.EVENT_WRITE
        if descriptor in self._selector.get_map():
            self._selector.unregister(descriptor)
        if events:
            self._selector.register(descriptor, events)


class Connection(Generic[Received, Sent]):
    """The agent's end of a connection to the launcher, a template or a worker. What cannot be sent yet is queued."""

    def __init__(
        self,
        loop: Loop,
        descriptor: int,
        on_message: Callable[[Received], None],
        on_end: Callback = lambda: None,
        pausable: bool = False,
        writing: int | None = None,
    ) -> None:
        """With a descriptor for `writing`, the other one is only read."""
        self._loop, self._descriptor = loop, descriptor
        self._writing = descriptor if writing is None else writing
        os.set_blocking(self._writing, False)
        self.has_received = False
        self._on_message, self._on_end = on_message, on_end
        self._decoder = Decoder[Received]()
        self._unsent: deque[bytes | memoryview] = deque()
        self.backlog = 0  # Their bytes.
        self._was_full = False
        loop.read(descriptor, self.receive, pausable)

    def hand_over(self, last: Sent) -> list[int] | None:
        """Send a last message, and return the descriptors for the next program. Not in the middle of a message."""
        if self._decoder.is_mid_message:
            return None
        os.set_blocking(self._writing, True)
        self.send(last)
        while self._unsent:
            self._flush()
        descriptors = list(dict.fromkeys((self._descriptor, self._writing)))
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        return descriptors

    def send(self, message: Sent) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        self._unsent.append(data)
        self.backlog += len(data)
        if len(self._unsent) == 1:
            self._flush()

    def receive(self) -> bool:
        """Handle what has arrived, and tell whether there may be more."""
        try:
            data = os.read(self._descriptor, CHUNK)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self.has_received = True
        if not data:
            self._loop.forget(self._descriptor)
            self._on_end()
        for message in self._decoder.feed(data):
            self._on_message(message)
        return bool(data)

    def close(self) -> None:
        self._loop.forget(self._descriptor)
        os.close(self._descriptor)

    def _flush(self) -> None:
        try:
            written = os.writev(self._writing, list(islice(self._unsent, _MOST_AT_ONCE)))
        except BlockingIOError:
            written = 0
        except OSError:
            written = self.backlog  # The reading side notices the end.
        self.backlog -= written
        while self._unsent and len(self._unsent[0]) <= written:
            written -= len(self._unsent.popleft())
        if written:
            self._unsent[0] = memoryview(self._unsent[0])[written:]
        if self._unsent and not self._was_full:
            self._was_full = True
            enlarge_pipe(self._writing)
        self._loop.write(self._writing, self._flush if self._unsent else None)
