"""A worker's connection to its agent, which passes most messages on to the launcher."""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar, cast

from hostler._core.protocol.messages import Decoder, Reply, WorkerRequest, WorkerToAgent, encode
from hostler._core.worker import background
from hostler._core.worker.control_file import ControlFile, identity_of

R = TypeVar("R")

# Its handler turns a request to stop into the signal that the user's code is ready for: `worker_main/signals.py`.
STOP_SIGNAL = signal.SIGVTALRM

_SURELY_ATOMIC = 4096
_READ_BYTES = 64 * 1024
_MOST_UNANSWERED = 4  # Requests of `asking`.


class _Socket:
    """One stream to the agent. It carries one message at a time, and the replies to one caller."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.is_in_message = False
        self.is_awaited = False
        self._identity = identity_of(descriptor)
        self._decoder = Decoder[Reply]()
        self._replies: deque[Reply] = deque()

    def is_open(self) -> bool:
        """Tell whether the descriptor is still ours. The user's code may close it, and get the number for a file."""
        return identity_of(self.descriptor) == self._identity

    def value_for(self, request: WorkerRequest[R]) -> R:
        """Wait for the reply to a request."""
        while True:
            while self._replies:
                # Another id belongs to a request that an interrupt cut short.
                if (reply := self._replies.popleft()).id == request.id:
                    return request.value_of(reply)
            if not (received := os.read(self.descriptor, _READ_BYTES)):
                raise ConnectionError("Hostler's agent has gone")
            self._replies.extend(self._decoder.feed(received))

    def write(self, data: bytes) -> None:
        if len(data) <= _SURELY_ATOMIC:
            os.write(self.descriptor, data)
            return
        before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, STOP_SIGNAL))
        try:
            # It stays set if a signal's handler raises: a stream that ends in half a message is of no more use.
            self.is_in_message = True
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self.descriptor, rest) :]
            self.is_in_message = False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass
class _Sockets:
    """Those of one process, or of its background saves."""

    made: list[_Socket] = field(default_factory=list)
    lock: threading.RLock = field(default_factory=threading.RLock)


class WorkerConnection:
    """The worker's sockets to its agent. Threads, forked children and signal handlers may all use it, and calls block.

    Messages go through one socket, and so keep their order. Another is opened when that will not do: in a forked
    child, in a signal's handler that has interrupted a message, for a request while another thread waits for its
    reply, and after the user's code has closed our descriptors. Background saves have their own too, since a signal's
    handler may wait for one while the code that it has interrupted holds the lock.
    """

    def __init__(self, descriptor: int, agent_address: str | None) -> None:
        self.descriptor, self._address = descriptor, agent_address
        self._first = _Socket(descriptor)
        self._by_process = {(os.getpid(), False): _Sockets([self._first])}

    @property
    def has_first_socket(self) -> bool:
        return self._first.is_open()

    def send(self, message: WorkerToAgent) -> None:
        data, sockets = encode(message), self._sockets()
        with sockets.lock:
            self._choose(sockets, lambda each: True).write(data)

    def ask(self, request: WorkerRequest[R]) -> R:
        """Send a request, and wait for the launcher's reply."""
        values: list[R] = []
        with self.asking(values.append) as send:
            send(request)
        return values[0]

    @contextmanager
    def asking(self, on_value: Callable[[R], object]) -> Iterator[Callable[[WorkerRequest[R]], None]]:
        """Give a function that sends requests a few ahead of their replies. The block's end waits for the last."""
        sockets = self._sockets()
        chosen: _Socket | None = None
        unanswered: deque[WorkerRequest[R]] = deque()

        def send(request: WorkerRequest[R]) -> None:
            nonlocal chosen
            request.id = os.urandom(8).hex()
            data = encode(cast("WorkerToAgent", request))
            with sockets.lock:
                chosen = chosen or self._choose(sockets, lambda each: not each.is_awaited)
                chosen.is_awaited = True
                chosen.write(data)
            unanswered.append(request)
            if len(unanswered) == _MOST_UNANSWERED:
                on_value(chosen.value_for(unanswered.popleft()))

        try:
            yield send
            while chosen and unanswered:
                on_value(chosen.value_for(unanswered.popleft()))
        finally:
            if chosen:
                chosen.is_awaited = False

    def new_control_file(self) -> ControlFile | None:
        """Get a control file in place of one that the user's code has closed. It lasts as long as this process."""
        if connected := connect(self._address):
            self._sockets().made.append(_Socket(connected[0]))
        return connected[1] if connected else None

    def _sockets(self) -> _Sockets:
        key = os.getpid(), bool(self._address) and background.is_saving_thread()
        return self._by_process.get(key) or self._by_process.setdefault(key, _Sockets())

    def _choose(self, sockets: _Sockets, will_do: Callable[[_Socket], bool]) -> _Socket:
        for each in sockets.made:
            if not each.is_in_message and will_do(each) and each.is_open():
                return each
        if connected := connect(self._address):
            os.close(connected[1].descriptor)
            sockets.made.append(new := _Socket(connected[0]))
            return new
        # Only on Linux does the agent take further connections. Sharing one is safe for short messages.
        if self._first.is_open() and not self._first.is_in_message and will_do(self._first):
            return self._first
        raise ConnectionError("this process cannot reach Hostler's agent")


def connect(agent_address: str | None) -> tuple[int, ControlFile] | None:
    """Return a new socket to the agent and the control file that comes with it, or None if it cannot be reached."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as own:
        own.settimeout(None)  # The program may have set a default.
        own.connect(agent_address or "")
        _, [control], _, _ = socket.recv_fds(own, 1, 1)
        os.set_inheritable(control, False)
        return own.detach(), ControlFile(control)
    return None
